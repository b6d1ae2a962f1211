"""Stores quarantined messages and their envelopes, in either database backend.

A message is stored atomically. A failed operation raises MailfilterError and changes nothing.
"""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.errors import MailfilterError
from mailfilter.store.db.connection import OutOfSpaceError, Row, batch_in_clauses
from mailfilter.store.db.database import Database, open_database
from mailfilter.store.db.migration import MigrationOutOfSpaceError
from mailfilter.store.paging import Condition, Listing, PagePosition, ResultPage, build_page, iter_paginated
from mailfilter.store.quarantine import rows
from mailfilter.store.quarantine.reserve import ensure_reserve, use_reserve
from mailfilter.store.quarantine.rows import QuarantinedMessage
from mailfilter.store.quarantine.schema import ENTRIES_TABLE, SCHEMA, SCHEMA_V1, make_recipient_key
from mailfilter.store.search import Query, build_conditions, sanitize_text

# A host that stalls during a write must not block other hosts from quarantining mail.
_IDLE_TRANSACTION_TIMEOUT = 10
# Expiry runs in short transactions with pauses between them, so that the daemon can acquire the write lock.
_EXPIRY_BATCH_SIZE = 2000
_EXPIRY_BATCH_BYTES = 64 << 20
_EXPIRY_BATCH_INTERVAL = 0.02
# A message is written twice, to the WAL and to the database file, and must leave this much space for its deletion.
_MIN_FREE_BYTES = 256 << 10
# With less free space than this, a batch reclaims space after each message.
_BATCH_MIN_FREE_BYTES = 256 << 20


class QuarantineFullError(MailfilterError):
    """Storing the message would exceed `quarantine_limit`."""


class QuarantineSummary(NamedTuple):
    """`is_full` is true if the limit is reached, or if the latest spam did not fit under its daemon's limit."""

    message_count: int
    total_bytes: int
    is_full: bool


class Quarantine:
    """Each call opens its own connection, so an instance is thread-safe and stays usable after a fork or an outage."""

    def __init__(self, settings: Settings, timeout: float = 15) -> None:
        self._settings = settings
        self._timeout = timeout
        self._batch_database: Database | None = None

    @contextmanager
    def begin_batch(self) -> Iterator[Quarantine]:
        """Yield a single-threaded Quarantine whose calls share a connection. Space is reclaimed once, on exit."""
        batch = Quarantine(self._settings, self._timeout)
        with self._acquire_database() as batch._batch_database:
            try:
                yield batch
            finally:
                with suppress(MailfilterError):  # the next deletion tries again
                    self._purge_deleted_data(batch._batch_database)

    def add(
        self,
        raw: bytes,
        sender: bytes,
        recipients: Sequence[bytes],
        *,
        score: float,
        subject: str,
        from_address: str = "",
        from_name: str = "",
        reason: str = "",
        signals: Sequence[str] = (),
    ) -> str:
        """Store a message durably and return its id. `sender` and `recipients` have no angle brackets."""
        id = os.urandom(6).hex()
        search_fields = sanitize_text(from_address), sanitize_text(from_name), reason, signals
        message = QuarantinedMessage(
            id, time.time(), sender, [*recipients], sanitize_text(subject), float(score), len(raw), 0.0, *search_fields
        )
        limit = self._settings.quarantine_limit
        with (
            open_database(self._settings, SCHEMA, create=True, timeout=self._timeout) as database,
            database.begin_write(_IDLE_TRANSACTION_TIMEOUT),
        ):
            message_count, total_bytes, _ = rows.get_totals(database)
            if total_bytes + len(raw) <= limit:
                if not self._settings.database:
                    ensure_reserve(self._settings.home)
                database.require_free_space(2 * len(raw) + _MIN_FREE_BYTES)
                rows.insert_message(database, message, raw)
                rows.set_totals(database, message_count + 1, total_bytes + len(raw), 0)
                return id
            rows.set_totals(database, message_count, total_bytes, total_bytes + len(raw) - limit)
        raise QuarantineFullError(
            "the quarantine is full; run `mailfilter quarantine expire`, or raise quarantine_limit"
        )

    def restore(self, message: QuarantinedMessage, raw: bytes) -> None:
        """Store the deleted copies in `message` again, under their id, even above `quarantine_limit`. Idempotent."""
        with (
            open_database(self._settings, SCHEMA, create=True, timeout=self._timeout) as database,
            database.begin_write(_IDLE_TRANSACTION_TIMEOUT),
        ):
            try:
                rows.add_recipients(database, rows.get_message(database, message.id), message.recipients)
            except rows.NotQuarantinedError:
                database.require_free_space(2 * len(raw) + _MIN_FREE_BYTES)
                message_count, total_bytes, shortfall = rows.get_totals(database)
                rows.insert_message(database, message, raw)
                rows.set_totals(database, message_count + 1, total_bytes + message.size, shortfall)

    def get_summary(self) -> QuarantineSummary:
        database = self._open_database()
        if database is None:
            return QuarantineSummary(0, 0, False)
        with database:
            message_count, total_bytes, shortfall = rows.get_totals(database)
        return QuarantineSummary(
            message_count, total_bytes, shortfall > 0 or total_bytes >= self._settings.quarantine_limit
        )

    def search(
        self, query: Query, after: str = "", limit: int = 50, *, newest_first: bool = True
    ) -> ResultPage[QuarantinedMessage]:
        clause = _build_listing(query, newest_first).build_page_clause(after, limit)
        message_rows = self._query(f"{rows.SELECT_SQL} {clause.sql}", clause.params)
        return build_page(
            [rows.deserialize_message(row) for row in message_rows],
            limit,
            lambda message: (message.received_at, message.id),
        )

    def iter_messages(self, query: Query | None = None) -> Iterator[QuarantinedMessage]:
        """Iterate over the messages that match `query`, oldest first."""
        return iter_paginated(lambda after, limit: self.search(query or Query(), after, limit, newest_first=False))

    def search_by_recipient(
        self, address: bytes, query: Query, after: str = "", limit: int = 50, *, unnotified_only: bool = False
    ) -> ResultPage[QuarantinedMessage]:
        """Return a page of the messages for `address`, lowest score first, with other recipients removed."""
        clause = _build_recipient_listing(address, query, unnotified_only).build_page_clause(after, limit)
        messages = map(rows.deserialize_message, self._query(f"{rows.SELECT_SQL} {clause.sql}", clause.params))
        recipient_messages = [message._replace(recipients=message.select_recipients([address])) for message in messages]
        return build_page(recipient_messages, limit, lambda message: (message.score, message.id))

    def get_page_position(self, query: Query, after: str, limit: int, address: bytes | None = None) -> PagePosition:
        """Return the position of a page of `search` or, given `address`, of `search_by_recipient`."""
        listing = _build_listing(query, True) if address is None else _build_recipient_listing(address, query, False)
        with self._acquire_database() as database:
            if database is None:
                return PagePosition()
            with database.begin_read():
                return listing.get_page_position(database, after, limit)

    def find_messages(self, ids: Iterable[str]) -> list[QuarantinedMessage]:
        """Return those of `ids` that are in the quarantine."""
        return [
            rows.deserialize_message(row)
            for in_clause, batch in batch_in_clauses(ids)
            for row in self._query(f"{rows.SELECT_SQL} WHERE id {in_clause}", batch)
        ]

    def list_unnotified_recipients(self) -> list[bytes]:
        """Return the lowercased addresses that have messages not yet listed in a digest."""
        recipient_rows = self._query(
            "SELECT DISTINCT recipient FROM quarantine_copies WHERE notified = 0 ORDER BY recipient"
        )
        return [recipient for (recipient,) in recipient_rows]

    def set_notified(self, address: bytes, ids: Sequence[str], notified: bool = True) -> list[str]:
        """Return the ids whose flag changed, so that only one of two concurrent digests lists each message."""
        changed_ids: list[str] = []
        with self._acquire_database() as database:
            if database is None:
                return changed_ids
            with database.begin_write(_IDLE_TRANSACTION_TIMEOUT):
                for in_clause, batch in batch_in_clauses(ids):
                    changed_rows = database.query(
                        "UPDATE quarantine_copies SET notified = ? WHERE recipient = ? AND notified = ? "
                        f"AND entry {in_clause} RETURNING entry",
                        (int(notified), make_recipient_key(address), int(not notified), *batch),
                    )
                    changed_ids += [id for (id,) in changed_rows]
        return changed_ids

    def read(self, id: str) -> tuple[QuarantinedMessage, bytes]:
        with self._require_database(id) as database, database.begin_read():
            return rows.get_message(database, id), rows.read_raw_message(database, id)

    def claim(
        self, id: str, duration: float, addresses: Sequence[bytes] = (), terms: Sequence[str] = ()
    ) -> tuple[QuarantinedMessage, bytes]:
        """Block other releases and deletions of the message until `finish_claim`, or for `duration` seconds.

        Raise unless `select_recipients` accepts `addresses` and `terms`.
        """
        with self._require_database(id) as database, database.begin_write(_IDLE_TRANSACTION_TIMEOUT):
            message = rows.get_unclaimed_message(database, id)
            message.select_recipients(addresses, terms)
            claimed_until = database.get_current_time() + duration
            database.execute("UPDATE quarantine_entries SET claimed_until = ? WHERE id = ?", (claimed_until, id))
            return message._replace(claimed_until=claimed_until), rows.read_raw_message(database, id)

    def finish_claim(self, claimed: QuarantinedMessage, delivered: Sequence[bytes]) -> None:
        """End the claim on `claimed` and remove the `delivered` recipients. Idempotent."""
        with self._require_database(claimed.id) as database:
            with database.begin_write(_IDLE_TRANSACTION_TIMEOUT):
                database.execute(
                    "UPDATE quarantine_entries SET claimed_until = 0 WHERE id = ? AND claimed_until = ?",
                    (claimed.id, claimed.claimed_until),
                )
                for row in database.query(f"{rows.SELECT_SQL} WHERE id = ?", (claimed.id,)):
                    rows.drop_recipients(database, rows.deserialize_message(row), delivered)
            with suppress(MailfilterError):  # the delivery is committed, so a failed purge must not fail the call
                self._purge_deleted_data(database)

    def delete(self, id: str, addresses: Sequence[bytes] = ()) -> list[bytes]:
        """Delete the message for `addresses`, or for all recipients if it is empty. Return the removed recipients."""
        with self._require_database(id) as database:
            with database.begin_write(_IDLE_TRANSACTION_TIMEOUT):
                message = rows.get_unclaimed_message(database, id)
                recipients = message.select_recipients(addresses)
                rows.drop_recipients(database, message, recipients)
            self._purge_deleted_data(database)
        return recipients

    def expire(self, before: float) -> tuple[int, int]:
        """Delete unclaimed messages received before the Unix time `before`. Return their count and total bytes."""
        message_count = total_bytes = 0
        with use_reserve(self._settings.home):
            try:
                database = self._open_database()
            except MigrationOutOfSpaceError:  # expire from the unmigrated tables, to free space for the migration
                database = open_database(self._settings, SCHEMA_V1, create=False, timeout=self._timeout)
            with database or nullcontext():
                for sizes in _expire_in_batches(database, before) if database else ():
                    message_count += len(sizes)
                    total_bytes += sum(sizes.values())
        return message_count, total_bytes

    def _open_database(self) -> Database | None:
        return open_database(self._settings, SCHEMA, create=False, timeout=self._timeout)

    @contextmanager
    def _acquire_database(self) -> Iterator[Database | None]:
        """Yield the batch's connection or a new one. The disk reserve keeps user operations working on a full disk."""
        if self._batch_database:
            yield self._batch_database
            return
        with use_reserve(self._settings.home), self._open_database() or nullcontext() as database:
            yield database

    def _purge_deleted_data(self, database: Database | None) -> None:
        if database and not (self._batch_database and database.has_free_space(_BATCH_MIN_FREE_BYTES)):
            database.purge_deleted_data()

    def _query(self, sql: str, params: Sequence[object] = ()) -> list[Row]:
        with self._acquire_database() as database:
            if database is None:
                return []
            with database.begin_read():
                return database.query(sql, params)

    @contextmanager
    def _require_database(self, id: str) -> Iterator[Database]:
        with self._acquire_database() as database:
            if database is None or not (id.isascii() and id.isalnum()):
                raise rows.make_not_quarantined_error(id)
            yield database


def _build_listing(query: Query, newest_first: bool) -> Listing:
    return Listing(ENTRIES_TABLE.name, build_conditions(query, "received"), "received", newest_first)


def _build_recipient_listing(address: bytes, query: Query, unnotified_only: bool) -> Listing:
    entries_sql = "SELECT entry FROM quarantine_copies WHERE recipient = ?" + " AND notified = 0" * unnotified_only
    # Matching on recipients would disclose the other recipients, as would an envelope sender that encodes them.
    conditions = build_conditions(query._replace(recipients=()), "received", match_envelope_sender=False)
    conditions.append(Condition(f"id IN ({entries_sql})", [make_recipient_key(address)]))
    return Listing(ENTRIES_TABLE.name, conditions, "score", False)


def _expire_in_batches(database: Database, before: float) -> Iterator[dict[str, int]]:
    """Yield the result of each `_expire_batch`. Deleting needs WAL space, so on a full disk the batches shrink."""
    max_bytes = _EXPIRY_BATCH_BYTES
    while True:
        try:
            batch = _expire_batch(database, before, max_bytes)
        except OutOfSpaceError:
            if not max_bytes:
                raise
            max_bytes //= 4
            continue
        database.purge_deleted_data()
        if not batch:
            return
        yield batch
        max_bytes = min(2 * max_bytes + 1, _EXPIRY_BATCH_BYTES)
        time.sleep(_EXPIRY_BATCH_INTERVAL)


def _expire_batch(database: Database, before: float, max_bytes: int) -> dict[str, int]:
    """Delete one batch of expired messages, and return their sizes in bytes, keyed by id."""
    expired_sql = (
        "SELECT id, size FROM quarantine_entries WHERE received < ? AND claimed_until <= ? ORDER BY received LIMIT ?"
    )
    with database.begin_write(_IDLE_TRANSACTION_TIMEOUT):
        sizes, total_bytes = {}, 0
        for id, size in database.query(expired_sql, (float(before), database.get_current_time(), _EXPIRY_BATCH_SIZE)):
            sizes[id] = size
            if (total_bytes := total_bytes + size) > max_bytes:
                break
        if sizes:
            rows.remove_messages(database, sizes)
        return sizes
