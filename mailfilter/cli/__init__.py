"""The commands, one module per group. Each module defers its slow imports until a command runs."""
