"""Migrations, on both databases: on opening, and on restoring an older backup."""

import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from mailfilter.errors import MailfilterError
from mailfilter.store.backup.file_format import BackupReader
from mailfilter.store.backup.transfer import restore_backup, write_backup
from mailfilter.store.db.database import Migration, Schema, Table
from tests.store.sample_schema import NOTES_TABLE, SCHEMA, make_note_row, open_notes_database, read_all_notes

# Version 2 moves the titles to their own table and adds a column. Version 3 doubles the weights.
NOTES_TABLE_V2 = Table(
    "notes_rows", {"id": "int", "weight": "real", "body": "blob", "author": "text"}, ("id",), (("author",),)
)
TITLES_TABLE = Table("notes_titles", {"id": "int", "title": "text"}, ("id",))
MIGRATION_TO_V2 = Migration(
    (NOTES_TABLE,),
    lambda database: database.execute("INSERT INTO notes_titles SELECT id, title FROM notes_rows"),
    {"notes_rows.author": "'nobody'"},
)
MIGRATION_TO_V3 = Migration(
    (NOTES_TABLE_V2, TITLES_TABLE), lambda database: database.execute("UPDATE notes_rows SET weight = 2 * weight")
)
SCHEMA_V2 = Schema("notes", 2, (NOTES_TABLE_V2, TITLES_TABLE), (MIGRATION_TO_V2,))
SCHEMA_V3 = Schema("notes", 3, (NOTES_TABLE_V2, TITLES_TABLE), (MIGRATION_TO_V2, MIGRATION_TO_V3))
MIGRATED_ROWS = [(3, 2.0, b"text", "nobody", "note 3")]


@pytest.fixture
def v1_settings(settings):
    with open_notes_database(settings) as database:
        database.execute(NOTES_TABLE.insert_sql, make_note_row(3))
    return settings


def migrate_and_read_rows(settings):
    with open_notes_database(settings, schema=SCHEMA_V3) as database:
        return database.query("SELECT id, weight, body, author, title FROM notes_rows JOIN notes_titles USING (id)")


def test_concurrent_opens_apply_each_migration_once(v1_settings):
    barrier = Barrier(4)

    def migrate_after_barrier(_):
        barrier.wait()
        return migrate_and_read_rows(v1_settings)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(migrate_after_barrier, range(4))) == [MIGRATED_ROWS] * 4


def test_killed_migration_leaves_old_version_intact(v1_settings):
    crashing_schema = SCHEMA_V3._replace(
        migrations=(MIGRATION_TO_V2, MIGRATION_TO_V3._replace(convert=lambda _: os.kill(os.getpid(), signal.SIGKILL)))
    )
    if not (child_pid := os.fork()):
        try:
            open_notes_database(v1_settings, schema=crashing_schema)
        finally:
            os._exit(1)
    assert os.waitpid(child_pid, 0)[1] == signal.SIGKILL
    assert read_all_notes(v1_settings) == [make_note_row(3)]
    assert migrate_and_read_rows(v1_settings) == MIGRATED_ROWS


@pytest.mark.parametrize("schema", [SCHEMA, SCHEMA_V2], ids=["first", "second"])
def test_connection_opened_before_migration_cannot_write(v1_settings, schema):
    with open_notes_database(v1_settings, schema=schema) as stale_database:
        migrate_and_read_rows(v1_settings)
        for statement in (
            "INSERT INTO notes_rows (id) VALUES (9)",
            "UPDATE notes_rows SET id = 9",
            "DELETE FROM notes_rows",
        ):
            with pytest.raises(MailfilterError, match=r"newer release.*upgrade mailfilter"):
                stale_database.execute(statement)
    assert migrate_and_read_rows(v1_settings) == MIGRATED_ROWS


def test_older_backup_is_migrated_and_absent_schemas_are_emptied(v1_settings):
    added_schema = Schema("added", 1, (Table("added_rows", {"id": "int"}, ("id",)),))
    write_backup(v1_settings, [SCHEMA], file := io.BytesIO())
    for _ in range(2):
        with open_notes_database(v1_settings, schema=added_schema) as database:
            database.execute("INSERT INTO added_rows VALUES (1)")
        restore_backup(
            v1_settings, [SCHEMA_V3, added_schema], BackupReader(file, "saved"), force=True, on_file_moved=pytest.fail
        )
        assert migrate_and_read_rows(v1_settings) == MIGRATED_ROWS
        with open_notes_database(v1_settings, schema=added_schema) as database:
            assert database.query("SELECT id FROM added_rows") == []
