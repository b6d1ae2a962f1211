"""Queries the ledger for the corrections that a report counts. Raises TemporaryError or DamagedError."""

from mailfilter.config.settings import Settings
from mailfilter.store.ledger.queries import open_existing_ledger

_DATABASE_TIMEOUT = 15


def list_corrections_since(settings: Settings, since: float, *, exclude_origin: str) -> list[tuple[float, str]]:
    """Return (time learned, labeler) for each example learned from `since` on whose label contradicted the verdict."""
    with open_existing_ledger(settings, _DATABASE_TIMEOUT) as ledger:
        if ledger is None:
            return []
        return ledger.database.query(
            "SELECT learned, teacher FROM ledger_messages WHERE corrected = 1 AND learned >= ? AND origin <> ?",
            (float(since), exclude_origin.encode()),
        )
