"""Writes records that must not delay mail, such as the history, in batches from a background thread. Never raises.

While the database is unavailable, items stay queued and are retried. Beyond MAX_PENDING_BYTES, new items are dropped.
"""

import threading
from collections import deque
from collections.abc import Callable

from mailfilter.errors import MailfilterError, TemporaryError
from mailfilter.server.telemetry import log

MAX_PENDING_BYTES = 8 << 20
FLUSH_SECONDS = 0.7
RETRY_SECONDS = 5.0


class BackgroundWriter[Item]:
    """Passes batches of items to `write`. Each new error, and the recovery from it, is logged once under `name`."""

    def __init__(self, name: str, write: Callable[[list[Item]], object]) -> None:
        self._name = name
        self._write = write
        self._pending_items: deque[tuple[Item, int]] = deque()
        # Each counter has a single writer thread, so no lock is needed.
        self._added_bytes = self._removed_bytes = 0
        self._last_error = ""
        self._close_event = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def add(self, item: Item, size: int) -> bool:
        """Queue `item`, whose approximate size in bytes is `size`. Return False if the queue is full."""
        if self._added_bytes - self._removed_bytes > MAX_PENDING_BYTES:
            return False
        self._pending_items.append((item, size))
        self._added_bytes += size
        if not self._thread.ident:
            self._thread.start()
        return True

    def close(self, timeout: float) -> None:
        """Flush the pending items, waiting at most `timeout` seconds."""
        self._close_event.set()
        if self._thread.ident:
            self._thread.join(timeout)

    def _run(self) -> None:
        while not self._close_event.wait(RETRY_SECONDS if self._last_error else FLUSH_SECONDS):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        if not (items := [item for item, _ in self._pending_items.copy()]):
            return
        error_message, should_dequeue = "", True
        try:
            self._write(items)
        except (MailfilterError, OSError) as error:
            error_message, should_dequeue = str(error), not isinstance(error, TemporaryError | OSError)
        except Exception as error:
            error_message = log.describe_exception(error)
        if should_dequeue:
            self._removed_bytes += sum(self._pending_items.popleft()[1] for _ in items)
        if error_message != self._last_error:
            log.write_line(
                f"cannot store {self._name}: {error_message}" if error_message else f"storing {self._name} has resumed"
            )
            self._last_error = error_message
