"""Lists a directory of messages and mboxes recursively, in name order.

An unreadable file or directory becomes an entry with an `error_message`, so that it is reported and listing continues.
"""

import os
import re
from collections.abc import Iterable, Iterator
from operator import attrgetter

from mailfilter.sources.entry import Entry, UnreadableSourceError, compute_location_hash
from mailfilter.sources.local import maildir
from mailfilter.sources.local.content import DBOX_HINT, open_without_atime, starts_with_mail_field
from mailfilter.sources.local.files import MailFile
from mailfilter.sources.progress import ProgressTracker

# Metadata that Thunderbird, Apple Mail, Dovecot, Courier and file managers store next to mail.
_METADATA_FILE_SUFFIXES = (".msf", ".mozmsgs", ".plist", ".emlxpart", ".lock", ".ibex.index", ".cmeta")
_is_metadata_file = re.compile(
    r"dovecot[-.](?:index|uid|keywords|acl|list|mailbox|virtual|svbin|sieve)|courierimap|courierpop3"
    r"|(?:table_of_contents|subscriptions|maildirsize|maildirfolder|msgFilterRules\.dat|popstate\.dat"
    r"|(?:filter|junk)log\.html|Thumbs\.db|desktop\.ini|__MACOSX)$"
).match


class DirectoryWalker:
    """One traversal of a tree. It enters each directory once, even if several symbolic links lead to it."""

    def __init__(self, with_hashes: bool, tracker: ProgressTracker) -> None:
        self.tracker = tracker
        self._with_hashes = with_hashes
        self._visited_inodes: set[tuple[int, int]] = set()

    def enter_directory(self, path: str) -> list[os.DirEntry[str]] | None:
        """Return the children of `path` except metadata files, or None if it was already visited.

        Raises OSError, or UnreadableSourceError for a dbox folder, which would otherwise appear to be empty.
        """
        if os.path.basename(path.rstrip("/")) == "dbox-Mails":
            raise UnreadableSourceError(f"{path}: {DBOX_HINT}")
        stat_result = os.stat(path)
        if (stat_result.st_dev, stat_result.st_ino) in self._visited_inodes:
            return None
        self._visited_inodes.add((stat_result.st_dev, stat_result.st_ino))
        with os.scandir(path) as listing:
            children = [
                child
                for child in listing
                if not (child.name.endswith(_METADATA_FILE_SUFFIXES) or _is_metadata_file(child.name))
            ]
        if os.path.isdir(f"{path}/Messages"):
            children = [child for child in children if child.name != "Attachments"]  # Apple Mail's
        return sorted(children, key=attrgetter("name"))

    def iter_entries(self, path: str) -> Iterator[Entry]:
        """Yield the entries under `path`. For a Maildir this excludes its subfolders, such as Junk."""
        parent, name = os.path.split(path.rstrip("/"))
        if maildir.is_maildir(path):
            yield from maildir.iter_entries(path, self._with_hashes, self.tracker)
        elif name in maildir.SUBDIRECTORIES and maildir.is_maildir(parent or "."):
            yield from maildir.iter_entries(parent, self._with_hashes, self.tracker, (name,))
        else:
            origin = os.path.abspath(path)
            for child in self.tracker.track_steps(self.enter_directory(path) or ()):
                yield from self.iter_child_entries(origin, child)

    def iter_child_entries(self, origin: str, child: os.DirEntry[str]) -> Iterable[Entry]:
        if child.name[0] == ".":
            return ()
        entry = self.detect_single_message(origin, child)
        return (entry,) if entry else convert_errors_to_entries(child.path, self._iter_nested_entries(child))

    def detect_single_message(self, origin: str, child: os.DirEntry[str]) -> Entry | None:
        """Return an entry if the name or first bytes of `child` identify it as a single message, else None."""
        try:
            if not child.is_file() or not (child.name.endswith(".eml") or _has_leading_mail_field(child.path)):
                return None
            if not self._with_hashes:
                return Entry(child.path)
            stat_result = child.stat()
        except OSError:
            return None  # the caller then opens the file and reports the error
        location_hash = compute_location_hash(f"{origin}/{child.name} {stat_result.st_size} {stat_result.st_mtime_ns}")
        return Entry(child.path, None, location_hash, arrived_at=stat_result.st_mtime)

    def _iter_nested_entries(self, child: os.DirEntry[str]) -> Iterator[Entry]:
        yield from (
            self.iter_entries(child.path)
            if os.path.isdir(child)
            else open_child(child).iter_entries(self._with_hashes, self.tracker)
        )


def is_permission_denied(directory: str) -> bool:
    """Test by listing `directory`, because os.access ignores the capability that lets a service read all mail."""
    try:
        os.scandir(f"{directory}/.").close()
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def open_child(child: os.DirEntry[str]) -> MailFile:
    if not os.path.isfile(child):
        raise UnreadableSourceError(f"{child.path}: not mail: it is a broken link, a pipe or a device")
    return MailFile(child.path)


def convert_errors_to_entries(path: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    try:
        yield from entries
    except (UnreadableSourceError, OSError) as error:
        yield make_error_entry(path, error)


def make_error_entry(path: str, error: UnreadableSourceError | OSError) -> Entry:
    error_message = f"{error.filename or path}: {error.strerror}" if isinstance(error, OSError) else str(error)
    return Entry(path, error_message=error_message)


def _has_leading_mail_field(path: str) -> bool:
    descriptor = open_without_atime(path)
    try:
        return starts_with_mail_field(os.read(descriptor, 32)) is not None
    finally:
        os.close(descriptor)
