"""The PostgreSQL backend, shared by several hosts. The write lock is a transaction-level advisory lock.

Raises TemporaryError or DamagedError, without the password. A lost connection fails the current transaction, and is
reopened for the next. No session state (settings or prepared statements) is used, so a pooler such as PgBouncer may
run each transaction in a different session.
"""

import re
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from mailfilter.errors import DamagedError, TemporaryError
from mailfilter.store.db.connection import Database, Row
from mailfilter.store.db.database_url import is_unambiguous, redact_url
from mailfilter.store.db.migration import upgrade_schema
from mailfilter.store.db.postgres_connection import SHORT_TIMEOUT, TimeoutConnection, connect
from mailfilter.store.db.schema import ColumnType, Schema, Table

# The "C" collation sorts as SQLite does.
_COLUMN_TYPES: Mapping[ColumnType, str] = {
    "int": "bigint",
    "real": "float8",
    "text": 'text COLLATE "C"',
    "blob": "bytea",
}
_LOCK_NAMESPACE = int.from_bytes(b"mflt")
_MAX_RESPONSE_TIMEOUT = 15
_CORRUPTION_ERRORS = (errors.UndefinedTable, errors.UndefinedColumn, errors.DataCorrupted, errors.IndexCorrupted)
# TCP keepalives release the lock of an unreachable host within a minute. Commits are always synchronous.
_TRANSACTION_SETTINGS_SQL = """
    SET LOCAL tcp_keepalives_idle = 30; SET LOCAL tcp_keepalives_interval = 10; SET LOCAL tcp_keepalives_count = 3;
    SET LOCAL idle_in_transaction_session_timeout = 0;
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'
"""


def open_postgres(url: str, schema: Schema, *, create: bool, timeout: float) -> Database | None:
    if not (is_unambiguous(url) and _is_valid_conninfo(url)):
        raise TemporaryError(
            "the setting `database` is not a URL like postgresql://USER:PASSWORD@HOST:5432/NAME?sslmode=require; "
            "in a password, write % as %25, @ as %40, / as %2F, ? as %3F, & as %26, = as %3D and a space as %20"
        )
    database = PostgresDatabase(url, schema, timeout)
    try:
        if database.read_schema_version() or (create and database.create_tables()):
            upgrade_schema(database, schema)
            return database
    except BaseException:
        database.close()
        raise
    database.close()
    return None


def _is_valid_conninfo(url: str) -> bool:
    """Return whether libpq can parse `url`. Its error is discarded, because it quotes the URL."""
    try:
        conninfo_to_dict(url)
    except psycopg.Error, UnicodeError:
        return False
    return True


@lru_cache(256)
def _convert_placeholders(sql: str) -> bytes:
    parameter_numbers = count(1)
    return re.sub(r"('[^']*')|\?", lambda match: match[1] or f"${next(parameter_numbers)}", sql).encode()


class PostgresDatabase(Database):
    COLUMN_TYPES = _COLUMN_TYPES

    def __init__(self, url: str, schema: Schema, timeout: float) -> None:
        super().__init__(f"the {schema.name} in {redact_url(url)}", schema, timeout)
        self._url = url
        self._response_timeout = min(max(timeout, 0.5), _MAX_RESPONSE_TIMEOUT)
        self._connection: TimeoutConnection | None = None
        self._has_written = False

    def read_schema_version(self) -> int | None:
        with self._acquire_connection(short_timeout=True) as connection:
            if connection.execute("SELECT to_regclass('mailfilter_formats')").fetchone() == (None,):
                return None
            row = connection.execute(
                "SELECT version FROM mailfilter_formats WHERE name = $1", [self.schema.name]
            ).fetchone()
        return row[0] if row else None

    def create_tables(self) -> int:
        """Create the tables unless another host already has. Return the stored schema version."""
        with self.begin_write():
            # All schemas share mailfilter_formats, and IF NOT EXISTS alone is not safe against concurrent creation.
            self.query(f"SELECT pg_advisory_xact_lock({_LOCK_NAMESPACE}, 0)")
            self.execute("CREATE TABLE IF NOT EXISTS mailfilter_formats (name text PRIMARY KEY, version int NOT NULL)")
            if version := self.read_schema_version():
                return version
            for table in self.schema.tables:
                self.create_table(table)
                for statement in table.index_definitions.values():
                    self.execute(statement)
            self.execute("INSERT INTO mailfilter_formats VALUES (?, ?)", (self.schema.name, self.schema.version))
            return self.schema.version

    def create_table(self, table: Table) -> None:
        self.execute(table.build_create_sql(_COLUMN_TYPES))

    def write_schema_version(self) -> None:
        self.execute(
            "UPDATE mailfilter_formats SET version = ? WHERE name = ?", (self.schema.version, self.schema.name)
        )

    def add_version_triggers(self) -> None:
        name, version = self.schema.name, self.schema.version
        self.execute(
            f"CREATE FUNCTION {name}_fence() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE EXCEPTION "
            f"'a newer release has migrated it to format {version}, and it was left untouched; upgrade mailfilter'; "
            "END $$"
        )
        for table in self.schema.tables:
            self.execute(
                f"CREATE TRIGGER fence BEFORE INSERT OR UPDATE OR DELETE ON {table.name} FOR EACH STATEMENT "
                f"WHEN (current_setting('mailfilter.format', true) IS DISTINCT FROM '{version}') "
                f"EXECUTE FUNCTION {name}_fence()"
            )

    def remove_version_triggers(self) -> None:
        self.execute(f"DROP FUNCTION IF EXISTS {self.schema.name}_fence CASCADE")

    def stream(self, sql: str, params: Sequence[object] = ()) -> Generator[Row]:
        with self._acquire_connection() as connection:
            yield from connection.cursor(binary=True).stream(_convert_placeholders(sql), params)

    def get_current_time(self) -> float:
        return float(self.query("SELECT date_part('epoch', clock_timestamp())")[0][0])

    def has_free_space(self, size: int) -> bool:
        return True  # the server's free space is not visible to clients

    def purge_deleted_data(self) -> None:
        """Do nothing: the server's autovacuum reclaims deleted rows."""

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _execute_statement(self, sql: str, params: Sequence[object]) -> tuple[list[Row], int]:
        with self._acquire_connection() as connection:
            cursor = connection.execute(_convert_placeholders(sql), params, binary=True)
            return cursor.fetchall() if cursor.description else [], cursor.rowcount

    def _execute_batch(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        with self._acquire_connection() as connection:
            connection.cursor().executemany(_convert_placeholders(sql), rows)

    def _start_read_transaction(self) -> None:
        with self._acquire_connection(short_timeout=True) as connection:
            connection.begin("REPEATABLE READ READ ONLY", _TRANSACTION_SETTINGS_SQL)

    def _try_start_write_transaction(self, timeout_ms: int, idle_timeout: int) -> bool:
        lock_key = zlib.crc32(self.schema.name.encode()) >> 1
        with self._acquire_connection(short_timeout=True) as connection:
            connection.response_timeout += timeout_ms / 1000
            try:
                connection.begin(
                    "READ COMMITTED",
                    f"{_TRANSACTION_SETTINGS_SQL}; SET LOCAL mailfilter.format = {self.schema.version};"
                    f"SET LOCAL lock_timeout = {timeout_ms};"
                    f"SET LOCAL idle_in_transaction_session_timeout = {1000 * idle_timeout};"
                    f"SELECT pg_advisory_xact_lock({_LOCK_NAMESPACE}, {lock_key}); SET LOCAL lock_timeout = DEFAULT",
                )
            except errors.LockNotAvailable:
                connection.rollback()
                return False
            self._has_written = True
            return True

    def _commit(self) -> None:
        with self._acquire_connection() as connection:
            # After a failed statement, the server would treat COMMIT as ROLLBACK without reporting an error.
            if connection.info.transaction_status == psycopg.pq.TransactionStatus.INERROR:
                raise psycopg.OperationalError("an earlier statement of the transaction failed")
            connection.commit()

    def _rollback(self) -> None:
        self.close()  # the server rolls back on disconnect, so there is no response to wait for

    @contextmanager
    def _acquire_connection(self, *, short_timeout: bool = False) -> Iterator[TimeoutConnection]:
        try:
            if self._connection is None or (self._connection.closed and not self._in_transaction):
                self._connection = connect(self._url, self._response_timeout)
                self._require_utf8(self._connection)
            self._connection.response_timeout = (
                min(self._response_timeout, SHORT_TIMEOUT) if short_timeout else self._response_timeout
            )
            # A slow but active statement times out only with `short_timeout`, or for a reader whose `timeout` is short.
            skip_probe = short_timeout or (self.timeout <= SHORT_TIMEOUT and not self._has_written)
            self._connection.probe_url = "" if skip_probe else self._url
            yield self._connection
        except psycopg.Error as error:
            cause = " ".join((error.diag.message_primary or str(error)).partition("\n")[0].split())
            if isinstance(error, _CORRUPTION_ERRORS):
                raise DamagedError(
                    f"{self.name} is damaged ({cause}) and was left untouched; restore a backup into a new database"
                ) from None
            raise TemporaryError(f"{self.name} is unavailable: {cause}") from None

    def _require_utf8(self, connection: TimeoutConnection) -> None:
        if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            connection.close()
            raise psycopg.OperationalError(f"{encoding} cannot hold all mail; create the database with -E UTF8")
