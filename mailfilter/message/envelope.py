"""The SMTP envelope and connection metadata of a message. Never raises."""

from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from mailfilter.message.headers import trace

if TYPE_CHECKING:
    from ipaddress import IPv4Address, IPv6Address

    from mailfilter.message.parsing import MessageParser

_RECIPIENT_FIELDS = (b"delivered-to", b"x-original-to", b"envelope-to", b"x-envelope-to")
_SENDER_FIELDS = (b"return-path", b"x-envelope-from")


class Verification(NamedTuple):
    """What mailfilter's own DNS queries found. `passed` and `failed` concern the From domain.

    `failed_via_list` replaces `failed` for a DMARC failure of a message that claims to come from a mailing list.
    `summary` names each method's result, for the log and `explain`.
    """

    passed: bool = False
    failed: bool = False
    failed_via_list: bool = False
    envelope_sender_passed: bool = False
    ip_listed: bool = False
    domain_listed: bool = False
    summary: str = ""


class Envelope(NamedTuple):
    """What a listener knows besides the message. Addresses have no angle brackets, and the null sender is empty.

    `client` is the SMTP client's address as the mail server reports it, and `peer` the address that connected to us.
    `has_received_field` is false for a milter, which is not sent the mail server's own Received field.
    `can_divert` is false where the caller delivers the mail regardless of the verdict, as with `filter` and spamd.
    `submitted` is true where the mail server reports that the message came from its `sendmail` command.
    `original_recipients` are other addresses that the mail server gives for the recipients, such as those from before
    alias expansion (ORCPT, RFC 3461). `delivered` is true for a copy from a mailbox, given as a training example.
    `helo` is the client's HELO name. `is_from_hosted_account` means that the Received fields are a provider's, so they
    do not identify the client. `verification` is None unless the message was verified.
    `login` is the SASL user name, where the mail server reports it apart from its Received field.
    `parser` is the one that verification used, so that classification need not parse the message again.
    """

    sender: bytes = b""
    recipients: tuple[bytes, ...] = ()
    client: str | None = None
    peer: str = ""
    authenticated: bool = False
    has_received_field: bool = True
    queue_id: str = ""
    can_divert: bool = True
    submitted: bool = False
    original_recipients: tuple[bytes, ...] = ()
    delivered: bool = False
    helo: str = ""
    is_from_hosted_account: bool = False
    verification: Verification | None = None
    login: str = ""
    parser: MessageParser | None = None


@lru_cache(maxsize=256)
def parse_client_address(client: str | None) -> IPv4Address | IPv6Address | None:
    from ipaddress import ip_address

    try:
        return ip_address((client or "").lower().removeprefix("ipv6:").removeprefix("::ffff:"))
    except ValueError:
        return None


def parse_recorded_envelope(raw: bytes, recipient: str = "") -> Envelope:
    """Parse the envelope that the mail server recorded above its Received field.

    A non-empty `recipient` replaces the recorded recipients, which become `original_recipients`.
    """
    top_fields = trace.get_top_fields(raw)

    def get_addresses(field_names: tuple[bytes, ...]) -> list[bytes]:
        return [
            address.encode()
            for name, value in top_fields
            if name in field_names
            for address in trace.parse_addresses(value)
        ]

    # Postfix records one recipient twice, before and after alias expansion, so only the first address is used.
    recorded_recipients = tuple(get_addresses((b"x-envelope-to",)) or get_addresses(_RECIPIENT_FIELDS)[:1])
    envelope = Envelope(next(iter(get_addresses(_SENDER_FIELDS)), b""), recorded_recipients, can_divert=False)
    if recipient:
        return envelope._replace(
            recipients=(recipient.encode(errors="replace"),), original_recipients=recorded_recipients
        )
    return envelope
