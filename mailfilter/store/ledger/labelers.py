"""Queries the ledger by labeler. Raises TemporaryError or DamagedError."""

from typing import NamedTuple

from mailfilter.store.ledger.queries import Ledger
from mailfilter.store.ledger.schema import ExampleState, LabelStrength


class RecentLabel(NamedTuple):
    """The fields are those of LedgerRow."""

    identity: bytes
    state: int
    confirmed: int
    margin: float


def list_recent_labels(ledger: Ledger, labeler: str, spam: bool, since: float, limit: int) -> list[RecentLabel]:
    """Return up to `limit` implicit and explicit labels with a margin, learned from `since` on, newest first."""
    sql = (
        "SELECT identity, kept, seconded, margin FROM ledger_messages WHERE teacher = ? AND spam = ? AND strength >= ? "
        "AND learned >= ? AND margin IS NOT NULL ORDER BY number DESC LIMIT ?"
    )
    rows = ledger.database.query(sql, (labeler, int(spam), int(LabelStrength.IMPLICIT), float(since), limit))
    return list(map(RecentLabel._make, rows))


def list_unconfirmed_labelers(ledger: Ledger, spam: bool) -> list[tuple[int, str]]:
    """Return the number and the labeler of each unconfirmed row of one class, newest first."""
    sql = "SELECT number, teacher FROM ledger_messages WHERE kept = ? AND spam = ? ORDER BY number DESC"
    return ledger.database.query(sql, (int(ExampleState.UNCONFIRMED), int(spam)))
