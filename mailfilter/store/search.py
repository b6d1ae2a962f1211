"""The search columns and conditions that the history and the quarantine share.

Each row repeats its addresses and Subject in three columns of normalized text, which a search scans in time order.
An inverted index would speed up the infrequent searches, but would cost the daemon a dozen writes per message.
A query with too many terms raises MailfilterError.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mailfilter.errors import MailfilterError
from mailfilter.store.address_search import WordPattern, fold_search_text, parse_address_term
from mailfilter.store.db.schema import ColumnType
from mailfilter.store.paging import Condition, join_conditions

MAX_TEXT_LENGTH = 500
MAX_TERM_COUNT = 200
TERM_COLUMNS: Mapping[str, ColumnType] = {"sender_terms": "text", "recipient_terms": "text", "subject_terms": "text"}


class Query(NamedTuple):
    """Search criteria. A message must match every field that is set.

    One of `senders` must match the envelope sender or From, and one of `recipients` must match a recipient. The module
    `address_search` defines their syntax.
    Each item of `words` lists alternative spellings, one of which must be in the Subject. Times are Unix seconds.
    """

    senders: Sequence[str] = ()
    recipients: Sequence[str] = ()
    words: Sequence[Sequence[str]] = ()
    since: float = -math.inf
    before: float = math.inf
    min_score: float = -math.inf
    max_score: float = math.inf


def sanitize_text(text: str) -> str:
    """Truncate `text` to MAX_TEXT_LENGTH, drop NULs and replace lone surrogates, so that both backends accept it."""
    return text[:MAX_TEXT_LENGTH].replace("\0", "").encode(errors="replace").decode()


def fold_search_address(address: bytes) -> str:
    """Return `address` in lowercase and without angle brackets, for comparison."""
    return address.decode(errors="surrogateescape").strip().removeprefix("<").removesuffix(">").lower()


def build_search_terms(
    sender: bytes, from_address: str, from_name: str, recipients: Iterable[bytes], subject: str
) -> tuple[str, ...]:
    """Return the values of TERM_COLUMNS. Addresses are in angle brackets, so that a pattern can match a whole one."""
    senders = (
        f"<{_normalize_term(fold_search_address(sender))}>"
        + (f"<{_normalize_term(from_address)}>" if from_address else "")
        + _normalize_term(from_name)
    )
    return (
        senders,
        "".join([f"<{_normalize_term(fold_search_address(recipient))}>" for recipient in recipients]),
        _normalize_term(subject),
    )


def build_conditions(query: Query, time_column: str, *, match_envelope_sender: bool = True) -> list[Condition]:
    """Return the SQL conditions for `query`.

    Without `match_envelope_sender`, only From is searched: a match must start after the first address in sender_terms.
    """
    senders, recipients = ([*map(parse_address_term, terms)] for terms in (query.senders, query.recipients))
    if sum(map(len, senders + recipients)) + len(query.words) > MAX_TERM_COUNT:
        raise MailfilterError(f"a search takes at most {MAX_TERM_COUNT} addresses and words")
    lower_bounds = {f"{time_column} >= ?": query.since, "score >= ?": query.min_score}
    upper_bounds = {f"{time_column} < ?": query.before, "score <= ?": query.max_score}
    bounds = {sql: bound for sql, bound in lower_bounds.items() if bound != -math.inf}
    bounds |= {sql: bound for sql, bound in upper_bounds.items() if bound != math.inf}
    alternatives = [
        [_build_term_condition("sender_terms", term, "%" if match_envelope_sender else "%>%") for term in senders],
        [_build_term_condition("recipient_terms", term, "%") for term in recipients],
        *(
            [_build_like_condition("subject_terms", "%", _normalize_term(spelling)) for spelling in word]
            for word in query.words
        ),
    ]
    return [Condition(sql, [float(bound)]) for sql, bound in bounds.items()] + [
        join_conditions("OR", conditions) for conditions in alternatives if conditions
    ]


def _normalize_term(text: str) -> str:
    return fold_search_text(sanitize_text(text))


def _build_term_condition(column: str, patterns: Sequence[WordPattern], prefix: str) -> Condition:
    conditions = []
    for substring, address_forms in patterns:
        conditions.append(_build_like_condition(column, prefix, substring))
        if address_forms:
            # The display name is the text that no `>` follows.
            in_address = _build_like_condition(column, prefix, substring, "%>%")
            only_in_name = Condition(f"NOT {in_address.sql}", in_address.params)
            form_conditions = [_build_like_condition(column, prefix, form) for form in address_forms]
            conditions.append(join_conditions("OR", [*form_conditions, only_in_name]))
    return join_conditions("AND", conditions)


def _build_like_condition(column: str, prefix: str, literal: str, suffix: str = "%") -> Condition:
    escaped = re.sub(r"[!%_]", r"!\g<0>", sanitize_text(literal))
    return Condition(f"{column} LIKE ? ESCAPE '!'", [f"{prefix}{escaped}{suffix}"])
