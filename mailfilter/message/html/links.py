"""Finds a page's links, and selects which to report if there are too many. Never raises."""

import re
from collections import Counter
from itertools import starmap
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from turbohtml import Element

MAX_URL_COUNT = 12
MAX_ANCHOR_COUNT = 50
MAX_TARGET_LENGTH = 2000
MAX_LINK_TEXT_LENGTH = 200

# Larger than any page's text. Links can be nested, and the same text is then read once for each.
_MAX_TOTAL_TEXT_LENGTH = 20_000_000
_HOST_PATTERN = re.compile(r"(?:[^/?#]*+//)?([^/?#]*+)")
_IMAGE_TAGS = ("img", "image", "svg", "rect", "path", "circle")
_HOST_NAME_PATTERN = re.compile(r"\w\.\w\w")

# Where a link was found. "attachment" is an attached text, page or message; "document" is an Office or RTF file.
type LinkOrigin = Literal["body", "attachment", "calendar", "document", "pdf", "qr_code"]


class Anchor(NamedTuple):
    """A link or a form that a user can follow. `text` is empty for an image or a form."""

    target: str
    text: str
    origin: LinkOrigin = "body"


def find_first_urls(root: Element) -> list[str]:
    """Return the first MAX_URL_COUNT distinct URLs that the page links to or loads, whether visible or not."""
    urls: dict[str, None] = {}
    for element in root.select("[href],[src]"):
        urls[(element.attr("href") or element.attr("src") or "")[:MAX_TARGET_LENGTH]] = None
        if len(urls) == MAX_URL_COUNT:
            break
    return list(urls)


def find_anchors(root: Element) -> list[Anchor]:
    """Return the distinct anchors in document order. Hidden content must already be removed from `root`."""
    distinct_pairs: dict[tuple[str, str], None] = {}
    remaining_length = _MAX_TOTAL_TEXT_LENGTH
    for element in root.iter_elements(("a", "area", "form")):
        target = (element.attr("href") or element.attr("action") or element.attr("xlink:href") or "").strip()
        if not target or target[0] == "#":
            continue
        text = ""
        if element.tag == "a":
            text = element.text if remaining_length > 0 else ""
            remaining_length -= len(text)
            text = " ".join(text.split(None, MAX_LINK_TEXT_LENGTH)[:MAX_LINK_TEXT_LENGTH])[:MAX_LINK_TEXT_LENGTH]
            if not text and next(element.iter_elements(_IMAGE_TAGS), None) is None:
                continue  # there is nothing to click on
        distinct_pairs[target[:MAX_TARGET_LENGTH], text] = None
    pairs = list(distinct_pairs)
    return list(starmap(Anchor, pairs if len(pairs) <= MAX_ANCHOR_COUNT else _select_prominent_anchors(pairs)))


def _select_prominent_anchors(pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Select MAX_ANCHOR_COUNT `pairs` round-robin by host, preferring link text that has a host name or is long.

    To displace a link, padding then needs many hosts and must be as prominent as that link.
    """
    host_counts: Counter[str] = Counter()
    ranks = {}
    for pair in sorted(pairs, key=lambda pair: (not _HOST_NAME_PATTERN.search(pair[1]), -len(pair[1]))):
        host = _HOST_PATTERN.findall(pair[0][:200])[0]
        ranks[pair] = host_counts[host] = host_counts[host] + 1
    selected = set(sorted(ranks, key=ranks.__getitem__)[:MAX_ANCHOR_COUNT])
    return [pair for pair in pairs if pair in selected]
