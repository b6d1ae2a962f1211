"""Parses markup into an element tree, in linear time and memory. Never raises.

turbohtml builds the same tree as a browser. That tree is unusable if the page nests deeper than the parser's limit of
512, which moves content out of the element that hides it, or if the parser clones formatting elements repeatedly.
For such a page, `_LiteralTreeBuilder` nests the elements as written, with no depth limit and no clones.
"""

import re
from collections import Counter
from collections.abc import Container
from operator import attrgetter
from typing import NamedTuple

from turbohtml import Element, Text, Tokenizer, XPath, parse

from mailfilter.message.html.tags import BLOCK_TAGS, FORMATTING_TAGS, TABLE_PART_TAGS, VOID_TAGS
from mailfilter.message.media.detection import MIN_CELL_COUNT, MIN_ROW_CELL_COUNT

# The parser's cost for each tag grows with the number of formatting tags that are open.
_MAX_PARSED_TAG_COUNT = 20_000
_MAX_CLONE_COUNT = 100
# A tree with fewer elements than this is not checked for excess depth or clones.
_SMALL_TREE_ELEMENT_COUNT = 300
_EXCESS_DEPTH_XPATH = XPath("/*" * 500)
# The parser inserts these if the page omits them.
_IMPLIED_TAGS = ("html", "head", "body", "tbody")

_NAME_PATTERN = re.compile(r"[a-z][\w:-]*")
# Each start tag closes an open sibling with one of these tags, unless a list or table was opened in between.
_AUTO_CLOSED_SIBLINGS: dict[str, tuple[str, ...]] = dict.fromkeys(BLOCK_TAGS, ("p",))
_AUTO_CLOSED_SIBLINGS |= {"li": ("li",), "tr": ("tr",), "option": ("option",)}
_AUTO_CLOSED_SIBLINGS |= dict.fromkeys(("dd", "dt"), ("dd", "dt")) | dict.fromkeys(("td", "th"), ("td", "th"))
_CONTAINER_TAGS = frozenset({"table", "ul", "ol", "dl"})
# The number of open elements that are searched for the one that a tag closes.
_MAX_SEARCH_DEPTH = 16


class Tree(NamedTuple):
    """`tags` are distinct and in document order. `may_have_cell_grid` is a prefilter for QR codes drawn as a table."""

    root: Element
    tags: list[str]
    may_have_cell_grid: bool


def has_more_tags(html: str, max_tag_count: int) -> bool:
    # A tag takes at least three characters, so most pages need no counting.
    return len(html) > 3 * max_tag_count and html.count("<") > max_tag_count


def build_tree(html: str) -> Tree:
    if not has_more_tags(html, _MAX_PARSED_TAG_COUNT) and (
        root := parse(html, allow_declarative_shadow_roots=False).root
    ):
        names = list(map(attrgetter("tag"), root.iter_elements(include_self=True)))
        tags = dict.fromkeys(names)
        # A parser drops the text around a <frameset>, but mail clients drop the tag and show the text.
        if "frameset" not in tags and (len(names) < _SMALL_TREE_ELEMENT_COUNT or not _is_distorted(root)):
            source_tags = [tag for tag in tags if tag not in _IMPLIED_TAGS or _is_in_source(root, tag)]
            return Tree(root, source_tags, len(names) >= MIN_CELL_COUNT and "td" * MIN_ROW_CELL_COUNT in "".join(names))
    builder = _LiteralTreeBuilder()
    tokenizer = Tokenizer()
    # Mail clients run no scripts, but the tokenizer assumes scripting and would treat <noscript> as raw text.
    tokenizer.feed(re.sub("(?i)<(/?)noscript", r"<\1span", html))
    tokenizer.close()
    tokenizer.dispatch(builder)
    return Tree(builder.root, list(builder.open_tag_counts), "td" in builder.open_tag_counts)


def _is_in_source(root: Element, tag: str) -> bool:
    return any(map(attrgetter("source_line"), root.iter_elements(tag, include_self=True)))


def _is_distorted(root: Element) -> bool:
    formatting_elements = list(root.iter_elements(FORMATTING_TAGS))
    clone_count = len(formatting_elements) - len({element.position for element in formatting_elements})
    return clone_count > _MAX_CLONE_COUNT or bool(_EXCESS_DEPTH_XPATH(root))


class _LiteralTreeBuilder:
    """Nests elements as written, repairing only the most common omitted tags. The tokenizer calls `handle_*`."""

    def __init__(self) -> None:
        self.root = Element("html", None, [Element("body")])
        self.open_elements = list(self.root.iter_elements("body"))
        self.open_tag_counts: Counter[str] = Counter()

    def handle_data(self, text: str) -> None:
        self.open_elements[-1].append(Text(text))

    def handle_starttag(self, tag: str, attributes: list[tuple[str, str]]) -> None:
        if tag in TABLE_PART_TAGS and not self.open_tag_counts["table"]:
            return  # browsers drop it
        if tag == "a" and self.open_tag_counts["a"]:
            self._close_tag("a")
        elif (
            tag in _AUTO_CLOSED_SIBLINGS
            and (sibling := self._find_open_tag(_AUTO_CLOSED_SIBLINGS[tag], _CONTAINER_TAGS))
            in _AUTO_CLOSED_SIBLINGS[tag]
        ):
            self._close_tag(sibling)
        tag = tag if _NAME_PATTERN.fullmatch(tag) else "span"
        element = Element(tag, {name: value for name, value in attributes if _NAME_PATTERN.fullmatch(name)})
        self.open_elements[-1].append(element)
        self.open_tag_counts[tag] += tag not in VOID_TAGS
        if tag not in VOID_TAGS:
            self.open_elements.append(element)

    def handle_startendtag(self, tag: str, attributes: list[tuple[str, str]]) -> None:
        self.handle_starttag(tag, attributes)
        if self.open_tag_counts["svg"] and self.open_tag_counts[tag]:  # HTML ignores the self-closing slash
            self._close_tag(tag)

    def handle_endtag(self, tag: str) -> None:
        if self.open_tag_counts[tag]:
            # An end tag inside a table cannot close what was opened around the table.
            if self._find_open_tag((tag,), {"table"}) in (tag, ""):
                self._close_tag(tag)
        elif tag in ("p", "br"):  # the only unmatched end tags that browsers do not ignore
            self.open_elements[-1].append(Element("br"))

    def handle_comment(self, text: str) -> None:
        """Ignore `text`: comments are not rendered."""

    handle_decl = handle_pi = handle_comment

    def _find_open_tag(self, tags: tuple[str, ...], barriers: Container[str]) -> str:
        """Return the innermost open tag in `tags` or `barriers`, or "" if none is within _MAX_SEARCH_DEPTH."""
        for element in self.open_elements[: -_MAX_SEARCH_DEPTH - 1 : -1]:
            if (tag := element.tag) in tags or tag in barriers:
                return tag
        return ""

    def _close_tag(self, tag: str) -> None:
        closed_tag = ""
        while closed_tag != tag:
            closed_tag = self.open_elements.pop().tag
            self.open_tag_counts[closed_tag] -= 1
