"""Records the recipients of outgoing mail as expiring hashes, and matches incoming mail against them. Never raises."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from mailfilter.feedback.correspondent_domains import iter_domain_keys
from mailfilter.feedback.overrides import ALL_USERS, UNKNOWN_RECIPIENT
from mailfilter.feedback.records import (
    SECONDS_PER_DAY,
    FeedbackIndex,
    FeedbackRecord,
    Topic,
    compute_bucket,
    compute_item_hash,
)
from mailfilter.message.address import fold_header_address, normalize_address
from mailfilter.message.headers.parsing import decode_field, get_field_values, split_header
from mailfilter.message.headers.trace import parse_addresses
from mailfilter.text.folding import fold_text

CORRESPONDENT_TTL_DAYS = 365
REPLY_TTL_DAYS = 90
# A message with more recipients is bulk mail, and they are not recorded as correspondents.
MAX_RECIPIENT_COUNT = 50

_MAX_FIELD_LENGTH = 8192
_MESSAGE_ID_PATTERN = re.compile(rb"<[^<>\s]{1,500}>")
_ANGLE_ADDRESS_PATTERN = re.compile(rb"<([^<>]{1,320}+)>")
_MAX_NAME_LENGTH = 200
# Display names that many unrelated senders share: roles, and in Chinese a surname with a title.
_ROLE_NAME_PATTERN = re.compile(
    r"\b(?:support|service|team|sales|billing|accounts?|desk|info|admin|reply)\b"
    "|客服|服务|中心|管理员|财务|会计|人事|行政|销售|采购|前台|系统|通知|(?:部|总|经理|老师|先生|女士|小姐)$|^[小老].$"
)
# RFC 3834's field, and the nonstandard equivalents on vacation replies, bounces, receipts and list mail.
_AUTO_GENERATED_HEADER_PATTERN = re.compile(
    rb"(?im)^(?:auto-submitted:(?!\s*no\b)|x-(?:\w+-)?auto-?(?:reply|respond|generated)\s*:"
    rb"|precedence:\s*(?:bulk|junk|list|auto)"
    rb"|content-type:\s*multipart/report|return-path:\s*<>|x-failed-recipients:|from:.*\b(?:mailer-daemon|postmaster)@)"
)
# Some vacation programs mark their replies in the Subject alone.
_AUTO_REPLY_SUBJECT_PATTERN = re.compile(
    r"(?i)\W*(?:auto(?:matic)?[ -]?(?:reply|response)|out of (?:the )?office|自[动動][回答][复覆復])"
)


class SentMessage(NamedTuple):
    """A message written by a local user. `recipients` are pairs of a display name and an address.

    `user` is the author, or ALL_USERS if unknown.
    """

    message_id: str
    recipients: tuple[tuple[str, str], ...]
    sent_at: float
    user: str = ALL_USERS


def parse_sent_message(raw: bytes, recipients: Sequence[bytes] = ()) -> SentMessage | None:
    """Parse an outgoing message. Return None for automatic mail, since vacation replies also go to spammers.

    `recipients` are the envelope recipients. If there are none, the To, Cc and Bcc fields are used.
    """
    from email.utils import mktime_tz, parsedate_tz

    header = split_header(raw)[0][: 8 * _MAX_FIELD_LENGTH]
    subject = decode_field(b"".join(get_field_values(header, b"subject")[:1])[:1000])
    if _AUTO_GENERATED_HEADER_PATTERN.search(header) or _AUTO_REPLY_SUBJECT_PATTERN.match(subject):
        return None
    fields = (value for name in (b"to", b"cc", b"bcc") for value in get_field_values(header, name))
    names = {address: name for value in fields for name, address in _parse_mailboxes(value)}
    recipient_addresses = {
        fold_header_address(recipient.decode(errors="replace")) for recipient in recipients
    } or names.keys()
    if not 0 < len(recipient_addresses) <= MAX_RECIPIENT_COUNT:
        return None
    date = time.time()
    with suppress(ValueError, OverflowError):
        if not recipients and (
            parsed := parsedate_tz(b"".join(get_field_values(header, b"date")[:1]).decode("latin-1"))
        ):
            date = min(mktime_tz(parsed), date)
    message_id = next(iter(_parse_message_ids(header, b"message-id")), "")
    mailboxes = tuple((names.get(address, ""), address) for address in recipient_addresses)
    return SentMessage(message_id, mailboxes, date, normalize_address(parse_single_mailbox(header, b"from")[1]))


def iter_correspondent_records(sent: SentMessage) -> Iterator[FeedbackRecord]:
    """Addresses count for all users. A name counts for its author, and for a copy whose recipient is unknown."""

    def build_record(ttl_days: int, key: tuple[int, int], user: str = ALL_USERS) -> FeedbackRecord:
        expires_at = sent.sent_at + ttl_days * SECONDS_PER_DAY
        return FeedbackRecord(*key, 1, user, created_at=sent.sent_at, expires_at=expires_at)

    for name, address in sent.recipients:
        bucket = _compute_address_bucket(address)
        yield build_record(CORRESPONDENT_TTL_DAYS, (bucket, compute_item_hash(address)))
        yield from (build_record(CORRESPONDENT_TTL_DAYS, key) for key in iter_domain_keys(address))
        if sent.message_id:
            yield build_record(REPLY_TTL_DAYS, (bucket, compute_item_hash(f"{address} {sent.message_id}")))
        if normalized_name := normalize_display_name(name):
            for scope in (sent.user, UNKNOWN_RECIPIENT):
                yield build_record(CORRESPONDENT_TTL_DAYS, compute_name_key(normalized_name, scope), sent.user)


def compute_name_key(normalized_name: str, scope: str) -> tuple[int, int]:
    """`scope` is a user, UNKNOWN_RECIPIENT, or ALL_USERS, as it is for all the names that release 1.1.0 stored."""
    text = normalized_name if scope == ALL_USERS else f"{scope}\n{normalized_name}"
    return compute_bucket(Topic.DISPLAY_NAME, normalized_name.encode()), compute_item_hash(text)


def parse_single_mailbox(raw: bytes, field_name: bytes) -> tuple[str, str]:
    """Return a display name and an address, or two empty strings unless there is one field with one mailbox."""
    values = get_field_values(raw, field_name)
    mailboxes = _parse_mailboxes(values[0], max_count=2) if len(values) == 1 else []
    return mailboxes[0] if len(mailboxes) == 1 else ("", "")


def is_correspondent(address: str, feedback: FeedbackIndex) -> bool:
    return feedback.has_bucket(_compute_address_bucket(address)) and bool(
        feedback.get(_compute_address_bucket(address), compute_item_hash(address))
    )


def is_reply(raw: bytes, address: str, feedback: FeedbackIndex) -> bool:
    """Return whether `raw` references the Message-ID of a message that was sent to `address`."""
    if not feedback.has_bucket(_compute_address_bucket(address)):
        return False
    referenced_ids = _parse_message_ids(raw, b"in-reply-to") + _parse_message_ids(raw, b"references")
    return any(is_sent_message_id(message_id, address, feedback) for message_id in referenced_ids)


def is_sent_message_id(message_id: str, address: str, feedback: FeedbackIndex) -> bool:
    return bool(feedback.get(_compute_address_bucket(address), compute_item_hash(f"{address} {message_id}")))


def _compute_address_bucket(address: str) -> int:
    return compute_bucket(Topic.CORRESPONDENT, address.encode())


def _parse_message_ids(raw: bytes, name: bytes) -> list[str]:
    value = b" ".join(get_field_values(raw, name))[-_MAX_FIELD_LENGTH:]
    return [message_id.decode("latin-1") for message_id in _MESSAGE_ID_PATTERN.findall(value)[-20:]]


def _parse_mailboxes(value: bytes, max_count: int = MAX_RECIPIENT_COUNT + 1) -> list[tuple[str, str]]:
    """Return the display name and address of the first `max_count` mailboxes in `value`."""
    addresses = [address for address in parse_addresses(value) if "@" in address and "\0" not in address]
    # Display names are matched separately, since the strict parser returns only addresses.
    names = {
        fold_header_address(match[1].decode(errors="replace")): _find_name_before(value, match.start())
        for match in islice(_ANGLE_ADDRESS_PATTERN.finditer(value[:_MAX_FIELD_LENGTH]), 2 * max_count)
    }
    folded_addresses = map(fold_header_address, addresses[:max_count])
    return [(decode_field(names.get(address, b"")), address) for address in folded_addresses if len(address) < 320]


def _find_name_before(value: bytes, offset: int) -> bytes:
    """Return the quoted string or phrase that ends at `offset`. A regex would rescan it from every start position."""
    text = value[max(offset - _MAX_NAME_LENGTH, 0) : offset].rstrip()
    if text.endswith(b'"'):
        return text[max(text.rfind(b'"', 0, -1), 0) :]
    return text[max(map(text.rfind, b',<>"')) + 1 :]


def normalize_display_name(name: str) -> str:
    """Return the canonical form of `name`, or "" if it is too generic to identify a person, as "Support" or "Li"."""
    words = re.findall(r"\w+", fold_text(name[:100]))
    # A Chinese name is written with or without a space after the surname, and two characters make a full one.
    if is_chinese := re.fullmatch("[\u4e00-\u9fff]{2,}", "".join(words)):
        words = [is_chinese[0]]
    if "@" in name or (len(words) < 2 and not is_chinese):
        return ""
    return "" if _ROLE_NAME_PATTERN.search(" ".join(words)) else " ".join(sorted(words))
