"""Validates an ARC chain (RFC 8617, 5.2), and reads the results that trusted sealers recorded in it. Never raises."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import dkim

from mailfilter.authentication.resolver import QuerySession, encode_domain, run_coroutines
from mailfilter.authentication.signatures import (
    Field,
    Signature,
    check_body_hashes,
    parse_signature,
    select_fields,
    verify_header_signature,
    verify_message_signature,
)
from mailfilter.message.headers.trace import MethodResult, parse_authentication_results

# RFC 8617 allows 50. Each set costs a query and a signature verification.
MAX_SET_COUNT = 10

_FIELD_NAMES = (b"arc-authentication-results", b"arc-message-signature", b"arc-seal")
_INSTANCE_PATTERN = re.compile(rb"(?:^|;)\s*+i\s*+=\s*+(\d{1,2})\s*+(?:;|$)")
_DEFAULT_TAGS = {b"c": b"relaxed/relaxed"}


class ArcSet(NamedTuple):
    results_field: Field
    message_signature: Signature
    seal: Signature


def parse_chain(fields: Sequence[Field], raw: bytes, body_offset: int) -> list[ArcSet] | None:
    """Return the ARC sets in `fields`, oldest first, or None if they do not form a chain."""
    columns = [sorted(select_fields(fields, name), key=_parse_instance) for name in _FIELD_NAMES]
    expected_instances = list(range(1, min(len(columns[0]), MAX_SET_COUNT) + 1))
    if any(list(map(_parse_instance, column)) != expected_instances for column in columns):
        return None
    chain = [
        ArcSet(results_field, _parse_arc_signature(signature_field), _parse_arc_signature(seal_field))
        for results_field, signature_field, seal_field in zip(*columns, strict=True)
    ]
    if chain:
        [signature] = check_body_hashes([chain[-1].message_signature], raw, body_offset)
        chain[-1] = chain[-1]._replace(message_signature=signature)
    return chain


async def validate_chain(session: QuerySession, chain: Sequence[ArcSet] | None, fields: Sequence[Field]) -> str:
    """Return `none`, `pass`, `fail` or `temperror` for the result of `parse_chain`."""
    if not chain:
        return "fail" if chain is None else "none"
    if not _has_valid_tags(chain):
        return "fail"
    verifications = [verify_message_signature(session, chain[-1].message_signature, fields)]
    sealed_fields: list[Field] = []
    for results_field, message_signature, seal in chain:
        sealed_fields += results_field, message_signature.field
        names = [name.lower().rstrip() for name, _ in sealed_fields]
        # dkimpy selects fields from the bottom up.
        verifications.append(verify_header_signature(session, seal, sealed_fields[::-1], names))
        sealed_fields.append(seal.field)
    outcomes = set(await run_coroutines(*verifications)) - {"pass"}
    return "pass" if not outcomes else "temperror" if outcomes == {"temperror"} else "fail"


def read_trusted_results(chain: Sequence[ArcSet], trusted_forwarders: Sequence[str]) -> list[MethodResult]:
    """Return the results of the trusted sealers after the last untrusted one, which could have changed the message."""
    suffixes = tuple(f".{encode_domain(domain)}" for domain in trusted_forwarders)
    results = []
    for arc_set in reversed(chain):
        if not f".{arc_set.seal.domain}".endswith(suffixes):
            break
        results += parse_authentication_results(arc_set.results_field[1].partition(b";")[2])
    return results


def _parse_instance(field: Field) -> int:
    match = _INSTANCE_PATTERN.search(field[1])
    return int(match[1]) if match else 0


def _parse_arc_signature(field: Field) -> Signature:
    return Signature(field, _DEFAULT_TAGS | parse_signature(field).tags)


def _has_valid_tags(chain: Sequence[ArcSet]) -> bool:
    message_signature = chain[-1].message_signature
    try:
        dkim.validate_signature_fields(message_signature.tags, [b"a", b"b", b"bh", b"d", b"h", b"s"], arc=True)
        for arc_set in chain:
            dkim.validate_signature_fields(arc_set.seal.tags, [b"a", b"b", b"cv", b"d", b"s"], arc=True)
    except Exception:  # dkimpy also raises ValueError on malformed tags
        return False
    return b"arc-seal" not in message_signature.signed_names and all(
        arc_set.seal.tags[b"cv"] == (b"pass" if index else b"none") and b"h" not in arc_set.seal.tags
        for index, arc_set in enumerate(chain)
    )
