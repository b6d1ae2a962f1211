"""Creates private files and directories.

When run as root, it gives them to the owner of the parent directory, so that this user keeps access. Raises OSError.
"""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mailfilter.errors import TemporaryError

_PROC_FD_DIRECTORY = "/proc/self/fd"
_MIN_FREE_BYTES = 1 << 20


def check_free_space(home: Path) -> str:
    """Return a description of the problem if the disk of `home` is full, or else "". Never raises."""
    with contextlib.suppress(OSError):
        disk_stats = os.statvfs(home)
        if disk_stats.f_blocks and disk_stats.f_bavail * disk_stats.f_frsize < _MIN_FREE_BYTES:
            return f"{home}: the disk is full; free some space on it"
    return ""


def make_home(home: Path, mode: int = 0o700) -> None:
    if home.is_dir():
        return
    make_home(home.parent, 0o777)
    home.mkdir(mode, exist_ok=True)
    if os.geteuid() == 0 and (parent_stat := home.parent.stat()).st_uid:
        # Use a descriptor, since the parent's owner could replace the directory with a symlink to a root-owned file.
        directory_fd = os.open(home, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if not os.listdir(directory_fd):
                os.fchown(directory_fd, parent_stat.st_uid, parent_stat.st_gid)
        finally:
            os.close(directory_fd)


@contextlib.contextmanager
def translate_os_errors(verb: str, path: Path) -> Iterator[None]:
    """Convert an OSError into a TemporaryError that names `verb` and `path`."""
    try:
        yield
    except OSError as error:
        raise TemporaryError(f"cannot {verb} {path}: {error.strerror}") from None


def create_private_file(path: Path) -> int:
    """Create `path` with mode 0600 and return its descriptor. An existing file or symlink raises FileExistsError."""
    return _set_owner_from_directory(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), path.parent)


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` atomically and durably if the block succeeds.

    Where O_TMPFILE is supported, the file has no name until it is complete, so a killed process leaves nothing behind.
    Otherwise the next writer in the directory removes the stale file.
    """
    temporary_path = path.with_name(f".{path.name}.{os.urandom(6).hex()}.draft")
    _remove_stale_temporary_files(path.parent)
    directory_fd = os.open(path.parent, os.O_RDONLY)
    try:
        unnamed_fd = _create_unnamed_file(path.parent)
        with open(_create_locked_file(temporary_path) if unnamed_fd is None else _lock_file(unnamed_fd), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed_fd is not None:
                os.link(f"{_PROC_FD_DIRECTORY}/{unnamed_fd}", temporary_path.name, dst_dir_fd=directory_fd)
            temporary_path.replace(path)
        os.fsync(directory_fd)
    finally:
        os.close(directory_fd)
        temporary_path.unlink(missing_ok=True)


def _create_locked_file(path: Path) -> int:
    """Create and lock `path`. Retry if another writer removed it as stale before it was locked."""
    while True:
        descriptor = _lock_file(create_private_file(path))
        if os.path.lexists(path):
            return descriptor
        os.close(descriptor)


def _lock_file(descriptor: int) -> int:
    with contextlib.suppress(OSError):  # a network file system may have no locks
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def _create_unnamed_file(directory: Path) -> int | None:
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_PROC_FD_DIRECTORY):
        with contextlib.suppress(OSError):
            return _set_owner_from_directory(os.open(directory, os.O_RDWR | os.O_TMPFILE, 0o600), directory)
    return None


def _set_owner_from_directory(descriptor: int, directory: Path) -> int:
    if os.geteuid() == 0:
        directory_stat = directory.stat()
        os.fchown(descriptor, directory_stat.st_uid, directory_stat.st_gid)
    return descriptor


def _remove_stale_temporary_files(directory: Path) -> None:
    """Remove unlocked temporary files, which killed writers left. One may be empty, if it was never flushed."""
    for temporary_path in directory.glob(f".*.{'[0-9a-f]' * 12}.draft"):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(temporary_path.lstat().st_mode):
                with open(temporary_path, "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    temporary_path.unlink()
