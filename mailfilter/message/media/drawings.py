"""Reads QR codes that are drawn with block characters or table cells. Runs in the child process.

Both forms become rows of characters, and each character becomes 2 by 2 pixels. Time is linear in the source's length.
"""

import re
from collections.abc import Iterator
from html import unescape

from PIL import Image, ImageOps

from mailfilter.message.html.values import TRANSPARENT, parse_color
from mailfilter.message.media.content import DecodedContent
from mailfilter.message.media.images import MIN_CODE_WIDTH, read_qr_codes

MAX_ROW_COUNT = MAX_ROW_LENGTH = 400

# The bits of a character's index are its dark quadrants: upper left, upper right, lower left and lower right.
_QUADRANTS = {character: index for index, character in enumerate(" ▘▝▀▖▌▞▛▗▚▐▜▄▙▟█")} | dict.fromkeys("▇▉▓■⬛", 15)
_BLOCK_PATTERN = re.compile(f"[{''.join(_QUADRANTS).strip()}]")
_TOKEN_PATTERN = re.compile(r"<(/?)(\w++)([^<>]*+)>|([^<]++)")
_CELL_PADDING_PATTERN = re.compile(r"(</?t[dr]\b[^<>]*+>)(?:\s|&nbsp;|&#160;)++(?=</?t[dr]\b)", re.I)
_ROW_TAGS = frozenset({"br", "div", "p", "pre", "table", "tr"})
_BACKGROUND_PATTERN = re.compile(r"(?:bgcolor|background(?:-color)?)\s*+[=:][\s\"']*+([^;\"']{1,40})")
_COLOR_PATTERN = re.compile(r"(?<![\w-])color\s*+[=:][\s\"']*+([^;\"']{1,40})")
_CLASS_PATTERN = re.compile(r"class\s*+=[\s\"']*+([\w-]++)")
_CLASS_RULE_PATTERN = re.compile(r"\.([\w-]{1,40}+)\s*+\{([^{}]*+)\}")
_COLUMN_SPAN_PATTERN = re.compile(r"colspan\s*+=[\s\"']*+(\d{1,3})")
_LIGHT_LEVEL = 170
_MARGIN = 8


def iter_drawing_content(source: str, is_html: bool) -> Iterator[DecodedContent]:
    lines = (_convert_html(source) if is_html else source).replace("\ufe0f", "").splitlines()
    # A row of a code can be entirely light.
    rows = [line for line in lines if _BLOCK_PATTERN.search(line) or (len(line) >= MIN_CODE_WIDTH and line.isspace())]
    if rows:
        image = _render_rows([row[:MAX_ROW_LENGTH] for row in rows[:MAX_ROW_COUNT]])
        # A character cell is either square, or twice as high as it is wide.
        for height in (image.height, 2 * image.height):
            scaled = image.resize((2 * image.width, 2 * height), Image.Resampling.NEAREST)
            yield DecodedContent(qr_payloads=read_qr_codes(ImageOps.expand(scaled, _MARGIN, 255)))


def _convert_html(html: str) -> str:
    """Return `html` as lines of text, with a full block for a dark cell and a space for a light cell or character."""
    class_styles = dict(_CLASS_RULE_PATTERN.findall(html.lower()))
    pieces = []
    is_light_text = is_preformatted = is_dark_table = False
    # The white space in and between empty cells is not part of the drawing.
    html = _CELL_PADDING_PATTERN.sub(r"\1", html)
    for match in _TOKEN_PATTERN.finditer(html):
        end_mark, tag, attributes, text = match.groups("")
        tag, attributes = tag.lower(), attributes.lower()
        if text:
            # Line breaks and indentation in the source are displayed only in preformatted text.
            text = unescape(text if is_preformatted else re.sub(r"[\r\n][ \t\r\n]*+", "", text))
            pieces.append(_BLOCK_PATTERN.sub(" ", text) if is_light_text else text)
            continue
        if class_match := _CLASS_PATTERN.search(attributes):
            attributes += ";" + class_styles.get(class_match[1], "")[:1000]
        color = _COLOR_PATTERN.search(attributes)
        is_light_text = bool(color and _is_light(color[1]))
        if tag == "pre" or "white-space" in attributes:
            is_preformatted = not end_mark and (tag == "pre" or "pre" in attributes)
        background = _BACKGROUND_PATTERN.search(attributes)
        if tag == "table":
            is_dark_table = bool(background and not _is_light(background[1]))
        if tag == "td" and not end_mark and not _BLOCK_PATTERN.match(html, match.end()):
            is_dark = not _is_light(background[1]) if background else is_dark_table
            span = _COLUMN_SPAN_PATTERN.search(attributes)
            pieces.append(("█" if is_dark else " ") * (int(span[1]) if span else 1))
        elif tag in _ROW_TAGS:
            pieces.append("\n")
    return "".join(pieces)


def _is_light(css_color: str) -> bool:
    color = parse_color(css_color)
    return color == TRANSPARENT or sum(color) > 3 * _LIGHT_LEVEL


def _render_rows(rows: list[str]) -> Image.Image:
    column_count = max(map(len, rows))
    pixels = bytearray()
    for row in rows:
        masks = [_QUADRANTS.get(character, 0) for character in row.ljust(column_count)]
        for bits in ((1, 2), (4, 8)):
            pixels.extend([0 if mask & bit else 255 for mask in masks for bit in bits])
    return Image.frombytes("L", (2 * column_count, 2 * len(rows)), pixels)
