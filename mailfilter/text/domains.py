"""Finds the registrable domain of a host name, using the Public Suffix List. Never raises.

The list comes with the `publicsuffixlist` package and is read on first use. Nothing is looked up on the network.
"""

from functools import lru_cache

from mailfilter.message.address import MAX_HOST_LENGTH, decode_idna
from mailfilter.message.public_suffixes import load_suffix_lists


def get_registrable_domain(host: str) -> str:
    """Return the public suffix of `host` plus one label: `example.com.cn` for `mail.example.com.cn`.

    Return "" if `host` is a public suffix, an IP address or not a valid host name.
    """
    return _parse_registration(host)[0] if len(host) <= MAX_HOST_LENGTH else ""


def is_within_domains(host: str, parents: tuple[str, ...]) -> bool:
    """Return whether `host` is one of the lower-case `parents`, or a subdomain of one, in Unicode or `xn--` form.

    `host` is not NFKC-normalized, so that a look-alike in styled letters does not match.
    """
    return f".{decode_idna(host.lower())}".endswith(_build_suffixes(parents))


@lru_cache(maxsize=64)
def _build_suffixes(domains: tuple[str, ...]) -> tuple[str, ...]:
    return tuple("." + decode_idna(domain) for domain in domains)


def has_private_suffix(host: str) -> bool:
    """Return whether `host` is under a hosting service's suffix, as `anyone.github.io` is, and not a registry's."""
    return len(host) <= MAX_HOST_LENGTH and _parse_registration(host)[1]


@lru_cache(maxsize=8192)
def _parse_registration(host: str) -> tuple[str, bool]:
    labels = host.lower().removesuffix(".").split(".")
    icann_count, private_count = _count_suffix_labels(labels)
    suffix_count = max(icann_count, private_count)
    if len(labels) <= suffix_count or "" in labels or labels[-1].isdigit() or ":" in host or "[" in host:
        return "", False
    return ".".join(labels[-suffix_count - 1 :]), private_count > icann_count


def _count_suffix_labels(labels: list[str]) -> tuple[int, int]:
    """Return the number of suffix labels by the list's ICANN section and by its private section."""
    name = decode_idna(".".join(labels))
    icann_list, private_list = load_suffix_lists()
    icann_suffix, private_suffix = icann_list.publicsuffix(name) or "", private_list.publicsuffix(name)
    return icann_suffix.count(".") + 1, private_suffix.count(".") + 1 if private_suffix else 0
