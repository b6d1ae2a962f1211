"""Text folding, tokenization and domain name parsing. This package reads no files other than its libraries' data."""
