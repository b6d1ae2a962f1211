"""Sorts accounts, once or continuously: connects, locks, runs `SortRun`, and retries after a failure.

The tasks are for `sort_schedule.run_tasks`. They raise MailfilterError or OSError once they give up.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mailfilter.app.sort_run import SortCallbacks, SortOptions, SortRun, SortSummary
from mailfilter.app.sort_schedule import Task, compute_retry_delay
from mailfilter.engine import Filter
from mailfilter.errors import CredentialsError, DamagedError, MailfilterError, ServerRefusalError, TemporaryError
from mailfilter.sources.discovery import open_sortable_accounts
from mailfilter.sources.sortable import SortableAccount
from mailfilter.store.sort_state import lock_account, open_sort_state

# Only the inbox is watched, so the other folders are rescanned at this interval, in seconds.
RESCAN_INTERVAL = 300.0
# A single run gives up after this many consecutive throttled attempts that learn and classify nothing.
MAX_THROTTLED_ATTEMPT_COUNT = 4


def create_sorters(
    engine: Filter, paths: Sequence[str], options: SortOptions, callbacks: SortCallbacks
) -> list[Sorter]:
    """Return a Sorter for each distinct account. An invalid one raises before any is contacted."""
    accounts = open_sortable_accounts(paths, engine.settings, options.exclude)
    return [Sorter(engine, account, options, callbacks) for account in accounts]


class Sorter:
    def __init__(
        self, engine: Filter, account: SortableAccount, options: SortOptions, callbacks: SortCallbacks
    ) -> None:
        self._engine, self._account, self._options, self._callbacks = engine, account, options, callbacks
        self.account_name = account.name
        self._scan_full_inbox = options.since is not None or options.include_read
        # The counts since the last completed run, including those of failed attempts.
        self._summary = SortSummary()
        self._failure_count = 0

    def run_once(self) -> Task[SortSummary]:
        """Yield one summary. If the server throttles the run and suggests a delay, wait and resume."""
        if self._options.dry_run:
            yield self._run_dry()
            return
        with ExitStack() as stack:
            is_locked = False
            while True:
                try:
                    with self._account.connect():
                        if not is_locked:  # locking creates the home, which an unusable account must not do
                            stack.enter_context(lock_account(self._engine.settings, self._account.canonical_name))
                            is_locked = True
                        summary = self._run(self._engine)
                    break
                except ServerRefusalError as error:
                    if not error.suggested_delay or self._failure_count + 1 >= MAX_THROTTLED_ATTEMPT_COUNT:
                        raise
                    delay = self._record_failure(error)
                yield delay
        yield summary

    def watch(self) -> Task[SortSummary]:
        """Yield a summary whenever the inbox changes, until the server rejects the credentials.

        Before the first login, a configuration error such as an untrusted certificate ends it too.
        """
        has_logged_in = False
        with lock_account(self._engine.settings, self._account.canonical_name):
            while True:
                try:
                    with self._account.connect():
                        has_logged_in = True
                        while True:
                            self._engine.sync()
                            yield self._run(self._engine)
                            yield from self._account.iter_poll_delays(RESCAN_INTERVAL)
                            self._failure_count = 0
                except CredentialsError, DamagedError:
                    raise
                except MailfilterError as error:
                    if not (has_logged_in or isinstance(error, TemporaryError)):
                        raise
                    delay = self._record_failure(error)
                yield delay

    def _record_failure(self, error: MailfilterError) -> float:
        """Warn of `error`, and return the delay before the next attempt."""
        self._failure_count += 1
        delay = compute_retry_delay(error, self._failure_count)
        self._callbacks.warn(f"{error}; trying again in {delay:g} s")
        return delay

    def _run_dry(self) -> SortSummary:
        with self._account.connect(), ExitStack() as stack:
            if self._engine.get_model().metadata.is_trained:
                return self._run(self._engine, learn=False)
            # To show what a first run would move, train into a temporary home.
            from tempfile import TemporaryDirectory

            home = Path(stack.enter_context(TemporaryDirectory(prefix="mailfilter-")))
            return self._run(Filter(settings=replace(self._engine.settings, home=home, database="")))

    def _run(self, engine: Filter, *, learn: bool = True) -> SortSummary:
        account, options, summary = self._account, self._options, self._summary
        initial_count = summary.learned_count + summary.classified_count
        try:
            with open_sort_state(
                self._engine.settings, account.canonical_name, account.name, create=not options.dry_run
            ) as sort_state:
                SortRun(
                    engine,
                    account,
                    sort_state,
                    options,
                    self._callbacks,
                    summary,
                    learn=learn,
                    scan_full_inbox=self._scan_full_inbox,
                ).execute()
        finally:
            if summary.learned_count + summary.classified_count > initial_count:
                self._failure_count = 0
        self._scan_full_inbox, self._summary = False, SortSummary()
        return summary
