"""Looks up addresses and domains in DNS blocklists (RFC 5782). Never raises: a failed query is no listing."""

import re
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple

from mailfilter.authentication.resolver import DnsError, QuerySession, run_coroutines
from mailfilter.config.settings import Settings

MAX_DOMAIN_COUNT = 16
# The result of a zone's test is reused for at least this long, whatever its TTL.
_ZONE_TEST_TTL_SECONDS = 60
# Spamhaus reports errors in 127.255.255.0/24 and as 127.0.1.255. URIBL and SURBL use 127.0.0.1 and 127.0.0.255.
_ERROR_ANSWER_PATTERN = re.compile(r"127\.(?:255\.255\.\d+|0\.0\.1|0\.[01]\.255)")
_ACCESS_KEY_PATTERN = re.compile(r".{9,}|.*[\d_].*")


class Blocklist(NamedTuple):
    """A zone from the setting `setting_name`, and the test entries that it must and must not list (RFC 5782, 5)."""

    zone: str
    setting_name: str
    listed_test_entry: str
    unlisted_test_entry: str

    @property
    def display_name(self) -> str:
        return redact_zone(self.zone)


def redact_zone(zone: str) -> str:
    """Return `zone` with `***` for each label that could be an access key."""
    labels = zone.split(".")
    return ".".join(["***" if _ACCESS_KEY_PATTERN.fullmatch(label) else label for label in labels[:-2]] + labels[-2:])


def get_ip_blocklists(settings: Settings) -> list[Blocklist]:
    return [Blocklist(zone, "ip_blocklists", "2.0.0.127", "1.0.0.127") for zone in settings.ip_blocklists]


def get_domain_blocklists(settings: Settings) -> list[Blocklist]:
    return [Blocklist(zone, "domain_blocklists", "test", "invalid") for zone in settings.domain_blocklists]


def format_address_entry(address: IPv4Address | IPv6Address) -> str:
    return address.reverse_pointer.rsplit(".", 2)[0]


def is_error_answer(answer: str) -> bool:
    return bool(_ERROR_ANSWER_PATTERN.fullmatch(answer))


async def find_listings(session: QuerySession, blocklists: Iterable[Blocklist], entries: Sequence[str]) -> list[str]:
    """Return the display names of the `blocklists` that list any of `entries`."""

    async def is_entry_listed(entry: str, zone: str) -> bool:
        try:
            answers = await session.query(f"{entry}.{zone}", "A")
        except DnsError:
            return False
        return any(answer.startswith("127.") and not is_error_answer(answer) for answer in answers)

    async def search_blocklist(blocklist: Blocklist) -> str:
        try:
            if await session.query(f"{blocklist.unlisted_test_entry}.{blocklist.zone}", "A", _ZONE_TEST_TTL_SECONDS):
                return ""  # it lists everything, or refuses this resolver
        except DnsError:
            return ""
        results = await run_coroutines(*(is_entry_listed(entry, blocklist.zone) for entry in entries))
        return blocklist.display_name if any(results) else ""

    return list(filter(None, await run_coroutines(*map(search_blocklist, blocklists)))) if entries else []
