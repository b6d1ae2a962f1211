"""Enforces `outbound_limit` in a worker. Never raises: if the counter fails or times out, the message passes.

Recipients are reserved before delivery, so that concurrent messages cannot exceed the limit together, and released if
they are not accepted, so that a retry counts once.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from mailfilter.store.outbound_usage import release_recipients, reserve_recipients

COUNTER_TIMEOUT = 5.0


@dataclass
class Reservation:
    """The recipients that are counted for one message, over all its copies. `reserved_at` is a Unix time."""

    login: str
    recipient_count: int
    reserved_at: float


class OutboundLimiter:
    """`report_fault(text)` is called on the event loop for each failure to reserve."""

    def __init__(self, home: Path, report_fault: Callable[[str], None]) -> None:
        self._home = home
        self._report_fault = report_fault
        # One thread, so that a release precedes the reservation for the retry.
        self._executor = ThreadPoolExecutor(1)

    async def reserve(self, login: str, recipient_count: int, limit: int) -> Reservation | None:
        """Return None if the message must be deferred."""
        now = time.time()
        try:
            async with asyncio.timeout(COUNTER_TIMEOUT):
                is_reserved = await asyncio.get_running_loop().run_in_executor(
                    self._executor, reserve_recipients, self._home, login, recipient_count, limit, now
                )
        except OSError as error:
            self._report_fault(f"outbound_limit was not applied to {login}: {str(error) or 'the counter timed out'}")
            return Reservation(login, 0, now)
        return Reservation(login, recipient_count, now) if is_reserved else None

    def release(self, reservation: Reservation, recipient_count: int) -> None:
        """Release up to `recipient_count` recipients in the background. After a failure they expire with the window."""
        if recipient_count := min(recipient_count, reservation.recipient_count):
            reservation.recipient_count -= recipient_count
            self._executor.submit(
                release_recipients, self._home, reservation.login, recipient_count, reservation.reserved_at, time.time()
            )
