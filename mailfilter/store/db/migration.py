"""Migrates a schema's tables to the current version, when a database is opened or a backup is restored.

All steps run in one transaction under the write lock. A failure or a kill leaves the old version intact, and only one
of several concurrent processes migrates. Raises TemporaryError or DamagedError.
"""

from collections.abc import Sequence

from mailfilter.store.db.connection import Database, OutOfSpaceError
from mailfilter.store.db.schema import Migration, Schema, Table, require_version


class MigrationOutOfSpaceError(OutOfSpaceError):
    """The disk is too full for a migration. The tables are intact, at their old version."""


def upgrade_schema(database: Database, schema: Schema) -> None:
    """Migrate `database` to `schema.version`. The write lock is acquired only if the stored version is older."""
    if _read_supported_version(database, schema) == schema.version:
        return
    try:
        with database.begin_write():
            migrate(database, schema, _read_supported_version(database, schema))
    except OutOfSpaceError:
        raise MigrationOutOfSpaceError(
            f"{database.name} must be migrated to this release's format, but the disk is full; "
            "free some space, for instance with `mailfilter quarantine expire --older-than 7d`"
        ) from None
    database.purge_deleted_data()


def migrate(database: Database, schema: Schema, stored_version: int) -> None:
    """Migrate the tables from `stored_version` to `schema.version`. Requires a write transaction."""
    if stored_version == schema.version:
        return
    database.remove_version_triggers()
    for version in range(stored_version, schema.version):
        _apply_migration(database, schema.migrations[version - schema.oldest_version], schema.get_tables(version + 1))
    database.write_schema_version()
    # Release 1.0.0 checks the version only when it connects. Without the triggers, a 1.0.0 trainer that is waiting for
    # the write lock would then write rows in the old format.
    database.add_version_triggers()


def reset_tables_to_version(database: Database, schema: Schema, version: int) -> None:
    """Empty the tables and revert them to their layout at `version`. Call `migrate` before the commit."""
    for table in schema.tables:
        database.execute(f"DELETE FROM {table.name}")
    if version != schema.version:
        database.remove_version_triggers()
        _apply_migration(database, Migration(schema.tables), schema.get_tables(version))


def _read_supported_version(database: Database, schema: Schema) -> int:
    stored_version = database.read_schema_version() or 0
    require_version(database.name, stored_version, schema.version, schema.oldest_version)
    return stored_version


def _apply_migration(database: Database, migration: Migration, new_tables: Sequence[Table]) -> None:
    old_by_name = {table.name: table for table in migration.old_tables}
    new_by_name = {table.name: table for table in new_tables}
    for table in new_tables:
        if table.name not in old_by_name:
            database.create_table(table)
            continue
        for column, column_type in table.columns.items():
            if column not in old_by_name[table.name].columns:
                default = migration.defaults.get(f"{table.name}.{column}", "NULL")
                database.execute(
                    f"ALTER TABLE {table.name} ADD {column} {database.COLUMN_TYPES[column_type]} DEFAULT {default}"
                )
    if migration.convert:
        migration.convert(database)
    old_indexes, new_indexes = _get_index_definitions(migration.old_tables), _get_index_definitions(new_tables)
    for index_name in old_indexes.keys() - new_indexes.keys():
        database.execute(f"DROP INDEX {index_name}")
    for table in migration.old_tables:
        if table.name not in new_by_name:
            database.execute(f"DROP TABLE {table.name}")
            continue
        for column in table.columns.keys() - new_by_name[table.name].columns.keys():
            database.execute(f"ALTER TABLE {table.name} DROP COLUMN {column}")
    for index_name in new_indexes.keys() - old_indexes.keys():
        database.execute(new_indexes[index_name])


def _get_index_definitions(tables: Sequence[Table]) -> dict[str, str]:
    return {name: statement for table in tables for name, statement in table.index_definitions.items()}
