"""Truncates a large message to the prefix that `sort` trains on over IMAP, which saves bandwidth. Never raises.

The prefix determines the message's stored identity, so `MAX_TRAINING_BODY_LENGTH` must not change.
"""

import re

MAX_TRAINING_BODY_LENGTH = 400 << 10
# The length to fetch, which allows for the header and for CRLF line endings.
TRAINING_FETCH_LENGTH = 512 << 10
_HEADER_END_PATTERN = re.compile(rb"\n\r?\n")


def truncate_for_training(raw: bytes) -> bytes:
    """Cut the body at an offset that depends neither on the header nor on line endings, which a move may change."""
    if len(raw) <= MAX_TRAINING_BODY_LENGTH or not (header_end := _HEADER_END_PATTERN.search(raw)):
        return raw
    body = raw[header_end.end() : TRAINING_FETCH_LENGTH].replace(b"\r\n", b"\n")
    return raw[: header_end.end()].replace(b"\r\n", b"\n") + body[:MAX_TRAINING_BODY_LENGTH]
