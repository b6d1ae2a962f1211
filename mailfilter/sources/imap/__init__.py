"""Accounts on an IMAP server."""
