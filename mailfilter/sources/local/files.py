"""Reads one file, whatever its name: a message, an mbox, Apple Mail's .emlx or Outlook's .msg, compressed or not.

A file that is not mail, or cannot be read, raises UnreadableSourceError.
"""

import os
import re
from collections.abc import Iterator
from io import BufferedReader
from itertools import chain, islice

from mailfilter.sources.entry import Entry, UnreadableSourceError, compute_location_hash
from mailfilter.sources.local import mbox
from mailfilter.sources.local.content import (
    MAX_MESSAGE_LENGTH,
    open_without_atime,
    read_chunks,
    read_prefix,
    require_mail,
)
from mailfilter.sources.local.flags import apply_flags, has_read_flag, is_deleted
from mailfilter.sources.progress import ProgressTracker

STDIN = "-"

# An .emlx file is the message's length, the message, and a property list with its flags.
_EMLX_LENGTH_PATTERN = re.compile(rb"(\d{1,10}) *\n")
_EMLX_FLAGS_PATTERN = re.compile(rb"<key>flags</key>\s*<integer>(\d{1,20})<")
_EMLX_RECEIVED_PATTERN = re.compile(rb"<key>date-received</key>\s*<(?:integer|real)>(\d{1,12})")
_EMLX_READ = 0x1
_EMLX_DELETED = 0x2
_EMLX_ANSWERED = 0x4
_EMLX_FLAGGED = 0x10
_EMLX_FORWARDED = 0x100


class MailFile:
    """An open file whose start is validated as mail. It can be read once, and closes at EOF or when collected."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.origin = path if path == STDIN else os.path.abspath(path)
        self.is_regular = path != STDIN and os.path.isfile(path)
        try:
            self._file = open(os.dup(0) if path == STDIN else open_without_atime(path), "rb")  # noqa: SIM115
        except OSError as error:
            raise UnreadableSourceError(f"{path}: {error.strerror}") from None
        self._stat_result = os.fstat(self._file.fileno())
        self._remaining_chunks = _read_chunks_and_close(path, self._file)
        self._first_chunk = head = next(self._remaining_chunks)
        # An .eml file is one message, even if its body quotes an mbox.
        is_eml = path.lower().endswith(".eml")
        # Mail clients store an empty folder as an empty file.
        self.is_mbox = not is_eml and bool(mbox.is_mbox_start(head) if head else self.is_regular)
        self._emlx_match = _EMLX_LENGTH_PATTERN.match(head) if path.endswith(".emlx") else None
        # Becomes true at the first mbox message that has a field for its read state.
        self.has_read_flags = False
        if not self.is_mbox:
            name = "standard input" if path == STDIN else path
            require_mail(name, head[self._emlx_match.end() :] if self._emlx_match else head)

    def iter_entries(self, with_hashes: bool, tracker: ProgressTracker) -> Iterator[Entry]:
        if self.is_mbox:
            return (entry for entry, _ in self.iter_mbox_messages(with_hashes, tracker))
        return self._read_single_message(with_hashes)

    def iter_mbox_messages(
        self, with_hashes: bool, tracker: ProgressTracker
    ) -> Iterator[tuple[Entry, mbox.MboxMessage]]:
        """Yield the mbox's undeleted messages. If it has several messages, each source is PATH:NUMBER."""
        messages = mbox.split_messages(
            self._first_chunk, self._iter_chunks_with_progress(tracker) if self.is_regular else self._remaining_chunks
        )
        first_messages = list(islice(messages, 2))
        has_multiple_messages = len(first_messages) > 1
        messages = chain(iter(first_messages), messages)
        # Thunderbird's offline copy of an IMAP folder marks every message as read, regardless of the server's flags.
        is_offline_copy = "/ImapMail/" in os.path.realpath(self.origin)
        del first_messages  # otherwise two large messages would stay in memory until the end
        for number, message in enumerate(messages, 1):
            if not is_deleted(message):
                location_hash = (
                    compute_location_hash(self.origin, message.get_stable_content())
                    if with_hashes and self.is_regular
                    else 0
                )
                source = f"{self.path}:{number}" if has_multiple_messages else self.path
                entry = Entry(
                    source, message.raw, location_hash, arrived_at=message.parse_arrival_time() if with_hashes else 0.0
                )
                self.has_read_flags = self.has_read_flags or has_read_flag(message)
                yield entry if is_offline_copy else apply_flags(entry, message), message

    def _iter_chunks_with_progress(self, tracker: ProgressTracker) -> Iterator[bytes]:
        with tracker.begin_span(self._stat_result.st_size) as span:
            for chunk in self._remaining_chunks:
                span.completed = self._file.tell()
                yield chunk

    def _read_single_message(self, with_hashes: bool) -> Iterator[Entry]:
        raw = read_prefix(chain([self._first_chunk], self._remaining_chunks), MAX_MESSAGE_LENGTH)[:MAX_MESSAGE_LENGTH]
        flags, arrived_at = 0, self._stat_result.st_mtime if self.is_regular else 0.0
        if self._emlx_match:
            end = self._emlx_match.end() + int(self._emlx_match[1])
            flags_match = _EMLX_FLAGS_PATTERN.search(raw, end)
            if received_match := _EMLX_RECEIVED_PATTERN.search(raw, end):
                arrived_at = float(received_match[1])
            raw, flags = raw[self._emlx_match.end() : end], int(flags_match[1]) if flags_match else 0
        if not flags & _EMLX_DELETED:
            location_hash = compute_location_hash(self.origin, raw) if with_hashes and self.is_regular else 0
            yield Entry(
                self.path,
                raw,
                location_hash,
                unread=not flags & _EMLX_READ,
                answered=bool(flags & _EMLX_ANSWERED),
                forwarded=bool(flags & _EMLX_FORWARDED),
                flagged=bool(flags & _EMLX_FLAGGED),
                arrived_at=arrived_at,
            )


def _read_chunks_and_close(path: str, file: BufferedReader) -> Iterator[bytes]:
    with file:
        yield from read_chunks(path, file)
