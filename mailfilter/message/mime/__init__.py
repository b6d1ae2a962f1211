"""MIME structure, transfer encodings and charsets."""
