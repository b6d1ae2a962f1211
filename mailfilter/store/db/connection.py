"""The interface shared by SQLite and PostgreSQL: statements with `?` placeholders, and read and write transactions.

Every failure is a TemporaryError or a DamagedError with a one-line message. A connection may be used by one thread at
a time, and must not be used in a forked child.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import Any, ClassVar, Self

from mailfilter.errors import TemporaryError
from mailfilter.store.db.schema import ColumnType, Schema, Table

type Row = tuple[Any, ...]

# Seconds per attempt to acquire the write lock. Short attempts allow Ctrl-C, and distinguish a hung server from a
# busy one.
LOCK_ATTEMPT_TIMEOUT = 2
# Keeps each statement below both databases' limits on bound parameters.
_MAX_IN_CLAUSE_VALUE_COUNT = 500


def batch_in_clauses(values: Iterable[object]) -> Iterator[tuple[str, tuple[object, ...]]]:
    """Split `values` into batches, and yield each batch's `IN (?, ...)` clause with its parameters."""
    for batch in batched(values, _MAX_IN_CLAUSE_VALUE_COUNT, strict=False):
        yield f"IN ({', '.join('?' * len(batch))})", batch


class OutOfSpaceError(TemporaryError):
    """The local disk has too little free space for the transaction. A smaller transaction may succeed."""


class Database(ABC):
    """A connection to one schema. `name` appears in error messages. `timeout` is the write lock timeout in seconds."""

    COLUMN_TYPES: ClassVar[Mapping[ColumnType, str]]

    def __init__(self, name: str, schema: Schema, timeout: float) -> None:
        self.name = name
        self.schema = schema
        self.timeout = timeout
        self._in_transaction = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Row]:
        return self._execute_statement(sql, params)[0]

    def execute(self, sql: str, params: Sequence[object] = ()) -> int:
        """Return the number of changed rows. Outside `begin_write`, the statement runs in its own transaction."""
        with self.begin_write():
            return self._execute_statement(sql, params)[1]

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self.begin_write():
            self._execute_batch(sql, rows)

    @contextmanager
    def begin_write(self, idle_timeout: int = 0) -> Iterator[None]:
        """Run a transaction under the schema's write lock, which excludes other processes and hosts.

        Nested calls join the outermost transaction, which is durable when its block exits. If `idle_timeout` is
        nonzero, PostgreSQL aborts the transaction and releases the lock after that many idle seconds.
        """
        with self._begin_transaction(lambda: self._wait_for_lock(idle_timeout)):
            yield

    @contextmanager
    def begin_read(self) -> Iterator[None]:
        """Run a read transaction on a snapshot taken at its first query. It does not block writers."""
        with self._begin_transaction(self._start_read_transaction):
            yield

    @contextmanager
    def _begin_transaction(self, begin: Callable[[], None]) -> Iterator[None]:
        if self._in_transaction:
            yield
            return
        try:
            begin()
            self._in_transaction = True
            yield
            self._commit()
        except BaseException:
            self._rollback()
            raise
        finally:
            self._in_transaction = False

    def _wait_for_lock(self, idle_timeout: int) -> None:
        deadline = time.monotonic() + self.timeout
        while not self._try_start_write_transaction(
            max(1, int(1000 * min(LOCK_ATTEMPT_TIMEOUT, deadline - time.monotonic()))), idle_timeout
        ):
            if time.monotonic() >= deadline:
                raise TemporaryError(
                    f"{self.name} is still locked by another writer after {self.timeout:g} s; try again when it ends"
                )

    @abstractmethod
    def stream(self, sql: str, params: Sequence[object] = ()) -> Generator[Row]:
        """Yield rows in bounded memory. Exhaust or close the generator before the next statement."""

    @abstractmethod
    def get_current_time(self) -> float:
        """Return the Unix time from a clock that all hosts of this database share."""

    def require_free_space(self, size: int) -> None:
        if not self.has_free_space(size):
            raise OutOfSpaceError(f"{self.name}: the disk is full")

    @abstractmethod
    def has_free_space(self, size: int) -> bool:
        """Return False if the disk is known to have fewer than `size` bytes free."""

    @abstractmethod
    def purge_deleted_data(self) -> None:
        """Reclaim the space of committed deletions, and erase their content from the local files."""

    @abstractmethod
    def create_table(self, table: Table) -> None:
        """Create `table` without its indexes."""

    @abstractmethod
    def read_schema_version(self) -> int | None:
        """Return the stored schema version, or None if the tables do not exist."""

    @abstractmethod
    def write_schema_version(self) -> None:
        """Store `schema.version` as the version of the tables."""

    @abstractmethod
    def add_version_triggers(self) -> None:
        """Add triggers that reject writes from connections opened for a different schema version."""

    @abstractmethod
    def remove_version_triggers(self) -> None:
        """Drop the triggers of `add_version_triggers`, if they exist."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _execute_statement(self, sql: str, params: Sequence[object]) -> tuple[list[Row], int]: ...

    @abstractmethod
    def _execute_batch(self, sql: str, rows: Iterable[Sequence[object]]) -> None: ...

    @abstractmethod
    def _start_read_transaction(self) -> None: ...

    @abstractmethod
    def _try_start_write_transaction(self, timeout_ms: int, idle_timeout: int) -> bool:
        """Return False, with no transaction open, if the write lock was not acquired within `timeout_ms`."""

    @abstractmethod
    def _commit(self) -> None: ...

    @abstractmethod
    def _rollback(self) -> None:
        """Roll back without raising, because another exception is propagating."""
