"""The daemon's parent process: opens the sockets, loads the engine, and forks and supervises the children.

The children are the workers, the model sync and, if configured, the web server. The parent handles no mail. A child
that exits or hangs is replaced. SIGTERM lets open transactions finish. SIGHUP starts new children with the new
settings and retires the old ones, unless the new settings are invalid. A startup failure raises MailfilterError.
"""

import contextlib
import gc
import math
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from functools import partial

from mailfilter.concurrency.pool import count_cpus
from mailfilter.config.settings import Settings
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.server.crashes import CrashMarkers
from mailfilter.server.process.heap import limit_heap, trim_heap
from mailfilter.server.process.listeners import Listener, open_listeners
from mailfilter.server.process.model_sync import ModelSync
from mailfilter.server.process.validation import validate_daemon_settings
from mailfilter.server.process.worker import DRAIN_SECONDS, RETIRE_SIGNAL, run_worker
from mailfilter.server.telemetry import log
from mailfilter.server.telemetry.counters import ROW_COUNT, Counters
from mailfilter.store.daemon_lock import lock_home

MAX_DEFAULT_WORKER_COUNT = 4
FIRST_SYNC_TIMEOUT = 2.0
# A worker with no heartbeat for this long is assumed to be stuck on a message.
HUNG_WORKER_TIMEOUT = 60
# Minimum interval between starts of the web process, which is expensive to start.
WEB_RESTART_SECONDS = 3
WEB_STOP_SECONDS = 5
_HANDLED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGALRM, RETIRE_SIGNAL)


class Daemon:
    """`serve_web(settings, sockets, parent_pipe_fd)` runs in a child until SIGTERM, or EOF on `parent_pipe_fd`."""

    def __init__(
        self, load_settings: Callable[[], Settings], serve_web: Callable[[Settings, list[socket.socket], int], None]
    ) -> None:
        self._serve_web = serve_web
        self._crash_markers = CrashMarkers()
        self._load_settings = load_settings
        self._counters = Counters()
        self._listeners: list[Listener] = []
        self._engine: Filter
        self._tokenizer_config: object = None
        self._lock_fd = -1
        self._parent_pipe_read_fd, self._parent_pipe_write_fd = os.pipe()
        self._counter_rows: dict[int, int] = {}  # by PID, for all children including retired ones
        self._worker_pids: set[int] = set()
        self._model_sync_pid = self._web_pid = 0
        self._web_started_at = -math.inf
        self._web_deadlines: dict[int, float] = {}  # by PID, for web processes that were sent SIGTERM

    def run(self) -> None:
        # The parent takes signals with sigwait. A new child keeps them blocked until it has installed its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANDLED_SIGNALS)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        limit_heap()
        settings = self._load_settings()
        self._lock_fd = lock_home(settings.home)
        try:
            self._apply_settings(settings)
            self._start_model_sync()
            # Let a slightly stale model catch up first. If the sync takes longer, mail is served in the meantime.
            _wait_until(lambda: self._counters.get_total("synced") > 0, FIRST_SYNC_TIMEOUT)
            self._start_missing_children()
            self._report_ready("ready")
            signal.alarm(1)
            while (signal_number := signal.sigwait(_HANDLED_SIGNALS)) not in (signal.SIGTERM, signal.SIGINT):
                if signal_number == signal.SIGHUP:
                    self._reload()
                elif signal_number == signal.SIGALRM:
                    signal.alarm(1)
                    self._check_model_change()
                    self._kill_hung_children()
                if self._reap_children():
                    time.sleep(0.1)  # avoids a tight fork loop if a child always crashes
                self._start_missing_children()
        finally:
            self._stop()

    def _apply_settings(self, settings: Settings) -> None:
        """Apply `settings` atomically: on an exception, the previous settings stay in effect."""
        warnings = validate_daemon_settings(settings)
        engine = Filter(settings=settings)
        engine.warm_up()
        # Each client needs two file descriptors: its own connection and the one to the next hop.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        required_limit = 2 * settings.max_connections + 1024
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (required_limit if hard_limit < 0 else min(required_limit, hard_limit), hard_limit)
        )
        listeners = open_listeners(settings, self._listeners)
        for listener in set(self._listeners) - set(listeners):
            listener.close()
        self._engine, self._listeners = engine, listeners
        for warning in warnings:
            log.write_line(warning)
        self._prepare_fork()

    def _prepare_fork(self) -> None:
        self._tokenizer_config = self._engine.get_model().tokenizer_config
        # Otherwise the garbage collector would write to shared pages in each child, and trigger copy-on-write.
        gc.collect()
        gc.freeze()
        trim_heap()

    def _check_model_change(self) -> None:
        """Release a replaced model file. If the tokenizer changed, fork new workers that share its dictionary."""
        with contextlib.suppress(MailfilterError):  # the model sync reports these
            if (
                self._engine.model_state().revision
                and self._engine.get_model().tokenizer_config != self._tokenizer_config
            ):
                self._engine.warm_up()
                self._prepare_fork()
                self._replace_children()

    def _reload(self) -> None:
        try:
            self._apply_settings(self._load_settings())
        except Exception as error:
            cause = str(error) if isinstance(error, MailfilterError | OSError) else log.describe_exception(error)
            log.write_line(f"not reloaded, so the previous settings stay in effect: {cause}")
            return
        self._replace_children()
        self._report_ready("reloaded")

    def _replace_children(self) -> None:
        retired_pids = self._worker_pids
        for pid in retired_pids:
            os.kill(pid, RETIRE_SIGNAL)
        if self._model_sync_pid:
            os.kill(self._model_sync_pid, signal.SIGTERM)
        self._stop_web()
        self._worker_pids, self._model_sync_pid = set(), 0
        self._start_missing_children()
        _wait_until(lambda: not any(self._counters.is_accepting(self._counter_rows[pid]) for pid in retired_pids), 1)

    def _start_missing_children(self) -> None:
        listeners = [listener for listener in self._listeners if listener.role not in ("metrics", "web")]
        target = partial(
            run_worker, self._engine, self._counters, self._crash_markers, listeners, self._parent_pipe_read_fd
        )
        try:
            worker_count = self._engine.settings.workers or min(count_cpus(), MAX_DEFAULT_WORKER_COUNT)
            while len(self._worker_pids) < worker_count:
                self._worker_pids.add(self._fork_child(listeners, target))
            if not self._model_sync_pid:
                self._start_model_sync()
            if not self._web_pid and time.monotonic() > self._web_started_at + WEB_RESTART_SECONDS:
                self._start_web()
        except OSError as error:
            log.write_line(f"cannot start a process, and will try again: {error}")

    def _start_model_sync(self) -> None:
        listeners = [listener for listener in self._listeners if listener.role == "metrics"]
        self._model_sync_pid = self._fork_child(
            listeners, lambda: ModelSync(self._engine, self._counters).run(listeners, self._parent_pipe_read_fd)
        )

    def _start_web(self) -> None:
        def run_web_process() -> None:
            os.nice(5)  # lower priority than the workers
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGTERM, signal.SIGINT))
            self._serve_web(self._engine.settings, listeners[0].sockets, self._parent_pipe_read_fd)

        if listeners := [listener for listener in self._listeners if listener.role == "web"]:
            from mailfilter.app.link import record_url

            record_url(self._engine.settings)  # in the parent, so that `mailfilter link` works once `ready` is logged
            self._web_pid, self._web_started_at = self._fork_child(listeners, run_web_process), time.monotonic()

    def _stop_web(self) -> None:
        if self._web_pid:
            os.kill(self._web_pid, signal.SIGTERM)
            self._web_deadlines[self._web_pid] = time.monotonic() + WEB_STOP_SECONDS
        self._web_pid, self._web_started_at = 0, -math.inf

    def _kill_hung_children(self) -> None:
        for pid, row in self._counter_rows.items():
            if self._counters.get_heartbeat_age(row) > HUNG_WORKER_TIMEOUT:
                log.write_line(f"worker {pid} has sent no heartbeat for {HUNG_WORKER_TIMEOUT} seconds")
                os.kill(pid, signal.SIGKILL)
            elif time.monotonic() > self._web_deadlines.get(pid, math.inf):
                os.kill(pid, signal.SIGKILL)

    def _fork_child(self, listeners: list[Listener], target: Callable[[], None]) -> int:
        row = min(set(range(1, ROW_COUNT)) - set(self._counter_rows.values()), default=0)
        if not row:
            raise OSError("too many retired workers still have clients")
        self._counters.reset_row(row)
        if pid := os.fork():
            self._counter_rows[pid] = row
            return pid
        try:
            self._counters.row = row
            os.close(self._lock_fd)
            os.close(self._parent_pipe_write_fd)
            for listener in set(self._listeners) - set(listeners):
                for listening_socket in listener.sockets:
                    listening_socket.close()
            target()
            os._exit(0)  # does not join threads, which may be blocked on the database
        except BaseException as error:
            log.write_line(str(error) if isinstance(error, MailfilterError) else log.describe_exception(error))
        finally:
            os._exit(1)

    def _reap_children(self) -> bool:
        """Reap the children that have exited. Return True if any exit was unexpected."""
        has_unexpected_exit = False
        for pid in list(self._counter_rows):
            reaped_pid, status = os.waitpid(pid, os.WNOHANG)
            if not reaped_pid:
                continue
            self._counters.reset_row(self._counter_rows.pop(pid))
            self._web_deadlines.pop(pid, None)
            name = "worker" if pid in self._worker_pids else ""
            self._worker_pids.discard(pid)
            if pid == self._model_sync_pid:
                self._model_sync_pid, name = 0, "model sync" if status else ""  # it exits by itself after a refit
            elif pid == self._web_pid:
                self._web_pid, name = 0, "web process"
            if name:
                code = os.waitstatus_to_exitcode(status)
                exit_description = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                log.write_line(f"{name} {pid} {exit_description}; starting another")
                self._counters.add("faults", "worker")
                has_unexpected_exit = True
        return has_unexpected_exit

    def _stop(self) -> None:
        for listener in self._listeners:
            listener.close()
        if not self._counter_rows:
            return
        _notify_systemd("STOPPING=1")
        log.write_line("stopping once the transactions in progress have finished")
        self._stop_web()
        self._worker_pids, self._model_sync_pid = set(), 0
        for pid in self._counter_rows.keys() - self._web_deadlines.keys():
            os.kill(pid, signal.SIGTERM)

        def has_stopped_all_children() -> bool:
            self._kill_hung_children()
            self._reap_children()
            return not self._counter_rows

        _wait_until(has_stopped_all_children, DRAIN_SECONDS + 2)
        for pid in self._counter_rows:
            os.kill(pid, signal.SIGKILL)

    def _report_ready(self, event: str) -> None:
        settings = self._engine.settings
        addresses = {listener.role: str(listener.address) for listener in self._listeners}
        if "smtp" in addresses or "lmtp" in addresses:
            addresses["relay"] = str(settings.relay)
        address_fields = " ".join(f"{role}={address}" for role, address in addresses.items())
        log.write_line(f"{event}: {address_fields} spam_action={settings.spam_action} workers={len(self._worker_pids)}")
        state = self._engine.model_state()
        if not (state.problem or (state.ham and state.spam)):
            log.write_line("mail passes as unsure until both ham and spam are learned; see `mailfilter status`")
        _notify_systemd("READY=1")


def _wait_until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def _notify_systemd(state: str) -> None:
    """Send `state` to systemd as sd_notify(3) does, if NOTIFY_SOCKET is set."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(state.encode(), "\0" + address[1:] if address.startswith("@") else address)
