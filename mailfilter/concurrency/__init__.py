"""The process pool, crash isolation, offloading from the event loop, and progress reporting."""
