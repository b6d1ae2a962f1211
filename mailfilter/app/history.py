"""Searches the message history. Raises MailfilterError."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

from mailfilter.config.settings import Settings
from mailfilter.store.history import History, HistoryEntry
from mailfilter.store.paging import PagePosition, ResultPage, iter_paginated
from mailfilter.store.search import MAX_TERM_COUNT, Query, sanitize_text

if TYPE_CHECKING:
    from opencc import OpenCC


def build_query(
    *,
    senders: Sequence[str] = (),
    recipients: Sequence[str] = (),
    subject: str = "",
    since: float = -math.inf,
    before: float = math.inf,
    min_score: float = -math.inf,
    max_score: float = math.inf,
) -> Query:
    """Build a history or quarantine query from user input. Blank fields are ignored."""
    words = [_get_script_variants(word) for word in subject.split()[: MAX_TERM_COUNT + 1]]
    senders, recipients = ([address for address in addresses if address.strip()] for addresses in (senders, recipients))
    senders = [variant for sender in senders for variant in _get_script_variants(sender)]
    return Query(senders, [*map(sanitize_text, recipients)], words, since, before, min_score, max_score)


def search_history(
    settings: Settings, query: Query, after: str = "", limit: int = 50, *, disagreements_only: bool = False
) -> ResultPage[HistoryEntry]:
    """Search, newest first. `disagreements_only` selects mail on which the upstream filter under `shadow` disagreed."""
    return History(settings).search(query, after, limit, disagreements_only=disagreements_only)


def get_history_position(
    settings: Settings, query: Query, after: str, limit: int, *, disagreements_only: bool = False
) -> PagePosition:
    return History(settings).get_page_position(query, after, limit, disagreements_only=disagreements_only)


def iter_history(settings: Settings, query: Query, *, disagreements_only: bool = False) -> Iterator[HistoryEntry]:
    """Yield the matching entries, oldest first, in bounded memory."""
    history = History(settings)
    return iter_paginated(
        lambda after, limit: history.search(
            query, after, limit, newest_first=False, disagreements_only=disagreements_only
        )
    )


def _get_script_variants(word: str) -> list[str]:
    """Return `word` and, for Chinese, its Simplified and Traditional variants."""
    word = sanitize_text(word)
    if word.isascii():
        return [word]
    return sorted({word, *(converter.convert(word) for converter in _get_converters())})


@cache
def _get_converters() -> list[OpenCC]:
    from opencc import OpenCC

    return [OpenCC(direction) for direction in ("t2s", "s2t", "s2tw", "s2hk")]
