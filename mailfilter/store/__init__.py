"""Persistence: the ledger, the model, feedback, the quarantine, the history and backups."""
