"""A small schema with a column of each type."""

from mailfilter.store.db.database import Schema, Table, open_database

NOTES_TABLE = Table(
    "notes_rows", {"id": "int", "weight": "real", "title": "text", "body": "blob"}, ("id",), (("title",),)
)
SCHEMA = Schema("notes", 1, (NOTES_TABLE,))


def open_notes_database(settings, timeout=10, schema=SCHEMA):
    return open_database(settings, schema, create=True, timeout=timeout)


def make_note_row(number, body=b"text"):
    return (number, number / 3, f"note {number}", body)


def read_all_notes(settings):
    with open_notes_database(settings) as database:
        return database.query("SELECT * FROM notes_rows ORDER BY id")
