"""The index of popular domains: a header, then sorted 64-bit hashes, in a file that every process maps.

The package has an index that the build hook writes. With `popular_domains_file`, the home has one that replaces it.
Loading never raises: a missing or damaged index reads as absent. `update_site_index` raises MailfilterError.
"""

import mmap
import os
import re
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from xxhash import xxh3_64_intdigest

from mailfilter.errors import MailfilterError
from mailfilter.store.files import make_home, translate_os_errors, write_atomically

if TYPE_CHECKING:
    from mailfilter.config.settings import Settings

FILE_NAME = "popular_domains.bin"
PACKAGED_INDEX_PATH = Path(__file__).with_name(FILE_NAME)
# Keeps the file within 16 MB. The rest of a longer list is ignored.
MAX_HASH_COUNT = 1_990_000

# The magic, the hash of the source's identifier, and the number of hashes. Native byte order: the file is host-local.
_HEADER = struct.Struct("=8sQQ")
_MAGIC = b"mfpopd1\n"
_HASH_SIZE = 8
_EMPTY_LIST_MESSAGE = "popular_domains_file {} lists no domain; expected DOMAIN or RANK,DOMAIN lines"
# The lookbehind keeps `search` from retrying at each character of a word without a dot, such as the rank.
_HOST_PATTERN = re.compile(r"(?<![\w-])[\w-]++(?:\.[\w-]++)++")


class DomainIndex:
    """A read-only set of registrable domains."""

    def __init__(self, hashes: memoryview | tuple[()] = (), source_hash: int = 0) -> None:
        self._hashes, self.source_hash = hashes, source_hash

    def __len__(self) -> int:
        return len(self._hashes)

    def __contains__(self, domain: object) -> bool:
        key = _hash_text(str(domain))
        index = bisect_left(self._hashes, key)
        return index < len(self._hashes) and self._hashes[index] == key


def load_index(settings: Settings) -> DomainIndex:
    """Return the index of `popular_domains_file`, or the packaged one if that is unset or not indexed yet."""
    if settings.popular_domains_file:
        with suppress(OSError):
            path = settings.home / FILE_NAME
            file_stat = os.stat(path)
            if index := _map_index_version(path, file_stat.st_ino, file_stat.st_ctime_ns):
                return index
    return load_packaged_index()


@cache
def load_packaged_index() -> DomainIndex:
    return _map_index(PACKAGED_INDEX_PATH)


def update_site_index(settings: Settings) -> None:
    """Index `popular_domains_file` if it is set and has changed. Indexing a million lines takes a few seconds.

    If the file is unreadable or empty, keep a valid index. `check_site_list` reports that error.
    """
    if not (source := settings.popular_domains_file):
        return
    path = settings.home / FILE_NAME
    if _map_index(path) and check_site_list(settings):
        return
    with translate_os_errors("read", source):
        source_id = _get_source_id(source)
        if is_index_current(path, source_id):
            return
        hashes = _hash_hosts(_read_hosts(source))
    if not hashes:
        raise MailfilterError(_EMPTY_LIST_MESSAGE.format(source))
    with translate_os_errors("write", path):
        make_home(settings.home)
        _write_hashes(path, hashes, source_id)


def check_site_list(settings: Settings) -> str:
    """Return the error message if `popular_domains_file` is unreadable or lists no domain, or else ""."""
    if not (source := settings.popular_domains_file):
        return ""
    try:
        with translate_os_errors("read", source):
            return "" if any(_read_hosts(source)) else _EMPTY_LIST_MESSAGE.format(source)
    except MailfilterError as error:
        return str(error)


def is_site_index_current(settings: Settings) -> bool:
    """Return whether `popular_domains_file` is unset or indexed. Raises OSError if it is missing."""
    source = settings.popular_domains_file
    return not source or is_index_current(settings.home / FILE_NAME, _get_source_id(source))


def _get_source_id(source: Path) -> str:
    file_stat = source.stat()
    return f"{source} {file_stat.st_size} {file_stat.st_mtime_ns}"


def is_index_current(path: Path, source_id: str) -> bool:
    return _map_index(path).source_hash == _hash_text(source_id)


def write_index(path: Path, hosts: Iterable[str], source_id: str, excluded_domains: Iterable[str] = ()) -> None:
    """Index the registrable domains of `hosts`, which are in lower case and in descending order of priority."""
    hashes = _hash_hosts(hosts)
    hashes.difference_update(map(_hash_text, excluded_domains))
    _write_hashes(path, hashes, source_id)


def _hash_hosts(hosts: Iterable[str]) -> set[int]:
    """Return about MAX_HASH_COUNT hashes at most, and consume no more of `hosts` than those need.

    The last two and the last three labels of each host are stored, which is much faster than consulting the Public
    Suffix List. Whichever of them is not a registrable domain is never looked up.
    """
    hashes: set[int] = set()
    for host in hosts:
        labels = host.rsplit(".", 3)
        hashes.add(_hash_text(".".join(labels[-2:])))
        if len(labels) > 2 and labels[-3] != "www":
            hashes.add(_hash_text(".".join(labels[-3:])))
        if len(hashes) >= MAX_HASH_COUNT:
            break
    return hashes


def _write_hashes(path: Path, hashes: set[int], source_id: str) -> None:
    with write_atomically(path) as file:
        file.write(_HEADER.pack(_MAGIC, _hash_text(source_id), len(hashes)))
        file.write(array("Q", sorted(hashes)))


def _read_hosts(source: Path) -> Iterator[str]:
    """Yield the first host name of each line, in ASCII. Lines without one, and text after `#`, are ignored."""
    with open(source, "rb") as file:
        encoding = "utf-16" if file.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
    with open(source, encoding=encoding, errors="replace") as lines:
        for line in lines:
            if match := _HOST_PATTERN.search(line.partition("#")[0].lower()):
                if (host := match[0]).isascii():
                    yield host
                else:
                    with suppress(UnicodeError):
                        yield host.encode("idna").decode()


@lru_cache(maxsize=4)
def _map_index_version(path: Path, inode: int, ctime_ns: int) -> DomainIndex:
    """`inode` and `ctime_ns` only key the cache, so that a replaced file is mapped again."""
    return _map_index(path)


def _map_index(path: Path) -> DomainIndex:
    with suppress(OSError, ValueError, struct.error), open(path, "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        magic, source_hash, count = _HEADER.unpack_from(mapped)
        if magic == _MAGIC and len(mapped) == _HEADER.size + count * _HASH_SIZE:
            return DomainIndex(memoryview(mapped)[_HEADER.size :].cast("Q"), source_hash)
    return DomainIndex()


def _hash_text(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="replace"))
