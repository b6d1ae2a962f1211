"""Detects replies to, and bounces of, messages that the site has no record of sending. Never raises.

The records may be incomplete, so both signals are weak, and neither fires unless outgoing mail is recorded.
"""

import re

from mailfilter.feedback.correspondents import is_correspondent, is_sent_message_id
from mailfilter.feedback.records import FeedbackIndex, Topic
from mailfilter.message.address import fold_header_address
from mailfilter.message.headers.parsing import get_field_values, split_header
from mailfilter.message.headers.trace import parse_addresses

_MAX_SCANNED_SIZE = 32_768
_MAX_RECIPIENT_COUNT = 20
_BOUNCE_HEADER_PATTERN = re.compile(rb"(?im)^x-failed-recipients:|report-type=\"?delivery-status")
_RETURNED_ID_PATTERN = re.compile(rb"(?im)^message-id:\s{0,80}(<[^<>\s]{1,500}>)")
_RECIPIENT_LINE_PATTERN = re.compile(rb"(?im)^(?:final-recipient|original-recipient|to|cc):.{1,1000}")
_ADDRESS_PATTERN = re.compile(rb"(?<![\w.+=-])[\w.+=-]{1,64}@[\w.-]{1,253}")


def detect_thread_signals(raw: bytes, sender: str, feedback: FeedbackIndex) -> list[str]:
    """`sender` is the From address. `own_post` has no points: it only cancels `Verification.failed_via_list`."""
    if not feedback.has_topic(Topic.CORRESPONDENT):
        return []
    header, body_offset = split_header(raw[:_MAX_SCANNED_SIZE])
    if _BOUNCE_HEADER_PATTERN.search(header):
        return ["bounce_unknown"] if _is_unknown_bounce(raw[body_offset:_MAX_SCANNED_SIZE], feedback) else []
    if _is_own_post(header, feedback):
        return ["own_post"]
    # A list's members reply to each other, and a correspondent may reply to mail that is older than its record.
    is_reply = get_field_values(header, b"in-reply-to") and not get_field_values(header, b"list-id")
    return ["thread_unknown"] if is_reply and not is_correspondent(sender, feedback) else []


def _is_own_post(header: bytes, feedback: FeedbackIndex) -> bool:
    """Return whether `header` is from a list, and the site sent its Message-ID to an address in To or Cc."""
    if not (get_field_values(header, b"list-id") or get_field_values(header, b"list-post")):
        return False
    if not (message_id := _RETURNED_ID_PATTERN.search(header)):
        return False
    addresses = parse_addresses(b",".join(get_field_values(header, b"to") + get_field_values(header, b"cc")))
    return any(
        is_sent_message_id(message_id[1].decode("latin-1"), fold_header_address(address), feedback)
        for address in addresses[:_MAX_RECIPIENT_COUNT]
    )


def _is_unknown_bounce(body: bytes, feedback: FeedbackIndex) -> bool:
    """Return whether `body` returns a Message-ID that was sent to none of the recipients that it names."""
    if not (returned_id := _RETURNED_ID_PATTERN.search(body)):
        return False
    lines = _RECIPIENT_LINE_PATTERN.findall(body)[:_MAX_RECIPIENT_COUNT]
    return not any(
        is_sent_message_id(returned_id[1].decode("latin-1"), fold_header_address(address.decode()), feedback)
        for line in lines
        for address in _ADDRESS_PATTERN.findall(line)
    )
