"""Sender authentication: SPF, DKIM and DMARC results."""
