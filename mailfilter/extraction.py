"""Parses, authenticates and detects signals: the steps that classification and training share. Needs no model."""

from collections.abc import Collection, Sequence

from mailfilter.authentication.records import add_recorded_verification
from mailfilter.authentication.results import UNAUTHENTICATED, evaluate_authentication
from mailfilter.classifier.signals.evidence import AuthenticationStatus, collect_evidence
from mailfilter.classifier.signals.reputation import assess_reputation
from mailfilter.classifier.signals.sender import MAX_SENDER_FIELD_LENGTH, parse_sender
from mailfilter.classifier.signals.table import detect_signals
from mailfilter.config.settings import Settings
from mailfilter.message.address import get_domain, normalize_domain
from mailfilter.message.envelope import Envelope, Verification
from mailfilter.message.excerpt import Excerpt
from mailfilter.message.headers.tagging import remove_tag
from mailfilter.message.headers.trace import parse_from_addresses
from mailfilter.message.parsing import MessageParser, populate_excerpts
from mailfilter.policy.direction import detect_direction
from mailfilter.policy.rule_index import get_rule_index
from mailfilter.store import popular_domains

# Marks the excerpts whose signals include reputation. Those that release 1.1.0 stored lack it.
_REPUTATION_FLAG = "reputation"

# A raw message, and its envelope if the front end has one.
IncomingMessage = tuple[bytes, Envelope | None]

_UNVERIFIED = Verification()


def parse_incoming(raw: bytes, settings: Settings) -> MessageParser:
    """Parse `raw` without mailfilter's own header fields, which the sender may have forged."""
    return MessageParser(remove_tag(raw), settings.subject_prefix)


def extract_excerpt(
    message: MessageParser,
    raw: bytes,
    envelope: Envelope | None,
    settings: Settings,
    feedback_signals: Collection[str] = (),
) -> Excerpt:
    """Return the excerpt of `message`. `raw` is its original bytes, including any fields of mailfilter's."""
    parsed = message.parse_content()
    if envelope is None or envelope.delivered:  # old mail
        envelope = add_recorded_verification(raw, envelope or Envelope(), settings, message)
    if envelope.verification and "own_post" in feedback_signals:
        envelope = envelope._replace(verification=envelope.verification._replace(failed_via_list=False))
    result = (
        evaluate_authentication(raw, envelope, settings)
        if envelope.verification or message.header.get(b"authentication-results")
        else UNAUTHENTICATED
    )
    if result.failed and detect_direction(raw, envelope, settings) == "authenticated":
        result = UNAUTHENTICATED  # a user's own computer is in no SPF record, and its mail is not signed yet
    verification = envelope.verification or _UNVERIFIED
    authentication = AuthenticationStatus(
        _is_sender_authenticated(raw, parsed.sender, result.authenticated_domain, settings),
        result.failed,
        result.failed_by_trusted_server,
        verification.ip_listed,
        verification.domain_listed,
    )
    evidence = collect_evidence(
        parsed, authentication, settings.local_domains, feedback_signals, popular_domains.load_index(settings)
    )
    flagged = parsed._replace(flags=parsed.flags | {_REPUTATION_FLAG})
    return Excerpt.from_parsed(flagged, evidence.links.domains, detect_signals(evidence))


def _is_sender_authenticated(raw: bytes, from_field: str, authenticated_domain: str, settings: Settings) -> bool:
    """Return whether the host that the classifier parses from `from_field` is the one that passed authentication.

    Authentication ignores an address in a comment, a quoted string or an encoded word, but `parse_sender` may use it.
    """
    if not authenticated_domain:
        return False
    host = normalize_domain(parse_sender(from_field[-MAX_SENDER_FIELD_LENGTH:], settings.local_domains).host)
    if host == normalize_domain(authenticated_domain):
        return True
    # A subdomain must be that of the real address, or a free mail user could claim the provider's own host.
    return [host] == [normalize_domain(get_domain(address)) for address in parse_from_addresses(raw)]


def add_missing_reputation(excerpt: Excerpt) -> Excerpt:
    """Assess a stored `excerpt` that has signals but no reputation, by the packaged list of popular domains."""
    if _REPUTATION_FLAG in excerpt.flags or not excerpt.sender:
        return excerpt
    names = set(excerpt.signals.split())
    sender = parse_sender(excerpt.sender[-MAX_SENDER_FIELD_LENGTH:], ())
    names |= assess_reputation(
        excerpt, sender, "auth_passed" in names, excerpt.link_domains.split(), popular_domains.load_packaged_index()
    )
    if {"sender_established", "links_confirmed"} <= names:
        names.add("links_established")
    return excerpt._replace(signals=" ".join(sorted(names)))


def extract_excerpts(incoming_messages: Sequence[IncomingMessage], settings: Settings) -> Sequence[Excerpt | None]:
    """Extract `incoming_messages` in a worker. On any error return None for each, so that the pipeline retries."""
    if settings.rules and get_rule_index(settings).content:  # the pipeline has to parse them again anyway
        return [None] * len(incoming_messages)
    try:
        messages = [parse_incoming(raw, settings) for raw, _ in incoming_messages]
        populate_excerpts(messages)
        return [
            extract_excerpt(message, *incoming, settings)
            for message, incoming in zip(messages, incoming_messages, strict=True)
        ]
    except Exception:
        return [None] * len(incoming_messages)
