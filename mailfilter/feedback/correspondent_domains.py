"""Detects a sender's domain that imitates one that the site writes to. Never raises.

Correspondents are stored only as hashes, so each domain is recorded under the patterns that its imitations produce:
itself, the skeleton of its name, and itself with a wildcard for each letter of its name.
"""

from collections.abc import Iterator

from mailfilter.classifier.signals.lookalikes import (
    DEPARTMENT_WORDS,
    MIN_SIMILAR_NAME_LENGTH,
    MIN_TYPO_NAME_LENGTH,
    OPEN_COUNTRY_TLDS,
    compute_skeleton,
    is_plausible_branch_domain,
)
from mailfilter.classifier.signals.sender import MAX_SENDER_FIELD_LENGTH, parse_sender
from mailfilter.classifier.signals.services import FREE_MAIL_DOMAINS, is_shared_domain
from mailfilter.feedback.records import FeedbackIndex, Topic, compute_bucket, compute_item_hash
from mailfilter.message.address import get_domain, normalize_domain
from mailfilter.message.excerpt import Excerpt
from mailfilter.text.domains import get_registrable_domain

# Among thousands of correspondents, a shorter name is often one edit away from an unrelated one.
_MIN_DISTINCTIVE_NAME_LENGTH = 8
_MAX_NAME_LENGTH = 63
_AFFIX_WORDS = DEPARTMENT_WORDS.union("accounts billing co corp group inc invoice llc ltd payments sales".split())


def iter_domain_keys(address: str) -> Iterator[tuple[int, int]]:
    """Yield the bucket and item hash of each record for the domain of the correspondent `address`."""
    domain = get_registrable_domain(normalize_domain(get_domain(address)))
    name, _, suffix = domain.partition(".")
    if not 0 < len(name) <= _MAX_NAME_LENGTH or domain in FREE_MAIL_DOMAINS or is_shared_domain(domain):
        return
    patterns = [domain]
    if len(name) >= MIN_SIMILAR_NAME_LENGTH:
        patterns.append(compute_skeleton(name))
    if len(name) >= MIN_TYPO_NAME_LENGTH:
        patterns += (f"{variant}.{suffix}" for variant in _iter_substitutions(name))
    item_hash = compute_item_hash(name)
    yield from ((_compute_pattern_bucket(pattern), item_hash) for pattern in patterns)


def detect_domain_imitation(excerpt: Excerpt, feedback: FeedbackIndex) -> str:
    """Return the signal `lookalike_correspondent` or `similar_correspondent`, or "".

    `excerpt` has the resolved signals, so a popular domain and one that has sent ham are exempt.
    """
    if not feedback.has_topic(Topic.CORRESPONDENT_DOMAIN) or "sender_unknown" not in excerpt.signals.split():
        return ""
    host = normalize_domain(parse_sender(excerpt.sender[-MAX_SENDER_FIELD_LENGTH:], ()).host)
    domain = get_registrable_domain(host)
    name, _, suffix = domain.partition(".")

    def list_name_hashes(pattern: str) -> list[int]:
        return feedback.list_items(_compute_pattern_bucket(pattern))

    if not 0 < len(name) <= _MAX_NAME_LENGTH or list_name_hashes(domain):
        return ""
    if name_hashes := list_name_hashes(compute_skeleton(name)):
        return _classify_same_skeleton(domain, name_hashes)
    variants = [
        variant
        for variant in _iter_edits(name)
        if len(variant) >= MIN_TYPO_NAME_LENGTH and list_name_hashes(f"{variant}.{suffix}")
    ]
    if any(_is_deceptive_edit(name, variant) for variant in variants) or any(
        map(list_name_hashes, _list_embedded_domains(host, domain))
    ):
        return "lookalike_correspondent"
    has_affix = any(
        remainder and affix in _AFFIX_WORDS and list_name_hashes(compute_skeleton(remainder))
        for affix, remainder in (name.partition("-")[::2], name.rpartition("-")[::-2])
    )
    return "similar_correspondent" if variants or has_affix else ""


def _classify_same_skeleton(domain: str, name_hashes: list[int]) -> str:
    """Return the signal for `domain`, whose name has the skeleton of the recorded names in `name_hashes`."""
    name = domain.partition(".")[0]
    is_short = len(name) < MIN_TYPO_NAME_LENGTH
    if compute_item_hash(name) in name_hashes:  # the same name under another suffix
        if is_short or is_plausible_branch_domain(domain):
            return ""
        return "lookalike_correspondent" if domain.rpartition(".")[2] in OPEN_COUNTRY_TLDS else "similar_correspondent"
    # Short names with and without a hyphen usually have different owners.
    respellings = [name.replace("-", ""), *(f"{name[:index]}-{name[index:]}" for index in range(1, len(name)))]
    is_coincidence = is_short and any(compute_item_hash(respelling) in name_hashes for respelling in respellings)
    return "similar_correspondent" if is_coincidence else "lookalike_correspondent"


def _list_embedded_domains(host: str, domain: str) -> list[str]:
    """Return the domains that `host` spells out, as example.com.login.test, example-com.test and exam.ple.com do."""
    labels = host.split(".")
    candidates = [".".join(labels[index : index + 2]) for index in range(len(labels) - len(domain.split(".")))]
    candidates.append(".".join(domain.partition(".")[0].rsplit("-", 1)))
    if host != domain:
        candidates.append(host.replace(".", "", 1))
    return [candidate for candidate in candidates if "." in candidate]


def _is_deceptive_edit(name: str, variant: str) -> bool:
    """Unrelated names often differ in their initials or in a number: fu-berlin and tu-berlin, paris5 and paris8."""
    has_same_digits = list(filter(str.isdigit, name)) == list(filter(str.isdigit, variant))
    return len(variant) >= _MIN_DISTINCTIVE_NAME_LENGTH and name[:2] == variant[:2] and has_same_digits


def _iter_edits(name: str) -> Iterator[str]:
    """Yield the names that are one edit from `name`. `?` stands for any character."""
    yield from (f"{name[:index]}?{name[index:]}" for index in range(len(name) + 1))
    yield from _iter_substitutions(name)
    yield from (name[:index] + name[index + 1] + name[index] + name[index + 2 :] for index in range(len(name) - 1))
    yield from (name[:index] + name[index + 1 :] for index in range(len(name)))


def _iter_substitutions(name: str) -> Iterator[str]:
    return (f"{name[:index]}?{name[index + 1 :]}" for index in range(len(name)))


def _compute_pattern_bucket(pattern: str) -> int:
    return compute_bucket(Topic.CORRESPONDENT_DOMAIN, pattern.encode(errors="replace"))
