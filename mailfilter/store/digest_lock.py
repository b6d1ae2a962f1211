"""Serializes `digest` runs across all hosts of a database. Raises TemporaryError.

The lock is the write lock of a schema with no tables, so it blocks nothing else and is released when its process dies.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mailfilter.config.settings import Settings
from mailfilter.store.db.database import Schema, open_database

SCHEMA = Schema("digest", 1, ())
_DATABASE_TIMEOUT = 600
# PostgreSQL releases the lock of a host that is idle for this many seconds, which exceeds the longest delivery.
_IDLE_TRANSACTION_TIMEOUT = 3000


@contextmanager
def acquire_digest_lock(settings: Settings) -> Iterator[Callable[[], object]]:
    """Hold the digest lock. Yield a function that renews the lock, and raises if it was lost."""
    with (
        open_database(settings, SCHEMA, create=True, timeout=_DATABASE_TIMEOUT) as database,
        database.begin_write(_IDLE_TRANSACTION_TIMEOUT),
    ):
        yield lambda: database.query("SELECT 1")
