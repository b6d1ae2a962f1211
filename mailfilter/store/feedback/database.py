"""Stores the user feedback that affects classification: corrections, releases, preferences and correspondents.

It also stores the queue of pending training examples. The schema has its own write lock and short transactions, so no
operation here waits for a trainer. Raises TemporaryError or DamagedError.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.store.db.connection import Row, batch_in_clauses
from mailfilter.store.db.database import Database, Schema, Table, open_database
from mailfilter.store.feedback import lookup_file
from mailfilter.store.files import translate_os_errors
from mailfilter.store.model.model_file import lock_mapped_files

# See feedback/records.py for what the columns mean.
RECORDS_TABLE = Table(
    "people_statements",
    {
        "bucket": "int",
        "item": "int",
        "value": "int",
        "person": "text",
        "sender": "text",
        "identity": "blob",
        "made": "real",
        "expires": "real",
    },
    primary_key=("bucket", "item"),
    indexes=(("person",), ("identity",), ("expires",)),
)
# Recent changes to the records, packed in the lookup file's format, which each host appends to its lookup file.
# The random token distinguishes changes that reuse a number after a backup is restored.
_CHANGES_TABLE = Table("people_changes", {"number": "int", "token": "int", "entries": "blob"}, primary_key=("number",))
_PENDING_EXAMPLES_TABLE = Table(
    "people_lessons",
    {
        "number": "int",
        "identity": "blob",
        "spam": "int",
        "origin": "blob",
        "teacher": "text",
        "fingerprint": "blob",
        "excerpt": "blob",
    },
    primary_key=("number",),
    indexes=(("identity",),),
)
SCHEMA = Schema("people", 1, (RECORDS_TABLE, _CHANGES_TABLE, _PENDING_EXAMPLES_TABLE))

_RETAINED_CHANGE_COUNT = 2000
# Every process keeps the appended entries in its own dictionary, so above this count the file is rewritten sorted.
_MAX_APPENDED_COUNT = 5000
# Rewriting can take seconds, so up to this count a writer defers it to the next sync.
_MAX_WRITER_APPENDED_COUNT = 20_000
# A host that stalls during a write must not block other hosts from releasing mail.
_IDLE_TRANSACTION_TIMEOUT = 10


class PendingExample(NamedTuple):
    """A queued training example that has not been fitted yet."""

    number: int
    identity: bytes
    spam: int
    origin: bytes
    labeler: str
    fingerprint: bytes
    excerpt: bytes


class FeedbackStore:
    def __init__(self, database: Database, home: Path) -> None:
        self.database = database
        self._lookup_path = home / lookup_file.FILE_NAME
        self._changed_entries: list[tuple[int, int]] = []

    @contextmanager
    def begin_update(self, idle_timeout: int = _IDLE_TRANSACTION_TIMEOUT) -> Iterator[None]:
        """Run a transaction for `put_records`, `remove_records` and `enqueue_examples`.

        Call `publish_lookup_file` after it.
        """
        self._changed_entries = []
        with self.database.begin_write(idle_timeout):
            yield
            if self._changed_entries:
                number, token = self._get_latest_version()[0] + 1, int.from_bytes(os.urandom(7))
                packed_entries = b"".join([lookup_file.ENTRY_STRUCT.pack(*entry) for entry in self._changed_entries])
                self.database.execute(_CHANGES_TABLE.insert_sql, (number, token, packed_entries))
                self.database.execute(
                    "DELETE FROM people_changes WHERE number <= ?", (number - _RETAINED_CHANGE_COUNT,)
                )

    def put_records(self, records: Iterable[Row]) -> None:
        """Insert `records`, replacing any that have the same (bucket, item) key."""
        rows = list(records)
        assignments = ", ".join(f"{name} = excluded.{name}" for name in list(RECORDS_TABLE.columns)[2:])
        self.database.execute_many(
            f"{RECORDS_TABLE.insert_sql} ON CONFLICT (bucket, item) DO UPDATE SET {assignments}", rows
        )
        self._changed_entries += [(bucket, item | value) for bucket, item, value, *_ in rows]

    def remove_records(self, records: Iterable[Row]) -> None:
        keys = [(bucket, item) for bucket, item, *_ in records]
        self.database.execute_many("DELETE FROM people_statements WHERE bucket = ? AND item = ?", keys)
        self._changed_entries += keys

    def load_lookup_table(self) -> lookup_file.LookupTable:
        return lookup_file.load(self._lookup_path)

    def find_by_key(self, bucket: int, item: int) -> list[Row]:
        return self._select_rows("bucket = ? AND item = ?", bucket, item)

    def find_by_topic(self, topic: int) -> list[Row]:
        """Return the rows whose bucket has `topic` as its top byte."""
        return self._select_rows("bucket >= ? AND bucket < ?", topic << 56, (topic + 1) << 56)

    def find_by_user(self, user: str) -> list[Row]:
        return self._select_rows("person = ?", user)

    def find_by_identities(self, identities: Iterable[bytes]) -> list[Row]:
        clauses = batch_in_clauses(dict.fromkeys(identities))
        return [row for in_clause, batch in clauses for row in self._select_rows(f"identity {in_clause}", *batch)]

    def find_expired(self, before: float, limit: int) -> list[Row]:
        """Return up to `limit` rows that expired before the Unix time `before`."""
        return self._select_rows("expires < ? LIMIT ?", before, limit)

    def has_other_user(self, user: str) -> bool:
        """Return whether any permanent row belongs to someone other than `user` and the admin, whose name is empty."""
        condition = "((person > '' AND person < ?) OR person > ?) AND expires IS NULL LIMIT 1"
        return bool(self._select_rows(condition, user, user))

    def _select_rows(self, condition: str, *values: object) -> list[Row]:
        return self.database.query(
            f"SELECT {', '.join(RECORDS_TABLE.columns)} FROM people_statements WHERE {condition}", values
        )

    def enqueue_examples(self, examples: Sequence[PendingExample]) -> None:
        """Append `examples` to the queue. Their `number` fields are ignored, and new numbers are assigned."""
        [(last_number,)] = self.database.query("SELECT COALESCE(MAX(number), 0) FROM people_lessons")
        self.database.execute_many(
            _PENDING_EXAMPLES_TABLE.insert_sql,
            [(number, *example[1:]) for number, example in enumerate(examples, last_number + 1)],
        )

    def list_pending_examples(self, limit: int) -> list[PendingExample]:
        """Return up to `limit` pending examples, oldest first."""
        sql = f"SELECT {', '.join(_PENDING_EXAMPLES_TABLE.columns)} FROM people_lessons ORDER BY number LIMIT ?"
        return [PendingExample(*row) for row in self.database.query(sql, (limit,))]

    def get_pending_label(self, identity: bytes) -> bool | None:
        rows = self.database.query("SELECT spam FROM people_lessons WHERE identity = ? ORDER BY number", (identity,))
        return bool(rows[-1][0]) if rows else None

    def dequeue_examples(self, examples: Iterable[PendingExample]) -> None:
        """Delete `examples` from the queue. Numbers restart when it empties, so other columns must match too."""
        self.database.execute_many(
            "DELETE FROM people_lessons WHERE number = ? AND identity = ? AND spam = ? AND teacher = ?",
            [(example.number, example.identity, example.spam, example.labeler) for example in examples],
        )

    def publish_lookup_file(self, *, compact: bool = False) -> bool:
        """Update this host's lookup file, and return whether it changed.

        `compact`, which a sync sets, lowers the number of appended entries at which the file is rewritten.
        """
        max_appended_count = _MAX_APPENDED_COUNT if compact else _MAX_WRITER_APPENDED_COUNT
        lookup_table = self.load_lookup_table()
        if lookup_table.version == self._get_latest_version() and lookup_table.appended_count <= max_appended_count:
            return False
        with (
            lock_mapped_files(self._lookup_path, self.database.timeout),
            translate_os_errors("write", self._lookup_path),
            self.database.begin_read(),
        ):
            lookup_table = self.load_lookup_table()
            changes_sql = "SELECT number, token, entries FROM people_changes WHERE number >= ? ORDER BY number"
            changes = self.database.query(changes_sql, lookup_table.version[:1]) if lookup_table.size else []
            added_count = sum(len(entries) for *_, entries in changes[1:]) // lookup_file.ENTRY_STRUCT.size
            if (
                changes
                and changes[0][:2] == lookup_table.version
                and lookup_table.appended_count + added_count <= max_appended_count
            ):
                lookup_file.append_changes(self._lookup_path, lookup_table, changes[1:])
            else:
                latest_version = self._get_latest_version()
                entries_sql = "SELECT bucket, item + value FROM people_statements ORDER BY bucket, item"
                with closing(self.database.stream(entries_sql)) as entries:
                    lookup_file.write(self._lookup_path, entries, latest_version)
        return True

    def _get_latest_version(self) -> tuple[int, int]:
        rows = self.database.query("SELECT number, token FROM people_changes ORDER BY number DESC LIMIT 1")
        return rows[0] if rows else (0, 0)


@contextmanager
def open_existing_feedback_store(settings: Settings, timeout: float) -> Iterator[FeedbackStore | None]:
    database = open_database(settings, SCHEMA, create=False, timeout=timeout)
    if database is None:
        yield None
    else:
        with database:
            yield FeedbackStore(database, settings.home)


@contextmanager
def open_or_create_feedback_store(settings: Settings, timeout: float) -> Iterator[FeedbackStore]:
    with open_database(settings, SCHEMA, create=True, timeout=timeout) as database:
        yield FeedbackStore(database, settings.home)


@contextmanager
def begin_feedback_update(settings: Settings, timeout: float = 15) -> Iterator[FeedbackStore]:
    """Run one feedback transaction, then update this host's lookup file so that classification uses the changes."""
    with open_or_create_feedback_store(settings, timeout) as feedback_store:
        # Publish first, for two reasons. The update must see feedback from other hosts. And an unwritable file must
        # fail before the commit, or the update would later take effect despite the error.
        feedback_store.publish_lookup_file()
        with feedback_store.begin_update():
            yield feedback_store
        feedback_store.publish_lookup_file()
