"""The command line: one thin module a command, imported on demand."""
