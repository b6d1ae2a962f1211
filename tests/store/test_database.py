"""Behavior that the SQLite and PostgreSQL backends share."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.errors import DamagedError, TemporaryError
from mailfilter.store.db.database import Schema, Table, open_database
from tests.store.sample_schema import NOTES_TABLE, SCHEMA, make_note_row, open_notes_database, read_all_notes

OTHER_SCHEMA = Schema("other", 1, (Table("other_rows", {"id": "int"}, ("id",)),))


def test_open_without_create_creates_no_files(settings, home):
    for _ in range(2):
        assert open_database(settings, SCHEMA, create=False, timeout=5) is None
    assert not home.exists()


def test_column_values_round_trip(settings):
    rows = [
        (-(2**63), float("inf"), "", b""),
        (0, None, None, None),
        (1, 0.1 + 0.2, "发票 '?' %s \\ 😀", bytes(range(256))),
        (2**63 - 1, 5e-324, "123", os.urandom(1 << 20) * 64),
    ]
    with open_notes_database(settings) as database:
        database.execute_many(NOTES_TABLE.insert_sql, iter(rows))
        assert database.query("SELECT * FROM notes_rows ORDER BY id") == rows
        assert list(database.stream("SELECT * FROM notes_rows WHERE id <= ? ORDER BY id", [1])) == rows[:3]
        assert database.query("SELECT id FROM notes_rows WHERE title LIKE '%?%' AND id = ?", [1]) == [(1,)]
        assert database.execute("DELETE FROM notes_rows WHERE id < ?", [1]) == 2


def test_failed_transaction_rolls_back_and_connection_stays_usable(settings):
    with open_notes_database(settings) as database:
        with pytest.raises(KeyError), database.begin_write():
            database.execute(NOTES_TABLE.insert_sql, make_note_row(1))
            raise KeyError
        with pytest.raises(TemporaryError, match=r"(?i)unique"):
            database.execute_many(NOTES_TABLE.insert_sql, [make_note_row(2), make_note_row(2)])
        database.execute(NOTES_TABLE.insert_sql, make_note_row(3))
    assert read_all_notes(settings) == [make_note_row(3)]


def test_connection_is_usable_after_closing_stream_early(settings):
    with open_notes_database(settings) as database:
        database.execute_many(NOTES_TABLE.insert_sql, (make_note_row(number, b"x" * 5000) for number in range(2000)))
        rows = database.stream("SELECT * FROM notes_rows")
        next(rows)
        rows.close()
        assert database.query("SELECT COUNT(*) FROM notes_rows") == [(2000,)]


def test_reader_keeps_snapshot_without_blocking_writer(settings):
    with open_notes_database(settings) as reader, open_notes_database(settings, timeout=1) as writer:
        with reader.begin_read():
            assert reader.query("SELECT id FROM notes_rows") == []
            writer.execute(NOTES_TABLE.insert_sql, make_note_row(1))
            assert reader.query("SELECT id FROM notes_rows") == []
        assert reader.query("SELECT id FROM notes_rows") == [(1,)]


def test_write_lock_blocks_only_writers_of_same_schema(settings):
    with open_notes_database(settings) as first, first.begin_write():
        first.execute(NOTES_TABLE.insert_sql, make_note_row(1))
        with open_notes_database(settings, timeout=0.5) as second:
            assert second.query("SELECT id FROM notes_rows") == []
            with pytest.raises(TemporaryError, match="locked by another writer"):
                second.execute(NOTES_TABLE.insert_sql, make_note_row(2))
        with open_notes_database(settings, 1, OTHER_SCHEMA) as other:
            assert other.execute("INSERT INTO other_rows VALUES (1)") == 1


def test_concurrent_creation_and_writes_are_serialized(settings):
    barrier = Barrier(8)

    def insert_row_counts(worker_index):
        schema = (SCHEMA, OTHER_SCHEMA)[worker_index % 2]
        table = schema.tables[0].name
        barrier.wait()
        with open_notes_database(settings, 60, schema) as database:
            for _ in range(20):
                with database.begin_write():
                    [(row_count,)] = database.query(f"SELECT COUNT(*) FROM {table}")
                    database.execute(f"INSERT INTO {table} (id) VALUES (?)", [row_count])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(insert_row_counts, range(8)))
    assert [row[0] for row in read_all_notes(settings)] == list(range(80))


def test_newer_schema_is_rejected_and_unmodified(settings):
    newer_schema = SCHEMA._replace(version=2)
    with open_notes_database(settings, schema=newer_schema) as database:
        database.execute(NOTES_TABLE.insert_sql, make_note_row(1))
    for create in (False, True):
        with pytest.raises(DamagedError, match=r"newer release.*upgrade"):
            open_database(settings, SCHEMA, create=create, timeout=5)
    with open_notes_database(settings, schema=newer_schema) as database:
        assert database.query("SELECT * FROM notes_rows") == [make_note_row(1)]


def test_missing_table_raises_damaged_error(settings):
    with open_notes_database(settings) as database:
        database.execute("DROP TABLE notes_rows")
    with pytest.raises(DamagedError, match="restore"):
        read_all_notes(settings)


def test_sqlite_opens_in_directory_with_uri_syntax_in_its_name(tmp_path):
    home = tmp_path / "a b?mode=ro#%41 家"
    with open_notes_database(load_settings(home)):
        assert list(tmp_path.iterdir()) == [home] and any(file.stat().st_size for file in home.iterdir())


def test_get_current_time_returns_unix_time(settings):
    with open_notes_database(settings) as database:
        assert time.time() - 1 < database.get_current_time() < time.time() + 1
