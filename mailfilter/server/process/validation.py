"""Rejects combinations of settings that are valid individually but unsafe for the daemon. Raises ConfigError."""

import grp
import os
import socket
from ipaddress import ip_address
from typing import Any

from mailfilter.config.settings import Settings
from mailfilter.config.sockets import get_private_socket_path
from mailfilter.config.values import Address
from mailfilter.errors import ConfigError
from mailfilter.policy.rule_checks import check_rules
from mailfilter.server.memory import MESSAGE_COPY_COUNT

DEFAULT_SMTP_ADDRESS = Address("127.0.0.1", 10025)
_MAIL_LISTENER_ROLES = ("smtp", "lmtp", "milter", "spamd", "score_socket", "teach_socket")


def get_listen_addresses(settings: Settings) -> dict[str, Address]:
    """Return the address of each listener, by role."""
    addresses = {role: value for role in _MAIL_LISTENER_ROLES if (value := getattr(settings, role))}
    addresses = addresses or {"smtp": DEFAULT_SMTP_ADDRESS}
    addresses["private"] = get_private_socket_path(settings.home)
    addresses |= {role: value for role in ("metrics", "web") if (value := getattr(settings, role))}
    return {
        role: value if isinstance(value, Address) else Address(path=str(value)) for role, value in addresses.items()
    }


def validate_daemon_settings(settings: Settings) -> list[str]:
    """Raise ConfigError if `settings` are unsafe. Return warnings about settings that are safe but have no effect."""
    addresses = get_listen_addresses(settings)
    is_proxy = "smtp" in addresses or "lmtp" in addresses
    diverting_actions = settings.get_diverting_actions()
    for key, action in diverting_actions.items():
        if action == "reject" and is_proxy and not settings.before_queue:
            raise ConfigError(
                f"{key} = reject after the queue would bounce spam to forged senders; "
                "set before_queue = true if the proxy runs before the queue, or use the milter"
            )
        if action == "redirect" and not settings.redirect_to:
            raise ConfigError(f"{key} = redirect needs an address in redirect_to")
    for prefix in ("score", "teach"):
        if bool(getattr(settings, f"{prefix}_socket")) != bool(group := getattr(settings, f"{prefix}_group")):
            raise ConfigError(f"{prefix}_socket and {prefix}_group depend on each other: set both or neither")
        if group:
            resolve_group_id(group, f"{prefix}_group")
    for role, address in addresses.items():
        if conflicting_role := next(
            (other_role for other_role in addresses if other_role != role and addresses[other_role] == address), None
        ):
            raise ConfigError(f"{role} and {conflicting_role} are both {address}; each needs a distinct address")
        hosts = (
            [] if address.path else [ip_address(socket_address[0]) for _, socket_address in resolve_address(address)]
        )
        if not settings.networks and not all(host.is_loopback for host in hosts):
            raise ConfigError(
                f"{role} = {address} is not a loopback address; list the allowed clients, as in --networks 192.0.2.0/24"
            )
        if is_proxy and _is_same_endpoint(settings.relay, address):
            raise ConfigError(f"relay = {settings.relay} is the daemon's own {role} address, so mail would loop")
    warnings = check_rules(settings)
    if settings.allow_senders and not (settings.allow_networks or settings.authserv_id or settings.dns_resolver):
        warnings.append("allow_senders has no effect without allow_networks or authserv_id, or dns_resolver")
    if not settings.dns_resolver and (settings.ip_blocklists or settings.domain_blocklists):
        warnings.append("ip_blocklists and domain_blocklists have no effect without dns_resolver")
    if settings.memory_limit < MESSAGE_COPY_COUNT * settings.max_size:
        warnings.append(
            f"memory_limit is less than {MESSAGE_COPY_COUNT} times max_size, so one large message may exceed it"
        )
    trusts_results = settings.trust_results or settings.milter_trusts_results
    if "milter" in addresses and settings.authserv_id and not trusts_results:
        warnings.append(
            "authserv_id authenticates no sender in the milter, which cannot distinguish the verifier's results from "
            "forged ones; set trust_results = true once forged results are removed, as in deploy/postfix/listener.sh"
        )
    if trusts_results and not settings.authserv_id:
        warnings.append("trust_results and milter_trusts_results have no effect without authserv_id")
    action_key = next(iter(diverting_actions), "")
    if action_key and settings.shadow:
        warnings.append(f"{action_key} has no effect while shadow is on")
    elif action_key and not (is_proxy or "milter" in addresses):
        warnings.append(f"{action_key} has no effect on spamd or `filter`, whose callers deliver the mail")
    return warnings


def resolve_group_id(group: str, key: str) -> int:
    try:
        return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise ConfigError(f"{key}: there is no Unix group {group!r}") from None


def resolve_address(address: Address) -> list[tuple[socket.AddressFamily, Any]]:
    try:
        address_infos = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        raise ConfigError(f"{address}: cannot resolve the host name") from None
    return list(dict.fromkeys((family, socket_address) for family, _, _, _, socket_address in address_infos))


def _is_same_endpoint(relay: Address, listen_address: Address) -> bool:
    if relay.path or listen_address.path:
        return bool(relay.path and listen_address.path) and os.path.realpath(relay.path) == os.path.realpath(
            listen_address.path
        )
    if relay.port != listen_address.port:
        return False
    try:
        targets = resolve_address(relay)
    except ConfigError:
        return False  # the name may resolve later, and SmtpClient also detects a loop from the greeting
    hosts = {ip_address(socket_address[0]) for _, socket_address in resolve_address(listen_address)}
    is_wildcard = any(host.is_unspecified for host in hosts)
    for family, socket_address in targets:
        target = ip_address(socket_address[0])
        if target in hosts or target.is_unspecified or (is_wildcard and _is_local_address(family, socket_address[0])):
            return True
    return False


def _is_local_address(family: socket.AddressFamily, host: str) -> bool:
    try:
        with socket.socket(family) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True
