"""Opens a schema in the configured database: a SQLite file in the home directory, or PostgreSQL.

Raises TemporaryError or DamagedError. Error messages never include the password.
"""

from typing import Literal, overload

from mailfilter.config.settings import Settings
from mailfilter.errors import TemporaryError
from mailfilter.store.db.connection import Database
from mailfilter.store.db.database_url import redact_url
from mailfilter.store.db.schema import Migration, Schema, SqlExecutor, Table

__all__ = ["Database", "Migration", "Schema", "SqlExecutor", "Table", "open_database", "redact_url"]


@overload
def open_database(settings: Settings, schema: Schema, *, create: Literal[True], timeout: float) -> Database: ...
@overload
def open_database(settings: Settings, schema: Schema, *, create: bool, timeout: float) -> Database | None: ...
def open_database(settings: Settings, schema: Schema, *, create: bool, timeout: float) -> Database | None:
    """Open `schema`, migrating it if it is outdated. Return None if its tables do not exist and `create` is false.

    `timeout` limits, in seconds, the wait for the write lock and each wait for an unresponsive server.
    """
    if not settings.database:
        from mailfilter.store.db.sqlite import open_sqlite

        return open_sqlite(settings.home, schema, create=create, timeout=timeout)
    try:
        from mailfilter.store.db.postgres import open_postgres
    except ImportError:
        raise TemporaryError(
            "the setting `database` needs psycopg; install mailfilter with its extra, as mailfilter[postgres]"
        ) from None
    return open_postgres(settings.database, schema, create=create, timeout=timeout)
