"""A worker process: one event loop that serves all mail listeners, until the parent signals it to stop or exits."""

import asyncio
import gc
import signal
import sys
import time
from functools import partial

import uvloop

from mailfilter.engine import Filter
from mailfilter.server.crashes import CrashMarkers
from mailfilter.server.process.heap import trim_heap
from mailfilter.server.process.listeners import BACKLOG, Listener
from mailfilter.server.protocols.milter import MilterSession
from mailfilter.server.protocols.smtp import LmtpProxy, SmtpProxy
from mailfilter.server.protocols.spamd import SpamdSession
from mailfilter.server.service import Service
from mailfilter.server.telemetry import log
from mailfilter.server.telemetry.counters import Counters

RETIRE_SIGNAL = signal.SIGUSR1
# Less than systemd's default stop timeout of 90 s.
DRAIN_SECONDS = 80.0
TICK_SECONDS = 0.1
TRIM_SECONDS = 2.0


def run_worker(
    engine: Filter, counters: Counters, crash_markers: CrashMarkers, listeners: list[Listener], parent_pipe_fd: int
) -> None:
    """Serve `listeners` until stopped. `parent_pipe_fd` is a pipe that reaches EOF when the parent exits."""
    # The event loop releases the GIL at each system call, and by default waits 5 ms for it while a thread scores.
    sys.setswitchinterval(0.0002)
    gc.set_threshold(20_000)  # request handling creates few reference cycles
    loop = uvloop.new_event_loop()
    loop.run_until_complete(_Worker(engine, counters).serve(crash_markers, listeners, parent_pipe_fd))


class _Worker:
    def __init__(self, engine: Filter, counters: Counters) -> None:
        self._engine = engine
        self._counters = counters
        self._servers: list[asyncio.AbstractServer] = []
        self._stop_at = float("inf")

    async def serve(self, crash_markers: CrashMarkers, listeners: list[Listener], parent_pipe_fd: int) -> None:
        loop = asyncio.get_running_loop()
        service = Service(self._engine, self._counters, crash_markers)
        loop.set_exception_handler(partial(_handle_loop_exception, service))
        for listener in listeners:
            for socket in listener.sockets:
                factory = partial(_create_protocol, service, listener.role)
                self._servers.append(await loop.create_server(factory, sock=socket, backlog=BACKLOG))

        def on_parent_exit() -> None:
            loop.remove_reader(parent_pipe_fd)
            self._schedule_stop(0)

        loop.add_reader(parent_pipe_fd, on_parent_exit)
        loop.add_signal_handler(signal.SIGTERM, self._schedule_stop, 0)
        loop.add_signal_handler(signal.SIGINT, self._schedule_stop, 0)
        # After a reload, clients get idle_timeout to disconnect, because closing a milter connection would defer mail.
        loop.add_signal_handler(RETIRE_SIGNAL, self._schedule_stop, service.settings.idle_timeout)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGTERM, signal.SIGINT, RETIRE_SIGNAL))
        trimmed_at = time.monotonic()
        while True:
            service.next_hop.close_idle_clients()
            accepting = bool(self._servers)  # read before the sleep, in which the last connections are registered
            self._counters.record_heartbeat(accepting)
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            overdue_seconds = now - self._stop_at
            if not accepting and (not service.connections or overdue_seconds > DRAIN_SECONDS):
                break
            service.is_stopping = not accepting and overdue_seconds > 0
            for connection in service.connections:
                connection.check_timeouts(now)
            if now - trimmed_at > TRIM_SECONDS:
                trim_heap()
                trimmed_at = now
        service.next_hop.close_idle_clients(0)
        service.recorder.close()

    def _schedule_stop(self, delay: float) -> None:
        self._stop_at = min(self._stop_at, time.monotonic() + delay)
        while self._servers:
            self._servers.pop().close()
        self._counters.record_heartbeat(False)


def _create_protocol(service: Service, role: str) -> asyncio.Protocol:
    if role in ("smtp", "lmtp"):
        return SmtpProxy(service) if role == "smtp" else LmtpProxy(service)
    return MilterSession(service) if role == "milter" else SpamdSession(service, role)


def _handle_loop_exception(service: Service, _: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
    error = context.get("exception")
    if not isinstance(error, ConnectionError):
        text = log.describe_exception(error) if isinstance(error, BaseException) else str(context["message"])
        service.report_fault("internal", text)
