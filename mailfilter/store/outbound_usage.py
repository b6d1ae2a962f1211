"""Counts the recipients of each login in a sliding window of one hour, for `outbound_limit`.

Each login has one JSON file in the home, which the workers update under a file lock. No database is involved, so an
outage cannot delay mail, and each host counts separately. A damaged file counts as empty. Updates raise OSError.
"""

import fcntl
import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path

from mailfilter.store.files import create_private_file, make_home

# The number is the format's version.
DIRECTORY_NAME = "outbound-1"
WINDOW_SECONDS = 3600
_BUCKET_SECONDS = 10


@dataclass
class OutboundUsage:
    """One login's last hour. `limit` applied to its latest message. The counters are keyed by `_get_bucket`."""

    login: str = ""
    limit: int = 0
    recipient_counts: Counter[int] = field(default_factory=Counter)
    deferral_counts: Counter[int] = field(default_factory=Counter)

    @property
    def recipient_count(self) -> int:
        return self.recipient_counts.total()

    @property
    def deferral_count(self) -> int:
        return self.deferral_counts.total()


def reserve_recipients(home: Path, login: str, recipient_count: int, limit: int, now: float) -> bool:
    """Count one message and return True, or record a deferral if it would exceed `limit` and is not the first."""
    with _update_usage(home, login, now) as usage:
        usage.limit = limit
        if usage.recipient_count and usage.recipient_count + recipient_count > limit:
            usage.deferral_counts[_get_bucket(now)] += 1
            return False
        usage.recipient_counts[_get_bucket(now)] += recipient_count
        return True


def release_recipients(home: Path, login: str, recipient_count: int, reserved_at: float, now: float) -> None:
    """Subtract recipients that were reserved at the Unix time `reserved_at`, and then not accepted."""
    with _update_usage(home, login, now) as usage:
        usage.recipient_counts -= Counter({_get_bucket(reserved_at): recipient_count})


def list_exceeded_logins(home: Path, now: float) -> list[OutboundUsage]:
    """Return the usage of each login that is over its limit, or was deferred within the window. Never raises."""
    exceeded = []
    for path in (home / DIRECTORY_NAME).glob("*.json"):
        with suppress(OSError):
            if path.stat().st_mtime > now - 2 * WINDOW_SECONDS:
                with open(path, "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH)
                    usage = _parse_usage(file.read(), now)
                if usage.deferral_count or usage.recipient_count > usage.limit:
                    exceeded.append(usage)
    return sorted(exceeded, key=lambda usage: usage.login)


@contextmanager
def _update_usage(home: Path, login: str, now: float) -> Iterator[OutboundUsage]:
    path = home / DIRECTORY_NAME / f"{blake2b(login.encode(), digest_size=16).hexdigest()}.json"
    if not path.exists():
        make_home(path.parent)
        with suppress(FileExistsError):
            os.close(create_private_file(path))
    with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW), "rb+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        usage = _parse_usage(file.read(), now)
        yield usage
        file.seek(0)
        file.write(json.dumps(vars(usage) | {"login": login}).encode())
        file.truncate()


def _parse_usage(content: bytes, now: float) -> OutboundUsage:
    """Parse a file's `content`. Drop the expired buckets, and those far ahead of a clock that was set back."""

    def parse_counts(counts: dict[str, int]) -> Counter[int]:
        pairs = ((int(bucket), int(count)) for bucket, count in counts.items())
        return Counter({bucket: count for bucket, count in pairs if abs(now - bucket) < WINDOW_SECONDS})

    try:
        stored = json.loads(content)
        return OutboundUsage(
            str(stored["login"]),
            int(stored["limit"]),
            parse_counts(stored["recipient_counts"]),
            parse_counts(stored["deferral_counts"]),
        )
    except ValueError, KeyError, TypeError, AttributeError:
        return OutboundUsage()


def _get_bucket(unix_time: float) -> int:
    """Return the Unix time at which the interval that contains `unix_time` starts."""
    return int(unix_time) // _BUCKET_SECONDS * _BUCKET_SECONDS
