"""The table of signals, and their detection. Never raises.

The ledger stores signals by name, and users' Sieve rules match the names, so a name must not change its meaning.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from mailfilter.classifier.signals.evidence import Evidence
from mailfilter.classifier.signals.links import summarize_links
from mailfilter.classifier.signals.lookalikes import DomainSimilarity


class Signal(NamedTuple):
    """`points` is the default weight, on the score's scale. `is_phishing` marks deception that is rare in ham."""

    name: str
    points: float
    description: str
    predicate: Callable[[Evidence], object] | None
    is_phishing: bool = False


def _define_reputation_signal(name: str, points: float, description: str) -> Signal:
    """Define a signal that `assess_reputation` detects."""
    return Signal(name, points, description, None)


def _define_site_signal(name: str, points: float, description: str, is_phishing: bool = False) -> Signal:
    """Define a signal that only `add_signals` adds. No training example has it, so its points are never learned."""
    return Signal(name, points, description, None, is_phishing)


# fmt: off
SIGNALS = (
    # The sender
    Signal("auth_passed", -0.5, "Your mail server confirmed that it comes from the sender's domain.",
           lambda e: e.authentication.passed),
    Signal("auth_failed", 4, "It failed the check that it comes from the sender's domain.",
           lambda e: e.authentication.failed, is_phishing=True),
    Signal("ip_listed", 6, "It came from an address that is on a DNS blocklist.",
           lambda e: e.authentication.ip_listed),
    Signal("domain_listed", 9, "The domain of its sender or of a link is on a DNS blocklist.",
           lambda e: e.authentication.domain_listed),
    Signal("own_domain", -12, "Your mail server confirmed that it comes from your own domain.",
           lambda e: e.authentication.passed and e.sender.similarity is DomainSimilarity.LOCAL),
    Signal("own_domain_forged", 18, "It claims your own domain, and your mail server says that this is false.",
           lambda e: e.authentication.failed_by_trusted_server and e.sender.similarity is DomainSimilarity.LOCAL,
           is_phishing=True),
    Signal("lookalike_sender", 27, "The sender's domain is made to look like yours.",
           lambda e: e.sender.similarity is DomainSimilarity.LOOKALIKE, is_phishing=True),
    Signal("similar_sender", 6, "The sender's domain has your domain's name in it, but is not yours.",
           lambda e: e.sender.similarity is DomainSimilarity.SIMILAR, is_phishing=True),
    Signal("name_has_own_domain", 16.5, "The sender's name shows your domain, but the address is somewhere else.",
           lambda e: e.sender.name_has_local_domain, is_phishing=True),
    Signal("name_has_address", 4, "The sender's name shows an address that is not the real one.",
           lambda e: e.sender.name_has_other_address, is_phishing=True),
    Signal("name_matches", -1.5, "The sender's name agrees with the address.",
           lambda e: e.sender.name_matches_address),
    Signal("name_differs", 0.5, "The sender's name has nothing in common with the address.",
           lambda e: e.sender.name_matches_address is False),
    Signal("name_decorated", 5.5, "The sender's name is dressed up with symbols.",
           lambda e: e.sender.name_is_decorated),
    Signal("address_random", 4, "The sender's address looks made up by a machine.",
           lambda e: e.sender.address_is_random),
    Signal("address_invalid", 4, "The sender has no address that a reply could reach.",
           lambda e: e.sender.address_is_invalid),
    Signal("reply_elsewhere", 1, "Replies would go to someone other than the sender.",
           lambda e: e.get_external_reply_to()),
    Signal("reply_to_free_mail", 2, "Replies would go to a free mailbox that is not the sender's.",
           lambda e: (target := e.get_external_reply_to()) and target.is_free_mail),
    Signal("correspondent", -9, "It is confirmed to come from someone whom people here write to.",
           lambda e: "correspondent" in e.feedback_signals and e.authentication.passed),
    _define_site_signal("correspondent_name", 7.5,
                        "It has the name of someone whom people here write to, but another address.", True),
    _define_site_signal("protected_name", 9, "It has a protected name, but is not from that person.", True),
    _define_site_signal("protected_name_part", 3, "It has part of a protected name, such as a surname and a title."),
    _define_site_signal("lookalike_correspondent", 18, "Its domain is made to look like a correspondent's.", True),
    _define_site_signal("similar_correspondent", 4, "Its domain is similar to a correspondent's."),
    Signal("thread_unknown", 2, "It is a reply from someone whom nobody here has written to.",
           lambda e: "thread_unknown" in e.feedback_signals and e.sender.similarity is not DomainSimilarity.LOCAL),
    Signal("bounce_unknown", 4, "It is a bounce of a message that is not recorded as sent from here.",
           lambda e: "bounce_unknown" in e.feedback_signals),
    Signal("delivery_report", -4, "It is a mail server's report in plain text, with no link to an unknown domain.",
           lambda e: e.is_delivery_report()),
    Signal("discussion_list", 0, "It is a post to a mailing list.",
           lambda e: "discussion-list" in e.message.flags),
    Signal("reply_without_thread", 4, "It quotes mail from your domain, but its header refers to no earlier message.",
           lambda e: e.has_forged_quote()),
    # Reputation. The sender history revises these in history.py.
    _define_reputation_signal("sender_established", -2.5,
                              "It is confirmed to come from a domain that is popular, or has sent you ham."),
    _define_reputation_signal("sender_unknown", 0, "The sender's domain is not popular, and has not sent you ham."),
    _define_reputation_signal("sender_new_tld", 5, "The sender's unknown domain has a new ending, such as .shop."),
    _define_reputation_signal("sender_tenant", 4.5, "The sender's domain is one that a cloud service gives to anyone."),
    _define_reputation_signal("sender_free_mail", 0, "The sender's address is a free mailbox."),
    _define_reputation_signal("sender_spam_history", 2, "It is confirmed to come from a domain that sent you spam."),
    _define_reputation_signal("brand_impersonation", 6.5, "The sender's name shows a brand that it is not from."),
    Signal("links_established", -3, "The sender is established, and no link leads to anyone else's domain.",
           lambda e: e.is_established() and e.has_only_same_domain_links()),
    _define_reputation_signal("links_popular", 0, "Its links all lead to popular domains."),
    _define_reputation_signal("links_unknown", 0, "It links to an unknown domain, and to no popular one."),
    _define_reputation_signal("link_new_tld", 3, "A link leads to an unknown domain with a new ending."),
    # Links
    Signal("links_home", -0.5, "It links to the sender's own domain.",
           lambda e: e.links.has_same_domain),
    Signal("links_confirmed", 0, "The sender's domain is confirmed, and no link leads to anyone else's.",
           lambda e: e.has_only_same_domain_links()),
    Signal("links_away", 0.5, "Its links all lead away from the sender's domain.",
           lambda e: e.links.has_external and not e.links.has_same_domain),
    Signal("links_few", 2.5, "It is a page built round three links at most, and none leads to the sender's domain.",
           lambda e: 0 < e.non_qr_links.target_count <= 3 and not e.non_qr_links.has_same_domain and e.is_html()),
    Signal("links_many", -0.5, "It has many different links, as a newsletter does.",
           lambda e: e.links.target_count >= 5),
    Signal("links_only_home", -1, "Its links all lead to the sender's own domain, or through a mail service.",
           lambda e: e.links.has_same_domain and not e.links.has_external and not e.links.has_unverified),
    Signal("brief_pitch", 2, "It is a page of a few lines, whose links lead away from the sender's domain.",
           lambda e: e.non_qr_links.has_external and not e.non_qr_links.has_same_domain and e.is_html()
           and e.count_text_bytes() < 600),
    Signal("html_only", 1.5, "It has no plain-text version.",
           lambda e: e.is_html() and "text/plain" not in e.message.markup),
    Signal("link_misleads", 5, "A link shows one site and leads to another.",
           lambda e: e.links.has_misleading and not (e.links.has_tracked and e.is_established()), is_phishing=True),
    Signal("link_tracked", 0, "A link shows one site and leads to what may be the sender's click tracker.",
           lambda e: e.links.has_tracked),
    Signal("link_lookalike", 21, "A link leads to a domain that is made to look like yours.",
           lambda e: "lookalike" in e.links.kinds, is_phishing=True),
    Signal("link_mixed_script", 18, "A link's host name mixes Latin letters with look-alikes from another alphabet.",
           lambda e: "mixed" in e.links.kinds, is_phishing=True),
    Signal("link_to_ip", 3, "A link leads to a bare IP address.",
           lambda e: "ip" in e.links.kinds, is_phishing=True),
    Signal("link_shortened", 5, "A link hides its target behind a shortener, and none leads to the sender's domain.",
           lambda e: "shortener" in e.non_qr_links.kinds and not e.links.has_same_domain),
    Signal("link_shared_hosting", 3.5, "It links to a page that anyone could put up, and not to its sender's domain.",
           lambda e: "hosting" in e.links.kinds and not e.links.has_same_domain),
    Signal("qr_code", 0, "A link comes from a QR code.",
           lambda e: e.qr_links),
    Signal("qr_code_external", 3, "A QR code leads to someone else's site, and is no chat contact or payment.",
           lambda e: e.qr_links and summarize_links(e.qr_links, e.sender, e.local_domains).has_external),
    # Content
    Signal("domain_in_text", -1, "The text names the sender's domain.",
           lambda e: e.has_sender_domain_in_text()),
    Signal("long_text", -1, "The text is long, and phishing is mostly brief.",
           lambda e: e.count_text_bytes() >= 1000),
    Signal("invoice_offer", 6, "It offers invoices (发票) that are surplus or issued for others.",
           lambda e: e.invoice_offer.is_offered),
    Signal("invoice_terms", 5, "It quotes a rate or a guarantee for such invoices.",
           lambda e: e.invoice_offer.has_terms),
    _define_reputation_signal("scam_advance_fee", 5, "A stranger writes of a fortune, a loan or an inheritance."),
    _define_reputation_signal("scam_extortion", 5, "A stranger claims to have hacked or recorded you."),
    _define_reputation_signal("scam_account_threat", 5, "A stranger warns that an account will be closed."),
    _define_reputation_signal("scam_prize", 5, "A stranger announces a prize or a subsidy to claim."),
    _define_reputation_signal("scam_parcel_fee", 5, "A stranger asks for a fee to deliver a parcel."),
    _define_reputation_signal("scam_miracle_cure", 5, "A stranger promises a miracle cure or weight loss."),
    Signal("image_only", 3.5, "It is a picture with next to no text.",
           lambda e: "image" in e.message.flags and e.is_short() and e.count_text_bytes() < 200
           and not e.links.has_same_domain),
    Signal("document_only", 1, "It is an attached document with next to no text.",
           lambda e: ("document" in e.attachment_kinds or "page" in e.attachment_kinds) and e.is_short()),
    Signal("program", 15, "A program is attached.",
           lambda e: "program" in e.attachment_kinds, is_phishing=True),
    Signal("double_extension", 15, "An attachment's name disguises what kind of file it is.",
           lambda e: "double-extension" in e.attachment_kinds, is_phishing=True),
    Signal("archived_program", 18, "An attached archive holds a program.",
           lambda e: "archived-program" in e.attachment_kinds, is_phishing=True),
    Signal("archived_page", 3, "An attached archive holds little but a web page, which no scanner reads there.",
           lambda e: "archived-page" in e.attachment_kinds),
    Signal("macros", 1.5, "An attached document is of a kind that holds macros.",
           lambda e: "macros" in e.attachment_kinds),
    Signal("locked_archive", 3, "An attached archive has a password, so no scanner can look inside.",
           lambda e: "encrypted-archive" in e.message.flags),
    Signal("locked_document", 6, "An attached document is encrypted, and the text gives its password.",
           lambda e: "encrypted-document" in e.message.flags and e.has_password_in_text()),
    Signal("encoded_script", 6, "An attached page is little but an encoded script.",
           lambda e: "encoded-script" in e.message.flags, is_phishing=True),
    Signal("password_form", 27, "An attached page asks for a password.",
           lambda e: "password-form" in e.message.flags, is_phishing=True),
    Signal("disguised_letters", 5, "Words are written with look-alike, styled or invisible characters.",
           lambda e: not {"disguised", "disguised-body"}.isdisjoint(e.message.flags), is_phishing=True),
    Signal("too_many_parts", 7.5, "It is padded with more parts than can be read.",
           lambda e: "too-complex" in e.message.flags, is_phishing=True),
)
# fmt: on
SIGNALS_BY_NAME = {signal.name: signal for signal in SIGNALS}
_PREDICATES = [(signal.name, signal.predicate) for signal in SIGNALS if signal.predicate]
_INDEX_BY_NAME = {signal.name: index for index, signal in enumerate(SIGNALS)}
PHISHING_SIGNALS = frozenset(signal.name for signal in SIGNALS if signal.is_phishing)
# Signals that the From address is authenticated, and signals that it is forged or impersonates someone.
AUTHENTICATED_SIGNALS = frozenset({"auth_passed"})
FORGERY_SIGNALS = frozenset(
    "auth_failed own_domain_forged lookalike_sender name_has_own_domain name_has_address correspondent_name".split()
)
# Signals that only the sender's identity causes, so a user's ham label on that sender cancels them.
NAMESAKE_SIGNALS = frozenset({"protected_name", "lookalike_correspondent"})

# What these mean depends on who writes to a site, so training moves their weights more freely.
SITE_DEPENDENT_SIGNALS = frozenset(
    "sender_established sender_unknown sender_free_mail links_established links_popular links_unknown "
    "delivery_report discussion_list".split()
)

# A phisher can trigger these at will, so they are dropped when a phishing signal fires.
_SENDER_CONTROLLED_SIGNALS = frozenset(
    "name_matches links_home links_many links_only_home links_confirmed links_established domain_in_text "
    "long_text delivery_report discussion_list".split()
)


def detect_signals(evidence: Evidence) -> list[str]:
    """Return the names of the signals that fire, in the table's order."""
    names = [name for name, predicate in _PREDICATES if predicate(evidence)]
    return _sort_signals(_drop_sender_controlled([*names, *evidence.reputation_signals]))


def add_signals(signals: str, added_names: list[str]) -> str:
    """Return the space-separated `signals` with `added_names`, in the table's order."""
    return format_signals(_drop_sender_controlled([*signals.split(), *added_names]))


def format_signals(names: Collection[str]) -> str:
    """Return the distinct `names` that this release knows, space-separated and in the table's order."""
    return " ".join(_sort_signals(names))


def _sort_signals(names: Collection[str]) -> list[str]:
    return sorted(_INDEX_BY_NAME.keys() & names, key=_INDEX_BY_NAME.__getitem__)


def _drop_sender_controlled(fired: list[str]) -> list[str]:
    if PHISHING_SIGNALS.isdisjoint(fired):
        return fired
    return [name for name in fired if name not in _SENDER_CONTROLLED_SIGNALS]
