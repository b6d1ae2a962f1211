"""Classifies a message's link targets relative to its sender. Never raises, and makes no network request."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple
from urllib.parse import unquote

from mailfilter.classifier.signals import services
from mailfilter.classifier.signals.lookalikes import DomainSimilarity, classify_similarity, has_mixed_alphabets
from mailfilter.classifier.signals.qr_codes import is_routine_qr_link
from mailfilter.classifier.signals.redirects import Destination, decode_redirect
from mailfilter.classifier.signals.sender import Sender
from mailfilter.message.address import MAX_HOST_LENGTH
from mailfilter.message.html.links import Anchor, LinkOrigin
from mailfilter.text.domains import get_registrable_domain, has_private_suffix

HostKind = Literal["ours", "lookalike", "mixed", "ip", "gateway", "tracker", "shortener", "hosting", "other"]

# Browsers treat a backslash as a slash, and the text before an @ as user information.
_AUTHORITY_PATTERN = re.compile(r"(?:https?:[/\\]*+|//)([^/\\?#]++)", re.I)
# Link text that looks like a web address, unlike `notes.md` and `setup.py`.
_DISPLAYED_HOST_PATTERN = re.compile(
    r"(?:https?://|(?=www\.)|(?=[\w.-]+\.(?:com|net|org|gov|edu|cn)(?:/|$)))([\w-]++(?:\.[\w-]++)+)(?:[/:?#]\S*)?", re.I
)
_NUMERIC_HOST_PATTERN = re.compile(r"\[.*|(?:0x[0-9a-f]++|\d++)(?:\.(?:0x[0-9a-f]++|\d++)){0,3}")
_PRIVATE_HOST_PATTERN = re.compile(r"(?:0\.0|10|127|192\.168|172\.(?:1[6-9]|2\d|3[01]))\.")
# Common first labels of click-tracking hosts, under mail services' domains and their customers'.
_TRACKER_LABEL_PATTERN = re.compile(r"(?:click|link|track|trk|email|url\d)\w*\.[^.]+\.")
# An unlisted host that is the target of this many distinct links counts as the message's redirector.
_MIN_REDIRECTOR_LINK_COUNT = 4
_DECEPTIVE_HOST_KINDS = frozenset({"lookalike", "mixed"})
_NON_EXTERNAL_HOST_KINDS = frozenset({"ours", "gateway", "tracker"})


class LinkHost(NamedTuple):
    domain: str
    kind: HostKind
    # Whether a wrapper only hints at this host, or is this host and cannot be decoded.
    is_unverified: bool = False


class LinkSummary(NamedTuple):
    """`domains` covers every link. `kinds` excludes links to the sender's domain, unless that domain is deceptive."""

    domains: tuple[str, ...] = ()
    kinds: frozenset[HostKind] = frozenset()
    # The number of distinct URLs.
    target_count: int = 0
    has_same_domain: bool = False
    # Whether a link leads to a third party's site, other than a tracker or a gateway.
    has_external: bool = False
    has_misleading: bool = False
    # Whether there are misleading links, and an unlisted click tracker could account for all of them.
    has_tracked: bool = False
    # Whether a wrapper conceals a link's real destination, so that the links earn no credit.
    has_unverified: bool = False


_NO_LINKS = LinkSummary()


def summarize_links(links: Sequence[Anchor], sender: Sender, local_domains: tuple[str, ...]) -> LinkSummary:
    if not links:
        return _NO_LINKS
    if any(is_routine_qr_link(link) for link in links if link.origin == "qr_code"):
        # Such a code contributes its domain, and counts as neither external nor same-domain.
        summary = summarize_links([link for link in links if not is_routine_qr_link(link)], sender, local_domains)
        all_links = [link._replace(origin="body") for link in links]
        return summary._replace(domains=summarize_links(all_links, sender, local_domains).domains)
    hosts = {target: host for target, _, _ in links if (host := _resolve_link_host(target, local_domains))}
    distinct = set(hosts.values())
    sender_domain = None if sender.is_free_mail else sender.domain
    domains = {host.domain for host in distinct}
    kinds = frozenset(
        [host.kind for host in distinct if host.domain != sender_domain or host.kind in _DECEPTIVE_HOST_KINDS]
    )
    all_hosts = list(hosts.values())
    displayed_links = [
        (_parse_authority(displayed[1], local_domains), hosts[target])
        for target, text, _ in links
        if "." in text and target in hosts and (displayed := _DISPLAYED_HOST_PATTERN.fullmatch(text))
    ]
    misleading = [link for link in displayed_links if _is_misleading(*link, all_hosts, sender_domain)]
    return LinkSummary(
        tuple(sorted(domains)),
        kinds,
        len(hosts),
        any(host.domain == sender_domain and not host.is_unverified for host in distinct),
        not kinds <= _NON_EXTERNAL_HOST_KINDS,
        bool(misleading),
        bool(misleading) and all(_is_possibly_tracked(*link, all_hosts, sender_domain) for link in misleading),
        any(host.is_unverified for host in distinct),
    )


def list_origins_by_domain(links: Sequence[Anchor], local_domains: tuple[str, ...]) -> dict[str, list[LinkOrigin]]:
    """Return the unwrapped domains of `links` in sorted order, each with the origins of its links."""
    origins_by_domain: dict[str, set[LinkOrigin]] = {}
    for link in links:
        if host := _resolve_link_host(link.target, local_domains):
            origins_by_domain.setdefault(host.domain, set()).add(link.origin)
    return {domain: sorted(origins_by_domain[domain]) for domain in sorted(origins_by_domain)}


def list_link_hosts(target: str, local_domains: tuple[str, ...]) -> list[str]:
    """Return the host name of the web URL `target`, followed by those that it redirects to."""
    hosts = []
    while authority := _AUTHORITY_PATTERN.match(target):
        hosts.append(_normalize_host_name(authority[1]))
        destination = _find_destination(authority, _parse_authority(authority[1], local_domains))
        target = destination.url if destination else ""
    return hosts


def _resolve_link_host(target: str, local_domains: tuple[str, ...]) -> LinkHost | None:
    """Return the host of `target` after unwrapping, or None if it is no web URL. Each step shortens `target`."""
    if not (authority := _AUTHORITY_PATTERN.match(target)):
        return None
    host = _parse_authority(authority[1], local_domains)
    if (destination := _find_destination(authority, host)) is None:
        return host
    inner = _resolve_link_host(destination.url, local_domains)
    return inner if inner and not destination.is_hint else (inner or host)._replace(is_unverified=True)


def _find_destination(authority: re.Match[str], host: LinkHost) -> Destination | None:
    name = authority[1].lower()
    # A gateway's vendor has ordinary pages under the same domain.
    is_gateway = host.kind == "gateway" and not name.startswith("www.")
    return decode_redirect(name, host.domain, authority.string[authority.end() :], is_gateway=is_gateway)


@lru_cache(maxsize=8192)
def _normalize_host_name(authority: str) -> str:
    name = unquote(authority.rpartition("@")[2]).lower().replace("。", ".").replace("\0", "")
    return name.partition(":")[0].removesuffix(".")[-MAX_HOST_LENGTH:]


@lru_cache(maxsize=8192)
def _parse_authority(authority: str, local_domains: tuple[str, ...]) -> LinkHost:
    name = _normalize_host_name(authority)
    if _NUMERIC_HOST_PATTERN.fullmatch(name):
        return LinkHost(name, "ours" if _PRIVATE_HOST_PATTERN.match(name) else "ip")
    return LinkHost(get_registrable_domain(name), _classify_host(name, classify_similarity(name, local_domains)))


def _classify_host(name: str, similarity: DomainSimilarity) -> HostKind:
    names = services.list_domain_suffixes(name)
    if similarity is DomainSimilarity.LOCAL:
        return "ours"
    if similarity is DomainSimilarity.LOOKALIKE:
        return "lookalike"
    if has_mixed_alphabets(name):
        return "mixed"
    if names & services.GATEWAY_DOMAINS:
        return "gateway"
    if names & services.SHORTENER_DOMAINS:
        return "shortener"
    if names & services.CLICK_TRACKER_DOMAINS:
        return "tracker"
    if names & services.SHARED_HOSTING_DOMAINS or has_private_suffix(name):
        return "hosting"
    return "tracker" if _TRACKER_LABEL_PATTERN.match(name) else "other"


def _is_misleading(displayed: LinkHost, actual: LinkHost, all_hosts: list[LinkHost], sender_domain: str | None) -> bool:
    """Return whether a link displays one domain and targets another that is no known or apparent redirector."""
    if (
        displayed.domain == actual.domain
        or actual.kind in ("ours", "gateway")
        or actual.domain in services.CLICK_TRACKER_DOMAINS
    ):
        return False
    if displayed.kind == "ours":
        return True
    is_own_redirector = actual.domain == sender_domain and len(all_hosts) > 1
    return not (actual.kind == "tracker" or is_own_redirector or all_hosts.count(actual) >= _MIN_REDIRECTOR_LINK_COUNT)


def _is_possibly_tracked(
    displayed: LinkHost, actual: LinkHost, all_hosts: list[LinkHost], sender_domain: str | None
) -> bool:
    """A sender's tracker stands in for the sender's own site, is on the sender's domain, or carries several links."""
    is_plausible = sender_domain in (displayed.domain, actual.domain) or all_hosts.count(actual) > 1
    return is_plausible and actual.kind == "other" and displayed.kind != "ours"
