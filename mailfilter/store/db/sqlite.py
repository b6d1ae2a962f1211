"""The SQLite backend: one private file per schema in the home directory, in WAL mode and durable on commit.

A damaged or newer file raises DamagedError and is not modified. Any other failure raises TemporaryError.
Only SQLite may open a file that is in use: closing any other descriptor of it releases this process's POSIX locks.
"""

import fcntl
import os
import sqlite3
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from mailfilter.errors import DamagedError, TemporaryError
from mailfilter.store.db.connection import Database, OutOfSpaceError, Row
from mailfilter.store.db.migration import MigrationOutOfSpaceError, upgrade_schema
from mailfilter.store.db.schema import ColumnType, Schema, Table
from mailfilter.store.files import make_home, write_atomically

APPLICATION_ID = int.from_bytes(b"mflt")
_SIDECAR_SUFFIXES = ("-wal", "-shm")
_COLUMN_TYPES: Mapping[ColumnType, str] = {"int": "INTEGER", "real": "REAL", "text": "TEXT", "blob": "BLOB"}
_PURGE_TIMEOUT_MS = 2000
_MAX_VACUUM_PAGE_COUNT = 2048
# A disk that cannot hold the `-shm` file is reported by SQLite as an I/O error.
_WAL_INDEX_BYTES = 32 << 10
# SQLite's busy handler backs off while it waits, so a long attempt would keep losing the lock to newer waiters.
_LOCK_ATTEMPT_TIMEOUT_MS = 30
_MAX_BUSY_TIMEOUT = 86_400
_SECURE_DELETE_MIN_FREE_BYTES = 256 << 20
# Prefixes of corruption errors that have no dedicated result code.
_CORRUPTION_MESSAGES = ("no such table", "no such column", "unsupported file format")
# STORED FORMAT, not a message: the triggers of every migrated database call an SQL function with exactly this name.
# If the text changes, all writes to those databases fail. The placeholder is the schema's version.
_FENCE_FUNCTION_NAME = "format {}, from a newer release; upgrade mailfilter"


class DamagedFileError(DamagedError):
    path: Path

    def rename_damaged_file(self) -> Path:
        """Rename the file and its sidecar files, and return the new path."""
        new_path = self.path.with_name(f"{self.path.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}")
        for suffix in (*_SIDECAR_SUFFIXES, ""):
            with suppress(FileNotFoundError):
                os.rename(f"{self.path}{suffix}", f"{new_path}{suffix}")
        return new_path


def _make_damaged_error(path: Path, cause: str) -> DamagedFileError:
    error = DamagedFileError(
        f"{path} is damaged ({cause}) and was left untouched; "
        "restore a backup with `mailfilter restore --force`, or rename the file to start with an empty database"
    )
    error.path = path
    return error


def open_sqlite(home: Path, schema: Schema, *, create: bool, timeout: float) -> Database | None:
    path = home / f"{schema.name}.sqlite"
    try:
        if not path.exists():
            if not create:
                return None
            _create_database_file(path, schema)
        # SQLite would treat an empty file as a new database, and delete its WAL.
        if path.stat().st_size == 0:
            raise _make_damaged_error(path, "it is empty")
    except OSError as error:
        raise TemporaryError(f"cannot open {path}: {error.strerror}") from None
    try:
        return SQLiteDatabase(path, schema, timeout)
    except MigrationOutOfSpaceError:
        raise
    except OutOfSpaceError:
        # Even a reader needs disk space for the `-shm` file, unless it keeps that WAL index in its own memory.
        return SQLiteDatabase(path, schema, timeout, is_disk_full=True)


def _create_database_file(path: Path, schema: Schema) -> None:
    """Create the file atomically, so that no process sees it without its tables or its version."""
    make_home(path.parent)
    directory_fd = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(directory_fd, fcntl.LOCK_EX)
        if os.path.lexists(path):
            return
        # A WAL left by a deleted database would be replayed into the new one.
        for suffix in _SIDECAR_SUFFIXES:
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        with write_atomically(path) as file:
            file.write(_build_empty_image(schema))
    finally:
        os.close(directory_fd)


def _build_empty_image(schema: Schema) -> bytes:
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(
            "PRAGMA page_size = 8192; PRAGMA auto_vacuum = INCREMENTAL;"
            f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {schema.version};"
            + ";".join(
                sql for table in schema.tables for sql in (_build_create_sql(table), *table.index_definitions.values())
            )
        )
        image = connection.serialize()
    # Bytes 18 and 19 of the file header select WAL mode, which cannot be enabled on an in-memory database.
    return image[:18] + b"\2\2" + image[20:]


def _build_create_sql(table: Table) -> str:
    """Return the CREATE TABLE statement. WITHOUT ROWID suits only short rows, with no non-key blob or text."""
    has_long_rows = any(
        column_type in ("blob", "text") for name, column_type in table.columns.items() if name not in table.primary_key
    )
    return table.build_create_sql(_COLUMN_TYPES, "" if has_long_rows else "WITHOUT ROWID")


class SQLiteDatabase(Database):
    COLUMN_TYPES = _COLUMN_TYPES

    def __init__(self, path: Path, schema: Schema, timeout: float, *, is_disk_full: bool = False) -> None:
        """With `is_disk_full`, reads need no disk space, and writes raise OutOfSpaceError."""
        super().__init__(str(path), schema, timeout)
        self._is_disk_full = is_disk_full
        self._path = path
        self._skip_checkpoint_on_close = False
        with self._translate_errors():
            self._connection = self._connect("rw&readonly_shm=1" if is_disk_full else "rw")
        try:
            if self.query("PRAGMA application_id") != [(APPLICATION_ID,)]:
                raise _make_damaged_error(path, "it is not mailfilter's")
            # The version triggers call this function. Other releases do not define it, so their error shows its name.
            self._version_function_name = _FENCE_FUNCTION_NAME.format(schema.version)
            self._connection.create_function(self._version_function_name, 0, int)
            for pragma in ("synchronous = FULL", "cache_size = -32768", "temp_store = MEMORY"):
                self.query(f"PRAGMA {pragma}")
            # ON writes a deleted message's size to the WAL. FAST leaves freed pages for `purge_deleted_data` to remove.
            self.query(
                f"PRAGMA secure_delete = {'ON' if self.has_free_space(_SECURE_DELETE_MIN_FREE_BYTES) else 'FAST'}"
            )
            self.query(f"PRAGMA journal_size_limit = {16 << 20}")
            upgrade_schema(self, schema)
        except BaseException as error:
            self._skip_checkpoint_on_close = not isinstance(error, OutOfSpaceError)
            self.close()
            raise

    def stream(self, sql: str, params: Sequence[object] = ()) -> Generator[Row]:
        with self._translate_errors():
            yield from self._connection.execute(sql, params)

    def get_current_time(self) -> float:
        return time.time()

    def has_free_space(self, size: int) -> bool:
        disk_stats = os.statvfs(self._path.parent)
        return not disk_stats.f_blocks or disk_stats.f_bavail * disk_stats.f_frsize >= size

    def purge_deleted_data(self) -> None:
        # Vacuuming moves pages from the end of the file into free pages, through the WAL. Each step is therefore sized
        # to fit the free disk space, and the WAL is truncated after it.
        page_count = _MAX_VACUUM_PAGE_COUNT
        with suppress(OutOfSpaceError), self._with_busy_timeout(_PURGE_TIMEOUT_MS):
            while self._try_truncate_wal() and page_count and self.query("PRAGMA freelist_count") != [(0,)]:
                try:
                    with self._translate_errors():
                        if not self._try_execute_script(f"PRAGMA incremental_vacuum({page_count})"):
                            return
                    page_count = min(2 * page_count, _MAX_VACUUM_PAGE_COUNT)
                except OutOfSpaceError:
                    page_count //= 4

    def _try_truncate_wal(self) -> bool:
        """Return False if another connection blocks the checkpoint. The last one to close then deletes the WAL."""
        return not self.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]

    def create_table(self, table: Table) -> None:
        self.execute(_build_create_sql(table))

    def read_schema_version(self) -> int:
        return int(self.query("PRAGMA user_version")[0][0])

    def write_schema_version(self) -> None:
        self.execute(f"PRAGMA user_version = {self.schema.version}")

    def add_version_triggers(self) -> None:
        for table in self.schema.tables:
            for operation in ("INSERT", "UPDATE", "DELETE"):
                self.execute(
                    f"CREATE TRIGGER fence_{table.name}_{operation} BEFORE {operation} ON {table.name} "
                    f'WHEN 0 BEGIN SELECT "{self._version_function_name}"(); END'
                )

    def remove_version_triggers(self) -> None:
        for (name,) in self.query("SELECT name FROM sqlite_master WHERE type = 'trigger' AND name LIKE 'fence%'"):
            self.execute(f"DROP TRIGGER {name}")

    def close(self) -> None:
        with suppress(sqlite3.Error, OSError):
            # The last connection to close checkpoints the WAL into the file, unless that connection is read-only.
            if self._skip_checkpoint_on_close and os.path.getsize(f"{self._path}-wal"):
                with closing(self._connect("ro")) as read_only_connection:
                    with suppress(sqlite3.Error):
                        read_only_connection.execute("PRAGMA user_version")
                    self._connection.close()
        self._connection.close()

    def _connect(self, mode: str) -> sqlite3.Connection:
        return sqlite3.connect(
            # `Path.as_uri` imports urllib.request, which takes longer than a small command's queries.
            f"file://{quote(bytes(self._path.absolute()))}?mode={mode}",
            uri=True,
            timeout=min(self.timeout, _MAX_BUSY_TIMEOUT),
            isolation_level=None,
            check_same_thread=False,
        )

    def _execute_statement(self, sql: str, params: Sequence[object]) -> tuple[list[Row], int]:
        with self._translate_errors():
            cursor = self._connection.execute(sql, params)
            return cursor.fetchall(), cursor.rowcount

    def _execute_batch(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self._translate_errors():
            self._connection.executemany(sql, rows)

    def _start_read_transaction(self) -> None:
        self.query("BEGIN")

    def _try_start_write_transaction(self, timeout_ms: int, idle_timeout: int) -> bool:
        with self._translate_errors(), self._with_busy_timeout(min(timeout_ms, _LOCK_ATTEMPT_TIMEOUT_MS)):
            return self._try_execute_script("BEGIN IMMEDIATE")

    def _commit(self) -> None:
        self.query("COMMIT")

    def _rollback(self) -> None:
        with suppress(sqlite3.Error):
            self._connection.rollback()

    def _try_execute_script(self, script: str) -> bool:
        try:
            self._connection.executescript(script)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
            return False
        return True

    @contextmanager
    def _with_busy_timeout(self, timeout_ms: int) -> Iterator[None]:
        self._connection.execute(f"PRAGMA busy_timeout = {timeout_ms}")
        try:
            yield
        finally:
            self._connection.execute(f"PRAGMA busy_timeout = {int(1000 * min(self.timeout, _MAX_BUSY_TIMEOUT))}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError:
            raise
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            # Only invalid UTF-8, in a row or in the schema table, raises an error with no result code.
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or str(error).startswith(_CORRUPTION_MESSAGES):
                self._skip_checkpoint_on_close = True
                raise _make_damaged_error(self._path, str(error).partition(" with text ")[0]) from None
            if (
                code == sqlite3.SQLITE_FULL
                or (code == sqlite3.SQLITE_IOERR and not self.has_free_space(_WAL_INDEX_BYTES))
                or (code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN) and self._is_disk_full)
            ):
                raise OutOfSpaceError(f"{self.name}: the disk is full; free some space on it") from None
            is_access_denied = code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
            hint = "; this user must be able to write the file and its directory" if is_access_denied else ""
            raise TemporaryError(f"{self.name}: {error}{hint}") from None
