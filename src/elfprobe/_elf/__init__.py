"""The ELF reader: one module per table, for both classes and byte orders."""
