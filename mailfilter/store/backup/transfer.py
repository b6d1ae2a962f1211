"""Copies whole schemas between a backup file and either database backend.

A restore verifies the file first and then runs in transactions, so a failed restore leaves the data unchanged.
An older backup is loaded into tables of its own version, which are then migrated as usual.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError
from mailfilter.store.backup.file_format import BackupReader, BackupWriter
from mailfilter.store.db.database import Database, Schema, open_database
from mailfilter.store.db.migration import migrate, reset_tables_to_version
from mailfilter.store.db.schema import NewerFormatError, require_version
from mailfilter.store.db.sqlite import DamagedFileError

_DATABASE_TIMEOUT = 600


def write_backup(settings: Settings, schemas: Sequence[Schema], file: BinaryIO) -> int:
    """Write `schemas` to `file` without blocking writers. Return the number of schemas that contained data."""
    with ExitStack() as stack:
        nonempty_schemas: list[tuple[Schema, Database]] = []
        # A pending example moves from the last schema to the first. Reverse order puts it in at least one snapshot.
        for schema in reversed(schemas):
            if database := open_database(settings, schema, create=False, timeout=_DATABASE_TIMEOUT):
                stack.enter_context(database)
                stack.enter_context(database.begin_read())
                if _has_data(database, schema):  # this query also starts the snapshot, before the slow copy
                    nonempty_schemas.insert(0, (schema, database))
        writer = BackupWriter(file, {schema.name: schema.version for schema in schemas})
        for schema, database in nonempty_schemas:
            for table in schema.tables:
                with closing(database.stream(f"SELECT {', '.join(table.columns)} FROM {table.name}")) as rows:
                    writer.write_table(table, rows)
        writer.finish()
        return len(nonempty_schemas)


def restore_backup(
    settings: Settings,
    schemas: Sequence[Schema],
    backup: BackupReader,
    *,
    force: bool,
    on_file_moved: Callable[[Path], None],
) -> None:
    """Load `backup` into `schemas`.

    With `force`, existing data is replaced, and a damaged SQLite file is renamed and its new path passed to
    `on_file_moved`.
    """
    schemas_by_name = {schema.name: schema for schema in schemas}
    for name, version in backup.versions.items():
        if name not in schemas_by_name:
            raise NewerFormatError(f"the backup comes from a newer release, which stores {name!r}; upgrade mailfilter")
        require_version(
            f"the backup's {name}", version, schemas_by_name[name].version, schemas_by_name[name].oldest_version
        )
    renamed_paths: set[Path] = set()
    while True:
        try:
            return _replace_data(settings, schemas, backup, force=force)
        except DamagedFileError as error:
            if not force or error.path in renamed_paths:
                raise
            renamed_paths.add(error.path)
            on_file_moved(error.rename_damaged_file())


def _replace_data(settings: Settings, schemas: Sequence[Schema], backup: BackupReader, *, force: bool) -> None:
    # Check before opening for writing, so that a refused restore creates no file and waits for no lock.
    for schema in schemas:
        if existing_database := open_database(settings, schema, create=False, timeout=_DATABASE_TIMEOUT):
            with existing_database:
                _require_empty_or_force(existing_database, schema, force)
    with ExitStack() as connections:
        databases = [
            connections.enter_context(open_database(settings, schema, create=True, timeout=_DATABASE_TIMEOUT))
            for schema in schemas
        ]
        with ExitStack() as transactions:
            # A schema that is absent from the backup is left empty.
            versions = {schema.name: schema.version for schema in schemas} | backup.versions
            tables, databases_by_table = [], {}
            for schema, database in zip(schemas, databases, strict=True):
                transactions.enter_context(database.begin_write())
                _require_empty_or_force(database, schema, force)
                reset_tables_to_version(database, schema, versions[schema.name])
                for table in schema.get_tables(versions[schema.name]):
                    tables.append(table)
                    databases_by_table[table.name] = database
            for table, rows in backup.iter_blocks(tables):
                databases_by_table[table.name].execute_many(table.insert_sql, rows)
            for schema, database in zip(schemas, databases, strict=True):
                migrate(database, schema, versions[schema.name])
        for database in databases:
            database.purge_deleted_data()


def _has_data(database: Database, schema: Schema) -> bool:
    return any(database.query(f"SELECT 1 FROM {table.name} LIMIT 1") for table in schema.tables)


def _require_empty_or_force(database: Database, schema: Schema, force: bool) -> None:
    if not force and _has_data(database, schema):
        raise MailfilterError(
            f"{database.name} already holds data, so nothing was restored; "
            "--force replaces the ledger and the quarantine, and loses what came after the backup"
        )
