"""The journal of `init`: for each step, the state of its files before and after, from which it can be undone.

It is replaced atomically before and after each step, so a killed run can be undone too. An unreadable journal raises
DamagedError, and a failed file operation OSError.
"""

import contextlib
import glob
import json
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mailfilter.errors import DamagedError, TemporaryError
from mailfilter.store.daemon_lock import try_lock
from mailfilter.store.files import make_home, write_atomically

_FORMAT_VERSION = 1


class FileState(NamedTuple):
    """`mode` includes the file type. `content` is a file's bytes as Latin-1, or a symlink's target."""

    mode: int
    uid: int
    gid: int
    content: str


type Snapshot = dict[str, FileState]
# The JSON values that a component needs to activate or revert one step.
type StepData = dict[str, Any]


class JournalEntry(NamedTuple):
    """`patterns` are the globs of the step's files. `after` is None if the step was interrupted."""

    component: str
    description: str
    data: StepData
    patterns: Sequence[str]
    before: Snapshot
    after: Snapshot | None


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries = self._load_entries()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other runs. Raise TemporaryError if one is active, or changed the journal since it was loaded."""
        make_home(self.path.parent)
        directory_fd = os.open(self.path.parent, os.O_RDONLY)
        try:
            if not try_lock(directory_fd) or self._load_entries() != self.entries:
                raise TemporaryError("another `mailfilter init` is running or has just finished; run this one again")
            yield
        finally:
            os.close(directory_fd)

    def save(self) -> None:
        if not self.entries:
            self.path.unlink(missing_ok=True)
            return
        document = {"version": _FORMAT_VERSION, "entries": [entry._asdict() for entry in self.entries]}
        with write_atomically(self.path) as file:
            file.write(json.dumps(document, indent=1).encode())

    def _load_entries(self) -> list[JournalEntry]:
        try:
            document = json.loads(self.path.read_bytes())
            if document["version"] != _FORMAT_VERSION:
                raise DamagedError(f"{self.path} was written by a newer release; upgrade this host")
            return [_parse_entry(fields) for fields in document["entries"]]
        except FileNotFoundError:
            return []
        except ValueError, KeyError, TypeError, AttributeError:
            raise DamagedError(f"{self.path} is damaged; remove it, and undo earlier runs by hand") from None


def take_snapshot(patterns: Sequence[str]) -> Snapshot:
    """Return the state of each path that matches one of the globs `patterns`, without following symlinks."""
    paths = (path for pattern in patterns for path in glob.glob(pattern, recursive=True))
    return {str(Path(path)): _read_state(Path(path)) for path in paths if os.path.lexists(path)}


def restore_state(path: Path, state: FileState | None) -> None:
    """Give `path` the `state`, or remove it for None. A directory that is not empty stays."""
    if state is None:
        if path.is_dir(follow_symlinks=False):
            with contextlib.suppress(OSError):
                path.rmdir()
        else:
            path.unlink(missing_ok=True)
    elif stat.S_ISLNK(state.mode):
        path.unlink(missing_ok=True)
        path.symlink_to(state.content)
    elif stat.S_ISREG(state.mode):
        with write_atomically(path) as file:
            file.write(state.content.encode("latin-1"))
            with contextlib.suppress(PermissionError):  # only root can assign any owner and group
                os.fchown(file.fileno(), state.uid, state.gid)
            os.fchmod(file.fileno(), stat.S_IMODE(state.mode))


def replace_content(path: Path, content: bytes) -> None:
    """Write `path` atomically, keeping its owner and mode. A new file is private."""
    state = _read_state(path) if path.exists() else FileState(stat.S_IFREG | 0o600, -1, -1, "")
    restore_state(path, state._replace(content=content.decode("latin-1")))


def _read_state(path: Path) -> FileState:
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        content = os.readlink(path)
    else:
        content = path.read_bytes().decode("latin-1") if stat.S_ISREG(status.st_mode) else ""
    return FileState(status.st_mode, status.st_uid, status.st_gid, content)


def _parse_entry(fields: dict[str, Any]) -> JournalEntry:
    for key in ("before", "after"):
        fields[key] = fields[key] and {path: FileState(*state) for path, state in fields[key].items()}
    return JournalEntry(**fields)
