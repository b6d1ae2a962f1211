"""Feature extraction, scorers and model fitting. This package does no I/O."""
