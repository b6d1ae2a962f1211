"""The search form and the pagination that the history and the quarantine share."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from mailfilter.app.history import build_query
from mailfilter.store.paging import PagePosition, ResultPage
from mailfilter.web.context import RequestContext

if TYPE_CHECKING:
    from mailfilter.store.search import Query

PAGE_SIZE = 50
_PERIOD_SECONDS = {"1": 86400, "7": 7 * 86400, "30": 30 * 86400}


class ListPage[T](NamedTuple):
    """One page of a list. `after` is its own cursor, and `next_cursor` is "" on the last page."""

    items: list[T]
    after: str
    next_cursor: str
    position: PagePosition


def load_list_page[T](
    context: RequestContext,
    search: Callable[[str, int], ResultPage[T]],
    get_position: Callable[[str, int], PagePosition],
) -> ListPage[T]:
    """Load the requested page or, if it has become empty, the one before. Both callbacks take a cursor and a limit."""
    after = context.get_query_parameter("after")
    results = search(after, PAGE_SIZE)
    if after and not results.items:
        after = get_position(after, PAGE_SIZE).previous_cursor
        results = search(after, PAGE_SIZE)
    position = get_position(after, PAGE_SIZE) if after or results.next_cursor else PagePosition(0, len(results.items))
    return ListPage(results.items, after if position.offset else "", results.next_cursor, position)


def parse_search_form(context: RequestContext) -> tuple[dict[str, str], Query]:
    """Return the submitted filters, for the form and the pagination links, and the Query that they specify."""
    names = ("sender", "subject", "days", *(("recipient", "disagreed") if context.role == "admin" else ()))
    filters = {name: value for name in names if (value := context.get_query_parameter(name))}
    return filters, build_query(
        senders=[filters.get("sender", "")],
        recipients=[filters.get("recipient", "")],
        subject=filters.get("subject", ""),
        since=time.time() - _PERIOD_SECONDS.get(filters.get("days", ""), math.inf),
    )
