"""Counters that the daemon's processes share, in memory that is mapped before they fork.

Each process writes only its own row, so no locks are needed. A new worker reuses a free row and continues its counts.
"""

import mmap
import time
from bisect import bisect_left

PROTOCOLS = ("smtp", "lmtp", "milter", "spamd", "filter")
VERDICTS = ("ham", "unsure", "spam")
OUTCOMES = ("tag", "quarantine", "redirect", "reject", "deferred", "refused")
FAULT_KINDS = (
    "scoring",
    "next_hop",
    "quarantine",
    "quarantine_full",
    "teaching",
    "history",
    "limit",
    "internal",
    "worker",
)
TRAINING_ACTIONS = ("ham", "spam", "forget")
LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0, float("inf"))
ROW_COUNT = 1024  # for the workers of several configurations at once; row 0 is the parent's

type CounterKey = tuple[str | float, ...]
# Gauges describe a worker's current state, so they are reset when it exits.
_GAUGE_KEYS: list[CounterKey] = [("connections",), ("heartbeat",), ("memory",), ("large_messages",)]
_COUNTER_KEYS: list[CounterKey] = [
    *_GAUGE_KEYS,
    ("rows",),
    ("synced",),
    ("seconds",),
    ("outgoing",),
    *(("messages", protocol, verdict) for protocol in PROTOCOLS for verdict in VERDICTS),
    *(("outcomes", outcome) for outcome in OUTCOMES),
    *(("faults", kind) for kind in FAULT_KINDS),
    *(("taught", action) for action in TRAINING_ACTIONS),
    *(("bucket", bound) for bound in LATENCY_BUCKETS),
]
_COLUMN_OFFSETS = {key: index * ROW_COUNT for index, key in enumerate(_COUNTER_KEYS)}


class Counters:
    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, 8 * ROW_COUNT * len(_COUNTER_KEYS))).cast("d")
        self.row = 0
        self.reset_row(0)

    def add(self, *key: str | float, amount: float = 1) -> None:
        self._cells[_COLUMN_OFFSETS[key] + self.row] += amount

    def get_total(self, *key: str | float) -> float:
        return sum(self._get_column(key))

    def record_latency(self, seconds: float) -> None:
        self.add("seconds", amount=seconds)
        self.add("bucket", LATENCY_BUCKETS[bisect_left(LATENCY_BUCKETS, seconds)])

    def record_heartbeat(self, accepting: bool) -> None:
        self._cells[_COLUMN_OFFSETS["heartbeat",] + self.row] = time.monotonic() if accepting else 0.0

    def is_accepting(self, row: int) -> bool:
        return self._cells[_COLUMN_OFFSETS["heartbeat",] + row] > 0

    def get_heartbeat_age(self, row: int) -> float:
        """Return the seconds since the last heartbeat in `row`, or 0 if its worker is not accepting connections."""
        heartbeat = self._cells[_COLUMN_OFFSETS["heartbeat",] + row]
        return time.monotonic() - heartbeat if heartbeat else 0.0

    def count_live_workers(self, max_age: float) -> int:
        return sum(0 < heartbeat > time.monotonic() - max_age for heartbeat in self._get_column(("heartbeat",)))

    def reset_row(self, row: int) -> None:
        """Zero the gauges of `row`. The parent calls this before it forks a child and after it reaps one."""
        for key in _GAUGE_KEYS:
            self._cells[_COLUMN_OFFSETS[key] + row] = 0.0
        self._cells[_COLUMN_OFFSETS["rows",]] = max(self._cells[_COLUMN_OFFSETS["rows",]], row + 1.0)

    def _get_column(self, key: CounterKey) -> memoryview[float]:
        return self._cells[_COLUMN_OFFSETS[key] : _COLUMN_OFFSETS[key] + int(self._cells[_COLUMN_OFFSETS["rows",]])]
