"""Parses a From or Reply-To field, and compares its display name with its address. Never raises."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

from mailfilter.classifier.signals.lookalikes import DomainSimilarity, classify_similarity
from mailfilter.classifier.signals.services import FREE_MAIL_DOMAINS
from mailfilter.text.domains import get_registrable_domain

MAX_SENDER_FIELD_LENGTH = 500

_ANGLE_ADDRESS_PATTERN = re.compile(r"<([^<>]*)>")
_COMMENT_PATTERN = re.compile(r"\([^()]*\)")
# In a display name, Chinese text may follow a domain without a space.
_DOMAIN_IN_NAME_PATTERN = re.compile(r"(@?)([a-z0-9-]++(?:\.[a-z0-9-]++)+)")
_HOST_PATTERN = re.compile(r"[\w-]++(?:\.[\w-]++)+")
_VIA_PATTERN = re.compile(r"[ (]via |[(（]通过")
_WORD_PATTERN = re.compile("[a-z]{3,}")
# Words that any sender may put in both its name and its address.
_GENERIC_WORDS = frozenset(
    "the and for via com net org www info mail email news team support service admin reply".split()
)
# One QQ mailbox has an address at each of these, and often the other as its name.
_QQ_MAIL_DOMAINS = ("qq.com", "foxmail.com")
_MAIL_SERVER_LOCAL_PARTS = ("mailer-daemon", "postmaster")
_SYSTEM_SENDER_PATTERN = re.compile(r"<>|daemon|postmaster|root", re.I)
# Matches a name with a serial number, a host of alternating letters and digits, or seven consonants in a row.
_RANDOM_ADDRESS_PATTERN = re.compile(r"[a-z][._-]?\d{5,6}@|@.*[a-z]\d+[a-z]+\d+[a-z]|[b-df-hj-np-tv-xz]{7}")
# Matches numbers longer than a phone or QQ number, runs of symbols, and stray separators.
_NAME_DECORATION_PATTERN = re.compile(r"\d{12}|[#*~_=!]{2}|^[#*~_,]|[,~_#*]$|\s,")


class Sender(NamedTuple):
    """`domain` is the registrable domain of the address, or "" if it has none."""

    local_part: str = ""
    host: str = ""
    domain: str = ""
    similarity: DomainSimilarity = DomainSimilarity.NONE
    is_free_mail: bool = False
    address_is_invalid: bool = False
    address_is_random: bool = False
    # Whether the address is one from which mail servers send their own reports.
    is_mail_server: bool = False
    # Whether a word of the name is in the address. None if the name has no word in Latin letters to compare.
    name_matches_address: bool | None = None
    name_has_other_address: bool = False
    name_has_local_domain: bool = False
    name_is_decorated: bool = False
    # The display name in lower case, or "" if it openly names someone on whose behalf the message is sent.
    own_name: str = ""


@lru_cache(maxsize=4096)
def parse_sender(field: str, local_domains: tuple[str, ...]) -> Sender:
    name, local_part, host = split_mailbox(field.lower())
    domain = get_registrable_domain(host)
    similarity = classify_similarity(host, local_domains)
    # Other hosts under these domains, such as notice.aliyun.com, may send the provider's own mail.
    is_free_mail = host.removeprefix("vip.") in FREE_MAIL_DOMAINS
    # Bounces and local system mail often have no domain.
    is_invalid = bool(field) and not domain and not _SYSTEM_SENDER_PATTERN.search(field)
    # Free mailboxes are often numbers, or names with a number, since the plain names are taken.
    is_random = not is_free_mail and bool(_RANDOM_ADDRESS_PATTERN.search(f"{local_part}@{host}"))
    is_mail_server = (local_part or field.lower()).strip(' "<>') in _MAIL_SERVER_LOCAL_PARTS
    address = local_part, host, domain, similarity, is_free_mail, is_invalid, is_random, is_mail_server
    if not name:
        return Sender(*address)
    # Lists and sharing services name the original author: "ann@example.com via Drive".
    is_on_behalf = bool(_VIA_PATTERN.search(name)) and not is_free_mail
    displayed_domains = _DOMAIN_IN_NAME_PATTERN.findall(name) if "." in name and not is_on_behalf else []
    sender_domains = ("", *(_QQ_MAIL_DOMAINS if domain in _QQ_MAIL_DOMAINS else [domain]))
    return Sender(
        *address,
        own_name="" if is_on_behalf else name,
        name_matches_address=_match_name_to_address(
            name, local_part if is_free_mail else f"{local_part}@{host.rpartition('.')[0]}"
        ),
        name_has_other_address=any(
            at and get_registrable_domain(displayed) not in sender_domains for at, displayed in displayed_domains
        ),
        name_has_local_domain=similarity is not DomainSimilarity.LOCAL
        and any(
            classify_similarity(displayed, local_domains) is DomainSimilarity.LOCAL
            for _, displayed in displayed_domains
        ),
        name_is_decorated=bool(_NAME_DECORATION_PATTERN.search(name))
        or (not name.isascii() and any(map(_is_pictograph, name))),
    )


def split_mailbox(field: str) -> tuple[str, str, str]:
    """Return the display name, local part and host. Like mail clients, use the last address in angle brackets."""
    if brackets := [match for match in _ANGLE_ADDRESS_PATTERN.finditer(field) if "@" in match[1]]:
        name, address = field[: brackets[-1].start()], brackets[-1][1]
    else:
        address, _, name = field.partition("(")
        if "@" not in address:  # A comment may precede the address.
            address = _COMMENT_PATTERN.sub("", field)
    local_part, _, rest = address.rpartition("@")
    host = _HOST_PATTERN.match(rest.strip()) if local_part else None
    return name.strip(" \t\"'"), local_part, host[0] if host else ""


def _match_name_to_address(name: str, address: str) -> bool | None:
    if not name.isascii():
        name = "".join(part for part in unicodedata.normalize("NFD", name) if not unicodedata.combining(part))
    words = _WORD_PATTERN.findall(name)
    distinctive_words = [word for word in words if word not in _GENERIC_WORDS]
    if not distinctive_words:
        return None
    initials = "".join(word[0] for word in distinctive_words)
    return any(word in address for word in distinctive_words) or (len(initials) > 2 and initials in address)


def _is_pictograph(character: str) -> bool:
    return character >= "\u2190" and unicodedata.category(character) == "So"
