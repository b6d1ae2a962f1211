"""Lists and fetches the messages of one IMAP folder without changing any flag.

A message that the server cannot return, although it returns others, becomes an entry with an `error_message`. Other
errors are raised as by ImapConnection.
"""

from collections.abc import Iterator
from typing import Any

from imapclient.exceptions import IMAPClientAbortError, IMAPClientError

from mailfilter.errors import TemporaryError
from mailfilter.sources.entry import MAX_BATCH_BYTES, Entry, compute_location_hash, parse_junk_keyword
from mailfilter.sources.imap.connection import ImapConnection
from mailfilter.sources.imap.replies import is_message_fault_reply, is_overload_reply, is_rate_limit_reply
from mailfilter.sources.imap.url import UID_SEPARATOR
from mailfilter.sources.local.content import MAX_MESSAGE_LENGTH

# After this many consecutive messages are refused without a recognized cause, other messages are probed.
_MAX_CONSECUTIVE_REFUSALS = 3
# Any other Gmail label puts a message in a folder of its own, such as the inbox or Sent.
_ARCHIVE_LABELS = {b"\\important", b"\\starred"}

type ItemsByUid = dict[int, dict[bytes, Any]]


def parse_uid(source: str) -> int:
    return int(source.rpartition(UID_SEPARATOR)[2])


class SelectedFolder:
    """A selected folder. `message_count`, `uid_validity` and `next_uid` are the values at the first selection.

    Several instances may share a connection: each selects its folder again when necessary. With `archived_only`, the
    folder is Gmail's All Mail, and only the messages that are in no other folder are listed.
    """

    def __init__(
        self, connection: ImapConnection, server_name: str, origin: str, *, archived_only: bool = False
    ) -> None:
        self._connection = connection
        self._server_name = server_name
        self._origin = origin
        self._archived_only = archived_only
        self._refused_uids: set[int] = set()
        self._consecutive_refusal_count = 0
        response = self._send_select(readonly=True)
        self.message_count: int = response.get(b"EXISTS", 0)
        self.uid_validity: int = response.get(b"UIDVALIDITY", 0)
        self.next_uid: int = response.get(b"UIDNEXT", 0)

    def select_folder(self, *, readonly: bool = True) -> None:
        """Select the folder again. Raise TemporaryError if its UIDVALIDITY has changed."""
        if self._send_select(readonly=readonly).get(b"UIDVALIDITY", 0) != self.uid_validity:
            raise TemporaryError(f"{self._origin}: the server renumbered the folder meanwhile; run this again")

    def deselect(self) -> None:
        """Make the next command select the folder again, which refreshes its sequence numbers."""
        self._connection.selected_folder = None

    def iter_uid_windows(self, size: int) -> Iterator[list[int]]:
        """Yield the UIDs of undeleted messages in windows of `size` sequence numbers, starting from the end.

        In this order a concurrent expunge shifts no message out of the remaining windows, although a message may be
        repeated in the next window.
        """
        for last in range(self.message_count, 0, -size):
            self._ensure_selected()
            first, last = max(last - size + 1, 1), min(last, self._current_count)
            if first <= last:
                yield self._connection.client.search([f"{first}:{last}", "UNDELETED"])

    def list_entries(self, uids: list[int]) -> list[Entry]:
        items_by_uid = self._fetch_items(uids, "FLAGS", "INTERNALDATE", *["X-GM-LABELS"] * self._archived_only)
        return [
            self._build_entry(uid, items_by_uid.get(uid, {}))
            for uid in uids
            if not self._archived_only or _is_archived(items_by_uid.get(uid, {}))
        ]

    def fetch(self, entries: list[Entry], max_length: int | None = None) -> Iterator[list[Entry]]:
        """Yield `entries` in groups, with up to `max_length` bytes of each. The default is MAX_MESSAGE_LENGTH."""
        max_length = max_length or MAX_MESSAGE_LENGTH
        if ready_entries := [entry for entry in entries if entry.raw or entry.error_message]:
            yield ready_entries
        entries_by_uid = {parse_uid(entry.source): entry for entry in entries if not (entry.raw or entry.error_message)}
        with self._connection.translate_errors():
            sizes = self._fetch_items(list(entries_by_uid), "RFC822.SIZE")
            group: dict[int, int] = {}
            for number, uid in enumerate(entries_by_uid, 1):
                group[uid] = min(sizes.get(uid, {}).get(b"RFC822.SIZE") or max_length, max_length)
                if sum(group.values()) >= MAX_BATCH_BYTES or number == len(entries_by_uid):
                    # Exchange only estimates RFC822.SIZE.
                    byte_range = f"<0.{max_length}>" if 2 * max(group.values()) > max_length else ""
                    bodies = self._fetch_items(list(group), f"BODY.PEEK[]{byte_range}")
                    fetched = [
                        _attach_body(entries_by_uid[group_uid], bodies.get(group_uid, {}), max_length)
                        for group_uid in group
                    ]
                    self._connection.downloaded_bytes += sum(len(entry.raw or b"") for entry in fetched)
                    yield fetched
                    group = {}

    def _send_select(self, *, readonly: bool) -> dict[bytes, Any]:
        self.deselect()
        response: dict[bytes, Any] = self._connection.client.select_folder(self._server_name, readonly)
        self._connection.selected_folder = self
        self._current_count: int = response.get(b"EXISTS", 0)
        return response

    def _ensure_selected(self) -> None:
        if self._connection.selected_folder is not self:
            self.select_folder()

    def _build_entry(self, uid: int, items: dict[bytes, Any]) -> Entry:
        flags = {flag.lower() for flag in items.get(b"FLAGS") or () if isinstance(flag, bytes)}
        internal_date = items.get(b"INTERNALDATE")
        entry = Entry(
            f"{self._origin}{UID_SEPARATOR}{uid}",
            None,
            compute_location_hash(f"{self._origin} {self.uid_validity} {uid}"),
            unread=b"\\seen" not in flags,
            answered=b"\\answered" in flags,
            forwarded=b"$forwarded" in flags,
            flagged=b"\\flagged" in flags,
            arrived_at=internal_date.timestamp() if internal_date else 0.0,
            junk_keyword=parse_junk_keyword(flags),
        )
        return entry if items else _mark_unavailable(entry)

    def _fetch_items(self, uids: list[int], *items: str) -> ItemsByUid:
        """Fetch the data `items` for `uids`, omitting messages that the server cannot return."""
        if not uids:
            return {}
        result = self._try_fetch(uids, items)
        if not isinstance(result, Exception):
            self._consecutive_refusal_count = 0
            return result
        if len(uids) > 1:
            return {uid: value for single_uid in uids for uid, value in self._fetch_items([single_uid], *items).items()}
        self._refused_uids.update(uids)
        self._consecutive_refusal_count += not is_message_fault_reply(result)
        if not is_overload_reply(result) and self._consecutive_refusal_count < _MAX_CONSECUTIVE_REFUSALS:
            return {}
        self._consecutive_refusal_count = 0
        probe_uids = self._select_probe_uids()
        if any(not isinstance(self._try_fetch([uid], items), Exception) for uid in probe_uids):
            result = self._try_fetch(uids, items)  # the server works, and may have just recovered
        elif probe_uids or is_overload_reply(result):
            raise result
        return {} if isinstance(result, Exception) else result

    def _try_fetch(self, uids: list[int], items: tuple[str, ...]) -> ItemsByUid | Exception:
        """Return the items, or an error that one of the messages may have caused. Raise any other error."""
        self._ensure_selected()
        try:
            items_by_uid: ItemsByUid = self._connection.client.fetch(uids, items)
        except IMAPClientError as error:
            if is_rate_limit_reply(error):
                raise
            # On a damaged message Dovecot disconnects, and other servers reject the whole command.
            if isinstance(error, IMAPClientAbortError):
                self._connection.connect()
            refusal: Exception = error
            return refusal
        return items_by_uid

    def _select_probe_uids(self) -> list[int]:
        """Return the first, middle and last message, whose FETCH distinguishes an outage from damaged messages."""
        self.select_folder()
        count = self._current_count
        uids = self._connection.client.search([f"1,{count // 2 + 1},{count}"]) if count else []
        return [uid for uid in uids if uid not in self._refused_uids]


def _is_archived(items: dict[bytes, Any]) -> bool:
    labels = items.get(b"X-GM-LABELS") or ()
    return all(isinstance(label, bytes) and label.lower() in _ARCHIVE_LABELS for label in labels)


def _attach_body(entry: Entry, items: dict[bytes, Any], max_length: int) -> Entry:
    for name, body in items.items():
        if name.startswith(b"BODY") and body:
            return entry._replace(raw=body, is_truncated=len(body) == max_length)
    return _mark_unavailable(entry)


def _mark_unavailable(entry: Entry) -> Entry:
    return entry._replace(
        error_message=f"{entry.source}: the server did not return this message; it is deleted or damaged"
    )
