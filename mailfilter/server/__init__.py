"""The daemon and its protocols. They convert requests and replies, and leave all decisions to the engine."""
