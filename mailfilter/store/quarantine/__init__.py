"""The quarantine: diverted messages and their envelopes."""
