"""The daemon's protocols: SMTP, LMTP, milter and spamd."""
