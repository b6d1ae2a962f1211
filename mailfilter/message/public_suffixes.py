"""Loads the Public Suffix List from the `publicsuffixlist` package on first use. Never raises."""

from functools import cache
from typing import TYPE_CHECKING

from mailfilter.message.address import decode_idna

if TYPE_CHECKING:
    from publicsuffixlist import PublicSuffixList


def has_listed_suffix(host: str) -> bool:
    """Return whether `host` ends in a suffix of the list's ICANN section, such as `de` but not `abcd`."""
    icann_list, _ = load_suffix_lists()
    return icann_list.publicsuffix(decode_idna(host.lower()), accept_unknown=False) is not None


@cache
def load_suffix_lists() -> tuple[PublicSuffixList, PublicSuffixList]:
    from publicsuffixlist import PSLFILE, PublicSuffixList

    with open(PSLFILE, encoding="utf-8") as file:
        icann_rules, _, private_rules = file.read().partition("// ===BEGIN PRIVATE DOMAINS===")
    # Encoding every rule as Punycode would triple the load time, so names are decoded before the lookup instead.
    return (
        PublicSuffixList(icann_rules, accept_encoded_idn=False),
        PublicSuffixList(private_rules, accept_encoded_idn=False, accept_unknown=False),
    )
