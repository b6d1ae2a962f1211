"""Verifies DKIM signatures (RFC 6376) with dkimpy, and likewise the two signatures of an ARC set. Never raises.

The body is hashed here, before any query, because dkimpy takes quadratic time on white space and would hash it again
for each signature. A signature that exceeds a limit below is invalid, which is the same as absent.
"""

import hashlib
import re
from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import dkim
from dkim.util import InvalidTagValueList, parse_tag_value

from mailfilter.authentication.resolver import DnsError, QuerySession, encode_domain
from mailfilter.message.headers.tagging import find_header_end

MAX_HEADER_SIZE = 256 << 10
MAX_FIELD_COUNT = 1000
MAX_SIGNATURE_LENGTH = 8192
MAX_SIGNED_FIELD_COUNT = 200
MAX_KEY_RECORD_LENGTH = 2048
MAX_RSA_EXPONENT = 1 << 33

# The name as written, and the value with CRLF line endings, including the last.
type Field = tuple[bytes, bytes]

_FIELD_PATTERN = re.compile(rb"^([!-9;-~]++[ \t]*+):(.*+(?:\n[ \t].*+)*+)", re.M)
# dkimpy's regular expressions backtrack on white space.
_LONG_WHITESPACE_PATTERN = re.compile(rb"\s{100}")
# Prepending an unsigned instance of one of these changes what a mail client displays (RFC 6376, 8.15).
_DISPLAYED_FIELD_NAMES = (b"from", b"subject", b"content-type")


class Signature(NamedTuple):
    """`tags` is empty if `field` is malformed. `body_outcome` is `pass`, `fail`, or `policy` for a partial match."""

    field: Field
    tags: dict[bytes, bytes]
    body_outcome: str = "fail"

    @property
    def domain(self) -> str:
        return encode_domain(self.tags.get(b"d", b"").decode(errors="replace"))

    @property
    def signed_names(self) -> list[bytes]:
        return [name.strip().lower() for name in self.tags.get(b"h", b"").split(b":")]


def split_message(raw: bytes) -> tuple[list[Field], int]:
    """Return the header fields of `raw` and the offset of its body. An oversized header has no fields."""
    header_end = find_header_end(raw)
    header = raw[:header_end].replace(b"\r\n", b"\n") if header_end <= MAX_HEADER_SIZE else b""
    matches = islice(_FIELD_PATTERN.finditer(header), MAX_FIELD_COUNT + 1)
    fields = [(match[1], match[2].replace(b"\n", b"\r\n") + b"\r\n") for match in matches]
    return fields if len(fields) <= MAX_FIELD_COUNT else [], raw.find(b"\n", header_end) + 1 or len(raw)


def select_fields(fields: Sequence[Field], name: bytes) -> list[Field]:
    return [field for field in fields if field[0].lower().rstrip() == name]


def parse_signature(field: Field) -> Signature:
    if len(field[1]) > MAX_SIGNATURE_LENGTH or _LONG_WHITESPACE_PATTERN.search(field[1]):
        return Signature(field, {})
    try:
        return Signature(field, parse_tag_value(field[1]))
    except InvalidTagValueList:
        return Signature(field, {})


def check_body_hashes(signatures: Sequence[Signature], raw: bytes, body_offset: int) -> list[Signature]:
    """Return `signatures` with `body_outcome` set."""
    bodies: dict[bool, bytes] = {}
    checked = []
    for signature in signatures:
        tags = signature.tags
        is_relaxed = tags.get(b"c", b"").endswith(b"/relaxed")
        if is_relaxed not in bodies:
            bodies[is_relaxed] = _normalize_body(raw[body_offset:], is_relaxed)
        body, length_tag = bodies[is_relaxed], tags.get(b"l", b"")
        length = int(length_tag) if length_tag.isdigit() and len(length_tag) < 20 else len(body)
        digest = hashlib.new("sha1" if tags.get(b"a") == b"rsa-sha1" else "sha256", memoryview(body)[:length]).digest()
        if b64encode(digest) == b"".join(tags.get(b"bh", b"").split()):
            signature = signature._replace(body_outcome="pass" if length >= len(body) else "policy")
        checked.append(signature)
    return checked


async def verify_dkim_signature(session: QuerySession, signature: Signature, fields: Sequence[Field]) -> str:
    """Return `pass`, `fail`, `permerror`, `temperror`, or `policy` if it is valid but too weak to authenticate."""
    try:
        dkim.validate_signature_fields(signature.tags)
    except Exception:  # dkimpy also raises IndexError and ValueError on malformed tags
        return "permerror"
    if b"from" not in signature.signed_names:
        return "permerror"
    return await verify_message_signature(session, signature, fields)


async def verify_message_signature(session: QuerySession, signature: Signature, fields: Sequence[Field]) -> str:
    """Verify a DKIM-Signature or an ARC-Message-Signature whose tags have been validated."""
    if signature.body_outcome == "fail":
        return "fail"
    names = signature.signed_names
    if (outcome := await verify_header_signature(session, signature, fields, names)) != "pass":
        return outcome
    field_counts = Counter(name.lower().rstrip() for name, _ in fields)
    has_unsigned_duplicate = any(field_counts[name] > max(names.count(name), 1) for name in _DISPLAYED_FIELD_NAMES)
    # RFC 8301 withdraws SHA-1.
    return "policy" if has_unsigned_duplicate or signature.tags[b"a"] == b"rsa-sha1" else signature.body_outcome


async def verify_header_signature(
    session: QuerySession, signature: Signature, fields: Sequence[Field], signed_names: Sequence[bytes]
) -> str:
    """Verify the `b=` tag of `signature` over those of `fields` that `signed_names` selects."""
    if len(signed_names) > MAX_SIGNED_FIELD_COUNT:
        return "permerror"
    selector = encode_domain(signature.tags[b"s"].decode(errors="replace"))
    try:
        records = await session.query(f"{selector}._domainkey.{signature.domain}", "TXT")
    except DnsError:
        return "temperror"
    key_record = next((text for text in records if "p=" in text.replace(" ", "")), "")
    verifier, name_set = dkim.DKIM(), set(signed_names)
    verifier.headers = [field for field in fields if field[0].lower().rstrip() in name_set]
    # Without `bh`, dkimpy skips the body.
    tags = {name: value for name, value in signature.tags.items() if name != b"bh"}
    try:
        verifier.pk, verifier.keysize, verifier.ktag, verifier.seqtlsrpt = _parse_key(key_record, tags[b"a"])
        return "pass" if verifier.verify_sig_process(tags, list(signed_names), signature.field, None) else "fail"
    except Exception:  # dkimpy raises assorted built-in exceptions on malformed keys and signatures
        return "permerror"


@lru_cache(maxsize=512)
def _parse_key(record: str, algorithm: bytes) -> tuple[Any, int, bytes, bool]:
    """Return dkimpy's form of the key in `record`. Raise an exception if it cannot be used with `algorithm`."""
    if len(record) > MAX_KEY_RECORD_LENGTH:
        raise ValueError("the key record exceeds MAX_KEY_RECORD_LENGTH")
    key, bit_count, key_type, is_for_tls_reports = dkim.evaluate_pk("", record)
    expected_type, _, hash_name = algorithm.partition(b"-")
    if key_type != expected_type or hash_name not in parse_tag_value(record.encode()).get(b"h", hash_name):
        raise ValueError("the key does not allow the algorithm")
    if key_type == b"rsa" and not 1 < key["publicExponent"] <= MAX_RSA_EXPONENT:
        raise ValueError("the key's exponent is out of range")
    return key, bit_count, key_type, is_for_tls_reports


def _normalize_body(body: bytes, is_relaxed: bool) -> bytes:
    """Apply RFC 6376, 3.4.3 or 3.4.4 to `body`, whose lines may end in LF or CRLF."""
    body = body.replace(b"\r\n", b"\n")
    if is_relaxed:
        body = body.replace(b"\t", b" ")
        while b"  " in body:
            body = body.replace(b"  ", b" ")
        body = body.replace(b" \n", b"\n").removesuffix(b" ")
    body = body.rstrip(b"\n").replace(b"\n", b"\r\n")
    return body + b"\r\n" if body or not is_relaxed else b""
