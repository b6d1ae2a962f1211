"""This host's copy of the model: a file that every process maps, and that is replaced or updated in place.

Bytes 0-19 are MAGIC, the version, and an XXH3 checksum of the remainder. JSON follows, padded to 4 KB, then the table
of little-endian 32-bit cells, then the site dictionary. An invalid file raises DamagedError.

A training example changes a few thousand cells across the table, so a small update is made in place, where every
process sees it without a second copy in memory. During the update the checksum is 0, and the table is a mix of two
similar models, which scores as well as either. If the writer dies, the file stays in use until a sync replaces it.
"""

import errno
import json
import mmap
import os
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from mailfilter.errors import DamagedError, TemporaryError
from mailfilter.store.daemon_lock import try_lock
from mailfilter.store.files import make_home, translate_os_errors, write_atomically

if TYPE_CHECKING:
    from numpy.typing import NDArray

FILE_NAME = "model.bin"
MAGIC = b"mfmodel\n"
VERSION = 1

_PREFIX_STRUCT = struct.Struct("<8sIQ")
_TABLE_OFFSET = 4096
_UPDATING_CHECKSUM = 0
_MAX_INPLACE_CELL_COUNT = 1 << 20


class Revision(NamedTuple):
    """A model version. The random `token` distinguishes equal numbers from different ledgers, or after a restore."""

    number: int = 0
    token: str = ""


class StoredModel(NamedTuple):
    revision: Revision
    metadata: dict[str, Any]
    table: NDArray[np.uint32]
    dictionary: str


# Represents an untrained ledger. A missing file would not distinguish that from a host that has not synced.
EMPTY_MODEL = StoredModel(Revision(), {}, np.empty(0, np.uint32), "")


class ModelFile:
    """A memory-mapped model file. `stored_model.revision.token` is "" if the header was read during an update."""

    def __init__(self, path: Path) -> None:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size < _TABLE_OFFSET:
                raise DamagedError(f"{path} is truncated")
            self._mmap = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        magic, version, checksum = _PREFIX_STRUCT.unpack_from(self._mmap)
        if magic == MAGIC and version != VERSION:
            raise DamagedError(f"{path} comes from another release (format {version}; this one reads {VERSION})")
        is_checksum_valid = (
            checksum == _UPDATING_CHECKSUM
            or xxh3_64(memoryview(self._mmap)[_PREFIX_STRUCT.size :]).intdigest() == checksum
        )
        # If the stored checksum has changed since it was read, a concurrent update explains the mismatch.
        if magic != MAGIC or not (is_checksum_valid or _PREFIX_STRUCT.unpack_from(self._mmap)[2] != checksum):
            raise DamagedError(f"{path} is damaged")
        self._path = path
        self._read_header()

    def has_changed(self) -> bool:
        return self._mmap[: _PREFIX_STRUCT.size] != self._prefix

    def reload_header(self) -> ModelFile:
        """Return a copy that shares the mapping and has a reread header. Other threads may be using `self`."""
        file = copy(self)
        file._read_header()
        return file

    def _read_header(self) -> None:
        # Retry, because a concurrent writer may have written only part of the header.
        for _ in range(10):
            header = self._mmap[:_TABLE_OFFSET]
            with suppress(ValueError):
                (number, token), metadata, cell_count = json.loads(header[_PREFIX_STRUCT.size :])
                table = np.frombuffer(self._mmap, "<u4", cell_count, _TABLE_OFFSET)
                revision = Revision(
                    number, "" if _PREFIX_STRUCT.unpack_from(header)[2] == _UPDATING_CHECKSUM else token
                )
                self.stored_model = StoredModel(
                    revision, metadata, table, self._mmap[_TABLE_OFFSET + table.nbytes :].decode()
                )
                self._prefix = header[: _PREFIX_STRUCT.size]
                return
            time.sleep(0.001)
        raise DamagedError(f"{self._path} is damaged")


def write(path: Path, model: StoredModel, on_disk: StoredModel | None = None, *, durable: bool = True) -> None:
    """Write `model` to `path`, in place if it is similar to `on_disk`. Requires `lock_mapped_files`.

    Unless `durable` is set, a power failure may leave a file that must be rebuilt.
    """
    header_json = (
        json.dumps([model.revision, model.metadata, len(model.table)])
        .encode()
        .ljust(_TABLE_OFFSET - _PREFIX_STRUCT.size)
    )
    sections = header_json, model.table.data, model.dictionary.encode()
    checksum = xxh3_64()
    for section in sections:
        checksum.update(section)
    prefix = _PREFIX_STRUCT.pack(MAGIC, VERSION, checksum.intdigest())
    changed_indices = _find_changed_cells(on_disk, model)
    if changed_indices is None:
        require_free_space(path, model)
        for temporary_path in path.parent.glob(f".{path.name}.*.draft"):  # left by a killed process
            temporary_path.unlink()
        with write_atomically(path) as file:
            file.writelines((prefix, *sections))
        return
    with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    with mapping:
        mapping[: _PREFIX_STRUCT.size] = _PREFIX_STRUCT.pack(MAGIC, VERSION, _UPDATING_CHECKSUM)
        np.frombuffer(mapping, "<u4", len(model.table), _TABLE_OFFSET)[changed_indices] = model.table[changed_indices]
        mapping[_PREFIX_STRUCT.size : _TABLE_OFFSET] = header_json
        mapping[: _PREFIX_STRUCT.size] = prefix
        if durable:
            mapping.flush()


def require_free_space(path: Path, model: StoredModel, on_disk: StoredModel | None = None) -> None:
    """Raise OSError if `write` would fill the disk, which the quarantine also needs."""
    disk_stats = os.statvfs(path.parent)
    is_space_low = disk_stats.f_blocks and disk_stats.f_bavail * disk_stats.f_frsize < model.table.nbytes * 1.1
    if is_space_low and _find_changed_cells(on_disk, model) is None:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _find_changed_cells(old: StoredModel | None, new: StoredModel) -> NDArray[np.intp] | None:
    """Return the indices of the cells that differ, or None if the models differ too much for an in-place update."""
    if not (old and old.revision.token and new.revision.token and old.dictionary == new.dictionary):
        return None
    if any(old.metadata.get(name) != new.metadata.get(name) for name in ("features", "segmenter", "libraries")):
        return None
    changed_mask = old.table != new.table
    return changed_mask.nonzero()[0] if np.count_nonzero(changed_mask) <= _MAX_INPLACE_CELL_COUNT else None


@contextmanager
def lock_mapped_files(path: Path, timeout: float) -> Iterator[None]:
    """Hold this host's write lock on the home's mapped files, so that an older version never replaces a newer one."""
    deadline = time.monotonic() + timeout
    with translate_os_errors("write", path), ExitStack() as stack:
        make_home(path.parent)
        directory_fd = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, directory_fd)
        while not try_lock(directory_fd):
            if time.monotonic() > deadline:
                raise TemporaryError(f"{path} is still being written by another process")
            time.sleep(0.005)
        yield
