"""Identifies the SMTP client that sent a message to the site's mail server. Pure, and never raises."""

from typing import TYPE_CHECKING

from mailfilter.config.settings import Settings
from mailfilter.message.envelope import Envelope, parse_client_address
from mailfilter.message.headers import trace

if TYPE_CHECKING:
    from ipaddress import IPv4Address, IPv6Address


def find_client_address(raw: bytes, envelope: Envelope) -> IPv4Address | IPv6Address | None:
    """Return the address that the mail server reported, else the one in its Received field, else the peer's."""
    client = envelope.client
    if client is None and envelope.has_received_field:
        received = trace.get_server_received_value(raw)
        client = envelope.peer if received is None else trace.parse_received_field(received).client
    return parse_client_address(client)


def is_from_allowed_network(raw: bytes, envelope: Envelope, settings: Settings) -> bool:
    client = find_client_address(raw, envelope) if settings.allow_networks else None
    return client is not None and any(client in network for network in settings.allow_networks)
