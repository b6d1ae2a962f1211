"""Counts the fitted ham and spam of each authenticated sender domain, and revises the reputation signals by them.

The counts are a hash table with linear probing inside the model's table, so they follow the ledger exactly as the
word counts do, and scoring makes no query. A domain that finds no free slot has no history. Never raises.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple

from xxhash import xxh3_64_intdigest

from mailfilter.classifier.signals import services
from mailfilter.classifier.signals.reputation import has_new_tld
from mailfilter.classifier.signals.scams import SCAM_SIGNALS
from mailfilter.classifier.signals.sender import MAX_SENDER_FIELD_LENGTH, parse_sender
from mailfilter.classifier.signals.table import format_signals
from mailfilter.message.excerpt import Excerpt

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

SLOT_COUNT = 1 << 17
# A slot holds the upper 32 bits of the key, the ham count and the spam count.
SLOT_SIZE = 3
_MAX_PROBE_COUNT = 32
# One example may be mislabeled, so a domain's standing needs two.
_MIN_EXAMPLE_COUNT = 2
_MIN_HAM_PER_SPAM = 4
_UNKNOWN_SENDER_SIGNALS = frozenset({"sender_unknown", "sender_new_tld", "sender_tenant"}) | SCAM_SIGNALS
_UNKNOWN_LINK_SIGNALS = frozenset({"links_unknown", "link_new_tld"})


class HistoryKeys(NamedTuple):
    """`sender` is 0 for a domain that is unauthenticated or shared. `links` are those of the unknown link domains."""

    sender: int = 0
    links: tuple[int, ...] = ()


class SenderHistory:
    """`slots` has shape (SLOT_COUNT, SLOT_SIZE)."""

    def __init__(self, slots: NDArray[np.uint32]) -> None:
        self._slots = slots

    def get_counts(self, key: int) -> tuple[int, int]:
        """Return the ham count and the spam count."""
        slots = self._get_probed_slots(key)
        if key >> 32 not in (fingerprints := slots[:, 0].tolist()):
            return 0, 0
        _, ham_count, spam_count = slots[fingerprints.index(key >> 32)].tolist()
        return ham_count, spam_count

    def update_count(self, key: int, is_spam: bool, delta: int) -> None:
        slots = self._get_probed_slots(key)
        fingerprints = slots[:, 0].tolist()
        for fingerprint in (key >> 32, 0):
            if fingerprint in fingerprints:
                slot = slots[fingerprints.index(fingerprint)]
                slot[1 + is_spam] = max(int(slot[1 + is_spam]) + delta, 0)
                slot[0] = key >> 32 if slot[1:].any() else 0
                return

    def revise_signals(self, signals: str, keys: HistoryKeys, counted_label: bool | None = None) -> str:
        """Return the space-separated `signals` as revised by the history of their message's sender and links.

        For an example that is in the counts, `counted_label` is True for spam, and its own count is left out.
        """
        if not any(keys):
            return signals
        names, standing = set(signals.split()), self._get_standing(keys.sender, counted_label)
        if standing == "established":
            names = names - _UNKNOWN_SENDER_SIGNALS | {"sender_established"}
            if "links_confirmed" in names:
                names = names - _UNKNOWN_LINK_SIGNALS | {"links_established"}
            if "link_tracked" in names:
                names.discard("link_misleads")
        elif standing == "spam":
            names = names - {"sender_established", "links_established"} | {"sender_spam_history"}
        link_standings = (self._get_standing(key, counted_label if key == keys.sender else None) for key in keys.links)
        if keys.links and all(link_standing == "established" for link_standing in link_standings):
            names -= _UNKNOWN_LINK_SIGNALS
        return format_signals(names)

    def _get_standing(self, key: int, counted_label: bool | None) -> Literal["established", "spam", "unknown"]:
        ham_count, spam_count = self.get_counts(key) if key else (0, 0)
        ham_count, spam_count = ham_count - (counted_label is False), spam_count - (counted_label is True)
        if ham_count >= max(_MIN_EXAMPLE_COUNT, _MIN_HAM_PER_SPAM * spam_count):
            return "established"
        return "spam" if spam_count >= max(_MIN_EXAMPLE_COUNT, ham_count + 1) else "unknown"

    def _get_probed_slots(self, key: int) -> NDArray[np.uint32]:
        start = key % (SLOT_COUNT - _MAX_PROBE_COUNT)
        return self._slots[start : start + _MAX_PROBE_COUNT]


def compute_history_keys(excerpt: Excerpt) -> HistoryKeys:
    names = excerpt.signals.split()
    sender_key = _hash_sender(excerpt.sender[-MAX_SENDER_FIELD_LENGTH:]) if "auth_passed" in names else 0
    if _UNKNOWN_LINK_SIGNALS.isdisjoint(names):
        return HistoryKeys(sender_key)
    # Without `links_unknown` some links are popular, and only the domains with a new ending caused a signal.
    domains = [domain for domain in excerpt.link_domains.split() if "links_unknown" in names or has_new_tld(domain)]
    return HistoryKeys(sender_key, tuple(map(_hash_domain, domains)))


@lru_cache(maxsize=4096)
def _hash_sender(field: str) -> int:
    sender = parse_sender(field, ())
    is_shared = services.is_shared_sender_domain(sender.domain)
    if sender.is_free_mail or not sender.domain or (is_shared and sender.host == sender.domain):
        return 0
    # Each tenant of a shared domain has its own history.
    return _hash_domain(sender.host if is_shared else sender.domain)


def _hash_domain(domain: str) -> int:
    return xxh3_64_intdigest(domain.encode(errors="replace")) | 1 << 63  # the top bit keeps the fingerprint nonzero
