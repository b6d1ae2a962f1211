"""Declarative tables and migrations, from which the DDL of both backends and the backup layout are derived.

In PostgreSQL all schemas share one namespace, so each table name is prefixed with its schema's name.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from mailfilter.errors import DamagedError

# "int" is 64 bits. "text" cannot contain NUL or lone surrogates, so addresses and paths are stored as "blob".
type ColumnType = Literal["int", "real", "text", "blob"]


class NewerFormatError(DamagedError):
    """The data is valid, but was written by a newer release. Even a forced restore does not replace it."""


class Table(NamedTuple):
    name: str
    columns: Mapping[str, ColumnType]
    primary_key: tuple[str, ...]
    indexes: tuple[tuple[str, ...], ...] = ()

    @property
    def insert_sql(self) -> str:
        return f"INSERT INTO {self.name} ({', '.join(self.columns)}) VALUES ({', '.join('?' * len(self.columns))})"

    @property
    def index_definitions(self) -> dict[str, str]:
        """The CREATE INDEX statement of each index, keyed by index name."""
        column_lists = {f"{self.name}_by_{'_'.join(columns)}": ", ".join(columns) for columns in self.indexes}
        return {name: f"CREATE INDEX {name} ON {self.name} ({columns})" for name, columns in column_lists.items()}

    def build_create_sql(self, types: Mapping[ColumnType, str], options: str = "") -> str:
        columns = ", ".join(f"{name} {types[column_type]}" for name, column_type in self.columns.items())
        return f"CREATE TABLE {self.name} ({columns}, PRIMARY KEY ({', '.join(self.primary_key)})) {options}"


class SqlExecutor(Protocol):
    """The methods of a database connection that `Migration.convert` may call."""

    def query(self, sql: str, params: Sequence[object] = ()) -> list[tuple[Any, ...]]: ...
    def execute(self, sql: str, params: Sequence[object] = ()) -> int: ...
    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None: ...


class Migration(NamedTuple):
    """The migration from one version of a schema to the next.

    `old_tables` lists all tables of the older version. New tables and columns are added, then `convert` runs, then
    obsolete indexes, tables and columns are dropped and new indexes are built. A primary key or a column type cannot
    change: use a new name. `defaults` maps "table.column" to the SQL literal that existing rows get in a new column
    instead of NULL. A default takes constant time, whereas an UPDATE rewrites every row.
    """

    old_tables: tuple[Table, ...]
    convert: Callable[[SqlExecutor], None] | None = None
    defaults: Mapping[str, str] = {}


class Schema(NamedTuple):
    """A versioned set of tables. `migrations` are ordered oldest first, and the last one produces `version`."""

    name: str
    version: int
    tables: tuple[Table, ...]
    migrations: tuple[Migration, ...] = ()

    @property
    def oldest_version(self) -> int:
        return self.version - len(self.migrations)

    def get_tables(self, version: int) -> tuple[Table, ...]:
        return self.tables if version == self.version else self.migrations[version - self.oldest_version].old_tables


def require_version(source_name: str, version: int, newest_version: int, oldest_version: int | None = None) -> None:
    if version > newest_version:
        raise NewerFormatError(
            f"{source_name} comes from a newer release (format {version}; this one reads {newest_version}) "
            "and was left untouched; upgrade mailfilter"
        )
    if version < (oldest_version or newest_version):
        raise DamagedError(f"{source_name} has the unknown format {version}, and was left untouched")
