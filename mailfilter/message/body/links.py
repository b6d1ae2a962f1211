"""Finds the URLs in plain text, and normalizes and limits a message's links. Never raises."""

import re
import unicodedata

from mailfilter.message.html.links import Anchor, LinkOrigin

MAX_LINK_COUNT = 40
# In characters: for all links of a message, for one link's target, and for one link's text.
MAX_TOTAL_LINKS_LENGTH = 8000
MAX_TARGET_LENGTH = 400
MAX_LINK_TEXT_LENGTH = 100

_MAX_SEARCH_LENGTH = 100_000
# Mail clients end a link at white space, a quote or Chinese punctuation.
_URL_REST_PATTERN = r"[^\s<>\"\0　-〿！-／：-？]{1,2000}"
# Each pattern starts with a literal, which `re` finds much faster than an alternation.
_SCHEME_URL_PATTERN = re.compile(r"://(?i:(?<=(http)://)|(?<=(https)://))(" + _URL_REST_PATTERN + ")")
_BARE_HOST_PATTERN = re.compile(r"www\.(?<![A-Za-z0-9/.@=-]www\.)" + _URL_REST_PATTERN)
# Chinese text follows a host name without a space. The groups are the URL and that text.
_HOST_BEFORE_TEXT_PATTERN = re.compile(r"(\w++://[^/?#]*\.[A-Za-z]{2,}+)((?:[^\0-\x7f]|[(),;!])[^./?#@]*+)(?![.@])")
# Matches a leading Latin letter, digit or hyphen, a further label, or a percent-encoded byte, which may be a dot.
_HOST_CONTINUATION_PATTERN = re.compile(r"^[0-9A-Za-zÀ-ɏ-]|(?<!\.)[.。]\w|%[0-9A-Fa-f]{2}")
_TRAILING_PUNCTUATION = ".,;:!?')]}*"


def find_text_links(text: str) -> list[Anchor]:
    """Return the URLs in `text` that a mail client makes into links. Each anchor's text is empty."""
    text = text[:_MAX_SEARCH_LENGTH]
    matches = _SCHEME_URL_PATTERN.findall(text, start) if (start := text.find("://")) >= 0 else []
    targets = [
        f"{http_scheme}{https_scheme}://{rest}" for http_scheme, https_scheme, rest in matches[: 5 * MAX_LINK_COUNT]
    ]
    if (start := text.find("www.")) >= 0:
        targets += ["http://" + host for host in _BARE_HOST_PATTERN.findall(text, start)[:MAX_LINK_COUNT]]
    return [Anchor(_trim_target(target), "") for target in targets]


def _trim_target(target: str) -> str:
    """Remove the punctuation or text that follows the URL at the start of `target`."""
    target = target.rstrip(_TRAILING_PUNCTUATION)
    match = _HOST_BEFORE_TEXT_PATTERN.match(target)
    return match[1] if match and not _continues_host_name(match[2]) else target


def _continues_host_name(text: str) -> bool:
    """Return whether a browser, which applies NFKC and drops invisible characters, reads `text` as part of the host."""
    visible_text = "".join([character for character in text if unicodedata.category(character) not in ("Cf", "Mn")])
    return bool(_HOST_CONTINUATION_PATTERN.search(unicodedata.normalize("NFKC", visible_text)))


def normalize_links(anchors: list[Anchor], origin: LinkOrigin) -> tuple[Anchor, ...]:
    """Return the first MAX_LINK_COUNT distinct `anchors`, truncated, with their origin set to `origin`.

    White space is removed from targets, because browsers drop tabs and line breaks there.
    """
    links = [
        Anchor(
            "".join(target[:MAX_TARGET_LENGTH].split()).replace("\0", ""),
            " ".join(text[:MAX_LINK_TEXT_LENGTH].split()).replace("\0", ""),
            origin,
        )
        for target, text, _ in list(dict.fromkeys(anchors))[:MAX_LINK_COUNT]
    ]
    return tuple(links)


def truncate_links(links: list[Anchor]) -> tuple[Anchor, ...]:
    """Return the leading `links` that fit in MAX_TOTAL_LINKS_LENGTH characters, counting a separator per string."""
    total_length = 0
    for index, (target, text, _) in enumerate(links):
        total_length += len(target) + len(text) + 2
        # The message's last string has no separator.
        if total_length - (index == len(links) - 1) > MAX_TOTAL_LINKS_LENGTH:
            return tuple(links[:index])
    return tuple(links)
