"""The ledger: the stored training set, with one row per message."""
