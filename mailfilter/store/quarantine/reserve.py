"""Reserves disk space in the home directory, because even deleting a row needs space for SQLite's WAL.

The reserve is a file of a few megabytes. Never raises: a missing reserve only makes a full disk harder to recover from.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mailfilter.store.files import create_private_file

_FILE_NAME = "quarantine.reserve"
_MAX_RESERVE_SIZE = 4 << 20


def ensure_reserve(home: Path) -> None:
    """Create the reserve file, unless the disk is so full that another process may have freed it on purpose."""
    with suppress(OSError):
        reserve_bytes, free_bytes = _get_reserve_and_free_bytes(home)
        if free_bytes >= 2 * reserve_bytes:
            _write_reserve_file(home, reserve_bytes)


@contextmanager
def use_reserve(home: Path) -> Iterator[None]:
    """On a full disk, delete the reserve file for the duration of the block, and recreate it on exit."""
    was_freed = False
    with suppress(OSError):
        reserve_bytes, free_bytes = _get_reserve_and_free_bytes(home)
        if free_bytes < reserve_bytes:
            (home / _FILE_NAME).unlink()
            was_freed = True
    try:
        yield
    finally:
        if was_freed:
            with suppress(OSError):
                _write_reserve_file(home, min(_get_reserve_and_free_bytes(home)))


def _write_reserve_file(home: Path, size: int) -> None:
    path = home / _FILE_NAME
    if not os.path.lexists(path) or path.lstat().st_size < size:
        path.unlink(missing_ok=True)
        with open(create_private_file(path), "wb") as file:
            file.write(os.urandom(size))  # random, because a compressing file system allocates no space for zeros


def _get_reserve_and_free_bytes(home: Path) -> tuple[int, int]:
    disk_stats = os.statvfs(home)
    return min(
        _MAX_RESERVE_SIZE, disk_stats.f_blocks * disk_stats.f_frsize // 4
    ), disk_stats.f_bavail * disk_stats.f_frsize
