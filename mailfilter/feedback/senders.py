"""Identifies the sender that a label extends to, and the senders that spam reports spare. Never raises.

A service such as a file host sends for all its customers from one address. The sender of such mail is that address
together with the originator: the customer who caused the message.
"""

import re
from collections.abc import Collection

from mailfilter.classifier.signals.services import FREE_MAIL_DOMAINS
from mailfilter.config.settings import Settings
from mailfilter.feedback.correspondents import is_correspondent, parse_single_mailbox
from mailfilter.feedback.records import FeedbackIndex
from mailfilter.message.address import get_domain, split_address
from mailfilter.message.excerpt import Excerpt
from mailfilter.text.domains import get_registrable_domain, is_within_domains
from mailfilter.text.folding import fold_text

# Joins an address and an originator. An address contains no white space.
ORIGINATOR_SEPARATOR = "\n"

_MAX_NAME_LENGTH = 100
_SERVICE_LOCAL_PART_PATTERN = re.compile(r"no[-_.]?reply|not[-_.]?reply|notif|^(?:invit|shar(?:e|ing))")
_SERVICE_NAME_PATTERN = re.compile(r"\bvia\b|\bon behalf of\b|通过|透过")
_SUBJECT_ORIGINATOR_PATTERN = re.compile(
    r"(.+?)(?: (?:has )?(?:shared|invited|sent you)\b"
    r"| ?(?:[与和向给][你您](?:分享|共享|发送)|邀请[你您]|分享了|共享了))"
)


def extract_sender(excerpt: Excerpt) -> str:
    """Return the From address, followed by the originator if it is a service's, or "" if From has no single address."""
    address, originator, _ = _parse_sender(excerpt)
    return f"{address}{ORIGINATOR_SEPARATOR}{originator}" if originator else address


def is_sent_for_customer(excerpt: Excerpt) -> bool:
    """Return whether a service evidently sent the message for a customer, so that its text is the service's."""
    return _parse_sender(excerpt)[2]


def get_sender_address(sender: str) -> str:
    return sender.partition(ORIGINATOR_SEPARATOR)[0]


def is_established(signals: Collection[str]) -> bool:
    """Return whether the sender is authenticated and established, so that no report of another sender covers it."""
    return "sender_established" in signals or "own_domain" in signals


def is_colleague_or_correspondent(address: str, user: str, settings: Settings, feedback: FeedbackIndex) -> bool:
    """A colleague is at a local domain or, as a hosted account has none, at the domain of `user`."""
    user_domain = get_domain(user)
    domains = (
        (*settings.local_domains, user_domain)
        if user_domain and user_domain not in FREE_MAIL_DOMAINS
        else settings.local_domains
    )
    return is_within_domains(get_domain(address), domains) or is_correspondent(address, feedback)


def _parse_sender(excerpt: Excerpt) -> tuple[str, str, bool]:
    """Return the address, the originator or "", and whether the originator is evidently not the service itself."""
    name, address = parse_single_mailbox(excerpt.header, b"from")
    if not address:
        return "", "", False
    name = fold_text(name[:_MAX_NAME_LENGTH]).lower()
    reply_address = parse_single_mailbox(excerpt.header, b"reply-to")[1]
    if get_registrable_domain(get_domain(reply_address)) == get_registrable_domain(get_domain(address)):
        reply_address = ""  # the service's own reply addresses often differ for each message
    subject_match = _SUBJECT_ORIGINATOR_PATTERN.match(fold_text(excerpt.subject[:_MAX_NAME_LENGTH]).lower())
    name_match = _SERVICE_NAME_PATTERN.search(name)
    if not (
        name_match or (reply_address and subject_match) or _SERVICE_LOCAL_PART_PATTERN.search(split_address(address)[0])
    ):
        return address, "", False
    originator = reply_address or " ".join(re.findall(r"\w+", subject_match[1] if subject_match else name))
    return (
        address,
        originator,
        bool(name_match or subject_match or (reply_address and is_established(excerpt.signals.split()))),
    )
