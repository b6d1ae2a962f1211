"""Enforces `memory_limit` across the connections of all workers.

A connection reserves memory as its message arrives. Reserving never blocks, so partially received messages cannot
deadlock: a message whose reservation cannot grow gets a temporary failure, and its memory is released.
"""

from mailfilter.server.telemetry.counters import Counters

# Besides the raw message there are a tagged and a dot-stuffed copy, and building either needs a temporary copy.
MESSAGE_COPY_COUNT = 4
# Messages up to this size are counted but never refused. `max_connections` bounds them.
MAX_SMALL_MESSAGE_SIZE = 128 << 10


class MemoryReservation:
    """One connection's reservation. `counters` has the total, and the parent clears the share of a dead worker."""

    __slots__ = ("_counters", "_limit", "_size")

    def __init__(self, counters: Counters, limit: int) -> None:
        self._counters = counters
        self._limit = limit
        self._size = 0

    def resize(self, size: int) -> bool:
        """Set the reservation to `size` bytes of mail. If that exceeds the limit, release it all and return False."""
        previous_size = self._size
        # Reserve first and check second, so that two workers cannot both take the last free bytes.
        self._record_size(size)
        if size <= max(previous_size, MAX_SMALL_MESSAGE_SIZE) or self._is_within_limit():
            return True
        self._record_size(0)
        return False

    def _is_within_limit(self) -> bool:
        """Return whether as much memory remains free as this message uses, so large messages cannot starve small ones.

        A large message always fits if it is the only one. Otherwise a low limit would defer it until it bounced.
        """
        free_bytes = self._limit - self._counters.get_total("memory")
        return free_bytes >= MESSAGE_COPY_COUNT * self._size or self._counters.get_total("large_messages") <= 1

    def _record_size(self, size: int) -> None:
        self._counters.add("memory", amount=MESSAGE_COPY_COUNT * (size - self._size))
        if large_count_delta := (size > MAX_SMALL_MESSAGE_SIZE) - (self._size > MAX_SMALL_MESSAGE_SIZE):
            self._counters.add("large_messages", amount=large_count_delta)
        self._size = size
