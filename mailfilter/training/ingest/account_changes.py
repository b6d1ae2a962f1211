"""Interprets the changes in an account since the last `sort`, and distinguishes the owner's moves from a filter's.

`sort` never modifies a message, so it relies on each message's last known folder. A message in Junk that was in another
folder was moved by the owner. One that first appears in Junk was filed by the provider. One that has left Junk is a
corrected false positive. Database errors propagate.
"""

from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256

from mailfilter.message.headers.parsing import get_field_values
from mailfilter.message.parsing import MessageParser
from mailfilter.sources.entry import Batch, Entry, FolderRole
from mailfilter.sources.sortable import SortableAccount
from mailfilter.store.sort_state import AccountCounters, Placement, SeenCopy, SortState

# Unclassified messages are kept in memory up to this total size. The rest are fetched again.
_MAX_BUFFERED_BYTES = 64 << 20
NO_VERDICT = "none"
# "rule" is stored instead of "spam" if `sort` moved the message because of a rule, so that it is not learned.
_JUNK_VERDICTS = ("spam", "rule")

# The stored bits of `SeenCopy.flags` above the four system flags. Release 1.1.0 set none of them.
_JUNK_BIT, _NOT_JUNK_BIT, _KEYWORDS_RECORDED_BIT = 1 << 4, 1 << 5, 1 << 6
# $NotJunk was set on a message that was already in Junk, which no filter does.
_NOT_JUNK_BY_OWNER_BIT = 1 << 7
_ENTRY_BITS = _KEYWORDS_RECORDED_BIT - 1


class AccountChanges:
    """One run's view of an account's messages. `can_move` selects the inbox messages to classify."""

    def __init__(self, account: SortableAccount, sort_state: SortState, can_move: Callable[[Entry], bool]) -> None:
        self._account, self._sort_state, self.can_move = account, sort_state, can_move
        self.pending_moves = sort_state.get_pending_moves()
        self._buffered_bytes = 0
        # The state that is not saved yet.
        self.copies: dict[int, SeenCopy] = {}
        self.placements: dict[bytes, Placement] = {}
        self._unsaved_owner_moves: set[bytes] = set()
        # The placements from before this run. Two copies that one run finds are not evidence of a move.
        self._initial_placements: dict[bytes, Placement | None] = {}
        self._placed_keys: set[bytes] = set()
        # Scan results: location hashes, message keys, and the unclassified inbox messages by location hash.
        self.listed_location_hashes: set[int] = set()
        self._new_location_hashes: set[int] = set()
        self.junk_message_keys: set[bytes] = set()
        self.moved_by_owner: set[bytes] = set()
        self._classified_location_hashes: set[int] = set()
        self._moved_by_sort: dict[bytes, str] = {}  # the stored verdict by message key
        self.unclassified: dict[int, tuple[Entry, SeenCopy]] = {}

    def save(self, folder_states: Mapping[str, str], counters: AccountCounters) -> None:
        self._sort_state.save(
            folder_states,
            self.copies,
            self.placements,
            self._unsaved_owner_moves,
            self.listed_location_hashes,
            counters,
        )
        self.copies, self.placements, self._unsaved_owner_moves = {}, {}, set()

    def compare_with_state(
        self, folder: Batch, entries: list[Entry], *, is_inbox: bool, relearn: bool
    ) -> tuple[list[Entry], list[tuple[Entry, SeenCopy]]]:
        """Return the entries that are new to `folder`, and the known ones to train on: with new flags, or `relearn`."""
        known_copies = self._sort_state.get_copies([entry.location_hash for entry in entries])
        new_entries, stale_copies = [], []
        for entry in entries:
            if entry.error_message or not (previous := known_copies.get(entry.location_hash)):
                new_entries.append(entry)
                continue
            flags = _pack_flags(entry)
            if folder.spam and entry.junk_keyword is False and _is_not_junk_set_by_owner(previous.flags):
                flags |= _NOT_JUNK_BY_OWNER_BIT
            copy = previous._replace(flags=flags)
            self._track_copy(folder, entry, copy, is_inbox)
            if (flags ^ previous.flags) & _ENTRY_BITS or (relearn and not self._is_unlabeled(entry, copy, is_inbox)):
                stale_copies.append((entry, copy))
            elif copy != previous:
                self.copies[entry.location_hash] = copy
        return new_entries, stale_copies

    def record_new_entries(
        self, folder: Batch, entries: list[Entry], *, is_inbox: bool
    ) -> list[tuple[Entry, SeenCopy]]:
        """Record `entries`, which have their content, as new to `folder`. Return those to train on."""
        prefixes = [self._account.truncate_for_training(entry.raw or b"") for entry in entries]
        message_keys = list(map(self._select_message_key, entries, prefixes, strict=True))
        self._load_placements(message_keys)
        pairs = []
        for entry, prefix, message_key in zip(entries, prefixes, message_keys, strict=True):
            previous, flags = self._initial_placements[message_key], _pack_flags(entry)
            if folder.spam and entry.junk_keyword is False and previous and previous.verdict in _JUNK_VERDICTS:
                flags |= _NOT_JUNK_BY_OWNER_BIT
            if message_key in self._moved_by_sort:
                verdict = self._moved_by_sort[message_key] if folder.spam else NO_VERDICT
            else:
                record_placement = self._record_junk_placement if folder.spam else self._record_non_junk_placement
                verdict = record_placement(entry, message_key, previous)
            self.copies[entry.location_hash] = copy = SeenCopy(message_key, flags, verdict)
            self._new_location_hashes.add(entry.location_hash)
            self._track_copy(folder, entry, copy, is_inbox)
            if not self._is_unlabeled(entry, copy, is_inbox):
                pairs.append((entry._replace(raw=prefix), copy))
        return pairs

    def record_copy(self, location_hash: int, copy: SeenCopy) -> None:
        """Record `copy` once training has read it, unless the message was classified since it was listed."""
        if location_hash not in self._classified_location_hashes:
            self.copies[location_hash] = copy

    def list_unclassified(self, *, include_known: bool) -> list[Entry]:
        """Return the inbox messages to classify, oldest first. `include_known` adds those that earlier runs saw."""
        entries = []
        for location_hash, (entry, copy) in self.unclassified.items():
            if copy.message_key in self.moved_by_owner:  # the owner has moved another copy
                self.copies[location_hash] = copy._replace(verdict="unsure")
            elif include_known or location_hash in self._new_location_hashes:
                entries.append(entry)
        return sorted(entries, key=lambda entry: entry.arrived_at)

    def record_verdict(self, entry: Entry, verdict: str) -> None:
        """Record that the unclassified `entry` stays in the inbox."""
        copy = self._pop_unclassified(entry)
        self.copies[entry.location_hash] = copy._replace(verdict=verdict)
        self._set_placement(copy.message_key, verdict, entry)

    def record_move(self, entry: Entry, reason: str) -> bytes:
        """Record that `sort` moves the unclassified `entry` to Junk, and return its message key."""
        message_key = self._pop_unclassified(entry).message_key
        self.copies.pop(entry.location_hash, None)
        self._moved_by_sort[message_key] = verdict = "rule" if reason in ("rule", "protected_name") else "spam"
        self._set_placement(message_key, verdict, entry)
        return message_key

    def _pop_unclassified(self, entry: Entry) -> SeenCopy:
        self._classified_location_hashes.add(entry.location_hash)
        return self.unclassified.pop(entry.location_hash)[1]

    def _set_placement(self, message_key: bytes, verdict: str, entry: Entry) -> None:
        self.placements[message_key] = Placement(verdict, entry.arrived_at)
        self._placed_keys.add(message_key)

    def _load_placements(self, message_keys: list[bytes]) -> None:
        missing_keys = [key for key in message_keys if key not in self._initial_placements]
        self._initial_placements |= dict.fromkeys(missing_keys) | self._sort_state.get_placements(missing_keys)

    def _select_message_key(self, entry: Entry, prefix: bytes) -> bytes:
        """Return the key of `prefix`, or that of the whole message if release 1.1.0 has stored a placement under it."""
        if entry.raw and entry.raw is not prefix and not entry.is_truncated:
            self._load_placements([legacy_key := _compute_message_key(entry.raw)])
            if self._initial_placements[legacy_key]:
                return legacy_key
        return _compute_message_key(prefix)

    def _is_unlabeled(self, entry: Entry, copy: SeenCopy, is_inbox: bool) -> bool:
        """Return whether `entry` is new mail that nobody has acted on, so that there is nothing to learn from it."""
        if not (is_inbox and entry.unread) or entry.junk_keyword is not None or entry.answered or entry.flagged:
            return False
        is_classified = copy.verdict in ("ham", "unsure") and entry.location_hash not in self._new_location_hashes
        return is_classified or entry.location_hash in self.unclassified

    def _record_junk_placement(self, entry: Entry, message_key: bytes, previous: Placement | None) -> str:
        if previous and previous.verdict in _JUNK_VERDICTS:
            return previous.verdict
        self._set_placement(message_key, "spam", entry)
        if not previous:
            return "spam"
        self._record_owner_move(message_key)
        return "unsure" if previous.verdict == NO_VERDICT else previous.verdict

    def _record_non_junk_placement(self, entry: Entry, message_key: bytes, previous: Placement | None) -> str:
        if not previous:
            if message_key not in self._placed_keys:
                self._set_placement(message_key, NO_VERDICT, entry)
            return NO_VERDICT
        if previous.verdict not in _JUNK_VERDICTS:
            return previous.verdict
        # A move preserves the arrival time, so a later time while a copy is still in Junk means a second delivery.
        if self._is_pending_move_source(entry, message_key) or (
            message_key in self.junk_message_keys and entry.arrived_at > previous.arrived_at
        ):
            return NO_VERDICT
        self._set_placement(message_key, "ham", entry)
        self._record_owner_move(message_key)
        return "spam"

    def _record_owner_move(self, message_key: bytes) -> None:
        self.moved_by_owner.add(message_key)
        self._unsaved_owner_moves.add(message_key)

    def _is_pending_move_source(self, entry: Entry, message_key: bytes) -> bool:
        """Return whether `entry` may be the copy that an interrupted run was moving."""
        return entry.location_hash in self.pending_moves or any(
            move.message_key == message_key and move.uid_validity != self._account.get_uid_validity()
            for move in self.pending_moves.values()
        )

    def _track_copy(self, folder: Batch, entry: Entry, copy: SeenCopy, is_inbox: bool) -> None:
        if folder.spam:
            self.junk_message_keys.add(copy.message_key)
        elif is_inbox and copy.verdict == NO_VERDICT and self.can_move(entry):
            self._buffered_bytes += len(entry.raw or b"")
            self.unclassified[entry.location_hash] = (
                entry if self._buffered_bytes <= _MAX_BUFFERED_BYTES else entry._replace(raw=None),
                copy,
            )


def build_unfetched_copy(entry: Entry) -> SeenCopy:
    """Return the copy for a message in a folder without a label, whose content is not tracked."""
    return SeenCopy(b"", _pack_flags(entry), NO_VERDICT)


def split_entries_by_label(folder: Batch, pairs: Iterable[tuple[Entry, SeenCopy]]) -> list[Batch]:
    """Return the entries with their `verdict`, in a batch per label.

    $Junk in the inbox, or $NotJunk in Junk, reverses the label. A move or a reply outranks a keyword, which a filter
    may have set, and which stays on a message when it is moved.
    """
    entries, reversed_entries = [], []
    for entry, copy in pairs:
        if copy.flags & _NOT_JUNK_BY_OWNER_BIT:
            reversed_entries.append(entry._replace(verdict="spam"))
        elif _is_reversed_by_keyword(folder, entry, copy):
            reversed_entries.append(entry._replace(verdict=NO_VERDICT))
        else:
            entries.append(entry._replace(verdict=copy.verdict))
    reversed_batch = folder._replace(entries=reversed_entries, spam=not folder.spam, is_role_inferred=False)
    return [batch for batch in (folder._replace(entries=entries), reversed_batch) if batch.entries]


def _is_reversed_by_keyword(folder: Batch, entry: Entry, copy: SeenCopy) -> bool:
    if folder.spam:
        return entry.junk_keyword is False and copy.verdict in _JUNK_VERDICTS
    is_kept_by_owner = copy.verdict == "spam" or entry.answered or entry.flagged
    return folder.role == FolderRole.INBOX and entry.junk_keyword is True and not is_kept_by_owner


def _is_not_junk_set_by_owner(previous_flags: int) -> bool:
    """Return whether a copy in Junk that has $NotJunk now is known to have been there without it."""
    was_unset = previous_flags & (_KEYWORDS_RECORDED_BIT | _NOT_JUNK_BIT) == _KEYWORDS_RECORDED_BIT
    return was_unset or bool(previous_flags & _NOT_JUNK_BY_OWNER_BIT)


def _pack_flags(entry: Entry) -> int:
    keyword_bits = {True: _JUNK_BIT, False: _NOT_JUNK_BIT, None: 0}[entry.junk_keyword] | _KEYWORDS_RECORDED_BIT
    return entry.unread | entry.answered << 1 | entry.forwarded << 2 | entry.flagged << 3 | keyword_bits


def _compute_message_key(raw: bytes) -> bytes:
    """Compute a key that survives a move. It includes the topmost Received field, to distinguish repeat deliveries."""
    received = next(iter(get_field_values(raw, b"received")), b"")
    return sha256(MessageParser(raw).compute_identity() + b"".join(received.split())).digest()[:16]
