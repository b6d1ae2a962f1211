"""Sets up a machine with the recipes in deploy/, and checks the result: the `init` and `doctor` commands."""
