"""Records which messages a worker was parsing when it crashed, in shared memory that is mapped before the workers fork.

Each message hashes to a cell. A worker writes its PID to the cell before parsing and clears it afterwards, so a cell
with the PID of a dead process marks the message as suspect. Other messages of the same batch and hash collisions are
false positives, so a suspect is never rejected: it is parsed again in an isolated process.
"""

import mmap
import os
import re

from xxhash import xxh3_64_intdigest

from mailfilter.message.headers.tagging import find_header_end

CELL_COUNT = 1 << 18
_SUBJECT_PATTERN = re.compile(rb"\nSubject:[^\r\n]{0,200}")


class CrashMarkers:
    def __init__(self) -> None:
        self._reader_pids = memoryview(mmap.mmap(-1, 4 * CELL_COUNT)).cast("I")

    def mark(self, cell_index: int) -> None:
        self._reader_pids[cell_index] = os.getpid()

    def clear(self, cell_index: int) -> None:
        self._reader_pids[cell_index] = 0

    def is_suspect(self, cell_index: int) -> bool:
        reader_pid = self._reader_pids[cell_index]
        return bool(reader_pid) and not _is_process_running(reader_pid)


def compute_cell_index(raw: bytes) -> int:
    """Hash the body and Subject of `raw`. Other fields are ignored, because a retry has a new Received field."""
    header_end = find_header_end(raw)
    subject = _SUBJECT_PATTERN.search(raw, 0, header_end)
    return (
        xxh3_64_intdigest(memoryview(raw)[header_end:], xxh3_64_intdigest(subject[0] if subject else b"")) % CELL_COUNT
    )


def _is_process_running(pid: int) -> bool:
    """Return whether process `pid` still has an address space.

    An exiting process releases its memory before its sockets, so this is False by the time a client can retry.
    """
    try:
        with open(f"/proc/{pid}/statm", "rb") as statm:
            return not statm.read().startswith(b"0 ")
    except OSError:
        return False
