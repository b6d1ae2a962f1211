"""Scans an account's folders for `sort`, newest mail first, in steps that can each be trained on and saved.

The folders take turns, so that the first step has both ham and spam. A folder is marked complete only when all its
changes were read, and until then each run resumes it. Nothing is written here. An error of the account ends the step,
and is stored in `error`, so that what was read before it can be saved.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched
from typing import NamedTuple

from mailfilter.errors import MailfilterError
from mailfilter.sources.entry import Batch, Entry, UnreadableSourceError, group_entries
from mailfilter.sources.reading import read_entry
from mailfilter.sources.sortable import SortableAccount
from mailfilter.store.sort_state import SeenCopy, SortState
from mailfilter.training.ingest.account_changes import AccountChanges, build_unfetched_copy, split_entries_by_label
from mailfilter.training.ingest.reader import UNLABELED_ROLES
from mailfilter.training.ingest.tasks import WarningCallback

# A run learns from at most this many of a folder's newest messages.
MAX_MESSAGES_PER_FOLDER = 5000
# A step ends once it has downloaded MAX_STEP_BYTES, or read MIN_STEP_MESSAGE_COUNT messages more than all earlier
# steps together. Steps grow because each one may refit the model.
MIN_STEP_MESSAGE_COUNT, MAX_STEP_BYTES = 1000, 8 << 20
# Messages that training fetches itself are yielded in groups of this size, which bounds how far a step overruns.
_UNFETCHED_GROUP_SIZE = 32

# The stored states of an incomplete folder: never scanned to its end; interrupted; to be compared with the ledger.
_INITIAL, _INTERRUPTED, _RELEARN = "initial", "interrupted", "relearn"
# The stored state of the inbox or Junk when complete. Any other folder has its change token.
_LISTED = "listed"


class DownloadLimits(NamedTuple):
    """The value of `downloaded_bytes` at which a run stops fetching mail to learn, and new mail to classify."""

    training: int
    classification: int


class _Work(NamedTuple):
    """Batches to train on, and the copies to save once training has read them."""

    batches: list[Batch]
    copies: dict[int, SeenCopy]


class AccountScan:
    """One run's scan, which populates `changes`. With `scan_full_inbox`, all of the inbox is searched for new mail.

    `folder_states` are the states to save. `read_count` counts the messages read so far. `has_deferred_mail` is true
    if `limits` left mail for a later run.
    """

    def __init__(
        self,
        account: SortableAccount,
        sort_state: SortState,
        changes: AccountChanges,
        limits: DownloadLimits,
        warn: WarningCallback,
        *,
        scan_full_inbox: bool,
    ) -> None:
        self._account, self._sort_state, self._changes = account, sort_state, changes
        self._limits, self._warn, self._scan_full_inbox = limits, warn, scan_full_inbox
        self.folder_states = sort_state.get_folder_states()
        self.error: MailfilterError | None = None
        self.read_count = 0
        self.has_deferred_mail = False
        # The state that each started folder gets on completion, by origin. Skipping a message lowers it.
        self._final_states: dict[str, str] = {}
        self._skipped_location_hashes: set[int] = set()
        self._inbox, *others = account.list_folders()
        folders = [*(folder for folder in others if folder.spam), self._inbox]
        folders += [folder for folder in others if folder.spam is False or folder.role in UNLABELED_ROLES]
        # Junk is first, because its contents determine how a copy in another folder is interpreted. Folders with a
        # guessed label wait for the others, whose model then tests the guess.
        self._scans: deque[Iterator[_Work]] = deque()
        self._guessed_scans: deque[Iterator[_Work]] = deque()
        for folder in folders:
            is_guessed = folder.is_role_inferred and folder.spam is False and folder is not self._inbox
            (self._guessed_scans if is_guessed else self._scans).append(self._scan_folder(folder))

    @property
    def is_finished(self) -> bool:
        return not (self._scans or self._guessed_scans)

    def request_relearning(self) -> None:
        """Make the next scan of each folder also yield its known messages, so that training finds those it lacks."""
        self.folder_states = dict.fromkeys(self.folder_states, _RELEARN)
        self._final_states = dict.fromkeys(self._final_states, _RELEARN)

    def mark_inbox_complete(self) -> None:
        """Mark the inbox as scanned, once its new mail is classified."""
        self.folder_states[self._inbox.origin] = self._final_states[self._inbox.origin]

    def iter_step_batches(self) -> Iterator[Batch]:
        """Yield the next messages that are new to their folder or have new flags, each with its `verdict`."""
        max_read_count = 2 * self.read_count + MIN_STEP_MESSAGE_COUNT
        max_bytes = self._account.downloaded_bytes + MAX_STEP_BYTES
        while not (self.is_finished or self.error):
            scans = self._scans or self._guessed_scans
            try:
                work = next(scans[0], None)
            except MailfilterError as error:
                self.error = error
                return
            if work is None:
                scans.popleft()
                continue
            scans.rotate(-1)
            yield from work.batches
            for location_hash, copy in work.copies.items():
                if not self.error and location_hash not in self._skipped_location_hashes:
                    self._changes.record_copy(location_hash, copy)
            if self.read_count >= max_read_count or self._account.downloaded_bytes >= max_bytes:
                return

    def iter_new_mail(self, entries: list[Entry]) -> Iterator[list[Entry]]:
        """Yield the inbox's `entries` in groups, with the content to classify."""
        for group in group_entries(entries):
            yield from self._iter_contents(self._inbox, self._account.fetch, group, self._limits.classification)

    def _scan_folder(self, folder: Batch) -> Iterator[_Work]:
        origin, is_inbox = folder.origin, folder is self._inbox
        token = _LISTED if is_inbox or folder.spam else self._account.get_change_token(folder)
        state = self.folder_states.get(origin, _INITIAL)
        if token != _LISTED and token == state:
            return
        if token != _LISTED and self._account.downloaded_bytes >= self._limits.training:
            self.has_deferred_mail = True
            return
        if (batches := self._account.open_folder(folder)) is None:
            return
        self._final_states[origin] = token
        self.folder_states[origin] = state if state in (_INITIAL, _RELEARN) else _INTERRUPTED
        yield from self._scan_batches(batches, state, is_inbox=is_inbox)
        if not is_inbox:
            self.folder_states[origin] = self._final_states[origin]

    def _scan_batches(self, batches: Iterator[Batch], state: str, *, is_inbox: bool) -> Iterator[_Work]:
        """Scan up to MAX_MESSAGES_PER_FOLDER or, in a folder that was complete, until a batch has no changes."""
        changes = self._changes
        is_full_scan = is_inbox and (self._scan_full_inbox or state == _INITIAL or bool(changes.pending_moves))
        was_complete = state not in (_INITIAL, _INTERRUPTED, _RELEARN)
        scanned_count, has_read_mail = 0, False
        for batch in batches:
            has_read_mail = has_read_mail or not all(entry.unread for entry in batch.entries)
            entries = [entry for entry in batch.entries if entry.location_hash not in changes.listed_location_hashes]
            changes.listed_location_hashes.update(entry.location_hash for entry in entries if entry.location_hash)
            if scanned_count >= MAX_MESSAGES_PER_FOLDER:
                entries = list(filter(changes.can_move, entries))
            scanned_count += len(batch.entries) + batch.omitted_count
            folder = batch._replace(entries=[], has_read_mail=has_read_mail)
            new_entries, stale_copies = changes.compare_with_state(
                folder, entries, is_inbox=is_inbox, relearn=state == _RELEARN
            )
            yield from self._read_new_entries(folder, new_entries, is_inbox)
            yield from self._iter_unfetched_work(folder, stale_copies)
            is_unchanged = (batch.entries or batch.omitted_count) and not (new_entries or stale_copies)
            if not is_full_scan and (scanned_count >= MAX_MESSAGES_PER_FOLDER or (was_complete and is_unchanged)):
                return

    def _read_new_entries(self, folder: Batch, entries: list[Entry], is_inbox: bool) -> Iterator[_Work]:
        changes = self._changes
        if folder.spam is None:  # training fetches what it needs from Trash, Sent and similar folders
            yield from self._iter_unfetched_work(folder, [(entry, build_unfetched_copy(entry)) for entry in entries])
            return
        new_mail, old_mail = list[Entry](), list[Entry]()
        for entry in entries:
            (new_mail if is_inbox and changes.can_move(entry) else old_mail).append(entry)
        for groups in (
            self.iter_new_mail(new_mail),
            self._iter_contents(folder, folder.fetch, old_mail, self._limits.training),
        ):
            for group in groups:
                self.read_count += len(group)
                pairs = changes.record_new_entries(folder, group, is_inbox=is_inbox)
                yield _Work(self._build_batches(folder, pairs), {})

    def _iter_unfetched_work(self, folder: Batch, pairs: list[tuple[Entry, SeenCopy]]) -> Iterator[_Work]:
        for group in batched(pairs, _UNFETCHED_GROUP_SIZE, strict=False):
            yield _Work(self._build_batches(folder, group), {entry.location_hash: copy for entry, copy in group})

    def _build_batches(self, folder: Batch, pairs: Iterable[tuple[Entry, SeenCopy]]) -> list[Batch]:
        return split_entries_by_label(folder._replace(fetch=partial(self._fetch_for_training, folder)), pairs)

    def _fetch_for_training(self, folder: Batch, entries: list[Entry]) -> Iterator[list[Entry]]:
        """Never raises an error of the account, since training would then discard messages that it has been given."""
        try:
            if loaded_entries := [entry for entry in entries if entry.raw is not None]:
                yield loaded_entries
            unloaded_entries = [entry for entry in entries if entry.raw is None and not self.error]
            for group in self._iter_contents(folder, folder.fetch, unloaded_entries, self._limits.training):
                self.read_count += len(group)
                yield [entry._replace(raw=self._account.truncate_for_training(entry.raw or b"")) for entry in group]
        except MailfilterError as error:
            self.error = error

    def _iter_contents(
        self, folder: Batch, fetch: Callable[[list[Entry]], Iterable[list[Entry]]], entries: list[Entry], limit: int
    ) -> Iterator[list[Entry]]:
        """Yield `entries` with their content. Skip the unreadable ones, and stop once `limit` bytes are downloaded."""
        remaining = {entry.location_hash for entry in entries}
        groups = iter(fetch(entries) if entries else ())
        is_in_memory = all(entry.raw for entry in entries)
        while remaining and (is_in_memory or self._account.downloaded_bytes < limit) and (group := next(groups, None)):
            remaining.difference_update(entry.location_hash for entry in group)
            yield from group_entries(self._load_contents(folder, group))
        if remaining:
            self.has_deferred_mail = True
            self._skip_messages(folder, remaining)

    def _load_contents(self, folder: Batch, entries: list[Entry]) -> Iterator[Entry]:
        for entry in entries:
            try:
                yield entry._replace(raw=read_entry(entry))
            except UnreadableSourceError as error:
                self._warn(f"{error}; skipped")
                self._skip_messages(folder, {entry.location_hash})

    def _skip_messages(self, folder: Batch, location_hashes: set[int]) -> None:
        """Leave `folder` incomplete, so that the next run tries these messages again."""
        self._skipped_location_hashes |= location_hashes
        is_relearning = self.folder_states[folder.origin] == _RELEARN
        self._final_states[folder.origin] = _RELEARN if is_relearning else _INTERRUPTED
