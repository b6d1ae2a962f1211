"""The daemon's processes: the parent, its workers and the model sync."""
