"""Lists a Maildir, and locates a message after a mail client has renamed it.

A file's name is a unique part, which never changes, and then its flags: https://cr.yp.to/proto/maildir.html.
A directory that cannot be listed, or a message that no longer exists, raises OSError.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from functools import lru_cache

from mailfilter.sources.entry import Entry, compute_location_hash, parse_junk_keyword
from mailfilter.sources.progress import ProgressTracker

# In the order in which messages move, so that a listing includes a moving message at least once.
SUBDIRECTORIES = ("new", "cur")
_MAX_ATTEMPT_COUNT = 5
# On file systems that forbid colons in names, programs write ! or ; instead.
split_flags = re.compile(r"[:!;]2,").split


def is_maildir(path: str) -> bool:
    return os.path.isdir(f"{path}/cur") or (os.path.isdir(f"{path}/new") and os.path.isdir(f"{path}/tmp"))


def iter_entries(
    path: str, with_hashes: bool, tracker: ProgressTracker, subdirectories: tuple[str, ...] = SUBDIRECTORIES
) -> Iterator[Entry]:
    """Yield the messages without the trashed flag, in name order."""
    origin = os.path.abspath(path)
    keywords_by_flag = _read_keywords(path)
    for unique_name, file in tracker.track_steps(sorted(_list_files(path, subdirectories).items())):
        if entry := _build_entry(origin, unique_name, file, keywords_by_flag, with_hashes):
            yield entry


def iter_newest_entries(path: str) -> Iterator[Entry]:
    """Yield the messages without the trashed flag, most recently delivered, moved or flagged first.

    Each of those operations renames the file, which updates its ctime.
    """
    origin = os.path.abspath(path)
    keywords_by_flag = _read_keywords(path)
    files_with_ctime = []
    for unique_name, file in _list_files(path, SUBDIRECTORIES).items():
        try:
            files_with_ctime.append((os.stat(file).st_ctime_ns, unique_name, file))
        except OSError:  # just renamed, or unreadable, which its entry will report
            files_with_ctime.append((time.time_ns(), unique_name, file))
    for _, unique_name, file in sorted(files_with_ctime, reverse=True):
        if entry := _build_entry(origin, unique_name, file, keywords_by_flag, True):
            yield entry


def _build_entry(
    origin: str, unique_name: str, file: str, keywords_by_flag: dict[str, bytes], with_hashes: bool
) -> Entry | None:
    flags = file[file.rindex("/") + 1 + len(unique_name) :]
    if "T" in flags:
        return None
    try:
        stat_result = retry_after_rename(file, os.stat) if with_hashes else None
    except OSError as error:
        return Entry(file, error_message=f"{file}: {error.strerror}")
    keywords = [keyword for flag, keyword in keywords_by_flag.items() if flag in flags]
    return Entry(
        file,
        None,
        compute_location_hash(f"{origin}/{unique_name} {stat_result.st_size} {stat_result.st_mtime_ns}")
        if stat_result
        else 0,
        unread="S" not in flags,
        answered="R" in flags,
        forwarded="P" in flags or b"$forwarded" in keywords,
        flagged="F" in flags,
        arrived_at=stat_result.st_mtime if stat_result else 0.0,
        junk_keyword=parse_junk_keyword(keywords),
    )


def _read_keywords(path: str) -> dict[str, bytes]:
    """Return the lowercase keywords in dovecot-keywords by their flag, which is the letter for their index."""
    try:
        with open(f"{path}/dovecot-keywords", "rb") as file:
            matches = re.findall(rb"(?m)^(\d\d?) (\$\S+)", file.read(1 << 16))
    except OSError:
        return {}
    return {chr(ord("a") + int(index)): keyword.lower() for index, keyword in matches}


def retry_after_rename[T](file: str, action: Callable[[str], T]) -> T:
    """Call `action` on `file`. If it was renamed within a Maildir, retry with its current path."""
    for _ in range(_MAX_ATTEMPT_COUNT):
        try:
            return action(file)
        except FileNotFoundError:
            current_path = find_current_path(file)
            if current_path is None:
                raise
            file = current_path
    return action(file)


def find_current_path(file: str) -> str | None:
    directory, name = os.path.split(os.path.abspath(file))
    path, subdirectory = os.path.split(directory)
    if subdirectory not in SUBDIRECTORIES:
        return None
    unique_name = split_flags(name)[0]
    current_path = _list_files_cached(path, get_mtimes(path, SUBDIRECTORIES)).get(unique_name)
    if current_path and not os.path.lexists(
        current_path
    ):  # renamed again within the resolution of the directory's mtime
        _list_files_cached.cache_clear()
    return current_path


@lru_cache(maxsize=1)
def _list_files_cached(path: str, mtimes: tuple[int, ...]) -> dict[str, str]:
    """Cache the listing, keyed by `mtimes`, so that one listing suffices after a whole folder is marked as read."""
    return _list_files(path, SUBDIRECTORIES)


def _list_files(path: str, subdirectories: tuple[str, ...]) -> dict[str, str]:
    """Return each message's path, keyed by the unique part of its name."""
    files: dict[str, str] = {}
    for _ in range(_MAX_ATTEMPT_COUNT):
        initial_mtimes = get_mtimes(path, subdirectories)
        for subdirectory in subdirectories:
            directory = os.path.join(path, subdirectory, "")
            if os.path.lexists(directory[:-1]):
                files.update(
                    {split_flags(name)[0]: directory + name for name in os.listdir(directory) if name[0] != "."}
                )
        # A file renamed during a listing may be missing from it under both names.
        if get_mtimes(path, subdirectories) == initial_mtimes:
            break
    return files


def get_mtimes(path: str, subdirectories: tuple[str, ...] = SUBDIRECTORIES) -> tuple[int, ...]:
    directories = (os.path.join(path, subdirectory) for subdirectory in subdirectories)
    return tuple(os.stat(directory).st_mtime_ns for directory in directories if os.path.lexists(directory))
