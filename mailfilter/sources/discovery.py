"""Resolves a PATH argument to batches of messages.

An invalid path, a file that is not mail, or a directory in which no file can be read raises MailfilterError at the
call, before iteration starts.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError
from mailfilter.sources.entry import Batch, Entry, FolderRole, UnreadableSourceError, group_entries
from mailfilter.sources.local import maildir
from mailfilter.sources.local.directories import DirectoryWalker, is_permission_denied
from mailfilter.sources.local.files import STDIN, MailFile
from mailfilter.sources.progress import ProgressTracker
from mailfilter.sources.reading import read_entry

if TYPE_CHECKING:
    from mailfilter.sources.imap.url import ImapUrl
    from mailfilter.sources.sortable import SortableAccount

# Also matches a mistyped URL, so that a "No such file" error does not echo a password.
_is_url_like = re.compile(r"(?i)://|^\s*imaps?:|:.*@").search
_match_numbered_path = re.compile(r"(?s)(.+):([1-9][0-9]{0,9})").fullmatch


class NoReadableMessageError(MailfilterError):
    """A directory contains files, and none of them is a readable message."""


def can_share_credentials(paths: Iterable[str]) -> bool:
    """Return `allow_shared_credentials` for a command, given all of its `paths`.

    The shared password or token names no server, so it is used only if `paths` name at most one IMAP server.
    """
    return len({url.server for url in map(_parse_url_argument, paths) if url}) < 2


def read_batches(
    path: str, settings: Settings, *, with_hashes: bool = False, allow_shared_credentials: bool = True
) -> Iterator[Batch]:
    """Return the messages at a PATH of `train`, `classify` or `forget`. Any source that `classify` prints is valid."""
    if url := _parse_url_argument(path):
        from mailfilter.sources.imap.folders import read_imap_folder

        return read_imap_folder(url, settings, allow_shared_credentials=allow_shared_credentials)
    tracker = ProgressTracker()
    if path != STDIN and not os.path.lexists(path):
        path = maildir.find_current_path(path) or path
        if (numbered_match := _match_numbered_path(path)) and os.path.isfile(numbered_match[1]):
            return _read_mbox_message(numbered_match[1], int(numbered_match[2]), with_hashes)
    if _is_directory(path):
        _require_readable_entry(path, DirectoryWalker(False, ProgressTracker()).iter_entries(path))
        entries = DirectoryWalker(with_hashes, tracker).iter_entries(path)
    else:
        file = MailFile(path)
        entries = (
            _read_entries_lazily(path, with_hashes, tracker)
            if file.is_regular
            else file.iter_entries(with_hashes, tracker)
        )
    origin = get_origin(path)
    return (Batch(origin, group, progress=tracker.get_fraction()) for group in group_entries(entries))


def read_account_batches(
    path: str,
    settings: Settings,
    *,
    extra_roles: Collection[FolderRole] = (),
    exclude: Sequence[str] = (),
    allow_shared_credentials: bool = True,
) -> Iterator[Batch]:
    """Return every folder of the accounts at a PATH of `train --mailbox`, with the label that its role implies.

    `extra_roles` are roles, such as Trash, whose entries are listed although they have no label. `exclude` contains
    patterns with * and ? for folders and accounts to skip.
    """
    from mailfilter.sources.local.accounts import read_directory_account, read_mbox_account
    from mailfilter.sources.selection import FolderSelection

    selection = FolderSelection(extra_roles, exclude)
    if url := _parse_url_argument(path):
        from mailfilter.sources.imap.folders import read_imap_account

        return read_imap_account(url, settings, selection, allow_shared_credentials=allow_shared_credentials)
    tracker = ProgressTracker()
    if _is_directory(path):
        probe = read_directory_account(path, selection, ProgressTracker(), settings.home)
        _require_readable_entry(path, (entry for batch in probe for entry in batch.entries))
        batches = read_directory_account(path, selection, tracker, settings.home)
    elif (file := MailFile(path)).is_mbox:
        batches = read_mbox_account(file, selection, tracker)
    else:
        raise MailfilterError(f"{path}: this is one message, not an account; train on it with --ham or --spam")
    return (batch._replace(progress=tracker.get_fraction()) for batch in batches)


def open_sortable_accounts(
    paths: Sequence[str], settings: Settings, exclude: Sequence[str] = ()
) -> list[SortableAccount]:
    """Return each distinct account once. If they are on several IMAP servers, each needs its own credentials."""
    allow_shared_credentials = can_share_credentials(paths)
    accounts = [_open_sortable_account(path, settings, exclude, allow_shared_credentials) for path in paths]
    return list({account.canonical_name: account for account in accounts}.values())


def _open_sortable_account(
    path: str, settings: Settings, exclude: Sequence[str], allow_shared_credentials: bool
) -> SortableAccount:
    from mailfilter.sources.selection import FolderSelection

    if url := _parse_url_argument(path):
        from mailfilter.sources.imap.account import ImapAccount

        selection = FolderSelection(exclude=exclude)
        return ImapAccount(url, settings, selection, allow_shared_credentials=allow_shared_credentials)
    from mailfilter.sources.local.maildir_account import MaildirAccount

    if not _is_directory(path):
        reason = "sort takes a Maildir or an imaps:// account" if os.path.exists(path) else "No such file or directory"
        raise MailfilterError(f"{path}: {reason}")
    return MaildirAccount(path, settings, FolderSelection(exclude=exclude))


def get_origin(path: str) -> str:
    """Return the origin of the batches at `path`, or their common ancestor. It never contains a password."""
    if url := _parse_url_argument(path):
        return str(url)
    return path if path == STDIN else os.path.abspath(path)


def _parse_url_argument(path: str) -> ImapUrl | None:
    if not _is_url_like(path) or os.path.lexists(path) or os.path.isfile(path.rpartition(":")[0]):
        return None
    from mailfilter.sources.imap.url import parse_imap_url

    return parse_imap_url(path)


def _is_directory(path: str) -> bool:
    if path == STDIN or not os.path.isdir(path):
        return False
    for directory in (path, f"{path}/cur", f"{path}/new"):
        if is_permission_denied(directory):
            raise MailfilterError(f"{directory}: Permission denied")
    return True


def _require_readable_entry(path: str, entries: Iterable[Entry]) -> None:
    """Raise MailfilterError if there are `entries` and none can be read. It stops at the first that can."""
    errors = []
    for entry in entries:
        try:
            read_entry(entry)
        except UnreadableSourceError as error:
            errors.append(str(error))
        else:
            return
    if errors:
        # An error's remedy follows a semicolon.
        fallback = f"{errors[0]}; give readable .eml or .msg files, an mbox, a Maildir or an IMAP URL"
        raise NoReadableMessageError(
            f"{path}: no message can be read: {next((error for error in errors if '; ' in error), fallback)}"
        )


def _read_mbox_message(path: str, number: int, with_hashes: bool) -> Iterator[Batch]:
    file = MailFile(path)
    sources = {f"{path}:{number}", path if number == 1 else ""}
    for entry in file.iter_entries(with_hashes, ProgressTracker()):
        if entry.source in sources:
            return iter([Batch(file.origin, [entry], progress=1.0)])
    raise MailfilterError(f"{path}: it has no message {number}, or that message is marked as deleted")


def _read_entries_lazily(path: str, with_hashes: bool, tracker: ProgressTracker) -> Iterator[Entry]:
    """Open `path` on the first iteration, because a command may name more files than can be open at once."""
    yield from MailFile(path).iter_entries(with_hashes, tracker)
