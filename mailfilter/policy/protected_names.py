"""Detects mail that uses one of `protected_names` without being from that person. Pure, and never raises.

The result depends on the settings, so it is added after scoring and never stored with a training example.
"""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from mailfilter.authentication.results import evaluate_authentication
from mailfilter.classifier.signals.name_matching import NameMatcher, NameMatches
from mailfilter.classifier.signals.sender import MAX_SENDER_FIELD_LENGTH, parse_sender
from mailfilter.classifier.signals.services import FREE_MAIL_DOMAINS
from mailfilter.classifier.verdict import Verdict
from mailfilter.config.settings import Settings
from mailfilter.message.address import get_domain, normalize_address
from mailfilter.message.envelope import Envelope
from mailfilter.message.excerpt import Excerpt
from mailfilter.message.headers import trace
from mailfilter.message.headers.parsing import decode_field, get_field_values
from mailfilter.policy.direction import detect_direction
from mailfilter.policy.logins import find_login
from mailfilter.text.domains import get_registrable_domain, is_within_domains

_ADDRESS_PATTERN = re.compile(r"<[^<>\s@]*+@[^<>\s]*+>|(?a:(?<![\w.+=-])[\w.+=-]++@[\w-]++(?:\.[\w-]++)++)")
# Lists and collaboration services whose domains are shared by customers, and therefore never `sender_established`.
_SHARED_SERVICE_DOMAINS = frozenset("atlassian.net googlegroups.com groups.io sharepoint.com".split())
_UNPOPULAR_SENDER_SIGNALS = frozenset({"sender_unknown", "sender_tenant", "sender_free_mail"})
_SERVICE_NAME_PATTERN = re.compile(r"\b(?:via|on behalf of)\b|通过|透过|代表", re.I)
_SERVICE_LOCAL_PART_PATTERN = re.compile(
    r"reply|notif|notice|invit|calendar|comment|messag|mailer|update|alert|support|service|system|bounce"
    r"|(?<![a-z])(?:shar(?:e|es|ing)|docs?|drive|dse|e?sign|jira|git\w*|wiki|lists?|team|info|hello|bot|oa|e?mail)"
    r"(?![a-z])"
)
_SERVICE_FIELD_NAMES = frozenset(
    b"list-id list-post list-unsubscribe mailing-list sender auto-submitted precedence feedback-id".split()
)


class _ProtectedPeople:
    """The parsed `protected_names`. Names that share an address are one person's, and share all their addresses."""

    def __init__(self, settings: Settings) -> None:
        self._addresses_by_name: dict[str, set[str]] = {}
        self._names_by_address: dict[str, set[str]] = {}
        for entry in settings.protected_names:
            name, _, address = entry.rpartition(" ")
            name, address = decode_field(name.encode()), normalize_address(address)
            self._addresses_by_name.setdefault(name, set()).add(address)
            self._names_by_address.setdefault(address, set()).add(name)
        domains = {*settings.local_domains, *map(get_domain, self._names_by_address)} - FREE_MAIL_DOMAINS
        site_words = {get_registrable_domain(domain).partition(".")[0] for domain in domains}
        self._matcher = NameMatcher(self._addresses_by_name, site_words)
        self.find_names = lru_cache(maxsize=1024)(self._find_names)

    def get_addresses(self, names: Iterable[str]) -> set[str]:
        addresses = {address for name in names for address in self._addresses_by_name[name]}
        aliases = {alias for address in addresses for alias in self._names_by_address[address]}
        return {address for alias in aliases for address in self._addresses_by_name[alias]}

    def _find_names(self, from_field: str) -> NameMatches:
        return self._matcher.find_names(_ADDRESS_PATTERN.sub("|", from_field))


def detect_protected_name(raw: bytes, envelope: Envelope | None, excerpt: Excerpt, settings: Settings) -> str:
    """Return the signal `protected_name` or `protected_name_part`, or "". `excerpt` has the resolved signals."""
    if not settings.protected_names:
        return ""
    people = _load_people(settings)
    # The excerpt has only the first From field, truncated, but decoded with the body's charset as a hint.
    from_fields = {excerpt.sender, *map(decode_field, get_field_values(raw, b"from")[: trace.MAX_FROM_FIELD_COUNT])}
    matches = list(map(people.find_names, from_fields))
    full_names = {name for match in matches for name in match.full}
    if not (names := full_names or {name for match in matches for name in match.part}):
        return ""
    signal = "protected_name" if full_names else "protected_name_part"
    signals, real_addresses = excerpt.signals.split(), people.get_addresses(names)
    addresses = set(map(normalize_address, trace.parse_from_addresses(raw)))
    direction = detect_direction(raw, envelope, settings) if envelope else "incoming"
    if direction == "outgoing" or (envelope and find_login(raw, envelope, settings) in real_addresses):
        return ""
    # Any sender can add List-Id, which suppresses `auth_failed`.
    has_failed = direction == "incoming" and (
        "auth_failed" in signals or evaluate_authentication(raw, envelope, settings).dmarc_failed_via_list
    )
    if addresses and addresses <= real_addresses:
        return signal if has_failed else ""
    if has_failed or len(addresses) != 1:
        return signal
    if not full_names:
        is_known = "sender_established" in signals or "correspondent" in signals
        return "" if is_known or is_within_domains(get_domain(*addresses), settings.local_domains) else signal
    is_exempt = _is_service(raw, excerpt, real_addresses) and _is_trusted_domain(excerpt, signals, settings)
    return "" if is_exempt else signal


def apply_protected_name(verdict: Verdict, excerpt: Excerpt, threshold: float) -> Verdict:
    """Return spam if `excerpt` has the signal `protected_name`, unless scoring failed."""
    if "protected_name" not in excerpt.signals.split() or verdict.reason == "error":
        return verdict
    return Verdict(max(verdict.score, threshold + 1), "spam", "protected_name")


def _is_service(raw: bytes, excerpt: Excerpt, real_addresses: Collection[str]) -> bool:
    """Return whether a program evidently sent the message for a person, as opposed to a namesake's own mailbox."""
    reply_addresses = (
        address for value in get_field_values(raw, b"reply-to") for address in trace.parse_addresses(value)
    )
    return bool(
        _SERVICE_NAME_PATTERN.search(excerpt.sender)
        or _SERVICE_LOCAL_PART_PATTERN.search(parse_sender(excerpt.sender[-MAX_SENDER_FIELD_LENGTH:], ()).local_part)
        or any(name in _SERVICE_FIELD_NAMES for name, _ in trace.iter_fields(raw))
        or any(normalize_address(address) in real_addresses for address in reply_addresses)
    )


def _is_trusted_domain(excerpt: Excerpt, signals: Collection[str], settings: Settings) -> bool:
    """Return whether the sender, which has not failed authentication, is at a local or an established domain.

    A site that cannot authenticate trusts the address. A forger gains nothing: a listed address passes there as well.
    """
    sender = parse_sender(excerpt.sender[-MAX_SENDER_FIELD_LENGTH:], settings.local_domains)
    if "sender_established" in signals or is_within_domains(sender.host, settings.local_domains):
        return True
    can_authenticate = bool(settings.authserv_id or settings.dns_resolver)
    if sender.domain in _SHARED_SERVICE_DOMAINS:
        return "sender_spam_history" not in signals and ("auth_passed" in signals or not can_authenticate)
    return not can_authenticate and bool(sender.domain) and _UNPOPULAR_SENDER_SIGNALS.isdisjoint(signals)


@lru_cache(maxsize=8)
def _load_people(settings: Settings) -> _ProtectedPeople:
    return _ProtectedPeople(settings)
