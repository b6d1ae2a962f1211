"""Decodes a part whose Content-Transfer-Encoding is uuencode. Never raises.

This is separate from `decode_transfer_encoding`, because stored identities and fingerprints hash such a part undecoded.
"""

import binascii
import re
from itertools import islice

from mailfilter.message.mime.tree import Part

UUENCODE_LABELS = frozenset({b"x-uuencode", b"uuencode", b"x-uue", b"uue"})


def decode_uuencoded_part(part: Part) -> Part:
    """Return `part` with its body decoded, or unchanged if the body has no `begin` line."""
    if not (begin_line := re.search(rb"(?m)^begin [0-7]{3,4}\b.*\n", part.body)):
        return part
    data, _, trailer = part.body[begin_line.end() :].partition(b"\nend")
    # A full line has 61 characters, so the limit affects only a body that is padded with short lines.
    lines = islice(re.finditer(rb"(?m)^[!-_][ -`]*+", data), 200 + len(data) // 40)
    # The first character gives the decoded length. Some encoders append a checksum character.
    chunks = [binascii.a2b_uu(line[0][: 1 + ((line[0][0] - 32) * 4 + 2) // 3]) for line in lines]
    return part._replace(body=b"".join(chunks) + (trailer.rstrip() if part.is_text else b""), encoding=b"")
