"""The value that a decoder yields to the parent process."""

from collections.abc import Sequence
from typing import NamedTuple


class DecodedContent(NamedTuple):
    text: str = ""
    link_targets: Sequence[str] = ()
    qr_payloads: Sequence[str] = ()
    # The number of image pixels that were decoded, for the message's budget.
    pixel_count: int = 0
    needs_password: bool = False
