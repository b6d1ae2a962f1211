"""Derives the reputation signals from the sender, the links' domains, the text and a set of popular domains.

These inputs are all in a stored excerpt, so examples that were learned without reputation can be assessed later.
Never raises.
"""

from collections.abc import Collection, Container

from mailfilter.classifier.signals import services
from mailfilter.classifier.signals.brands import find_brand
from mailfilter.classifier.signals.lookalikes import DomainSimilarity
from mailfilter.classifier.signals.scams import detect_scams
from mailfilter.classifier.signals.sender import Sender
from mailfilter.message.excerpt import Excerpt
from mailfilter.message.parsed import ParsedMessage
from mailfilter.text.domains import has_private_suffix

# Top-level domains of three or more letters that predate the expansion of 2013, are reserved, or are common in ham.
_CONVENTIONAL_TLDS = frozenset(
    "aero app asia biz cat com coop corp dev edu example gov info int internal invalid jobs lan local localdomain "
    "localhost mil mobi museum name net org test travel".split()
)
# Country codes that were given away, or sold for next to nothing, to anyone.
_GIVEAWAY_TLDS = frozenset("cf ga gq ml pw tk".split())
# The addresses from which free mail providers send their own notices. Their users cannot register these.
_PROVIDER_LOCAL_PARTS = frozenset("10000 mailer-daemon no-reply noreply postmaster".split())
# A shorter brand label, such as `ups`, occurs in unrelated domains.
_MIN_EMBEDDED_LABEL_LENGTH = 4


def assess_reputation(
    message: ParsedMessage | Excerpt,
    sender: Sender,
    is_authenticated: bool,
    link_domains: Collection[str],
    popular_domains: Container[str],
) -> set[str]:
    """Return the names of the signals that apply. An unauthenticated sender at a popular domain has none of its own."""
    names = _assess_sender(sender, is_authenticated, popular_domains)
    # Well-known companies write about accounts and prizes too.
    if names and "sender_established" not in names:
        names.update(detect_scams(message.subject, message.text))
    if _is_brand_impersonated(sender, "sender_established" in names, popular_domains):
        names.add("brand_impersonation")
    unlisted = [domain for domain in link_domains if not _is_listed(domain, popular_domains)]
    has_popular_link = any(domain not in unlisted and not services.is_shared_domain(domain) for domain in link_domains)
    if bool(unlisted) != has_popular_link:
        names.add("links_unknown" if unlisted else "links_popular")
    if any(map(has_new_tld, unlisted)):
        names.add("link_new_tld")
    return names


def _assess_sender(sender: Sender, is_authenticated: bool, popular_domains: Container[str]) -> set[str]:
    domain = sender.domain
    if sender.is_free_mail:
        return {"sender_free_mail"}
    if not domain:
        return set()
    is_popular = _is_listed(domain, popular_domains) and not services.is_shared_sender_domain(domain)
    if is_popular or sender.similarity is DomainSimilarity.LOCAL:
        return {"sender_established"} if is_authenticated else set()
    if domain in services.TENANT_DOMAINS or has_private_suffix(domain):
        return {"sender_tenant"}
    return {"sender_unknown", "sender_new_tld"} if has_new_tld(domain) else {"sender_unknown"}


def _is_brand_impersonated(sender: Sender, is_established: bool, popular_domains: Container[str]) -> bool:
    """An established sender may mention a brand, as a reseller does, but not use it as its whole name."""
    if sender.similarity is DomainSimilarity.LOCAL or not (mention := find_brand(sender.own_name)):
        return False
    label = sender.domain.partition(".")[0]
    is_brand_domain = f"{label}.com" == sender.domain and label in mention.labels
    if not is_brand_domain and _is_listed(sender.domain, popular_domains):
        is_brand_domain = any(
            brand_label == label or (len(brand_label) >= _MIN_EMBEDDED_LABEL_LENGTH and brand_label in label)
            for brand_label in mention.labels
        )
    if sender.is_free_mail:
        return sender.local_part not in _PROVIDER_LOCAL_PARTS
    return not is_brand_domain and (mention.is_whole_name or not is_established)


def _is_listed(domain: str, popular_domains: Container[str]) -> bool:
    if not domain.isascii():
        try:
            domain = domain.encode("idna").decode()
        except UnicodeError:
            return False
    return domain in popular_domains


def has_new_tld(domain: str) -> bool:
    tld = domain.rpartition(".")[2]
    is_generic = len(tld) > 2 and tld.isascii() and tld.isalpha()
    return tld in _GIVEAWAY_TLDS or ("." in domain and is_generic and tld not in _CONVENTIONAL_TLDS)
