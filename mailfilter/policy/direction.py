"""Distinguishes outgoing from incoming mail. Pure, and never raises.

Outgoing mail is mostly unfiltered, so only information from the mail server can mark a message as outgoing,
never the sender's address. Any header field, trusted or not, can mark it as incoming.
"""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Literal

from mailfilter.config.input_method import normalize_typed_address
from mailfilter.config.settings import Settings
from mailfilter.message.address import decode_envelope_address, get_domain
from mailfilter.message.envelope import Envelope
from mailfilter.message.headers import trace
from mailfilter.policy.client import find_client_address, is_from_allowed_network
from mailfilter.text.domains import is_within_domains

Direction = Literal["incoming", "outgoing", "authenticated"]

_SIMPLE_ADDRESS_PATTERN = re.compile(r"[^@<>():;,%!\\]+@([\w-]+(?:\.[\w-]+)+)")


def detect_direction(raw: bytes, envelope: Envelope, settings: Settings) -> Direction:
    """Return the direction of `raw`. `authenticated` is outgoing mail whose sender logged in."""
    # `filter` and spamd run at delivery, where the top Received field may belong to a mail provider whose other
    # customers also log in.
    if not envelope.can_divert:
        return "incoming"
    hops = trace.iter_received_fields(raw)
    local_hop = (next(hops, None) if envelope.has_received_field else None) or trace.ReceivedField("", "")
    authenticated = envelope.authenticated or local_hop.authenticated
    submitted = envelope.submitted or (
        local_hop.protocol == "LOCAL" and envelope.client in (None, "", "127.0.0.1", "::1")
    )
    is_relayed = _has_only_external_recipients(envelope, settings) and not _is_from_internet(raw, envelope, settings)
    if not (authenticated or submitted or is_relayed):
        return "incoming"
    earlier_hops = list(islice((hop for hop in hops if hop.protocol != "LOCAL"), 1))
    if any(hop.protocol.startswith(("POP", "APOP", "IMAP")) for hop in (local_hop, *earlier_hops)):
        return "incoming"  # retrieved by fetchmail or getmail
    if submitted and earlier_hops:
        return "incoming"  # resubmitted by an alias, a .forward file or a Sieve rule
    return "authenticated" if authenticated else "outgoing"


def get_relay_warning(raw: bytes, envelope: Envelope, settings: Settings) -> str:
    """Return a warning if the incoming message `raw` suggests that a setting is incomplete, or else ""."""
    if (
        envelope.can_divert
        and _has_only_external_recipients(envelope, settings)
        and _is_from_internet(raw, envelope, settings)
    ):
        return (
            "filtered as incoming: add its domain to local_domains or, if it is outgoing, its client to allow_networks"
        )
    return ""


def is_local_address(address: str, settings: Settings) -> bool:
    """Return whether the mail server might deliver the lowercase `address` locally.

    Subdomains match, as in Postfix's relay_domains. So does anything that is not a simple `user@some.domain`: a bare
    name, `localhost`, an IP address, or a form such as `user@example.org(comment)`, which Postfix accepts.
    """
    match = _SIMPLE_ADDRESS_PATTERN.fullmatch(address)
    return not match or _is_local_domain(match[1], settings)


def are_all_local(recipients: Sequence[bytes], settings: Settings) -> bool:
    """Return whether a copy for `recipients` stays at the site. Unlike in `is_local_address`, doubt means no."""
    domains = (get_domain(decode_envelope_address(recipient)).removesuffix(".") for recipient in recipients)
    return bool(recipients) and all(not domain or _is_local_domain(domain, settings) for domain in domains)


def _is_local_domain(domain: str, settings: Settings) -> bool:
    parents = (*settings.local_domains, "localhost", "localhost.localdomain")
    return is_within_domains(normalize_typed_address(domain), parents)


def _is_from_internet(raw: bytes, envelope: Envelope, settings: Settings) -> bool:
    client = find_client_address(raw, envelope)
    return client is not None and client.is_global and not is_from_allowed_network(raw, envelope, settings)


def _has_only_external_recipients(envelope: Envelope, settings: Settings) -> bool:
    if not settings.local_domains or not envelope.recipients:
        return False
    return not any(
        is_local_address(decode_envelope_address(recipient), settings)
        for recipient in envelope.recipients + envelope.original_recipients
    )
