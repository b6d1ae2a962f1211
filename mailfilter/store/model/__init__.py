"""Model persistence: revisions in the database, and the memory-mapped model file."""
