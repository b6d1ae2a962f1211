"""Extracts the message from an opaque S/MIME signature (RFC 5652). The signature is not verified.

Raises on a corrupt file. ASN.1 libraries put no bound on their work, and only one path through the structure is needed.
"""

from mailfilter.message.attachments.budget import STEP_COST, Budget

_PKCS7_OID_PREFIX = bytes.fromhex("06092a864886f70d0107")
_DATA_OID, _SIGNED_DATA_OID = _PKCS7_OID_PREFIX + b"\1", _PKCS7_OID_PREFIX + b"\2"
_OCTET_STRING_TAG = 0x04
# The explicit tag around the content, and a constructed (chunked) octet string.
_WRAPPER_TAGS = (0xA0, 0x24)


def extract_signed_content(data: bytes, budget: Budget) -> bytes | None:
    """Return the signed content, or None if `data` is not SignedData, which in mail means that it is encrypted."""
    if _SIGNED_DATA_OID not in data[:20]:
        return None
    offset = data.index(_DATA_OID) + len(_DATA_OID)
    chunks = []
    while offset < len(data) and (tag := data[offset]) in (*_WRAPPER_TAGS, _OCTET_STRING_TAG):
        budget.consume(STEP_COST)
        length, offset = data[offset + 1], offset + 2
        if length & 0x80:
            end = offset + (length & 0x7F)
            length, offset = int.from_bytes(data[offset:end]), end
        if tag == _OCTET_STRING_TAG:
            chunks.append(data[offset : offset + length])
            offset += length
    return b"".join(chunks)
