"""Rendering: results in, text and files out. Nothing here decides what to show."""
