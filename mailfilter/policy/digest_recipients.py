"""Determines which envelope recipients may be sent a digest, which contains a sign-in link. Pure, and never raises."""

import re
from collections.abc import Iterable

from mailfilter.config.input_method import normalize_typed_address
from mailfilter.config.settings import Settings
from mailfilter.text.domains import is_within_domains

_MAX_LISTED_COUNT = 10
_MAX_LISTED_LENGTH = 100
# Excludes quotes, `%` and `!`, with which an address at a local domain could route the link to another domain.
_PLAIN_ADDRESS_PATTERN = re.compile(r"[\w.#$&'*+/=?^`{|}~-]{1,64}@([\w-]+(?:\.[\w-]+)*)")


def can_receive_digest(recipient: bytes, settings: Settings) -> bool:
    """Return whether `recipient` is a plain address at one of `local_domains`, or at a subdomain of one."""
    match = _PLAIN_ADDRESS_PATTERN.fullmatch(address := recipient.decode(errors="replace"))
    return bool(
        match and normalize_typed_address(address) == address and is_within_domains(match[1], settings.local_domains)
    )


def describe_unreachable_recipients(recipients: Iterable[bytes], settings: Settings) -> str:
    """Return a warning that names those of `recipients` who get no digest, or "" if there are none."""
    names = [
        recipient[:_MAX_LISTED_LENGTH].decode(errors="replace")
        for recipient in recipients
        if not can_receive_digest(recipient, settings)
    ]
    if not names:
        return ""
    omitted = f" and {len(names) - _MAX_LISTED_COUNT} more" * (len(names) > _MAX_LISTED_COUNT)
    return (
        f"No digest reports the quarantined mail of {', '.join(names[:_MAX_LISTED_COUNT])}{omitted}, since digests go "
        "only to plain addresses within local_domains. Review it with `mailfilter quarantine list --recipient ADDRESS`."
    )
