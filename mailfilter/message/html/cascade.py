"""Computes an element's style from its attributes, the page's style sheet and its ancestors. Never raises.

Once the declaration limit is reached, elements get DEFAULT_STYLE, which is visible.
"""

from collections.abc import Callable, Container
from typing import Any

from turbohtml import Element

from mailfilter.message.html.sheets import MAX_DECLARATION_COUNT, Stylesheet
from mailfilter.message.html.styles import MAX_STYLE_LENGTH, ComputedStyle, Style, apply_style, parse_style
from mailfilter.message.html.tags import TABLE_PART_TAGS, WORD_SEPARATING_TAGS
from mailfilter.message.html.values import Color

DEFAULT_STYLE = ComputedStyle()
SVG_ATTRIBUTES = ("display", "visibility", "opacity", "font-size")

_BACKGROUND_TAGS = TABLE_PART_TAGS | {"body", "table", "marquee"}
# For each presentational attribute, its CSS equivalent and the tags to which it applies. None means every tag.
_PRESENTATIONAL_ATTRIBUTES: dict[str, tuple[str, Container[str] | None]] = {
    "color": ("color:{}", {"font"}),
    "text": ("color:{}", {"body"}),
    "bgcolor": ("background:{}", _BACKGROUND_TAGS),
    "hidden": ("display:none", None),
    "size": ("font-size:medium", {"font"}),
    "background": ("background-image:url", _BACKGROUND_TAGS),
    "dir": ("direction:{}", None),
    "href": ("color:link", {"a"}),
    **{name: (name + ":{}", {"svg", "g", "text", "tspan"}) for name in SVG_ATTRIBUTES},
}
_RELEVANT_ATTRIBUTES = frozenset({*_PRESENTATIONAL_ATTRIBUTES, "style", "class", "id"})
_BIDI_OVERRIDE_STYLE = parse_style("unicode-bidi:bidi-override")
_MAX_CLASS_LIST_LENGTH = 200
# Sentinel: applying a style to _UNSET_STYLE reveals which of these fields the style sets.
_UNSET_VALUE: Any = (-2,)
_UNSET_STYLE = ComputedStyle(color=_UNSET_VALUE, background_color=_UNSET_VALUE, right_to_left=_UNSET_VALUE)


def get_color(style: ComputedStyle) -> Color:
    return style.color


def get_background_color(style: ComputedStyle) -> Color:
    return style.background_color


def is_right_to_left(style: ComputedStyle) -> bool:
    return style.right_to_left


def convert_attribute_to_css(name: str, value: str | None) -> str:
    return _PRESENTATIONAL_ATTRIBUTES[name][0].format((value or "")[:30])


class Cascade:
    def __init__(self, sheet: Stylesheet, max_declaration_count: int) -> None:
        self._sheet_styles = sheet.styles
        self._declarations_left = max_declaration_count
        self._own_styles: dict[Element, ComputedStyle] = {}
        self._inherited_values: dict[Callable[[ComputedStyle], Any], dict[Element, Any]] = {
            get_color: {},
            get_background_color: {},
            is_right_to_left: {},
        }

    def get_inherited_value(self, element: Element, get_field: Callable[[ComputedStyle], Any]) -> Any:
        """Return the field that `get_field` selects, from `element` or its nearest ancestor that sets it."""
        cached_values = self._inherited_values[get_field]
        uncached_nodes = []
        value = None
        node: object = element
        while value is None and isinstance(node, Element):
            value = cached_values.get(node)
            if value is None:
                uncached_nodes.append(node)
                own_style = self._own_styles[node] = (
                    self._own_styles.get(node) or self.compute_style(node, _UNSET_STYLE)[0]
                )
                value = get_field(own_style)
                value = None if value == _UNSET_VALUE else value
            node = node.parent
        value = get_field(DEFAULT_STYLE) if value is None else value
        cached_values.update(dict.fromkeys(uncached_nodes, value))
        return value

    def compute_style(self, element: Element, parent_style: ComputedStyle) -> tuple[ComputedStyle, str | None]:
        """Return the computed style of `element` given `parent_style`, and its `display` value if it declares one."""
        if self._declarations_left <= 0:
            return DEFAULT_STYLE, None
        if parent_style.is_reversed and element.tag in WORD_SEPARATING_TAGS:  # an override ends at a block
            parent_style = parent_style._replace(is_reversed=False)
        style = self._collect_declarations(element)
        self._declarations_left -= len(style)
        return apply_style(parent_style, style) if style else (parent_style, None)

    def _collect_declarations(self, element: Element) -> Style:
        """Return the declarations for `element` by rising precedence: attributes, tag, class and id, inline style."""
        tag, sheet = element.tag, self._sheet_styles
        attribute_style: Style = _BIDI_OVERRIDE_STYLE if tag == "bdo" else ()
        class_and_id_style: Style = ()
        inline_style: Style = ()
        for name in element.attrs:
            if name not in _RELEVANT_ATTRIBUTES:
                continue
            if name == "style":
                inline_style = parse_style((element.attr(name) or "")[-MAX_STYLE_LENGTH:])
            elif name in _PRESENTATIONAL_ATTRIBUTES:
                if (tags := _PRESENTATIONAL_ATTRIBUTES[name][1]) is None or tag in tags:
                    attribute_style += parse_style(convert_attribute_to_css(name, element.attr(name)))
            elif sheet:
                for identifier in (element.attr(name) or "")[:_MAX_CLASS_LIST_LENGTH].lower().split():
                    key = f".{identifier}" if name == "class" else f"#{identifier}"
                    class_and_id_style = (class_and_id_style + sheet.get(key, ()) + sheet.get(tag + key, ()))[
                        -MAX_DECLARATION_COUNT:
                    ]
                    self._declarations_left -= 1
        return attribute_style + sheet.get(tag, ()) + class_and_id_style + inline_style
