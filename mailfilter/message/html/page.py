"""Extracts the visible text, the links and the structure of an HTML or SVG document.

Never raises. Time and memory are linear at any nesting depth. Text beyond the tag limit is treated as visible.
All per-tag work runs inside turbohtml: Python makes a few edits to the tree, and then reads its text.
"""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from turbohtml import Element, Node, Text, unescape

from mailfilter.message.body.vertical import MAX_ROW_COUNT, has_isolated_letters, read_columns
from mailfilter.message.html.links import Anchor, find_anchors, find_first_urls
from mailfilter.message.html.sheets import parse_stylesheet
from mailfilter.message.html.tables import join_table_cells
from mailfilter.message.html.tags import UNRENDERED_TAGS, WORD_SEPARATING_TAGS
from mailfilter.message.html.tree import build_tree, has_more_tags
from mailfilter.message.html.visibility import remove_hidden_content

_MAX_TAG_NAME_COUNT = 40
# Per allowed tag: the characters of CSS that are applied to elements, and the characters of style sheets parsed.
_CSS_LENGTH_PER_TAG = 20
_STYLESHEET_LENGTH_PER_TAG = 1
_MAX_TABLE_NODE_COUNT = 3000
_MAX_SCRIPT_COUNT, _MAX_SCRIPT_LENGTH = 100, 200_000
_ENCODED_SCRIPT_PATTERN = (
    r"\b(?:atob|unescape|eval|fromCharCode|decodeURI(?:Component)?)\b|;base64,|\b_0x[0-9a-f]{4}"
    r"""|["'`][\w+/%\\=]{200}"""
)
_TRACKING_PIXEL_SIZES = frozenset({"0", "1", "0px", "1px"})


class Page(NamedTuple):
    """`urls` are the first few URLs in the markup, visible or not. `anchors` are the links that a user can follow."""

    text: str
    urls: list[str]
    tags: list[str]
    hidden_character_count: int
    anchors: list[Anchor]
    has_visible_image: bool
    has_password_field: bool
    # The columns of any text that is written vertically.
    columns: list[str]
    # Whether a script decodes a string, or contains a long encoded one.
    has_encoded_script: bool
    may_have_cell_grid: bool


def parse_page(
    html: str, max_tag_count: int, block_separator: str = "  ", *, is_file: bool = False, joins_cells: bool = False
) -> Page:
    """Parse up to `max_tag_count` tags of `html`. `block_separator` joins the texts of paragraphs, lines and cells.

    Scripts are examined only if `is_file`, because mail clients do not run those in a body.
    With `joins_cells`, each row of a data table is one block.
    """
    unparsed_text = ""
    if has_more_tags(html, max_tag_count):
        unparsed_text = "<" + html.split("<", max_tag_count + 1)[-1]
        html, unparsed_text = html[: -len(unparsed_text)], unescape(re.sub("<[^<>]*+>|<", " ", unparsed_text))
    root, tags, may_have_cell_grid = build_tree(html)

    urls = find_first_urls(root)
    # A hidden field counts too: a sign-in page may show it only after the name is typed.
    has_password_field = "input" in tags and root.select_one("input[type=password i]") is not None
    css = "\n".join([style.text for style in root.iter_elements("style")])
    sheet = parse_stylesheet(css[: max_tag_count * _STYLESHEET_LENGTH_PER_TAG])

    has_encoded_script = is_file and _has_encoded_script(root)

    _remove_unrendered(root, tags)
    hidden_character_count = remove_hidden_content(root, tags, sheet, max_tag_count * _CSS_LENGTH_PER_TAG)
    has_visible_image = any(map(_is_content_image, root.iter_elements(("img", "image"))))
    anchors = find_anchors(root)
    text = block_separator.join(_iter_text_blocks(root, tags, joins_cells)) + unparsed_text
    columns = _read_page_columns(root) if has_isolated_letters(text) else []
    return Page(
        text,
        urls,
        tags[:_MAX_TAG_NAME_COUNT],
        hidden_character_count,
        anchors,
        has_visible_image,
        has_password_field,
        columns,
        has_encoded_script,
        may_have_cell_grid,
    )


def _has_encoded_script(root: Element) -> bool:
    scripts = [
        f"{script.attr('src') or ''} {script.text}"
        for script in islice(root.iter_elements("script"), _MAX_SCRIPT_COUNT)
    ]
    handlers = [
        element.attr("onload") or element.attr("onerror") or "" for element in root.select("[onload],[onerror]")
    ]
    return re.search(_ENCODED_SCRIPT_PATTERN, " ".join(scripts + handlers)[:_MAX_SCRIPT_LENGTH]) is not None


def _read_page_columns(root: Element) -> list[str]:
    """Return the columns of the page's lines, or else those of its tables with one character per cell."""
    lines = (line for block in islice(root.strings, 10 * MAX_ROW_COUNT) for line in block.splitlines())
    return read_columns(lines) or read_columns(_list_table_rows(root))


def _list_table_rows(root: Element) -> list[str]:
    """Return the start of each cell, joined by row. This takes one pass, because nested rows share descendants."""
    rows: list[list[str]] = [[]]
    for node in islice(root.descendants, _MAX_TABLE_NODE_COUNT):
        if isinstance(node, Text):
            if rows[-1] and not rows[-1][-1]:
                rows[-1][-1] = node.text.strip()[:2]
        elif isinstance(node, Element) and node.tag == "tr":
            rows.append([])
        elif isinstance(node, Element) and node.tag in ("td", "th"):
            rows[-1].append("")
    return ["｜".join([cell or "\u3000" for cell in row]) for row in rows]


def _remove_unrendered(root: Element, tags: list[str]) -> None:
    if unrendered_tags := UNRENDERED_TAGS.intersection(tags):
        root.remove(",".join(unrendered_tags))
    if "svg" in tags:
        root.remove("desc,metadata")
    # This includes Outlook's conditional comments, whose text is duplicated outside them for other clients.
    for comment in root.xpath_iter("//comment()"):
        if isinstance(comment, Node):
            comment.extract()


def _is_content_image(image: Element) -> bool:
    return image.attr("width") not in _TRACKING_PIXEL_SIZES and image.attr("height") not in _TRACKING_PIXEL_SIZES


def _iter_text_blocks(root: Element, tags: list[str], joins_cells: bool) -> Iterator[str]:
    """Strip inline tags and merge adjacent text nodes, so that only block boundaries separate the returned strings."""
    # The parser creates a <p> or a <br> from an unmatched end tag, so those two may be missing from `tags`.
    root.strip_tags(f":not({','.join(WORD_SEPARATING_TAGS.intersection(tags) | {'p', 'br'})})")
    root.normalize()
    if joins_cells:
        join_table_cells(root)
    return root.strings
