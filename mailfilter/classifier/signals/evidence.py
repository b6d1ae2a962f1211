"""Computes, once per message, the inputs of the signals' predicates. Never raises."""

import re
from collections.abc import Collection, Container
from typing import NamedTuple

from mailfilter.classifier.signals.attachments import AttachmentKind, classify_attachments
from mailfilter.classifier.signals.links import LinkSummary, summarize_links
from mailfilter.classifier.signals.lookalikes import DomainSimilarity
from mailfilter.classifier.signals.phrases import InvoiceOffer, detect_invoice_offer
from mailfilter.classifier.signals.reputation import assess_reputation
from mailfilter.classifier.signals.sender import MAX_SENDER_FIELD_LENGTH, Sender, parse_sender
from mailfilter.message.html.links import Anchor
from mailfilter.message.parsed import ParsedMessage

_REPLY_PREFIX_PATTERN = re.compile(r"(?:re|回复|答复|回覆) ?[:：]", re.I)
_REPORT_SUBJECT_PATTERN = re.compile(r"undeliver|\bdelivery (?:status|report)|returned|fail|delayed|退信|退回", re.I)
_THREAD_FIELD_PATTERN = re.compile(rb"^(?:in-reply-to|references|thread-index):", re.I | re.M)
_QUOTED_FROM_PATTERN = re.compile(r"(?:From|发件人|寄件者) ?[:：][^@]{1,100}@([A-Za-z0-9.-]{1,253})")
# The keyword, then either a nearby token with a digit, or a colon and a word that does not start a description.
_STATED_PASSWORD_PATTERN = (
    r"(?ai)(?:pass ?(?:word|code|phrase)|\b(?:pwd?|pin)\b|密[码碼]|口令|提取码|パスワード)"
    r"(?:[^.。]{0,30}?(?<![a-z0-9])(?=[a-z@#!_-]*+\d)[\w@#!-]{3}"
    r"|(?: is)? ?[:：] ?(?!(?:your|the|same|first|last|sent|will|see|date)\b)[!-~]{3})"
)
_RECIPIENT_FIELD_PATTERN = re.compile(rb"\n(?:to|cc):.*(?:\n[ \t].*)*")


class AuthenticationStatus(NamedTuple):
    """The status of the From domain. `passed` requires a trusted server, while any server may report `failed`."""

    passed: bool = False
    failed: bool = False
    failed_by_trusted_server: bool = False
    # Whether a DNS blocklist has the client, or the domain of the sender or a link.
    ip_listed: bool = False
    domain_listed: bool = False


class Evidence(NamedTuple):
    message: ParsedMessage
    authentication: AuthenticationStatus
    sender: Sender
    links: LinkSummary
    attachment_kinds: frozenset[AttachmentKind]
    local_domains: tuple[str, ...]
    # The names of the signals that come from the feedback store rather than from the message.
    feedback_signals: Collection[str]
    # The result of `assess_reputation`.
    reputation_signals: Collection[str]
    invoice_offer: InvoiceOffer
    qr_links: list[Anchor]
    # Equals `links`, except that it omits `qr_links`.
    non_qr_links: LinkSummary

    def is_from_mailing_list(self, reply_to: Sender) -> bool:
        """Detect a list by its header fields, or else by a `reply_to` address that also appears in To or Cc."""
        header = b"\n" + self.message.header.lower()
        if "discussion-list" in self.message.flags or b"\nlist-id:" in header:
            return True
        return any(f"{reply_to.local_part}@".encode() in field for field in _RECIPIENT_FIELD_PATTERN.findall(header))

    def has_only_same_domain_links(self) -> bool:
        """Return whether the sender's own domain is authenticated, and no link leads to a third party."""
        return (
            self.authentication.passed
            and not self.links.has_external
            and not self.links.has_unverified
            and not self.sender.is_free_mail
        )

    def is_established(self) -> bool:
        return "sender_established" in self.reputation_signals

    def is_delivery_report(self) -> bool:
        """Detect a bounce that gives spam nothing to use: no HTML, unknown link, document or program."""
        if not self.sender.is_mail_server or self.is_html() or self.attachment_kinds:
            return False
        if not _REPORT_SUBJECT_PATTERN.search(self.message.subject):
            return False
        return not self.links.domains or ("links_popular" in self.reputation_signals and self.links.kinds <= {"other"})

    def has_forged_quote(self) -> bool:
        """Detect a quoted header from a local domain in a message that references no earlier one, and is no forward."""
        if not self.local_domains or not _REPLY_PREFIX_PATTERN.match(self.message.subject):
            return False
        if self.sender.similarity is DomainSimilarity.LOCAL or _THREAD_FIELD_PATTERN.search(self.message.header):
            return False
        return any(host.lower() in self.local_domains for host in _QUOTED_FROM_PATTERN.findall(self.message.text))

    def has_password_in_text(self) -> bool:
        """Return whether the text states a password. A rule such as "your date of birth" is not one."""
        return re.search(_STATED_PASSWORD_PATTERN, f"{self.message.subject}. {self.message.text}") is not None

    def is_html(self) -> bool:
        return "text/html" in self.message.markup

    def count_text_bytes(self) -> int:
        """Return the text's UTF-8 length, which is more comparable than characters between Chinese and English."""
        text = self.message.text
        return len(text) if text.isascii() else len(text.encode())

    def is_short(self) -> bool:
        return "short-body" in self.message.flags and "encrypted" not in self.message.flags

    def has_sender_domain_in_text(self) -> bool:
        """Return whether the text contains the first label of the sender's domain."""
        name = self.sender.domain.partition(".")[0]
        return len(name) > 2 and not self.sender.is_free_mail and name.encode() in self.message.text.encode().lower()

    def get_external_reply_to(self) -> Sender | None:
        """Return the Reply-To mailbox, unless it is at the sender's domain, a local domain or a mailing list."""
        if not self.message.reply_to:
            return None
        target = parse_sender(self.message.reply_to[:MAX_SENDER_FIELD_LENGTH], self.local_domains)
        is_same_domain = target.domain == self.sender.domain and (
            not target.is_free_mail or target.local_part == self.sender.local_part
        )
        if (
            is_same_domain
            or not target.domain
            or target.similarity is DomainSimilarity.LOCAL
            or self.is_from_mailing_list(target)
        ):
            return None
        return target


def collect_evidence(
    message: ParsedMessage,
    authentication: AuthenticationStatus,
    local_domains: tuple[str, ...],
    feedback_signals: Collection[str],
    popular_domains: Container[str] = (),
) -> Evidence:
    sender = parse_sender(message.sender[-MAX_SENDER_FIELD_LENGTH:], local_domains)
    links = summarize_links(message.links, sender, local_domains)
    attachments = classify_attachments(message.attachments)
    reputation_signals = assess_reputation(message, sender, authentication.passed, links.domains, popular_domains)
    if links.has_unverified:
        reputation_signals.discard("links_popular")
    invoice_offer = detect_invoice_offer(message.subject, message.text)
    qr_links = [link for link in message.links if link.origin == "qr_code"]
    other_links = [link for link in message.links if link.origin != "qr_code"]
    return Evidence(
        message,
        authentication,
        sender,
        links,
        attachments,
        local_domains,
        feedback_signals,
        reputation_signals,
        invoice_offer,
        qr_links,
        summarize_links(other_links, sender, local_domains) if qr_links else links,
    )
