"""Checks the resolver, each blocklist and the site's DMARC policies, for `status` and `doctor`.

Each check bypasses the cache, takes at most `dns_timeout` seconds, and returns problems instead of raising.
"""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from mailfilter.authentication.blocklists import Blocklist, get_domain_blocklists, get_ip_blocklists, is_error_answer
from mailfilter.authentication.dmarc import fetch_policy
from mailfilter.authentication.resolver import (
    DnsError,
    QuerySession,
    Records,
    RecordType,
    Resolver,
    encode_domain,
    run_blocking,
)
from mailfilter.config.settings import Settings

_MAX_CHECKED_DOMAIN_COUNT = 100
_OWN_RESOLVER_REMEDY = "Set dns_resolver to a recursive resolver of your own, such as unbound, or use an access key."
_ERROR_EXPLANATIONS = {
    "127.255.255.252": ("the zone's name is wrong", "Correct the name."),
    "127.255.255.254": ("it refuses queries from public resolvers", _OWN_RESOLVER_REMEDY),
    "127.255.255.255": ("it received too many queries", "Use an access key, or remove the zone."),
}


class DnsProblem(NamedTuple):
    """`description` and `remedy` are sentences without access keys. Unless `is_fault`, the problem is a warning."""

    setting_name: str
    description: str
    remedy: str
    is_fault: bool = True


def check_dns(settings: Settings) -> list[DnsProblem]:
    """Return the problems of `dns_resolver` and the blocklists. Without `dns_resolver`, make no query."""
    if settings.dns_resolver:
        return run_blocking(_check_resolver_and_blocklists(settings))
    return [
        DnsProblem(name, f"{name} has no effect without dns_resolver.", "Set dns_resolver.", is_fault=False)
        for name in ("ip_blocklists", "domain_blocklists", "trusted_forwarders")
        if getattr(settings, name)
    ]


def check_dmarc_policies(settings: Settings) -> list[DnsProblem]:
    """Return a warning for each of `local_domains` that has no enforced DMARC policy."""

    async def check_domains() -> list[DnsProblem]:
        session, domains = _create_uncached_session(settings), settings.local_domains[:_MAX_CHECKED_DOMAIN_COUNT]
        queries = (fetch_policy(session, encode_domain(domain)) for domain in domains)
        return [
            DnsProblem(
                "local_domains",
                f"{domain} has no enforced DMARC policy, so most forgeries of it are not detected.",
                f'Once its own mail passes SPF or DKIM, publish TXT "v=DMARC1; p=quarantine" at _dmarc.{domain}.',
                is_fault=False,
            )
            for domain, policy in zip(domains, await asyncio.gather(*queries, return_exceptions=True), strict=True)
            if not isinstance(policy, BaseException) and not (policy and policy.is_enforced)
        ]

    return run_blocking(check_domains()) if settings.dns_resolver else []


async def _check_resolver_and_blocklists(settings: Settings) -> list[DnsProblem]:
    session = _create_uncached_session(settings)

    async def query_or_error(name: str, record_type: RecordType) -> Records | DnsError:
        try:
            return await session.query(name, record_type)
        except DnsError as error:
            return error

    blocklists = get_ip_blocklists(settings) + get_domain_blocklists(settings)
    test_names = [
        f"{entry}.{blocklist.zone}"
        for blocklist in blocklists
        for entry in (blocklist.listed_test_entry, blocklist.unlisted_test_entry)
    ]
    answers = await asyncio.gather(
        *(query_or_error(name, "A") for name in test_names),
        *(query_or_error(encode_domain(name), "TXT") for name in (*settings.local_domains[:1], "example.org")),
    )
    if all(isinstance(answer, DnsError) for answer in answers):
        description = f"dns_resolver {settings.dns_resolver} does not work ({answers[-1]}), so no sender is verified."
        return [DnsProblem("dns_resolver", description, "Start that resolver, or set dns_resolver to another one.")]
    problems = (
        _find_blocklist_problem(item, answers[2 * index : 2 * index + 2]) for index, item in enumerate(blocklists)
    )
    return list(filter(None, problems))


def _find_blocklist_problem(blocklist: Blocklist, test_answers: Sequence[Records | DnsError]) -> DnsProblem | None:
    """`test_answers` are for the entry that must be listed, and for the one that must not."""

    def build_problem(description: str, remedy: str, *, is_fault: bool = True) -> DnsProblem:
        name = blocklist.setting_name
        return DnsProblem(name, f"{blocklist.display_name} in {name} {description}.", remedy, is_fault)

    listed_answer, unlisted_answer = test_answers
    if isinstance(listed_answer, DnsError) or isinstance(unlisted_answer, DnsError):
        error = listed_answer if isinstance(listed_answer, DnsError) else unlisted_answer
        return build_problem(f"does not answer ({error})", "Check the zone's name and access key.")
    if code := next(filter(is_error_answer, listed_answer + unlisted_answer), ""):
        meaning, remedy = _ERROR_EXPLANATIONS.get(code, ("it refuses these queries", _OWN_RESOLVER_REMEDY))
        return build_problem(f"answers {code}, which is no listing and means that {meaning}", remedy)
    if unlisted_answer:
        return build_problem("lists everything, so it is not used", "Remove the zone.")
    if not listed_answer:
        remedy = "Check the zone's name, that it is in the right setting, and that the resolver does not filter it."
        return build_problem("does not list its RFC 5782 test entry", remedy, is_fault=False)
    return None


def _create_uncached_session(settings: Settings) -> QuerySession:
    return QuerySession(settings, Resolver(settings.dns_resolver, settings.dns_timeout))
