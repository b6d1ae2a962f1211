"""Updates the ledger (the stored training set) and the model atomically, and synchronizes this host's model file."""
