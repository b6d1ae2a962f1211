"""Detects host names that imitate one of `local_domains`. Never raises."""

import re
import unicodedata
from enum import Enum, auto

from mailfilter.message.address import decode_idna
from mailfilter.text.domains import get_registrable_domain, has_private_suffix, is_within_domains
from mailfilter.text.folding import fold_text

# Shorter names match by chance, as substrings or within one edit.
MIN_SIMILAR_NAME_LENGTH, MIN_TYPO_NAME_LENGTH = 4, 6
# Words that make a look-alike domain appear to be a department, as in example-hr.com.
DEPARTMENT_WORDS = frozenset(
    "account admin auth email finance help helpdesk hr it login mail notice oa office pay payroll portal secure "
    "security service sso support verify webmail".split()
)
# Country-code top-level domains that are open to registrants anywhere.
OPEN_COUNTRY_TLDS = frozenset("cc cf cm co ga gq ml om pw tk ws".split())
_CONFUSABLES_TABLE = str.maketrans("01i5", "olls", "-")


class DomainSimilarity(Enum):
    NONE = auto()
    LOCAL = auto()
    # Contains a local domain's name, as an affiliate's domain may.
    SIMILAR = auto()
    # Designed to be misread as a local domain.
    LOOKALIKE = auto()


def classify_similarity(host: str, local_domains: tuple[str, ...]) -> DomainSimilarity:
    domain = get_registrable_domain(host)
    if not local_domains or not domain:
        return DomainSimilarity.LOCAL if host in local_domains else DomainSimilarity.NONE
    host, domain = decode_idna(host), decode_idna(domain)
    if is_within_domains(host, local_domains):
        return DomainSimilarity.LOCAL
    # A local subdomain's parent domain and siblings are neither local nor imitations.
    registered = {get_registrable_domain(decode_idna(local)) for local in local_domains} - {""}
    if domain in registered:
        return DomainSimilarity.NONE
    similarities = [_compare_domains(host, domain, local_domain) for local_domain in registered]
    return max(similarities, key=lambda kind: kind.value, default=DomainSimilarity.NONE)


def has_mixed_alphabets(host: str) -> bool:
    """Return whether a label of `host` mixes Latin letters with Greek or Cyrillic ones."""
    host = decode_idna(host)
    return not host.isascii() and any(
        re.search("[a-z]", label) and re.search("[\u0370-\u052f]", label) for label in host.split(".")
    )


def _compare_domains(host: str, domain: str, local_domain: str) -> DomainSimilarity:
    name, local_name = domain.partition(".")[0], local_domain.partition(".")[0]
    if name == local_name and is_plausible_branch_domain(domain):
        return DomainSimilarity.NONE
    if name != local_name and compute_skeleton(name) == compute_skeleton(local_name):
        # A site's own page at a hosting service often omits the hyphen from its name.
        is_own_page = has_private_suffix(domain) and name.replace("-", "") == local_name.replace("-", "")
        return DomainSimilarity.SIMILAR if is_own_page else DomainSimilarity.LOOKALIKE
    # As in exam.ple.com.
    if host.replace(".", "") == local_domain.replace(".", ""):
        return DomainSimilarity.LOOKALIKE
    # As in example.com.login.test, or example-com.test.
    if name != local_name and (f".{local_domain}." in f".{host}" or name == local_domain.replace(".", "-")):
        return DomainSimilarity.LOOKALIKE
    if (
        name.replace(local_name, "", 1).strip("-") in DEPARTMENT_WORDS
        and (len(local_name) >= MIN_SIMILAR_NAME_LENGTH or "-" in name)
        and local_name in name
    ):
        return DomainSimilarity.LOOKALIKE
    if len(local_name) < MIN_SIMILAR_NAME_LENGTH:
        return DomainSimilarity.NONE
    if _is_within_one_edit(domain, local_domain):
        return DomainSimilarity.LOOKALIKE if len(local_name) >= MIN_TYPO_NAME_LENGTH else DomainSimilarity.SIMILAR
    is_inside = f"-{local_name}-" in f"-{name}-" or (len(local_name) >= MIN_TYPO_NAME_LENGTH and local_name in name)
    return DomainSimilarity.SIMILAR if is_inside else DomainSimilarity.NONE


def is_plausible_branch_domain(domain: str) -> bool:
    """Return whether `domain` could be a regional site of the same name, as example.com.cn or example.de."""
    tld = domain.rpartition(".")[2]
    return (tld == "com" or (len(tld) == 2 and tld not in OPEN_COUNTRY_TLDS)) and not has_private_suffix(domain)


def compute_skeleton(name: str) -> str:
    """Return a form of `name` that is equal for visually confusable names."""
    if not name.isascii():
        # The Latin prefix makes `fold_text` map Greek and Cyrillic homoglyphs to Latin.
        name = unicodedata.normalize("NFD", fold_text("a" * 3 * len(name) + name)[3 * len(name) :])
        name = "".join(letter for letter in name if not unicodedata.combining(letter))
    return name.translate(_CONFUSABLES_TABLE).replace("rn", "m").replace("vv", "w")


def _is_within_one_edit(first: str, second: str) -> bool:
    """Return whether the strings differ by at most one insertion, deletion, substitution or transposition."""
    prefix_length = next(
        (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]),
        min(len(first), len(second)),
    )
    first, second = first[prefix_length:], second[prefix_length:]
    swapped = first[:2] == second[1::-1] and first[2:] == second[2:]
    return swapped or first[1:] in (second, second[1:]) or first == second[1:]
