"""The file lock that a running daemon holds in its home. Unlike a connection attempt, it detects a saturated daemon."""

import fcntl
import os
import time
from pathlib import Path

from mailfilter.errors import MailfilterError
from mailfilter.store.files import create_private_file, make_home

_FILE_NAME = "daemon.lock"


def lock_home(home: Path) -> int:
    """Acquire the daemon lock of `home` and return its file descriptor. Raise MailfilterError if it is taken."""
    make_home(home)
    try:
        lock_fd = create_private_file(home / _FILE_NAME)
    except FileExistsError:
        lock_fd = os.open(home / _FILE_NAME, os.O_RDONLY | os.O_NOFOLLOW)
    # `is_daemon_running` holds the lock briefly, so one failed attempt does not imply another daemon.
    for _ in range(10):
        if try_lock(lock_fd, fcntl.LOCK_EX):
            return lock_fd
        time.sleep(0.02)
    raise MailfilterError(
        f"a daemon is already running on {home}; one daemon can serve every protocol, "
        "and a second needs a --home of its own"
    )


def is_daemon_running(home: str | os.PathLike[str]) -> bool:
    try:
        with open(Path(home, _FILE_NAME), "rb") as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def try_lock(descriptor: int, operation: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
