"""Determines whether an element's text is visible, from the CSS properties that affect visibility. Never raises.

In ambiguous cases the text is treated as visible, because dropping a newsletter's words is worse than extracting
some filler.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from mailfilter.message.html.values import (
    TRANSPARENT,
    UNKNOWN_COLOR,
    Color,
    is_low_contrast,
    parse_color,
    parse_font_shorthand_size,
    parse_numbers,
    parse_pixels,
)

MAX_STYLE_LENGTH = 2000

# A true value hides the element: always (HIDING), if it clips its overflow (SIZE), or if it is positioned (OFFSET).
HIDING_PROPERTIES = frozenset({"opacity", "clip", "transform", "text-indent", "margin-left", "margin-top"})
SIZE_PROPERTIES = frozenset({"height", "max-height", "width", "max-width"})
OFFSET_PROPERTIES = frozenset({"left", "top", "right"})

_MAX_TINY_FONT_PIXELS = 2
_OFFSCREEN_PIXELS = -900
_MIN_VISIBLE_OPACITY = 0.06


class Declaration(NamedTuple):
    """A CSS declaration, reduced to what affects visibility: `font:0/0 a` becomes ("font-size", "tiny").

    The value None stands for `inherit`.
    """

    name: str
    value: Any
    important: bool = False


# Declarations in source order.
type Style = tuple[Declaration, ...]


class ComputedStyle(NamedTuple):
    """The style that an element's children inherit. They can override every field except `is_removed`.

    `is_visible` summarizes the fields before it. `is_reversed` means that a bidi override forces right-to-left order.
    """

    is_removed: bool = False
    is_visibility_hidden: bool = False
    has_tiny_font: bool = False
    color: Color = (0, 0, 0)
    background_color: Color = (255, 255, 255)
    is_visible: bool = True
    right_to_left: bool = False
    is_reversed: bool = False


@lru_cache(maxsize=4096)
def parse_style(css: str) -> Style:
    # Distinct styles are many, but they share few distinct declarations, so `parse_declaration` is cached too.
    return tuple(filter(None, map(parse_declaration, _RELEVANT_DECLARATION_PATTERN.findall(";" + normalize_css(css)))))


def normalize_css(css: str) -> str:
    """Return `css` in lower case and without comments."""
    return (re.sub(r"(?s)/\*.*?(?:\*/|\Z)", "", css) if "/*" in css else css).lower()


@lru_cache(maxsize=2048)
def apply_style(parent_style: ComputedStyle, style: Style) -> tuple[ComputedStyle, str | None]:
    """Apply `style` to `parent_style`. Return the computed style, and the `display` value if `style` declares one."""
    cascaded_values = {name: value for name, value, _ in sorted(style, key=lambda declaration: declaration.important)}
    values = {name: value for name, value in cascaded_values.items() if value is not None}
    hiding_properties = HIDING_PROPERTIES | SIZE_PROPERTIES if values.get("overflow") else HIDING_PROPERTIES
    hiding_properties = hiding_properties | OFFSET_PROPERTIES if values.get("position") else hiding_properties
    is_removed = parent_style.is_removed or values.get("display") == "none" or any(map(values.get, hiding_properties))
    is_visibility_hidden = values.get("visibility", parent_style.is_visibility_hidden)
    font_size = values.get("font-size", "relative")
    has_tiny_font = parent_style.has_tiny_font if font_size == "relative" else font_size == "tiny"
    color = values.get("color", parent_style.color)
    background_color = UNKNOWN_COLOR if values.get("background-image") else values.get("background", TRANSPARENT)
    background_color = parent_style.background_color if background_color == TRANSPARENT else background_color
    is_visible = not (is_removed or is_visibility_hidden or has_tiny_font or is_low_contrast(color, background_color))
    right_to_left = values.get("direction", parent_style.right_to_left)
    is_reversed = values["unicode-bidi"] and right_to_left if "unicode-bidi" in values else parent_style.is_reversed
    return ComputedStyle(
        is_removed, is_visibility_hidden, has_tiny_font, color, background_color, is_visible, right_to_left, is_reversed
    ), values.get("display")


@lru_cache(maxsize=4096)
def parse_declaration(text: str) -> Declaration | None:
    """Parse `text`, one declaration from `normalize_css`. Return None if it cannot affect visibility."""
    name, _, value = text.partition(":")
    name = name.strip()
    value, important, _ = value.partition("!")
    value = value.strip()
    if name.startswith("background") and ("url" in value or "gradient" in value):
        name = "background-image"
    elif name == "font":
        value = parse_font_shorthand_size(value) or "medium"
    name = _PROPERTY_ALIASES.get(name, name)
    if not value or name not in _VALUE_PARSERS:
        return None
    inherits = value in ("inherit", "unset", "currentcolor")
    return Declaration(name, None if inherits else _VALUE_PARSERS[name](value), bool(important))


def _parse_display(value: str) -> str:
    return "none" if value == "none" else "inline" if value in ("inline", "inline-block", "contents") else "block"


def _parse_font_size(value: str) -> str:
    if parse_pixels(value) <= _MAX_TINY_FONT_PIXELS:
        return "tiny"
    return "relative" if value.endswith(("em", "%")) and not value.endswith("rem") else "readable"


def _is_zero_size(value: str) -> bool:
    return parse_pixels(value) <= (0 if value.endswith("%") else 1)


def _is_offscreen(value: str) -> bool:
    return parse_pixels(value) <= _OFFSCREEN_PIXELS


_PROPERTY_ALIASES = {"font": "font-size", "background-color": "background", "overflow-y": "overflow"}
# For each relevant property, the function that reduces its value to `Declaration.value`.
_VALUE_PARSERS: dict[str, Callable[[str], object]] = {
    "display": _parse_display,
    "visibility": lambda value: value in ("hidden", "collapse"),
    "font-size": _parse_font_size,
    "color": parse_color,
    "background": lambda value: TRANSPARENT if value == "none" else parse_color(value),
    "background-image": lambda value: value != "none",
    "opacity": lambda value: parse_pixels(value) < _MIN_VISIBLE_OPACITY,
    "clip": lambda value: value.startswith("rect") and max(parse_numbers(value), default=2) <= 1,
    "transform": lambda value: "scale(0)" in value,
    "overflow": lambda value: value != "visible",
    "position": lambda value: value != "static",
    "direction": lambda value: value == "rtl",
    "unicode-bidi": lambda value: None if value == "normal" else "override" in value,
    **dict.fromkeys(SIZE_PROPERTIES, _is_zero_size),
    **dict.fromkeys([*OFFSET_PROPERTIES, "text-indent", "margin-left", "margin-top"], _is_offscreen),
}
_RELEVANT_DECLARATION_PATTERN = re.compile(rf";\s*+((?:{'|'.join([*_VALUE_PARSERS, *_PROPERTY_ALIASES])})\s*+:[^;]++)")
