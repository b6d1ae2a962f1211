"""The model sync: a process that fits pending training examples and keeps the model file in sync with the ledger.

It also serves the metrics and prunes the history and the trash. It scores no mail, so it may block on the database.
Each new error, and the recovery from it, is logged once. The parent restarts this process whenever it exits.
"""

import errno
import os
import select
import shutil
import signal
import threading
import time

from mailfilter.config.settings import Settings
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.server.process.heap import trim_heap
from mailfilter.server.process.listeners import Listener
from mailfilter.server.telemetry import log
from mailfilter.server.telemetry.counters import Counters
from mailfilter.store.db.connection import OutOfSpaceError
from mailfilter.store.history import History
from mailfilter.store.quarantine.queries import Quarantine, QuarantineSummary
from mailfilter.store.quarantine.trash import Trash

SYNC_INTERVAL = 0.5
# The retry delay doubles after each failure, up to this limit.
MAX_BACKOFF_SECONDS = 4.0
# An attempt on a full disk may write most of a model before failing, so the retry waits this long or for freed space.
FULL_DISK_RETRY_SECONDS = 60.0
MIN_FREED_BYTES = 4 << 20
# With this much free space the failure had another cause, such as a quota, so freeing more does not trigger a retry.
FREE_SPACE_CAP_BYTES = 256 << 20
PRUNE_INTERVAL = 3600
SYNC_TIMEOUT = 5.0
# A sync that takes this long was a refit, whose memory is returned to the operating system only on exit.
REFIT_SECONDS = 3.0


class ModelSync:
    """`problem` and `quarantine_summary` hold the latest state, which the metrics server reads from another thread."""

    def __init__(self, engine: Filter, counters: Counters) -> None:
        self.engine = engine
        self.counters = counters
        self.problem = ""
        self.quarantine_summary: QuarantineSummary | None = None
        self._backoff_seconds = SYNC_INTERVAL
        self._retry_at = 0.0
        self._free_bytes_at_failure: int | None = None

    def run(self, listeners: list[Listener], parent_pipe_fd: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGTERM, signal.SIGINT))
        threading.Thread(target=_exit_with_parent, args=(parent_pipe_fd,), daemon=True).start()
        threading.Thread(target=_prune_stores, args=(self.engine.settings,), daemon=True).start()
        for listener in listeners:
            from mailfilter.server.telemetry.metrics import serve_metrics

            serve_metrics(listener, self.engine.settings, self.counters, self)
        while True:
            started_at = time.monotonic()
            changed = self.sync_if_due(started_at)
            self.counters.add("synced")
            if changed and time.monotonic() - started_at > REFIT_SECONDS:
                return
            if changed:
                trim_heap()
            if listeners:
                self._measure_quarantine()
            time.sleep(SYNC_INTERVAL)

    def sync_if_due(self, now: float) -> bool:
        """Sync the model, unless the backoff after a failure is still running at `now`. Return whether it changed."""
        has_freed_space = (
            self._free_bytes_at_failure is not None
            and self._get_free_bytes() > self._free_bytes_at_failure + MIN_FREED_BYTES
        )
        if now < self._retry_at and not has_freed_space:
            return False
        changed, problem, self._free_bytes_at_failure = False, "", None
        try:
            changed = self.engine.sync(SYNC_TIMEOUT, durable=False)
        except (MailfilterError, OSError) as error:
            problem = f"{error}; mail is still scored, with this host's current model"
            self._free_bytes_at_failure = self._get_free_bytes() if _is_disk_full_error(error) else None
        except Exception as error:
            problem = log.describe_exception(error)
        self._backoff_seconds = min(2 * self._backoff_seconds, MAX_BACKOFF_SECONDS) if problem else SYNC_INTERVAL
        self._retry_at = (
            now + (self._backoff_seconds if self._free_bytes_at_failure is None else FULL_DISK_RETRY_SECONDS)
            if problem
            else 0.0
        )
        state = self.engine.model_state()
        problem = problem or state.problem
        if problem != self.problem:
            log.write_line(problem or "the model is in sync with the ledger again")
            self.problem = problem
        elif changed:
            log.write_line(f"the model is now at {state.ham} ham and {state.spam} spam")
        return changed

    def _get_free_bytes(self) -> int:
        try:
            return min(shutil.disk_usage(self.engine.settings.home).free, FREE_SPACE_CAP_BYTES)
        except OSError:
            return 0

    def _measure_quarantine(self) -> None:
        try:
            self.quarantine_summary = Quarantine(self.engine.settings, timeout=1).get_summary()
        except MailfilterError, OSError:
            self.quarantine_summary = None


def _is_disk_full_error(error: BaseException | None) -> bool:
    """Return whether `error`, or an exception in its `__context__` chain, reports a lack of disk space."""
    if error is None:
        return False
    has_disk_full_errno = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return has_disk_full_errno or isinstance(error, OutOfSpaceError) or _is_disk_full_error(error.__context__)


def _prune_stores(settings: Settings) -> None:
    while True:
        try:
            History(settings).prune()
        except (MailfilterError, OSError) as error:
            log.write_line(f"cannot delete old history: {error}")
        try:
            Trash(settings).purge()
        except (MailfilterError, OSError) as error:
            log.write_line(f"cannot purge the trash: {error}")
        time.sleep(PRUNE_INTERVAL)


def _exit_with_parent(parent_pipe_fd: int) -> None:
    select.select([parent_pipe_fd], [], [])
    os._exit(0)
