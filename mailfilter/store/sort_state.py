"""The per-account state that `sort` keeps between runs. It stores hashes, and no message text.

It contains no training data, so backups exclude it. Without it, the next run behaves as a first run.
Database errors propagate.
"""

import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from hashlib import sha256
from typing import NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.errors import TemporaryError
from mailfilter.store.daemon_lock import try_lock
from mailfilter.store.db.connection import Row, batch_in_clauses
from mailfilter.store.db.database import Database, Migration, Schema, Table, open_database
from mailfilter.store.files import create_private_file, make_home

RETENTION_SECONDS = 366 * 86_400
_DATABASE_TIMEOUT = 30

FOLDERS_TABLE = Table("sort_folders", {"account": "blob", "folder": "blob", "state": "text"}, ("account", "folder"))
COPIES_TABLE = Table(
    "sort_copies",
    {"account": "blob", "mark": "int", "message": "blob", "flags": "int", "verdict": "text", "written": "real"},
    ("account", "mark"),
    (("message",), ("written",)),
)
MESSAGES_TABLE = Table(
    "sort_messages",
    {"account": "blob", "message": "blob", "verdict": "text", "arrived": "real", "written": "real"},
    ("account", "message"),
    (("written",),),
)
MOVES_TABLE = Table(
    "sort_moves",
    {"account": "blob", "mark": "int", "message": "blob", "source": "blob", "validity": "int", "written": "real"},
    ("account", "mark"),
)
ACCOUNTS_TABLE = Table(
    "sort_accounts",
    {
        "account": "blob",
        "ledger_time": "real",
        "ledger_count": "int",
        "day": "int",
        "downloaded": "int",
        "bootstrapping": "int",
    },
    ("account",),
)
_V1_TABLES = (FOLDERS_TABLE, COPIES_TABLE, MESSAGES_TABLE, MOVES_TABLE)
SCHEMA = Schema("sort", 2, (*_V1_TABLES, ACCOUNTS_TABLE), (Migration(_V1_TABLES),))


class AccountCounters(NamedTuple):
    """When the account was last trained on, the ledger had `ledger_row_count` rows, all learned by `ledger_time`.

    `downloaded_bytes` were fetched on `day`, which counts UTC days from 1970. `is_bootstrapping` is 1 until the
    end of a scan that began with too small a model to screen weak labels.
    """

    ledger_time: float = 0.0
    ledger_row_count: int = -1
    day: int = 0
    downloaded_bytes: int = 0
    is_bootstrapping: int = 0


class SeenCopy(NamedTuple):
    """A message as last listed in one folder, keyed by location hash. `verdict` is its verdict on arrival there."""

    message_key: bytes
    flags: int
    verdict: str


class Placement(NamedTuple):
    """A message's last placement. `verdict` is "spam" or "rule" in Junk; elsewhere "ham", "unsure" or "none"."""

    verdict: str
    arrived_at: float


class PendingMove(NamedTuple):
    """A move to Junk that may not have completed, keyed by the message's location hash in the inbox."""

    message_key: bytes
    source: str
    uid_validity: int


class SortState:
    """The stored state of one account. If `database` is None, the state is empty and read-only."""

    def __init__(self, database: Database | None, account_hash: bytes) -> None:
        self._database, self._account_hash = database, account_hash

    def get_counters(self) -> AccountCounters:
        rows = self._select(ACCOUNTS_TABLE, "ledger_time, ledger_count, day, downloaded, bootstrapping")
        return AccountCounters(*rows[0]) if rows else AccountCounters()

    def get_folder_states(self) -> dict[str, str]:
        return {os.fsdecode(folder): state for folder, state in self._select(FOLDERS_TABLE, "folder, state")}

    def get_copies(self, location_hashes: Collection[int]) -> dict[int, SeenCopy]:
        rows = self._select_in_batches(COPIES_TABLE, "mark, message, flags, verdict", location_hashes)
        return {location_hash: SeenCopy(*fields) for location_hash, *fields in rows}

    def get_placements(self, message_keys: Collection[bytes]) -> dict[bytes, Placement]:
        rows = self._select_in_batches(MESSAGES_TABLE, "message, verdict, arrived", message_keys)
        return {message_key: Placement(*fields) for message_key, *fields in rows}

    def get_pending_moves(self) -> dict[int, PendingMove]:
        rows = self._select(MOVES_TABLE, "mark, message, source, validity")
        return {
            location_hash: PendingMove(message_key, os.fsdecode(source), uid_validity)
            for location_hash, message_key, source, uid_validity in rows
        }

    def begin_moves(self, moves: Mapping[int, PendingMove], placements: Mapping[bytes, Placement]) -> None:
        with self._writable_database.begin_write():
            now = time.time()
            rows = [
                (location_hash, move.message_key, os.fsencode(move.source), move.uid_validity, now)
                for location_hash, move in moves.items()
            ]
            self._replace_rows(MOVES_TABLE, rows)
            self._replace_rows(
                MESSAGES_TABLE, [(message_key, *placement, now) for message_key, placement in placements.items()]
            )
            self._delete_rows(COPIES_TABLE, moves)

    def finish_moves(self, location_hashes: Iterable[int]) -> None:
        self._delete_rows(MOVES_TABLE, location_hashes)

    def save(
        self,
        folder_states: Mapping[str, str],
        copies: Mapping[int, SeenCopy],
        placements: Mapping[bytes, Placement],
        moved_keys: Collection[bytes],
        listed_hashes: Collection[int],
        counters: AccountCounters,
    ) -> None:
        """Store a batch's results. Delete the copies of `moved_keys` whose location is not in `listed_hashes`.

        `moved_keys` are the messages that moved into or out of Junk. In a Maildir, a message that returns to a folder
        has its previous location hash, so a stale copy would hide the move.
        """
        with self._writable_database.begin_write():
            now = time.time()
            self._delete_rows(
                COPIES_TABLE,
                [
                    location_hash
                    for _, location_hash in self._select_in_batches(COPIES_TABLE, "message, mark", moved_keys)
                    if location_hash not in listed_hashes
                ],
            )
            self._replace_rows(FOLDERS_TABLE, [(os.fsencode(folder), state) for folder, state in folder_states.items()])
            self._replace_rows(COPIES_TABLE, [(location_hash, *copy, now) for location_hash, copy in copies.items()])
            self._replace_rows(
                MESSAGES_TABLE, [(message_key, *placement, now) for message_key, placement in placements.items()]
            )
            self._writable_database.execute("DELETE FROM sort_accounts WHERE account = ?", (self._account_hash,))
            self._writable_database.execute(ACCOUNTS_TABLE.insert_sql, (self._account_hash, *counters))
            for table in (COPIES_TABLE, MESSAGES_TABLE, MOVES_TABLE):
                self._writable_database.execute(
                    f"DELETE FROM {table.name} WHERE written < ?", (now - RETENTION_SECONDS,)
                )

    @property
    def _writable_database(self) -> Database:
        assert self._database is not None
        return self._database

    def _select(self, table: Table, columns: str, condition: str = "", values: Iterable[object] = ()) -> list[Row]:
        sql = f"SELECT {columns} FROM {table.name} WHERE account = ? {condition}"
        return self._database.query(sql, (self._account_hash, *values)) if self._database else []

    def _select_in_batches(self, table: Table, columns: str, values: Collection[object]) -> Iterator[Row]:
        """Yield the rows in which the first of `columns` has one of `values`."""
        for in_clause, batch in batch_in_clauses(values):
            yield from self._select(table, columns, f"AND {columns.partition(',')[0]} {in_clause}", batch)

    def _delete_rows(self, table: Table, keys: Iterable[object]) -> None:
        if rows := [(self._account_hash, key) for key in keys]:
            self._writable_database.execute_many(
                f"DELETE FROM {table.name} WHERE account = ? AND {table.primary_key[1]} = ?", rows
            )

    def _replace_rows(self, table: Table, rows: list[Row]) -> None:
        if rows:
            self._delete_rows(table, [row[0] for row in rows])
            self._writable_database.execute_many(table.insert_sql, [(self._account_hash, *row) for row in rows])


@contextmanager
def open_sort_state(settings: Settings, account: str, alias: str, *, create: bool) -> Iterator[SortState]:
    """Open the state of the canonical name `account`. Release 1.1.0 stored it under the name as given, `alias`."""
    with ExitStack() as stack:
        if database := open_database(settings, SCHEMA, create=create, timeout=_DATABASE_TIMEOUT):
            stack.enter_context(database)
        account_hash, alias_hash = _hash_account(account), _hash_account(alias)
        if database and alias != account and SortState(database, alias_hash).get_folder_states():
            if create and not SortState(database, account_hash).get_folder_states():
                with database.begin_write():
                    for table in SCHEMA.tables:
                        database.execute(f"DELETE FROM {table.name} WHERE account = ?", (account_hash,))
                        database.execute(
                            f"UPDATE {table.name} SET account = ? WHERE account = ?", (account_hash, alias_hash)
                        )
            else:
                account_hash = alias_hash
        yield SortState(database, account_hash)


@contextmanager
def lock_account(settings: Settings, account: str) -> Iterator[None]:
    """Hold an exclusive lock on `account`. Concurrent runs would each mistake the other's moves for the user's."""
    make_home(settings.home)
    path = settings.home / f"sort-{_hash_account(account).hex()}.lock"
    try:
        lock_fd = create_private_file(path)
    except FileExistsError:
        lock_fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        if not try_lock(lock_fd):
            raise TemporaryError(f"{account} is being sorted by another process")
        yield
    finally:
        os.close(lock_fd)


def _hash_account(account: str) -> bytes:
    return sha256(os.fsencode(account)).digest()[:8]
