"""Indexes the rules' address and network conditions. Pure, and never raises.

A lookup returns a bit mask of rules, in time that does not depend on the number of entries.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

from mailfilter.config.input_method import normalize_typed_address
from mailfilter.message.address import normalize_domain, strip_extension

if TYPE_CHECKING:
    from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

_MAX_PART_LENGTH = 255
# The specificity of a wildcard entry is its label count, which is far below this.
_MAX_SPECIFICITY = 1000


class AddressIndex:
    """Entries are `user@example.org`, `@example.org` or `@*.example.org`. `xn--` and Unicode domains are equal."""

    def __init__(self) -> None:
        self._masks_by_entry: dict[str, int] = {}

    def add(self, entries: Iterable[str], rule_bit: int) -> None:
        masks = self._masks_by_entry
        for entry in entries:
            if not (entry.isascii() and entry.islower()) or "xn--" in entry:
                entry = _list_matching_entries(entry)[-1]
            masks[entry] = masks[entry] | rule_bit if entry in masks else rule_bit

    def match(self, addresses: Iterable[str]) -> int:
        mask, masks = 0, self._masks_by_entry
        for address in addresses:
            for entry in _list_matching_entries(address):
                if entry in masks:
                    mask |= masks[entry]
        return mask

    def match_full_addresses(self, addresses: Iterable[str]) -> int:
        """Like `match`, but ignore the entries for domains."""
        mask = 0
        for entry in (entry for address in addresses for entry in _list_matching_entries(address)):
            mask |= 0 if entry.startswith("@") else self._masks_by_entry.get(entry, 0)
        return mask

    def get_specificity(self, addresses: Iterable[str], rule_bit: int) -> int:
        """Return the specificity of the narrowest entry of the rule `rule_bit` that matches `addresses`, or 0."""
        specificities = [0]
        for entries in map(_list_matching_entries, addresses):
            specificities += [
                index + 1 if entry.startswith("@*.") else _MAX_SPECIFICITY + index - len(entries)
                for index, entry in enumerate(entries)
                if self._masks_by_entry.get(entry, 0) & rule_bit
            ]
        return max(specificities)


class NetworkIndex:
    def __init__(self) -> None:
        # (address length, host bit count) -> network prefix -> mask
        self._masks_by_size: dict[tuple[int, int], dict[int, int]] = {}

    def add(self, networks: Iterable[IPv4Network | IPv6Network], rule_bit: int) -> None:
        for network in networks:
            host_bit_count = network.max_prefixlen - network.prefixlen
            masks = self._masks_by_size.setdefault((network.max_prefixlen, host_bit_count), {})
            prefix = int(network.network_address) >> host_bit_count
            masks[prefix] = masks.get(prefix, 0) | rule_bit

    def match(self, client: IPv4Address | IPv6Address | None) -> int:
        mask = 0
        for (address_length, host_bit_count), masks in self._masks_by_size.items():
            if client is not None and client.max_prefixlen == address_length:
                mask |= masks.get(int(client) >> host_bit_count, 0)
        return mask


def _list_matching_entries(address: str) -> tuple[str, ...]:
    """Return every entry that would match `address`, from the widest to the narrowest."""
    local_part, separator, domain = address.rpartition("@")
    if not separator:
        return ()
    local_part, domain_entries = _normalize_local_part(local_part), _list_domain_entries(domain[-_MAX_PART_LENGTH:])
    return *domain_entries, strip_extension(local_part) + domain_entries[-1], local_part + domain_entries[-1]


@lru_cache(maxsize=1024)
def _list_domain_entries(domain: str) -> tuple[str, ...]:
    labels = normalize_domain(normalize_typed_address(domain)).split(".")
    return *[f"@*.{'.'.join(labels[-count:])}" for count in range(1, len(labels))], f"@{'.'.join(labels)}"


def _normalize_local_part(local_part: str) -> str:
    return normalize_typed_address(local_part[:_MAX_PART_LENGTH]).lower()
