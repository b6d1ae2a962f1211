"""Evaluates SPF (RFC 7208) with pyspf. Never raises.

pyspf is synchronous, so it runs on the answers known so far, and is restarted after each missing answer is fetched.
"""

import warnings
from typing import Any

from mailfilter.authentication.resolver import DnsError, QuerySession, Question, Records, RecordType

with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # an invalid escape in one of its docstrings
    import spf

MAX_QUERY_COUNT = 40
# pyspf takes quadratic time on a long term. A longer record or term is a permerror.
MAX_RECORD_LENGTH, MAX_TERM_LENGTH = 4096, 300


class _MissingAnswerError(Exception):
    def __init__(self, question: Question) -> None:
        self.question = question


class _Evaluation(spf.query):  # type: ignore[misc]
    """Overrides the methods in which pyspf would use the network. In `answers`, None is a failed query."""

    void_lookups: int
    _is_validating_ptr = False

    def __init__(self, session: QuerySession, answers: dict[Question, Records | None], *identity: str) -> None:
        super().__init__(*identity)
        self._session, self._answers = session, answers

    def dns(self, name: str, record_type: RecordType, ignore_void: bool = False) -> list[Any]:
        question = name.lower().removesuffix("."), record_type
        if not question[0]:  # a null MX (RFC 7505)
            return []
        if question not in self._answers:
            if len(self._answers) >= MAX_QUERY_COUNT:
                raise spf.TempError("too many queries")
            if (cached := self._session.get_cached(*question)) is None:
                raise _MissingAnswerError(question)
            self._answers[question] = cached
        if (records := self._answers[question]) is None:
            if self._is_validating_ptr:  # the name does not match (RFC 7208, 5.5)
                return []
            raise spf.TempError("the query failed")
        self.void_lookups += not (records or ignore_void)
        if self.void_lookups > spf.MAX_VOID_LOOKUPS:
            raise spf.PermError("too many void lookups")
        if record_type == "TXT":
            return [(text.encode("latin-1"),) for text in records]
        return [(0, host) for host in records] if record_type == "MX" else list(records)

    def dns_spf(self, domain: str) -> str | None:
        record: str | None = super().dns_spf(domain)
        if record and (len(record) > MAX_RECORD_LENGTH or max(map(len, record.split())) > MAX_TERM_LENGTH):
            raise spf.PermError("the record is too long")
        return record

    def validated_ptrs(self) -> list[str]:
        self._is_validating_ptr = True
        names: list[str] = super().validated_ptrs()
        self._is_validating_ptr = False
        return names

    def get_explanation(self, domain: str) -> None:
        """Skip the query for `exp=`, whose text is never shown."""


async def evaluate_spf(session: QuerySession, client: str, sender: str, helo: str) -> str:
    """Return the result for the address `client`, such as `pass`. If `sender` is empty, check `helo` instead."""
    answers: dict[Question, Records | None] = {}
    while True:
        try:
            outcome = str(_Evaluation(session, answers, client, sender, helo).check()[0])
            return "temperror" if outcome == "fail" and None in answers.values() else outcome
        except _MissingAnswerError as error:
            question = error.question
        except Exception:  # pyspf raises assorted built-in exceptions on malformed records
            return "permerror"
        try:
            answers[question] = await session.query(*question)
        except DnsError:
            answers[question] = None
