"""Decodes base64 and quoted-printable leniently, as a mail client does: all decodable data is kept. Never raises."""

import binascii
import re

_BASE64_ALPHABET = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/="
_NON_BASE64_BYTES = bytes(range(256)).translate(None, _BASE64_ALPHABET)
# A list server appends its footer to base64 as plain text, and some senders label plain text as base64.
_PLAIN_TEXT_LINE_PATTERN = (
    rb"\n(?=[-_]{2}|<[!a-zA-Z]|[\x80-\xff]{4}|[A-Z]?[a-z]++,? [a-z]++[.!]?\n"
    rb"|(?!.{0,12}?[a-z0-9][A-Z])[^ \n]{1,30}+ ++[^ \n]{1,30}+ ++[^ \n])"  # base64 with spaces in it mixes its cases
)
_PADDED_SOFT_BREAK_PATTERN = re.compile(rb"=[ \t]++\n")
# A prefilter for the above: lines are far fewer than equals signs.
_TRAILING_PADDING_PATTERN = re.compile(rb"\n(?<=[= \t][ \t]\n)")
_QUOTED_FROM_PATTERN = re.compile(rb"\n>++(?=From )")


def unquote_from_lines(body: bytes) -> bytes:
    """Remove the `>` characters that the mbox format adds before "From " at the start of a line."""
    return _QUOTED_FROM_PATTERN.sub(b"\n", b"\n" + body)[1:] if 0x3E in body and b">From" in body else body


def decode_transfer_encoding(body: bytes, encoding: bytes) -> bytes:
    if encoding.startswith(b"base64"):
        if body.translate(None, _BASE64_ALPHABET + b"\n") and (
            plain_text := re.search(_PLAIN_TEXT_LINE_PATTERN, b"\n" + body)
        ):
            return decode_base64(body[: plain_text.start()]) + b"\n" + body[plain_text.start() :]
        return decode_base64(body)
    if encoding.startswith(b"quoted"):
        if _TRAILING_PADDING_PATTERN.search(body):
            body = _PADDED_SOFT_BREAK_PATTERN.sub(b"=\n", body, _compute_repair_limit(body))
        return binascii.a2b_qp(body)
    return body


def decode_base64(data: bytes) -> bytes:
    """Decode each padded run of `data` separately, because decoders stop at the first padding."""
    runs = data.translate(None, _NON_BASE64_BYTES).split(b"=", _compute_repair_limit(data))
    runs[-1] = runs[-1].replace(b"=", b"")
    return b"".join([binascii.a2b_base64((run[:-1] if len(run) % 4 == 1 else run) + b"==") for run in runs if run])


def _compute_repair_limit(data: bytes) -> int:
    """Return the maximum number of repairs for `data`, which allows for one error on every line."""
    return 200 + len(data) // 20
