"""The daemon's log, shared counters and Prometheus metrics."""
