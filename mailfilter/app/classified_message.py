"""One result of `classify`. This module imports nothing heavy, because a running daemon may compute the results."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mailfilter.policy.decision import Decision


class ClassifiedMessage(NamedTuple):
    """The fields after `raw` are those of `summarize_decision`."""

    source: str
    raw: bytes
    score: float
    verdict: str
    reason: str
    matched_list: str
    rules: Sequence[str]


def summarize_decision(decision: Decision) -> tuple[float, str, str, str, Sequence[str]]:
    return decision.score, decision.verdict, decision.reason, decision.matched_list, decision.rules
