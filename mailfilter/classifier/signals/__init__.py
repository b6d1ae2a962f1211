"""Signals: named properties of a message's structure. `table` defines them, and the other modules supply inputs."""
