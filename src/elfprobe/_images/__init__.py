"""The lazy tree of images, and questions about it."""
