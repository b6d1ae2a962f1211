"""Stores the copies that were deleted on the web pages, so that a deletion can be undone for a day.

It is a schema of its own, which backups and `quarantine_limit` exclude. Raises MailfilterError.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.store.db.database import Database, Schema, Table, open_database
from mailfilter.store.quarantine import rows
from mailfilter.store.quarantine.reserve import use_reserve
from mailfilter.store.quarantine.rows import QuarantinedMessage
from mailfilter.store.quarantine.schema import ENTRIES_TABLE
from mailfilter.store.search import TERM_COLUMNS

RETENTION_SECONDS = 86_400
MAX_LISTED_COUNT = 1000
_DATABASE_TIMEOUT = 15
_IDLE_TRANSACTION_TIMEOUT = 10
_MIN_FREE_BYTES = 1 << 20

# One row for each message of a deletion. `recipients` are the deleted copies. `owner` is empty for the admin.
_ENTRIES_TABLE = Table(
    "trash_entries",
    {
        "deletion": "text",
        "owner": "blob",
        "deleted": "real",
        **{name: column_type for name, column_type in ENTRIES_TABLE.columns.items() if name not in TERM_COLUMNS},
    },
    primary_key=("deletion", "id"),
    indexes=(("owner", "deleted"), ("deleted",), ("id",)),
)
# A message is stored once, however many of its recipients delete it.
_MAIL_TABLE = Table("trash_mail", {"id": "text", "raw": "blob"}, primary_key=("id",))
SCHEMA = Schema("trash", 1, (_ENTRIES_TABLE, _MAIL_TABLE))


class Deletion(NamedTuple):
    """The messages that one action deleted. `deleted_at` is in Unix seconds."""

    id: str
    deleted_at: float
    messages: list[QuarantinedMessage]


class Trash:
    """The deletions of `user`, or of the admin if `user` is None. Outside a batch, each call connects anew."""

    def __init__(self, settings: Settings, user: str | None = None) -> None:
        self._settings = settings
        self._owner = (user or "").encode(errors="surrogateescape")
        self._is_batch = False
        self._batch_database: Database | None = None

    @contextmanager
    def begin_batch(self) -> Iterator[None]:
        """Share one connection among the calls of `add`, `read_raw_message` and `remove`. The first call opens it."""
        self._is_batch = True
        try:
            yield
        finally:
            with self._batch_database or nullcontext():
                self._is_batch, self._batch_database = False, None

    def add(self, deletion_id: str, message: QuarantinedMessage, raw: bytes) -> None:
        with self._begin_write() as database:
            database.require_free_space(2 * len(raw) + _MIN_FREE_BYTES)
            database.execute(f"{_MAIL_TABLE.insert_sql} ON CONFLICT (id) DO NOTHING", (message.id, raw))
            row = rows.serialize_message(message._replace(claimed_until=0.0))
            database.execute(_ENTRIES_TABLE.insert_sql, (deletion_id, self._owner, time.time(), *row))

    def list_deletions(self, deletion_id: str | None = None) -> list[Deletion]:
        """Return the unexpired deletions, newest first, up to MAX_LISTED_COUNT messages. `deletion_id` selects one."""
        if not (deletion_id is None or _is_valid_id(deletion_id)) or not (database := self._open_database()):
            return []
        condition, params = ("", ()) if deletion_id is None else ("AND deletion = ?", (deletion_id,))
        with database:
            entry_rows = database.query(
                f"SELECT deletion, deleted, {rows.MESSAGE_COLUMNS} FROM trash_entries "
                f"WHERE owner = ? AND deleted >= ? {condition} ORDER BY deleted DESC LIMIT {MAX_LISTED_COUNT}",
                (self._owner, time.time() - RETENTION_SECONDS, *params),
            )
        deletions: dict[str, Deletion] = {}
        for row in entry_rows:
            deletion = deletions.setdefault(row[0], Deletion(row[0], row[1], []))
            deletion.messages.insert(0, rows.deserialize_message(row[2:]))
        return list(deletions.values())

    def read_raw_message(self, id: str) -> bytes | None:
        """Return None if the message is no longer in the trash."""
        with self._acquire_database(create=False) as database:
            mail_rows = database.query("SELECT raw FROM trash_mail WHERE id = ?", (id,)) if database else []
        return next((raw for (raw,) in mail_rows), None)

    def remove(self, deletion_id: str, id: str) -> None:
        with self._begin_write() as database:
            _remove_entry(database, deletion_id, id)

    def purge(self, before: float = 0.0) -> None:
        """Erase the expired deletions of all owners, and also those made before the Unix time `before`."""
        cutoff = float(max(before, time.time() - RETENTION_SECONDS))
        with use_reserve(self._settings.home), self._open_database() or nullcontext() as database:
            if database is None:
                return
            for deletion_id, id in database.query("SELECT deletion, id FROM trash_entries WHERE deleted < ?", [cutoff]):
                # One message for each transaction, since a deletion needs disk space for the WAL.
                with database.begin_write(_IDLE_TRANSACTION_TIMEOUT):
                    _remove_entry(database, deletion_id, id)
            database.purge_deleted_data()

    def _open_database(self) -> Database | None:
        return open_database(self._settings, SCHEMA, create=False, timeout=_DATABASE_TIMEOUT)

    @contextmanager
    def _acquire_database(self, *, create: bool) -> Iterator[Database | None]:
        database = self._batch_database or open_database(
            self._settings, SCHEMA, create=create, timeout=_DATABASE_TIMEOUT
        )
        if self._is_batch:
            self._batch_database = database
        with database if database and not self._is_batch else nullcontext():
            yield database

    @contextmanager
    def _begin_write(self) -> Iterator[Database]:
        with self._acquire_database(create=True) as database:
            assert database
            with database.begin_write(_IDLE_TRANSACTION_TIMEOUT):
                yield database


def _is_valid_id(id: str) -> bool:
    return id.isascii() and id.isalnum()


def _remove_entry(database: Database, deletion_id: str, id: str) -> None:
    database.execute("DELETE FROM trash_entries WHERE deletion = ? AND id = ?", (deletion_id, id))
    database.execute(
        "DELETE FROM trash_mail WHERE id = ? AND NOT EXISTS (SELECT 1 FROM trash_entries WHERE id = ?)", (id, id)
    )
