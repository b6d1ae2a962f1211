"""A psycopg connection with a client-side timeout on every wait. Raises psycopg's errors.

Neither libpq's timeouts nor the server's cover a suspended server, or a proxy that accepts data without forwarding it.
"""

import logging
import selectors
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict

from mailfilter.store.db.connection import Row

# Seconds allowed for connecting to one address, and for statements that a healthy server answers immediately.
SHORT_TIMEOUT = 5
# A backend that is suspended during a statement stays 'active' indefinitely, hence the 30-minute limit.
_IS_BACKEND_ACTIVE_SQL = """
    SELECT 1 FROM pg_stat_activity WHERE pid = $1 AND state = 'active'
    AND COALESCE(wait_event_type, '') NOT IN ('Client', 'Lock') AND query_start > now() - interval '30 minutes'
"""

# psycopg's warnings duplicate the errors that this module raises.
logging.getLogger("psycopg").setLevel(logging.ERROR)


class TimeoutConnection(psycopg.Connection[Row]):
    """A connection that closes when its socket is idle for `response_timeout` seconds while a response is pending.

    If `probe_url` is set, it first checks over a second connection whether the backend is still running the statement.
    """

    response_timeout: float = SHORT_TIMEOUT
    probe_url = ""
    _server_pid = 0

    def begin(self, isolation_level: str, statements: str) -> None:
        """Start a transaction and record the backend's PID. It is queried because a pooler reports a synthetic one."""
        cursor = self.execute(f"BEGIN ISOLATION LEVEL {isolation_level}; SELECT pg_backend_pid(); {statements}")
        cursor.nextset()
        [(self._server_pid,)] = cursor.fetchall()

    def wait[T](self, gen: PQGen[T], *args: Any, **options: Any) -> T:
        return super().wait(self._wrap_with_timeout(gen), *args, **options)

    def _wrap_with_timeout[T](self, exchange: PQGen[T]) -> PQGen[T]:
        try:
            wait_events = next(exchange)
            last_activity = time.monotonic()
            while True:
                ready_events = yield wait_events
                is_overdue = not ready_events and time.monotonic() - last_activity >= self.response_timeout
                # The response may have arrived during the probe.
                if is_overdue and not (self.probe_url and (self._is_backend_active() or self._has_pending_response())):
                    break
                wait_events = exchange.send(ready_events)
                if ready_events or is_overdue:
                    last_activity = time.monotonic()
        except StopIteration as stop:
            result: T = stop.value
            return result
        self.close()
        raise psycopg.OperationalError(f"no answer for {self.response_timeout:g} s")

    def _is_backend_active(self) -> bool:
        with suppress(psycopg.Error), connect(self.probe_url, min(self.response_timeout, SHORT_TIMEOUT)) as probe:
            probe.response_timeout = min(self.response_timeout, SHORT_TIMEOUT)
            return (
                probe.execute(_IS_BACKEND_ACTIVE_SQL, [self._server_pid or self.info.backend_pid]).fetchone()
                is not None
            )
        return False

    def _has_pending_response(self) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self, selectors.EVENT_READ)
            return bool(selector.select(0))


def connect(url: str, timeout: float) -> TimeoutConnection:
    """Connect to `url` within `timeout` seconds.

    The attempt runs in a thread, because DNS lookups have no timeout and `url` may list several servers.
    """
    parameters: dict[str, Any] = {"connect_timeout": SHORT_TIMEOUT, "fallback_application_name": "mailfilter"}
    parameters |= conninfo_to_dict(url) | {"client_encoding": "UTF8"}
    future: Future[TimeoutConnection] = Future()

    def try_connect() -> None:
        try:
            future.set_result(
                TimeoutConnection.connect(
                    autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **parameters
                )
            )
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=try_connect, daemon=True)
    thread.start()
    thread.join(timeout)
    if future.done():
        return future.result()
    future.add_done_callback(lambda completed: None if completed.exception() else completed.result().close())
    raise psycopg.OperationalError(f"no answer for {timeout:g} s")
