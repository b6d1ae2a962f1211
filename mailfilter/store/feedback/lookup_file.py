"""This host's copy of the feedback records, in a memory-mapped file, so that classification needs no database query.

An entry is two 64-bit integers: a bucket, and an item whose lowest three bits hold a value. The file contains a header,
the sorted buckets, their items, and then the changes appended since. A value of 0 removes an entry.
The database stores the same entries as rows, so a missing or damaged file is rebuilt.
"""

import mmap
import os
import struct
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from mailfilter.store.files import write_atomically

FILE_NAME = "people.bin"
ENTRY_STRUCT = struct.Struct("<qq")
VALUE_MASK = 7

# Magic, checksum of the sorted section, its entry count, and the number and token of its last change.
_HEADER_STRUCT = struct.Struct("<8sQqqq")
_MAGIC = b"mfpeop1\n"
# A change's number and token, and the length and checksum of the entries that follow.
_CHANGE_HEADER_STRUCT = struct.Struct("<qqqQ")


class LookupTable:
    """A loaded lookup file. `version` is the number and token of its last change. `size` is the bytes loaded."""

    def __init__(self) -> None:
        self.version = (0, 0)
        self.appended_count = self.size = 0
        self._buckets = self._items = memoryview(b"").cast("q")
        self._appended_entries: dict[int, dict[int, int]] = {}
        self._top_bytes: set[int] = set()

    def has_topic(self, topic: int) -> bool:
        """Return whether any bucket has `topic` as its top byte."""
        return topic in self._top_bytes

    def has_bucket(self, bucket: int) -> bool:
        """Return whether `bucket` may have entries."""
        index = bisect_left(self._buckets, bucket)
        return bucket in self._appended_entries or (index < len(self._buckets) and self._buckets[index] == bucket)

    def list_items(self, bucket: int) -> list[int]:
        """Return the items in `bucket`, without their values."""
        if not self.has_bucket(bucket):
            return []
        start = bisect_left(self._buckets, bucket)
        entries = self._items[start : bisect_right(self._buckets, bucket, start)]
        values = {entry & ~VALUE_MASK: entry & VALUE_MASK for entry in entries} | self._appended_entries.get(bucket, {})
        return [item for item, value in values.items() if value]

    def get(self, bucket: int, item: int) -> int:
        if bucket in self._appended_entries and item in self._appended_entries[bucket]:
            return self._appended_entries[bucket][item]
        start = bisect_left(self._buckets, bucket)
        end = bisect_right(self._buckets, bucket, start)
        index = bisect_left(self._items, item, start, end)
        return self._items[index] & VALUE_MASK if index < end and self._items[index] & ~VALUE_MASK == item else 0

    def _map_file(self, descriptor: int) -> None:
        """Map the sorted section. If the file is damaged, the table stays empty."""
        header = os.pread(descriptor, _HEADER_STRUCT.size, 0)
        magic, checksum, entry_count, number, token = _HEADER_STRUCT.unpack(header.ljust(_HEADER_STRUCT.size))
        size = _HEADER_STRUCT.size + entry_count * ENTRY_STRUCT.size
        if magic != _MAGIC or not _HEADER_STRUCT.size <= size <= os.fstat(descriptor).st_size:
            return
        sorted_section = memoryview(mmap.mmap(descriptor, size, prot=mmap.PROT_READ))[_HEADER_STRUCT.size :]
        if xxh3_64_intdigest(sorted_section) == checksum:
            self._buckets, self._items = sorted_section.cast("q")[:entry_count], sorted_section.cast("q")[entry_count:]
            self.version, self.size = (number, token), size
            index = 0
            while index < entry_count:
                self._top_bytes.add(topic := self._buckets[index] >> 56)
                index = bisect_left(self._buckets, topic + 1 << 56)

    def _read_changes(self, descriptor: int) -> None:
        """Load appended changes up to the first truncated one, which is being written or will be overwritten."""
        size = self.size
        remaining = memoryview(os.pread(descriptor, max(os.fstat(descriptor).st_size - size, 0), size))
        while len(remaining) >= _CHANGE_HEADER_STRUCT.size:
            number, token, length, checksum = _CHANGE_HEADER_STRUCT.unpack_from(remaining)
            entries, remaining = (
                remaining[_CHANGE_HEADER_STRUCT.size :][:length],
                remaining[_CHANGE_HEADER_STRUCT.size :][length:],
            )
            if len(entries) != length or xxh3_64_intdigest(entries) != checksum:
                break
            for bucket, item in ENTRY_STRUCT.iter_unpack(entries):
                self._appended_entries.setdefault(bucket, {})[item & ~VALUE_MASK] = item & VALUE_MASK
                self._top_bytes.add(bucket >> 56)
            self.version, self.appended_count = (number, token), self.appended_count + length // ENTRY_STRUCT.size
            self.size += _CHANGE_HEADER_STRUCT.size + length


_EMPTY_TABLE = LookupTable()
_cache: dict[Path, tuple[os.stat_result, LookupTable]] = {}
_cache_lock = threading.Lock()


def load(path: Path) -> LookupTable:
    """Return the current table at `path`, or an empty one if it is unreadable. A cache hit costs one `stat` call."""
    try:
        file_stat = os.stat(path)
        cached_stat, table = _cache.get(path, (None, _EMPTY_TABLE))
        if cached_stat and (cached_stat.st_ino, cached_stat.st_size, cached_stat.st_ctime_ns) == (
            file_stat.st_ino,
            file_stat.st_size,
            file_stat.st_ctime_ns,
        ):
            return table
        with _cache_lock, open(path, "rb") as file:
            file_stat = os.fstat(file.fileno())
            # The mapping prevents reuse of its file's inode, so an equal inode number implies the same file.
            if not (cached_stat and cached_stat.st_ino == file_stat.st_ino and 0 < table.size <= file_stat.st_size):
                table = LookupTable()
                table._map_file(file.fileno())
            if table.size:
                table._read_changes(file.fileno())
            for cached_path in [cached_path for cached_path in _cache if not cached_path.exists()]:
                del _cache[cached_path]
            _cache[path] = file_stat, table
            return table
    except OSError:
        return _EMPTY_TABLE


def write(path: Path, entries: Iterable[tuple[int, int]], version: tuple[int, int]) -> None:
    """Replace the file with `entries`, which must be sorted. This and `append_changes` require `lock_mapped_files`."""
    buckets, items = np.fromiter(entries, np.dtype(("<i8", 2))).T.copy()
    checksum = xxh3_64(buckets.data)
    checksum.update(items.data)
    with write_atomically(path) as file:
        file.writelines(
            (_HEADER_STRUCT.pack(_MAGIC, checksum.intdigest(), len(buckets), *version), buckets.data, items.data)
        )


def append_changes(path: Path, table: LookupTable, changes: Iterable[tuple[int, int, bytes]]) -> None:
    """Append `changes`, each (number, token, packed entries), to the file that `table` was loaded from."""
    with open(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
        file.truncate(file.seek(table.size))
        for number, token, entries in changes:
            file.write(_CHANGE_HEADER_STRUCT.pack(number, token, len(entries), xxh3_64_intdigest(entries)) + entries)
