"""Creates and restores backups. A backup file is written atomically. Raises MailfilterError."""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.store.backup.file_format import BackupReader
from mailfilter.store.backup.schemas import BACKUP_SCHEMAS
from mailfilter.store.backup.transfer import restore_backup, write_backup
from mailfilter.store.files import write_atomically
from mailfilter.store.quarantine.queries import Quarantine


class BackupResult(NamedTuple):
    size: int
    is_empty: bool


class RestoreResult(NamedTuple):
    ham_count: int
    spam_count: int
    quarantined_count: int


def backup_to_stream(settings: Settings, stream: BinaryIO) -> None:
    write_backup(settings, BACKUP_SCHEMAS, stream)


def backup_to_file(settings: Settings, path: Path) -> BackupResult:
    """Write a backup to `path`. An empty backup never replaces a file, since it usually indicates the wrong home."""
    path_exists = os.path.lexists(path)
    if path_exists and not stat.S_ISREG(path.lstat().st_mode):
        raise MailfilterError(f"{path} is a directory, a link or a device; name a regular file, or - for a pipe")
    try:
        with write_atomically(path) as file:
            # Root's files are given to the directory's owner. Undo that unless the same user also owns the home.
            if os.geteuid() == 0 and not (
                settings.home.exists() and settings.home.stat().st_uid == path.parent.stat().st_uid
            ):
                os.fchown(file.fileno(), 0, 0)
            has_data = write_backup(settings, BACKUP_SCHEMAS, file)
            if path_exists and not has_data:
                raise MailfilterError(f"there is nothing to back up, so {path} was kept; check --home and --database")
            return BackupResult(file.tell(), not has_data)
    except OSError as error:
        raise MailfilterError(f"cannot write {path}: {error.strerror}") from None


def restore_from_file(
    settings: Settings, file: BinaryIO, name: str, *, force: bool, on_file_moved: Callable[[Path], None]
) -> RestoreResult:
    """Restore a backup. `force` replaces data, and renames a damaged SQLite file; `on_file_moved` gets its new path."""
    with ExitStack() as stack:
        if not file.seekable():  # the file is read twice: to verify it, and to restore it
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
        restore_backup(settings, BACKUP_SCHEMAS, BackupReader(file, name), force=force, on_file_moved=on_file_moved)
    engine = Filter(settings=settings)
    engine.sync()
    state = engine.model_state()
    return RestoreResult(state.ham, state.spam, Quarantine(settings).get_summary().message_count)
