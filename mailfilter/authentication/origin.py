"""Determines the SMTP client and sender that SPF and the IP blocklists check. Pure, and never raises.

Checking a relay instead of the real client would fail honest mail, so any doubt makes the client unknown.
"""

from ipaddress import IPv4Address, IPv6Address, ip_network
from typing import NamedTuple

from mailfilter.config.settings import Settings
from mailfilter.message.address import MAX_HOST_LENGTH, split_address, strip_source_route
from mailfilter.message.envelope import Envelope, parse_client_address
from mailfilter.message.headers import trace
from mailfilter.text.domains import get_registrable_domain

# `is_global` would also exclude the documentation ranges, which admins use to try a configuration.
_PRIVATE_NETWORKS = tuple(
    map(
        ip_network,
        "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.168.0.0/16 "
        "::/127 fc00::/7 fe80::/10".split(),
    )
)
_MAX_LOCAL_PART_LENGTH = 256


class Origin(NamedTuple):
    """`client` is None unless it is a known, external address. `sender` is SPF's identity, or "" if it is unknown."""

    client: IPv4Address | IPv6Address | None = None
    sender: str = ""
    helo: str = ""


def find_origin(raw: bytes, envelope: Envelope, settings: Settings) -> Origin:
    value = trace.get_server_received_value(raw) if envelope.has_received_field else None
    received = trace.parse_received_field(value or b"")
    if envelope.authenticated or envelope.submitted or received.authenticated:
        return Origin()
    names = trace.parse_received_names(value or b"")
    client = envelope.client
    if client is None:
        is_internal_hop = get_registrable_domain(names.client) == get_registrable_domain(names.server) != ""
        client = received.client if "SMTP" in received.protocol and not is_internal_hop else ""
    address = parse_client_address(client)
    own_networks = (*_PRIVATE_NETWORKS, *settings.networks, *settings.allow_networks)
    if address is None or any(address in network for network in own_networks):
        return Origin()
    helo = (envelope.helo or names.helo)[:MAX_HOST_LENGTH]
    local_part, domain = split_address(strip_source_route(envelope.sender).decode(errors="replace"))
    if domain:
        return Origin(address, f"{local_part[:_MAX_LOCAL_PART_LENGTH]}@{domain[-MAX_HOST_LENGTH:]}", helo)
    # An envelope that was parsed from the header also has an empty sender if the server did not record it.
    is_sender_known = envelope.can_divert or any(name == b"return-path" for name, _ in trace.get_top_fields(raw))
    return Origin(address, f"postmaster@{helo}" if helo and is_sender_known else "", helo)
