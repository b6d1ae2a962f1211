"""Computes the hash that matches a release or a correction to copies of its message, and to no others. Never raises.

It covers everything that a mail client shows or acts on, as bytes and not as extracted text. It omits only what relays
and mailboxes change: trace fields, folding, boundaries, transfer encodings, line endings, trailing white space and
mbox quoting. Fingerprints are stored, so the value for a message must never change.
"""

import binascii
import re
from collections.abc import Iterator
from hashlib import sha256

from mailfilter.message.headers.parsing import ENCODED_WORD_PATTERN, FIELD_VALUE_PATTERN, Header, normalize_line_endings
from mailfilter.message.headers.subject import strip_subject_prefixes
from mailfilter.message.mime.charsets import lookup_codec
from mailfilter.message.mime.transfer import decode_base64, decode_transfer_encoding, unquote_from_lines
from mailfilter.message.mime.tree import Segment

_DISPLAYED_FIELD_PATTERN = re.compile(
    rb"\n(from|sender|reply-to|mail-(?:reply|followup)-to|to|cc|date|message-id|subject|list-(?:unsubscribe|post)"
    rb"|disposition-notification-to|content-(?:type|transfer-encoding|disposition|id|location|base|description))"
    + FIELD_VALUE_PATTERN,
    re.I,
)
_MAX_FIELD_COUNT = 200
_MAX_TRIMMED_LINE_COUNT = 200_000
_KNOWN_ENCODINGS = (b"7bit", b"8bit", b"binary", b"base64", b"quoted-printable")
_BOUNDARY_PATTERN = re.compile(rb'(?i);boundary=(?:"[^"]*+"|[^;]*+)')
# These charsets encode ASCII identically, and relays substitute one for another.
_ASCII_CHARSET_PATTERN = re.compile(rb"(?i);charset=(?:us-ascii|utf-8|iso-8859-1|windows-1252)(?=;|$)")
_SPACED_SEPARATORS = [(spaced, spaced.strip()) for spaced in (b" ,", b", ", b" ;", b"; ", b" <", b"< ", b" =", b"= ")]
_CHARSET_PATTERN = re.compile(rb'(?i);charset="?([\w-]++)"?')
# Postfix wraps a line that is too long for SMTP, and starts the continuation with a space.
_WRAPPED_LINE_PATTERN = re.compile(rb"\n (?<=\n[^\n]{998}\n )")
_TRAILING_SPACE_PATTERN = re.compile(rb"\n(?<=[ \t]\n)")


def compute_fingerprint(header: Header, segments: list[Segment], prefixes: tuple[str, ...]) -> bytes:
    """Return the 16-byte fingerprint. `prefixes` are the Subject prefixes that tagging may have added."""
    digest = sha256()
    for chunk in _iter_hash_inputs(header.raw, segments, prefixes):
        digest.update(b"%d:" % len(chunk))
        digest.update(chunk)
    return digest.digest()[:16]


def _iter_hash_inputs(message_header: bytes, segments: list[Segment], prefixes: tuple[str, ...]) -> Iterator[bytes]:
    """Yield the depth, fields and content of each part. Text between parts also counts as content."""
    depth, header = 0, message_header
    # The header that describes the next content segment. Text after a closing delimiter has none.
    content_header = message_header
    for segment in segments:
        if segment.body is None:
            yield from (b"%d" % depth, _normalize_fields(header, prefixes, is_ascii=True))
            depth, prefixes = segment.depth, ()
            header = content_header = b"\n" + segment.header
            continue
        flowed = (
            b"flowed" in content_header.lower() and b"flowed" in Header(content_header).get(b"content-type").lower()
        )
        if content := _normalize_content(segment.body, segment.encoding, flowed=flowed):
            yield from (b"%d %d" % (segment.depth, len(content)), content)
            if not content.isascii():  # the charset label is significant for non-ASCII content
                yield _normalize_fields(content_header, prefixes, is_ascii=False)
        content_header = b""
    yield from (b"%d" % depth, _normalize_fields(header, prefixes, is_ascii=True))


def _normalize_content(body: bytes, encoding: bytes, *, flowed: bool) -> bytes:
    content = decode_transfer_encoding(unquote_from_lines(_WRAPPED_LINE_PATTERN.sub(b"", b"\n" + body)[1:]), encoding)
    content = unquote_from_lines(normalize_line_endings(content + b"\n"))
    # In flowed text a trailing space joins two lines, so it is significant.
    if not flowed:
        content = b"\n".join(
            [chunk.rstrip(b" \t") for chunk in _TRAILING_SPACE_PATTERN.split(content, _MAX_TRIMMED_LINE_COUNT)]
        )
    return content.rstrip()


def _normalize_fields(header: bytes, prefixes: tuple[str, ...], *, is_ascii: bool) -> bytes:
    """Serialize the displayed fields of `header`, sorted by name because relays reorder fields.

    Fields with the same name keep their order, because clients show only one of them.
    """
    fields: dict[bytes, list[bytes]] = {}
    if 0x0D in header:  # some clients treat a bare CR as a line ending
        header = re.sub(rb"\r(?=[\w-]++[ \t]*+:)", b"\n", header)
    for index, field in enumerate(_DISPLAYED_FIELD_PATTERN.finditer(header)):
        if index == _MAX_FIELD_COUNT:
            fields[b""] = [header[field.start() :]]
            break
        name = field[1].lower()
        values = fields.setdefault(name, [])
        values.append(
            _normalize_value(name, b" ".join(field[2].split(None, 10_000)), () if values else prefixes, is_ascii)
        )
    defaults = {b"subject": (b"",), b"content-type": (b"text/plain",), b"content-transfer-encoding": _KNOWN_ENCODINGS}
    return repr(
        [
            (name, values)
            for name, values in sorted(fields.items())
            if len(values) > 1 or values[0] not in defaults.get(name, ())
        ]
    ).encode()


def _normalize_value(name: bytes, value: bytes, prefixes: tuple[str, ...], is_ascii: bool) -> bytes:
    if name == b"subject":
        subject = _decode_encoded_words(value).decode(errors="surrogateescape")
        return strip_subject_prefixes(" ".join(filter(None, subject.split(" "))), *prefixes).encode(
            errors="surrogateescape"
        )
    for spaced, bare in _SPACED_SEPARATORS if 0x20 in value else ():
        value = value.replace(spaced, bare)
    if not name.startswith(b"content-"):
        return value
    main_value, semicolon, parameters = value.partition(b";")
    # A second boundary parameter is kept, because clients disagree on which one applies.
    parameters = _BOUNDARY_PATTERN.sub(b"", semicolon + parameters, 1).rstrip(b";")
    parameters = _CHARSET_PATTERN.sub(lambda match: b";charset=" + match[1].lower(), parameters)
    if name in (b"content-type", b"content-transfer-encoding", b"content-disposition"):
        main_value = main_value.lower()
    return main_value + (_ASCII_CHARSET_PATTERN.sub(b"", parameters, 1) if is_ascii else parameters)


def _decode_encoded_words(value: bytes) -> bytes:
    """Convert the encoded words in `value` to UTF-8 by their charset labels, where those are correct.

    Charset detection is not used, because an improvement to it would change stored fingerprints.
    """
    return ENCODED_WORD_PATTERN.sub(_decode_word, value.replace(b"?= =?", b"?==?"), 1000)


def _decode_word(word: re.Match[bytes]) -> bytes:
    label, encoding, data = word.groups()
    data = decode_base64(data) if encoding in b"Bb" else binascii.a2b_qp(data, header=True)
    if (codec := lookup_codec(label)) == "utf-8":
        return data
    try:
        return data.decode(codec or "ascii").encode()
    except UnicodeError, RuntimeError:  # CPython's ISO 2022 decoders raise the latter on some escapes
        return word[0]
