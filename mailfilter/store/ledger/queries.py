"""Queries and updates the ledger, which has one row per training example. The model is derived from it.

An expired row is a tombstone that keeps its label but no excerpt. A forgotten row loses the label too.
Raises TemporaryError or DamagedError.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.store.db.connection import Row, batch_in_clauses
from mailfilter.store.db.database import Database, open_database
from mailfilter.store.ledger.schema import LOCATIONS_TABLE, MESSAGES_TABLE, VOTES_TABLE, ExampleState, LabelStrength
from mailfilter.store.ledger.schema import SCHEMA as SCHEMA

# A tombstone is deleted once this many later messages have been learned.
TOMBSTONE_RETENTION_COUNT = 5_000_000
_NO_LIMIT = 1 << 62


class LedgerRow(NamedTuple):
    """A training example. `state` is an ExampleState.

    `margin` and `novelty` are held out: from a model that was not trained on the message.
    `corrected`: the label contradicted the verdict. `confirmed`: the example was unconfirmed until another labeler
    agreed. `reviewed`: the admin has reviewed it.
    """

    identity: bytes
    number: int
    state: int
    spam: int
    strength: int
    labeler: str
    corrected: int
    confirmed: int
    reviewed: int
    learned_at: float
    origin: bytes
    margin: float | None
    novelty: float
    excerpt: bytes


class StoredLabel(NamedTuple):
    """`spam` is None for a message that was forgotten."""

    identity: bytes
    state: int
    spam: int | None
    strength: int
    labeler: str
    origin: bytes | None


class Vote(NamedTuple):
    """One labeler's label for a message."""

    labeler: str
    spam: int
    strength: int


class StoredMargin(NamedTuple):
    number: int
    margin: float | None
    strength: int
    corrected: int
    reviewed: int


def is_explicit_correction(row: LedgerRow | StoredMargin) -> bool:
    """Return whether `row` was explicitly labeled because it was misclassified. Such rows are a biased sample."""
    return bool(row.corrected) and row.strength == LabelStrength.EXPLICIT


_SELECT_ROWS_SQL = f"SELECT {', '.join(MESSAGES_TABLE.columns)} FROM ledger_messages WHERE "
_FROM_CLASS_SQL = "FROM ledger_messages WHERE kept = ? AND spam = ?"
STATES_WITH_EXCERPT = (ExampleState.FITTED, ExampleState.EXCLUDED, ExampleState.UNCONFIRMED)


class Ledger:
    def __init__(self, database: Database) -> None:
        self.database = database

    def get_labels(self, identities: Sequence[bytes]) -> dict[bytes, StoredLabel]:
        rows = self._query_in_batches(
            "SELECT identity, kept, spam, strength, teacher, origin FROM ledger_messages WHERE identity", identities
        )
        return {row[0]: StoredLabel(*row) for row in rows}

    def get_votes(self, identities: Sequence[bytes]) -> defaultdict[bytes, list[Vote]]:
        """Return, by identity, the votes of labelers other than the row's own."""
        votes = defaultdict(list)
        for identity, *vote in self._query_in_batches(
            f"SELECT {', '.join(VOTES_TABLE.columns)} FROM ledger_votes WHERE identity", identities
        ):
            votes[identity].append(Vote(*vote))
        return votes

    def get_labels_by_location(self, location_hashes: Sequence[int]) -> dict[int, StoredLabel | None]:
        """Return the label of the message at each known location hash, or None if the message has no row."""
        rows = self._query_in_batches(
            "SELECT mark, m.identity, kept, spam, strength, teacher, origin FROM ledger_sightings s "
            "LEFT JOIN ledger_messages m ON m.identity = s.identity WHERE mark",
            location_hashes,
        )
        return {row[0]: StoredLabel(*row[1:]) if row[1] else None for row in rows}

    def get_rows(self, identities: Sequence[bytes]) -> list[LedgerRow]:
        """Return the rows for `identities` that still have an excerpt."""
        return [LedgerRow(*row) for row in self._query_in_batches(_SELECT_ROWS_SQL + "identity", identities) if row[-1]]

    def get_rows_by_number(
        self, spam: bool, numbers: Sequence[int], state: ExampleState = ExampleState.FITTED
    ) -> list[LedgerRow]:
        rows = self._query_in_batches(
            _SELECT_ROWS_SQL + f"kept = {state:d} AND spam = {spam:d} AND number", numbers, " ORDER BY number"
        )
        return [LedgerRow(*row) for row in rows]

    def list_row_numbers(
        self, spam: bool, limit: int = _NO_LIMIT, state: ExampleState = ExampleState.FITTED
    ) -> list[int]:
        """Return up to `limit` row numbers of one class and state, oldest first."""
        rows = self.database.query(
            f"SELECT number {_FROM_CLASS_SQL} ORDER BY number LIMIT ?", (int(state), int(spam), limit)
        )
        return [number for (number,) in rows]

    def count_rows(self, spam: bool, state: ExampleState) -> int:
        return int(self.database.query(f"SELECT COUNT(*) {_FROM_CLASS_SQL}", (int(state), int(spam)))[0][0])

    def list_recent_margins(
        self, spam: bool, limit: int, state: ExampleState = ExampleState.FITTED
    ) -> list[StoredMargin]:
        """Return up to `limit` margins of one class and state, newest first."""
        sql = f"SELECT number, margin, strength, corrected, reviewed {_FROM_CLASS_SQL} ORDER BY number DESC LIMIT ?"
        return list(map(StoredMargin._make, self.database.query(sql, (int(state), int(spam), limit))))

    def list_recent_rows(self, spam: bool, limit: int, state: ExampleState = ExampleState.FITTED) -> list[LedgerRow]:
        sql = f"{_SELECT_ROWS_SQL} kept = ? AND spam = ? ORDER BY number DESC LIMIT ?"
        return [LedgerRow(*row) for row in self.database.query(sql, (int(state), int(spam), limit))]

    def list_learned_times(self, spam: bool, limit: int) -> list[float]:
        """Return when up to `limit` fitted rows of a class were learned, newest first. One round shares one time."""
        sql = f"SELECT learned {_FROM_CLASS_SQL} ORDER BY number DESC LIMIT ?"
        return [learned_at for (learned_at,) in self.database.query(sql, (int(ExampleState.FITTED), int(spam), limit))]

    def get_last_row_number(self) -> int:
        newest_rows = (
            row
            for state in STATES_WITH_EXCERPT
            for spam in (False, True)
            for row in self.list_recent_margins(spam, 1, state)
        )
        return max((row.number for row in newest_rows), default=0)

    def count_rows_learned_by(self, timestamp: float) -> tuple[float, int]:
        """Return the latest learning time up to `timestamp`, or 0, and the number of rows learned by then."""
        sql = "SELECT MAX(learned), COUNT(*) FROM ledger_messages WHERE learned <= ?"
        learned_at, row_count = self.database.query(sql, (timestamp,))[0]
        return learned_at or 0.0, int(row_count)

    def has_other_labeler(self, labeler: str) -> bool:
        """Return whether any label comes from someone other than `labeler` and the admin, whose name is empty."""
        return any(
            self.database.query(
                f"SELECT 1 FROM {table.name} WHERE teacher > '' AND teacher {operator} ? LIMIT 1", (labeler,)
            )
            for table in (MESSAGES_TABLE, VOTES_TABLE)
            for operator in "<>"
        )

    def list_identities_by_labeler(self, labeler: str) -> list[bytes]:
        """Return the identities of the rows and votes of `labeler`."""
        sql = (
            "SELECT identity FROM ledger_messages WHERE teacher = ? AND spam IS NOT NULL "
            "UNION SELECT identity FROM ledger_votes WHERE teacher = ?"
        )
        return [identity for (identity,) in self.database.query(sql, (labeler, labeler))]

    def list_identities_since(self, since: float, origin: str) -> list[bytes]:
        """Return the identities learned from `since` on, from `origin` or a path below it. "" matches any origin."""
        origin_prefix = os.fsencode(origin).rstrip(b"/") + b"/"
        rows = self.database.stream(
            "SELECT identity, origin FROM ledger_messages WHERE spam IS NOT NULL AND learned >= ?", (since,)
        )
        return [
            identity for identity, row_origin in rows if not origin or (row_origin + b"/").startswith(origin_prefix)
        ]

    def add_rows(self, rows: Iterable[LedgerRow]) -> None:
        self.database.execute_many(MESSAGES_TABLE.insert_sql, rows)

    def add_locations(self, locations: Iterable[tuple[int, bytes]]) -> None:
        conflict_clause = " ON CONFLICT (mark) DO UPDATE SET identity = excluded.identity"
        self.database.execute_many(LOCATIONS_TABLE.insert_sql + conflict_clause, sorted(locations))

    def set_labels(self, labels: Iterable[tuple[bytes, Vote]]) -> None:
        """Update `labels` but not the model's counts. Changing the class of a fitted row requires a refit."""
        sql = "UPDATE ledger_messages SET teacher = ?, spam = ?, strength = ? WHERE identity = ?"
        self.database.execute_many(sql, ((*vote, identity) for identity, vote in labels))

    def set_votes(self, votes: dict[bytes, list[Vote]]) -> None:
        self._execute_for_identities("DELETE FROM ledger_votes", votes)
        self.database.execute_many(
            VOTES_TABLE.insert_sql,
            ((identity, *vote) for identity, message_votes in votes.items() for vote in message_votes),
        )

    def set_state(self, identities: Iterable[bytes], state: ExampleState, *, confirmed: bool = False) -> None:
        self._execute_for_identities(
            f"UPDATE ledger_messages SET kept = {state:d}, seconded = {confirmed:d}", identities
        )

    def set_reviewed(self, identities: Iterable[bytes]) -> None:
        self._execute_for_identities("UPDATE ledger_messages SET reviewed = 1", identities)

    def reset_confirmations(self) -> None:
        """Return every confirmed, fitted row to the UNCONFIRMED state. A refit must follow."""
        assignments = f"kept = {ExampleState.UNCONFIRMED:d}, seconded = 0"
        self.database.execute(
            f"UPDATE ledger_messages SET {assignments} WHERE seconded = 1 AND kept = {ExampleState.FITTED:d}"
        )

    def set_content_scores(self, rows: Iterable[LedgerRow], scores: Iterable[tuple[float | None, float]]) -> None:
        """`scores` has the margin and the novelty of each of `rows`."""
        self.database.execute_many(
            "UPDATE ledger_messages SET margin = ?, novelty = ? WHERE identity = ?",
            ((*score, row.identity) for row, score in zip(rows, scores, strict=True)),
        )

    def expire_rows(self, rows: Sequence[LedgerRow]) -> None:
        """Replace `rows` with tombstones. They are reinserted, since SQLite reclaims no space when a row shrinks."""
        self._execute_for_identities("DELETE FROM ledger_messages", [row.identity for row in rows])
        tombstones = (row._replace(state=int(ExampleState.TOMBSTONE), margin=None)[:-1] for row in rows)
        self.database.execute_many(MESSAGES_TABLE.insert_sql, ((*row, None) for row in tombstones))

    def forget_rows(self, identities: Sequence[bytes]) -> None:
        sql = (
            f"UPDATE ledger_messages SET kept = {ExampleState.TOMBSTONE:d}, spam = NULL, teacher = '', origin = NULL, "
            "margin = NULL, excerpt = NULL, corrected = 0"
        )
        self._execute_for_identities(sql, identities)
        self._execute_for_identities("DELETE FROM ledger_votes", identities)

    def remove_rows(self, identities: Sequence[bytes]) -> None:
        self._execute_for_identities("DELETE FROM ledger_messages", identities)
        self._execute_for_identities("DELETE FROM ledger_votes", identities)

    def prune(self) -> None:
        min_number = self.get_last_row_number() - TOMBSTONE_RETENTION_COUNT
        self.database.execute(
            f"DELETE FROM ledger_messages WHERE kept = {ExampleState.TOMBSTONE:d} AND number < ?", (min_number,)
        )
        for table in (LOCATIONS_TABLE.name, VOTES_TABLE.name):
            self.database.execute(
                f"DELETE FROM {table} WHERE NOT EXISTS "
                f"(SELECT 1 FROM ledger_messages m WHERE m.identity = {table}.identity)"
            )

    def _query_in_batches(self, sql: str, values: Sequence[object], order_clause: str = "") -> Iterator[Row]:
        for in_clause, batch in batch_in_clauses(values):
            yield from self.database.query(f"{sql} {in_clause}{order_clause}", batch)

    def _execute_for_identities(self, sql: str, identities: Iterable[bytes]) -> None:
        self.database.execute_many(sql + " WHERE identity = ?", zip(identities))


@contextmanager
def open_existing_ledger(settings: Settings, timeout: float) -> Iterator[Ledger | None]:
    database = open_database(settings, SCHEMA, create=False, timeout=timeout)
    if database is None:
        yield None
    else:
        with database:
            yield Ledger(database)


@contextmanager
def open_or_create_ledger(settings: Settings, timeout: float) -> Iterator[Ledger]:
    with open_database(settings, SCHEMA, create=True, timeout=timeout) as database:
        yield Ledger(database)
