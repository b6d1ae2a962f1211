"""Finds a domain's DMARC policy, and applies it to the results of SPF and DKIM (RFC 7489)."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mailfilter.authentication.resolver import QuerySession, run_coroutines
from mailfilter.message.headers.trace import MethodResult
from mailfilter.text.domains import get_registrable_domain

_VERSION_PATTERN = re.compile(r"[vV]\s*=\s*DMARC1\s*(?:;|$)")


class DmarcPolicy(NamedTuple):
    """`is_enforced` means quarantine or reject. `strict_methods` need an identical domain for alignment."""

    is_enforced: bool
    strict_methods: frozenset[str] = frozenset()


async def fetch_policy(session: QuerySession, domain: str) -> DmarcPolicy | None:
    """Return the policy of `domain`, or else that of its registrable domain, or None. Raises DnsError."""
    names = list(dict.fromkeys([domain, get_registrable_domain(domain) or domain]))
    answers = await run_coroutines(*(session.query(f"_dmarc.{name}", "TXT") for name in names), return_exceptions=True)
    for name, answer in zip(names, answers, strict=True):
        if isinstance(answer, BaseException):
            raise answer
        if records := list(filter(_VERSION_PATTERN.match, answer)):
            return _parse_policy(records[0], is_subdomain=name != domain) if len(records) == 1 else None
    return None


def evaluate_policy(policy: DmarcPolicy, domain: str, results: Sequence[MethodResult]) -> str:
    """Return `pass`, `fail`, or `neutral` if an aligned method of `results` was inconclusive."""
    outcomes = {
        result.outcome
        for result in results
        if result.domain == domain
        or (result.method not in policy.strict_methods and is_same_organization(result.domain, domain))
    }
    return "pass" if "pass" in outcomes else "neutral" if outcomes & {"temperror", "policy"} else "fail"


def is_same_organization(first_domain: str, second_domain: str) -> bool:
    return get_registrable_domain(first_domain) == get_registrable_domain(second_domain) != ""


def _parse_policy(record: str, *, is_subdomain: bool) -> DmarcPolicy:
    tags = {name.strip(): value.strip() for name, _, value in (tag.partition("=") for tag in record.lower().split(";"))}
    action = (is_subdomain and tags.get("sp")) or tags.get("p")
    # While a policy applies to only some mail, the next weaker one applies to the rest (RFC 7489, 6.6.4).
    is_partial = tags.get("pct", "100") != "100" or tags.get("t") == "y"
    return DmarcPolicy(
        action == "reject" or (action == "quarantine" and not is_partial),
        frozenset(method for method in ("spf", "dkim") if tags.get(f"a{method}") == "s"),
    )
