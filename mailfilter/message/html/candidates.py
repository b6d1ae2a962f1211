"""Finds the few elements of a page whose styles might change the extracted text. Never raises.

Each distinct declaration is evaluated once, without the cascade, so the result is a superset of those elements.
"""

import re
from collections.abc import Iterable, Set
from functools import lru_cache
from itertools import compress, islice
from typing import NamedTuple

from turbohtml import Element

from mailfilter.message.html.cascade import DEFAULT_STYLE, SVG_ATTRIBUTES, convert_attribute_to_css
from mailfilter.message.html.sheets import Stylesheet
from mailfilter.message.html.styles import (
    HIDING_PROPERTIES,
    MAX_STYLE_LENGTH,
    OFFSET_PROPERTIES,
    SIZE_PROPERTIES,
    Declaration,
    normalize_css,
    parse_declaration,
)
from mailfilter.message.html.tags import BLOCK_TAGS, WORD_SEPARATING_TAGS
from mailfilter.message.html.values import is_low_contrast

# The declarations that can help to hide, reverse or move text.
_CANDIDATE_DECLARATION_PATTERN = re.compile(
    r""";\s*+ ((?:
        (?: color | background(?:-color)? | display | visibility | opacity | overflow(?:-y)? | position | clip
          | transform | unicode-bidi | font ) \s*+:\s*+
      | (?: font-size | (?:max-)?(?:height|width) ) \s*+:\s*+ (?= [-+.0] | [12](?!\d) | 1\d[.%] )  # a small size
      | (?: left | top | right | text-indent | margin-(?:left|top) ) \s*+:\s*+ (?=-)  # a negative distance
    ) [^;]{1,200})""",
    re.VERBOSE,
)
# The other presentational attributes can only make text visible.
_HIDING_ATTRIBUTES = ("color", "text", "bgcolor", "hidden")
_WORD_BOUNDARY_TAGS = WORD_SEPARATING_TAGS | {"img", "body", "html"}
# Above these two limits, it is cheaper to treat every styled element as a candidate than to narrow the set.
_MAX_COLOR_PAIR_COUNT = 2000
_MAX_SEARCH_COUNT = 30
_MAX_ANCESTOR_COUNT = 60
_DEFAULT_COLOR, _DEFAULT_BACKGROUND = (
    Declaration("color", DEFAULT_STYLE.color),
    Declaration("background", DEFAULT_STYLE.background_color),
)


def _build_declarations(names: Iterable[str], value: object) -> frozenset[Declaration]:
    return frozenset(Declaration(name, value, important) for name in names for important in (False, True))


_VISIBILITY_VISIBLE, _VISIBILITY_HIDDEN = (
    _build_declarations(["visibility"], False),
    _build_declarations(["visibility"], True),
)
_HIDING_DECLARATIONS = _VISIBILITY_HIDDEN | _build_declarations(HIDING_PROPERTIES, True)
_HIDING_DECLARATIONS |= _build_declarations(["display"], "none") | _build_declarations(["font-size"], "tiny")
# The first declaration of each pair hides content only on a page that also has the second.
_HIDING_DECLARATION_PAIRS = (
    (_build_declarations(SIZE_PROPERTIES, True), _build_declarations(["overflow"], True)),
    (_build_declarations(OFFSET_PROPERTIES, True), _build_declarations(["position"], True)),
)
_BIDI_OVERRIDE = _build_declarations(["unicode-bidi"], True)
_DISPLAY_BLOCK, _DISPLAY_INLINE = _build_declarations(["display"], "block"), _build_declarations(["display"], "inline")


class Candidates(NamedTuple):
    """Elements that may override the text direction, have low contrast, or otherwise hide or separate text."""

    bidi_override: list[Element]
    low_contrast: list[Element]
    others: list[Element]
    # Whether anything on the page may undo `visibility:hidden`.
    may_restore_visibility: bool


def find_candidates(root: Element, tags: list[str], sheet: Stylesheet, max_css_length: int) -> Candidates:
    index = _DeclarationIndex(root, tags, sheet, max_css_length)
    bidi_elements = index.find_elements(_BIDI_OVERRIDE)
    if "bdo" in tags:
        bidi_elements += root.iter_elements("bdo")
    others = index.find_elements(_HIDING_DECLARATIONS)
    for first, second in _HIDING_DECLARATION_PAIRS:
        if not index.used_declarations.isdisjoint(second):
            others += index.find_elements(first)
    others += [element for element in index.find_elements(_DISPLAY_BLOCK) if element.tag not in _WORD_BOUNDARY_TAGS]
    others += [element for element in index.find_elements(_DISPLAY_INLINE) if element.tag in BLOCK_TAGS]
    may_restore_visibility = not index.used_declarations.isdisjoint(_VISIBILITY_HIDDEN) and (
        not index.used_declarations.isdisjoint(_VISIBILITY_VISIBLE)
        or not all(map(_VISIBILITY_VISIBLE.isdisjoint, sheet.styles.values()))
    )
    return Candidates(bidi_elements, _find_low_contrast_elements(index), others, may_restore_visibility)


def _find_low_contrast_elements(index: _DeclarationIndex) -> list[Element]:
    """Return the elements whose text color is also a background color on the page, or vice versa."""
    colors = [
        declaration for declaration in index.used_declarations if declaration.name == "color" and declaration.value
    ]
    backgrounds = [
        declaration for declaration in index.used_declarations if declaration.name == "background" and declaration.value
    ]
    if len(colors) * len(backgrounds) > _MAX_COLOR_PAIR_COUNT:
        return index.find_elements({*colors, *backgrounds})
    colors.append(_DEFAULT_COLOR)
    backgrounds.append(_DEFAULT_BACKGROUND)
    pairs = [
        (color, background)
        for color in colors
        for background in backgrounds
        if is_low_contrast(color.value, background.value)
    ]
    if not pairs:
        return []
    color_elements = index.find_elements({color for color, _ in pairs})
    dark_elements = index.find_elements({background for color, background in pairs if color is _DEFAULT_COLOR})
    # White text and white backgrounds are both common. A background matters only inside an element with matching text.
    color_element_set = set(color_elements)
    background_elements = [
        element
        for element in index.find_elements({background for _, background in pairs})
        if _is_possible_descendant(element, color_element_set)
    ]
    return color_elements + dark_elements + background_elements


def _is_possible_descendant(element: Element, containers: set[Element]) -> bool:
    ancestors = list(islice(element.ancestors, _MAX_ANCESTOR_COUNT))
    return len(ancestors) == _MAX_ANCESTOR_COUNT or not containers.isdisjoint(ancestors)


# Issues of a newsletter, and senders that use the same mail service, repeat the same styles.
@lru_cache(maxsize=4096)
def _parse_candidate_declarations(style: str) -> frozenset[Declaration]:
    return frozenset(
        filter(None, map(parse_declaration, _CANDIDATE_DECLARATION_PATTERN.findall(";" + normalize_css(style))))
    )


class _DeclarationIndex:
    """An index of a page's elements by the declarations that may apply to them."""

    def __init__(self, root: Element, tags: list[str], sheet: Stylesheet, css_budget: int) -> None:
        self._root, self._sheet = root, sheet
        self._elements = self._select_by_attribute("style")
        styles = [(element.attr("style") or "")[-MAX_STYLE_LENGTH:] for element in self._elements]
        for name in _HIDING_ATTRIBUTES + SVG_ATTRIBUTES if "svg" in tags else _HIDING_ATTRIBUTES:
            if elements := self._select_by_attribute(name):
                self._elements += elements
                styles += [convert_attribute_to_css(name, element.attr(name)) for element in elements]
        self._styles = styles
        self._declarations_by_style: dict[str, frozenset[Declaration]] = {}
        for style in dict.fromkeys(styles):
            if (css_budget := css_budget - len(style)) >= 0 and (declarations := _parse_candidate_declarations(style)):
                self._declarations_by_style[style] = declarations
        self.used_declarations = sheet.unconditional_declarations.union(*self._declarations_by_style.values())

    def find_elements(self, declarations: Set[Declaration]) -> list[Element]:
        if not (targets := self.used_declarations & declarations):
            return []
        styles = {style for style, declared in self._declarations_by_style.items() if not targets.isdisjoint(declared)}
        elements = list(compress(self._elements, map(styles.__contains__, self._styles))) if styles else []
        if not targets.isdisjoint(self._sheet.unconditional_declarations):
            elements += self._select_by_keys(
                [key for key, declared in self._sheet.unconditional_styles.items() if not targets.isdisjoint(declared)]
            )
        return elements

    def _select_by_keys(self, keys: list[str]) -> list[Element]:
        """Return the elements that the style sheet `keys` may match."""
        tags = [key for key in keys if key.isalnum()]
        elements = list(self._root.iter_elements(tags, include_self=True)) if tags else []
        for attribute, prefix in ("class", "."), ("id", "#"):
            names = {key.partition(prefix)[2] for key in keys if prefix in key}
            if len(names) > _MAX_SEARCH_COUNT:
                elements += self._select_by_attribute(attribute)
            elif names:
                elements += self._root.select(",".join([f'[{attribute}~="{name}" i]' for name in names]))
        return elements

    def _select_by_attribute(self, name: str) -> list[Element]:
        elements = self._root.select(f"[{name}]")
        return elements if self._root.attr(name) is None else [self._root, *elements]
