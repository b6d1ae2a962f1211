"""The next hop: an SMTP or LMTP server, or a Maildir."""
