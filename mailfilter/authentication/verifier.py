"""Verifies one message: SPF, DKIM, ARC and DMARC, and the blocklists. A timeout or a DNS error is no evidence.

`build_request` does the work that grows with the message, and `verify_request` makes the queries concurrently.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from mailfilter.authentication import arc, blocklists, dmarc, signatures
from mailfilter.authentication.origin import Origin
from mailfilter.authentication.resolver import DnsError, QuerySession, encode_domain, run_coroutines
from mailfilter.authentication.results import evaluate_own_results
from mailfilter.authentication.spf import evaluate_spf
from mailfilter.config.settings import Settings
from mailfilter.message.address import split_address
from mailfilter.message.envelope import Verification
from mailfilter.message.headers.trace import MethodResult

MAX_SIGNATURE_COUNT = 5
MAX_FROM_DOMAIN_COUNT = 3
_MAX_PARSED_SIGNATURE_COUNT = 50


class VerificationRequest(NamedTuple):
    """`arc_chain` is empty unless a trusted forwarder sealed it last. `blocklist_domains` are in ASCII."""

    raw: bytes
    origin: Origin
    from_domains: list[str]
    fields: list[signatures.Field]
    dkim_signatures: list[signatures.Signature]
    arc_chain: list[arc.ArcSet]
    blocklist_domains: list[str]


def build_request(
    raw: bytes,
    origin: Origin,
    claimed_domains: Iterable[str],
    settings: Settings,
    blocklist_domains: Iterable[str] = (),
) -> VerificationRequest:
    fields, body_offset = signatures.split_message(raw)
    from_domains = list(dict.fromkeys(filter(None, map(encode_domain, claimed_domains))))[:MAX_FROM_DOMAIN_COUNT]
    signature_fields = signatures.select_fields(fields, b"dkim-signature")[-_MAX_PARSED_SIGNATURE_COUNT:]
    # Aligned signatures go first, so that those of relays cannot displace them.
    dkim_signatures = sorted(
        map(signatures.parse_signature, signature_fields),
        key=lambda signature: not any(dmarc.is_same_organization(signature.domain, name) for name in from_domains),
    )
    chain = (settings.trusted_forwarders and arc.parse_chain(fields, raw, body_offset)) or []
    return VerificationRequest(
        raw,
        origin,
        from_domains,
        fields,
        signatures.check_body_hashes(dkim_signatures[:MAX_SIGNATURE_COUNT], raw, body_offset),
        chain if arc.read_trusted_results(chain, settings.trusted_forwarders) else [],
        list(dict.fromkeys(map(encode_domain, blocklist_domains)))[: blocklists.MAX_DOMAIN_COUNT],
    )


async def verify_request(request: VerificationRequest, settings: Settings) -> Verification:
    session, client = QuerySession(settings), request.origin.client
    client_entries = [blocklists.format_address_entry(client)] if client else []
    spf_results, dkim_results, arc_outcome, policies, ip_listings, domain_listings = await run_coroutines(
        _check_spf(session, request.origin),
        _check_dkim(session, request),
        arc.validate_chain(session, request.arc_chain, request.fields),
        _fetch_policies(session, request.from_domains),
        blocklists.find_listings(session, blocklists.get_ip_blocklists(settings), client_entries),
        blocklists.find_listings(session, blocklists.get_domain_blocklists(settings), request.blocklist_domains),
    )
    forwarded = arc.read_trusted_results(request.arc_chain, settings.trusted_forwarders)
    results = spf_results + dkim_results
    results += [
        result._replace(domain=encode_domain(result.domain))
        for result in forwarded
        if arc_outcome == "pass" and result.outcome == "pass" and result.method in ("spf", "dkim", "dmarc")
    ]
    # Without SPF, or with a forwarder's results unread, an aligned pass may have been missed.
    can_fail = bool(spf_results) and arc_outcome != "temperror"
    dmarc_results = [
        MethodResult("", "dmarc", outcome if can_fail or outcome == "pass" else "neutral", domain)
        for domain, policy in policies.items()
        if policy and (outcome := dmarc.evaluate_policy(policy, domain, results))
    ]
    # A DMARC failure counts only if the domain's owner asks for enforcement.
    unenforced_domains = {domain for domain, policy in policies.items() if policy and not policy.is_enforced}
    evidence = results + [
        result for result in dmarc_results if result.outcome == "pass" or result.domain not in unenforced_domains
    ]
    verification = evaluate_own_results(request.raw, evidence, request.from_domains)
    # A DMARC failure is independent of the other From domains. An SPF failure counts only if every policy is known.
    can_fail &= any(result.method == "dmarc" and result.outcome == "fail" for result in evidence) or (
        len(policies) == len(request.from_domains)
        and not any(_can_authenticate(result, request.from_domains) for result in results)
    )
    summary = [f"{result.method}={result.outcome}" for result in spf_results + dkim_results + dmarc_results]
    summary += [f"arc={arc_outcome}"] if request.arc_chain else []
    summary += [f"listed={zone}" for zone in ip_listings + domain_listings]
    return verification._replace(
        failed=verification.failed and can_fail,
        envelope_sender_passed=any(result.outcome == "pass" for result in spf_results),
        ip_listed=bool(ip_listings),
        domain_listed=bool(domain_listings),
        summary=" ".join(summary) or "none",
    )


def _can_authenticate(result: MethodResult, from_domains: Sequence[str]) -> bool:
    """Return whether `result` overrides an SPF failure, which forwarding also causes."""
    return result.outcome in ("pass", "temperror", "policy") and any(
        dmarc.is_same_organization(result.domain, domain) for domain in from_domains
    )


async def _check_spf(session: QuerySession, origin: Origin) -> list[MethodResult]:
    if not (origin.client and origin.sender):
        return []
    local_part, domain = split_address(origin.sender)
    domain = encode_domain(domain)
    outcome = await evaluate_spf(session, str(origin.client), f"{local_part}@{domain}", origin.helo or "unknown")
    return [MethodResult("", "spf", outcome, domain)]


async def _check_dkim(session: QuerySession, request: VerificationRequest) -> list[MethodResult]:
    outcomes = await run_coroutines(
        *(signatures.verify_dkim_signature(session, signature, request.fields) for signature in request.dkim_signatures)
    )
    return [
        MethodResult("", "dkim", outcome, signature.domain)
        for signature, outcome in zip(request.dkim_signatures, outcomes, strict=True)
    ]


async def _fetch_policies(session: QuerySession, domains: Sequence[str]) -> dict[str, dmarc.DmarcPolicy | None]:
    """Return the DMARC policy of each of `domains`, omitting those whose query failed."""
    policies = {}

    async def fetch_policy(domain: str) -> None:
        with suppress(DnsError):
            policies[domain] = await dmarc.fetch_policy(session, domain)

    await run_coroutines(*map(fetch_policy, domains))
    return policies
