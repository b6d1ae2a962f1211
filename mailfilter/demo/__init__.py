"""`mailfilter demo`: synthetic office mail, and a runner that filters it with the real commands."""
