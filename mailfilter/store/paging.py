"""Keyset pagination, shared by the history and the quarantine. An invalid cursor raises MailfilterError."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mailfilter.errors import MailfilterError
from mailfilter.store.db.schema import SqlExecutor

# Counting stops this many rows after the start of the page, since a search has no index.
MAX_COUNTED_ROW_COUNT = 10_000
_PAGE_SIZE = 10_000


class ResultPage[T](NamedTuple):
    """One page of results. `next_cursor` is the `after` argument for the next page, or "" on the last page."""

    items: list[T]
    next_cursor: str = ""


class PagePosition(NamedTuple):
    """`offset` rows precede the page. Unless `is_total_exact`, `total_count` is a lower bound.

    `previous_cursor` is the `after` argument for the previous page, and is "" if that is the first page.
    """

    offset: int = 0
    total_count: int = 0
    is_total_exact: bool = True
    previous_cursor: str = ""


class Condition(NamedTuple):
    sql: str
    params: Sequence[object] = ()


def join_conditions(operator: str, conditions: Sequence[Condition]) -> Condition:
    return Condition(
        f" {operator} ".join(f"({condition.sql})" for condition in conditions) or "1 = 1",
        [param for condition in conditions for param in condition.params],
    )


class Listing(NamedTuple):
    """The rows of `table` that satisfy `conditions`, ordered by (`order_column`, id)."""

    table: str
    conditions: Sequence[Condition]
    order_column: str
    is_descending: bool
    id_type: type = str

    def build_page_clause(self, after: str, limit: int) -> Condition:
        """Return the WHERE, ORDER BY and LIMIT clauses that select `limit` + 1 rows after the cursor `after`."""
        clause = self._build_clause(after)
        return Condition(f"{clause.sql} LIMIT {limit + 1:d}", clause.params)

    def get_page_position(self, database: SqlExecutor, after: str, limit: int) -> PagePosition:
        """Return the position of the page that follows the cursor `after`, among pages of `limit` rows."""
        remaining_count = self._count_rows(database, self.build_page_clause(after, MAX_COUNTED_ROW_COUNT))
        offset, previous_cursor = 0, ""
        if after:
            clause = self._build_clause(after, backward=True)
            offset = self._count_rows(database, clause)
            sql = f"SELECT {self.order_column}, id FROM {self.table} {clause.sql} LIMIT 1 OFFSET {limit:d}"
            previous_cursor = next(map(_format_cursor, database.query(sql, clause.params)), "")
        total_count = offset + min(remaining_count, MAX_COUNTED_ROW_COUNT)
        return PagePosition(offset, total_count, remaining_count <= MAX_COUNTED_ROW_COUNT, previous_cursor)

    def _count_rows(self, database: SqlExecutor, clause: Condition) -> int:
        sql = f"SELECT COUNT(*) FROM (SELECT 1 FROM {self.table} {clause.sql}) AS matches"
        return int(database.query(sql, clause.params)[0][0])

    def _build_clause(self, after: str, *, backward: bool = False) -> Condition:
        """Select the rows after the cursor or, with `backward`, the other rows in reverse order."""
        operator, direction = ("<", "DESC") if self.is_descending != backward else (">", "ASC")
        conditions = list(self.conditions)
        if after:
            # The cursor condition comes first, because SQLite starts its index scan at the first bound in the clause.
            sql = f"({self.order_column}, id) {operator}{'=' * backward} (?, ?)"
            conditions.insert(0, Condition(sql, self._parse_cursor(after)))
        where = join_conditions("AND", conditions)
        return Condition(f"WHERE {where.sql} ORDER BY {self.order_column} {direction}, id {direction}", where.params)

    def _parse_cursor(self, cursor: str) -> tuple[float, object]:
        try:
            value, id = cursor.split("_")
            return float(value), self.id_type(re.findall(r"^[0-9a-f]{1,18}$", id)[0])
        except ValueError, IndexError:
            raise MailfilterError("there is no such page; start again from the first") from None


def build_page[T](items: list[T], limit: int, get_sort_key: Callable[[T], tuple[float, object]]) -> ResultPage[T]:
    """Build a page from the `items` that `build_page_clause` selected. `get_sort_key` returns (order value, id)."""
    return ResultPage(items[:limit], _format_cursor(get_sort_key(items[limit - 1])) if len(items) > limit else "")


def iter_paginated[T](fetch_page: Callable[[str, int], ResultPage[T]]) -> Iterator[T]:
    """Yield the items of all pages. No transaction is open between pages, so a paused consumer blocks nothing."""
    page = fetch_page("", _PAGE_SIZE)
    yield from page.items
    while page.next_cursor:
        page = fetch_page(page.next_cursor, _PAGE_SIZE)
        yield from page.items


def _format_cursor(sort_key: Sequence[object]) -> str:
    return "{!r}_{}".format(*sort_key)
