"""The Maildir implementation of SortableAccount: lists the newest mail, waits for changes, and moves spam to Junk.

A move is one rename, so a message is always in exactly one folder. File system errors raise OSError.
"""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from math import ceil
from pathlib import Path

from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError
from mailfilter.sources.entry import Batch, Entry, FolderRole, group_entries
from mailfilter.sources.local import maildir
from mailfilter.sources.local.accounts import read_directory_account
from mailfilter.sources.progress import ProgressTracker
from mailfilter.sources.roles import rank_junk_folder
from mailfilter.sources.selection import FolderSelection
from mailfilter.store.files import make_home

POLL_SECONDS = 1.0


class MaildirAccount:
    """A Maildir++, or a directory of Maildirs that includes one named INBOX, as in mbsync's layout."""

    downloaded_bytes = 0

    def __init__(self, path: str, settings: Settings, selection: FolderSelection) -> None:
        self.name, self.canonical_name = os.path.abspath(path), os.path.realpath(path)
        self._selection, self._home = selection._replace(folders_only=True), settings.home
        self._inbox_mtimes: tuple[int, ...] = ()
        self.owner = self.list_folders()[0].owner

    def get_daily_download_limit(self) -> None:
        return None

    def connect(self) -> AbstractContextManager[None]:
        return nullcontext()

    def list_folders(self) -> list[Batch]:
        batches = read_directory_account(self.name, self._selection, ProgressTracker(), self._home)
        folders = [folder for folder in batches if maildir.is_maildir(folder.origin)]
        if len({folder.account for folder in folders}) > 1:
            raise MailfilterError(
                f"{self.name} contains several accounts, and sort takes one, such as {folders[0].account}"
            )
        folders.sort(key=lambda folder: (folder.role != FolderRole.INBOX, len(folder.origin)))
        if not folders or folders[0].role != FolderRole.INBOX:
            raise MailfilterError(f"{self.name} has no inbox; sort takes the root of a Maildir, or an imaps:// account")
        self._inbox = folders[0].origin
        return folders

    def get_change_token(self, folder: Batch) -> str:
        return str(maildir.get_mtimes(folder.origin))

    def open_folder(self, folder: Batch) -> Iterator[Batch]:
        if folder.origin == self._inbox:
            self._inbox_mtimes = maildir.get_mtimes(self._inbox)
        return (folder._replace(entries=group) for group in group_entries(maildir.iter_newest_entries(folder.origin)))

    def get_uid_validity(self) -> int:
        return 0

    def fetch(self, entries: list[Entry]) -> Iterator[list[Entry]]:
        yield entries

    def truncate_for_training(self, raw: bytes) -> bytes:
        return raw

    def move_to_junk(self, sources: list[str]) -> None:
        junk_path = self._ensure_junk_folder()
        for source in sources:
            with suppress(FileNotFoundError):  # the user has moved or deleted it since the listing
                maildir.retry_after_rename(source, partial(_move_message_file, junk_path))

    def remove_originals(self, sources: list[str]) -> bool:
        return False

    def iter_poll_delays(self, seconds: float) -> Iterator[float]:
        for _ in range(ceil(seconds / POLL_SECONDS)):
            yield POLL_SECONDS  # before the check, so that a busy mail client does not cause back-to-back runs
            if maildir.get_mtimes(self._inbox) != self._inbox_mtimes:
                return

    def _ensure_junk_folder(self) -> Path:
        """Return the Junk folder, creating it if there is none. It receives spam even if `exclude` matches it."""
        batches = read_directory_account(self.name, FolderSelection(folders_only=True), ProgressTracker(), self._home)
        junk_folders = [
            folder
            for folder in batches
            if folder.role == FolderRole.JUNK and not folder.is_role_inferred and maildir.is_maildir(folder.origin)
        ]
        if junk_folders:
            junk_path = Path(min(junk_folders, key=lambda folder: rank_junk_folder(folder.name)).origin)
        else:
            inbox = Path(self._inbox)
            junk_path = inbox.with_name("Junk") if inbox.name.upper() == "INBOX" else inbox / ".Junk"
        for directory in (junk_path, junk_path / "tmp", junk_path / "new", junk_path / "cur"):
            make_home(directory)
        return junk_path


def _move_message_file(junk_path: Path, file: str) -> None:
    """Move `file` to the same subdirectory (new or cur) of `junk`, preserving its flags and so its read state."""
    directory, name = os.path.split(file)
    unique_name = maildir.split_flags(name)[0]
    separator, flags = name[len(unique_name) :][:3], name[len(unique_name) + 3 :]
    # The UID that mbsync adds and Dovecot's keyword letters are valid only in the original folder.
    unique_name, flags = re.sub(r",U=\d+", "", unique_name), re.sub("[a-z]", "", flags)
    target_directory = junk_path / os.path.basename(directory)
    # An existing message with that name would be overwritten, or would shadow this one.
    if os.path.lexists(target_directory / f"{unique_name}{separator}{flags}") or maildir.find_current_path(
        str(target_directory / unique_name)
    ):
        unique_name = f"{os.urandom(4).hex()}.{unique_name}"
    os.rename(file, target_directory / f"{unique_name}{separator}{flags}")
