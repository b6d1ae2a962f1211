"""Indexes a style sheet's rules by the tag, class or id that ends each selector. Never raises.

A rule that may not apply, because of a media query or the rest of its selector, can reveal text but not hide it.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from mailfilter.message.html.styles import MAX_STYLE_LENGTH, Declaration, Style, normalize_css, parse_style
from mailfilter.message.html.values import UNKNOWN_COLOR

# For one key or one element, only this many declarations are kept: the last ones.
MAX_DECLARATION_COUNT = 100

# The approximate total size of the cached sheets, in bytes.
_MAX_CACHE_SIZE = 8 << 20
_MAX_RULE_COUNT = 4000
_MAX_SELECTOR_COUNT = 50
_BRACE_PATTERN = re.compile(r"([{}])")
_UNCONDITIONAL_MEDIA_PATTERN = re.compile(r"@media\s++(?:only\s++)?(?:screen|all)\s*+")
_SIMPLE_SELECTOR_PATTERN = re.compile(r"(?:[a-z0-9]++[\s>]++){0,4}([a-z0-9]*+(?:[.#][\w-]++)?)")
_SELECTOR_SUBJECT_PATTERN = re.compile(r"[a-z0-9]*+([.#][\w-]++)|[a-z0-9]++")
_UNKNOWN_COLOR_DECLARATIONS = {
    "color": Declaration("color", UNKNOWN_COLOR),
    "background": Declaration("background", UNKNOWN_COLOR),
    "background-image": Declaration("background", UNKNOWN_COLOR),
}
_UNHIDING_DECLARATIONS = {
    ("display", "block"),
    ("display", "inline"),
    ("font-size", "readable"),
    ("font-size", "relative"),
}
_UNHIDING_IF_FALSE_PROPERTIES = frozenset({"visibility", "opacity", "height", "max-height", "overflow"})


class Stylesheet(NamedTuple):
    """A key is "p", ".note", "p.note" or "#note". Instances are cached and shared, so they must not be mutated."""

    styles: dict[str, Style]
    # The subset of `styles` that always applies. Only it can hide text.
    unconditional_styles: dict[str, Style]
    unconditional_declarations: set[Declaration]


class _StylesheetCache:
    """Caches sheets, which newsletters repeat. Their sizes vary widely, so the limit is on the total size."""

    def __init__(self) -> None:
        self._sheets: dict[str, Stylesheet] = {}
        self._size = 0

    def parse(self, css: str) -> Stylesheet:
        if (sheet := self._sheets.get(css)) is None:
            sheet = _parse_stylesheet_uncached(css)
            size = len(css) + 400 * (len(sheet.styles) + 1) + 16 * sum(map(len, sheet.styles.values()))
            if self._size + size > _MAX_CACHE_SIZE:
                self._sheets, self._size = {}, 0
            self._sheets[css] = sheet
            self._size += size
        return sheet


parse_stylesheet = _StylesheetCache().parse


def _parse_stylesheet_uncached(css: str) -> Stylesheet:
    styles: dict[str, Style] = {}
    unconditional_styles: dict[str, Style] = {}
    tokens = _BRACE_PATTERN.split(normalize_css(css).replace("<!--", ""), 2 * _MAX_RULE_COUNT)
    # For each open brace: its selector or at-rule, and whether a rule at that position applies unconditionally.
    open_blocks = [("", True)]
    for text, brace in zip(tokens[::2], tokens[1::2], strict=False):
        if brace == "{":
            outer_prelude, always_applies = open_blocks[-1]
            open_blocks.append(
                (
                    text.rpartition(";")[2].strip(),
                    always_applies
                    and (not outer_prelude or bool(_UNCONDITIONAL_MEDIA_PATTERN.fullmatch(outer_prelude))),
                )
            )
        elif len(open_blocks) > 1:
            selectors, always_applies = open_blocks.pop()
            for key, style, is_unconditional in _parse_rule(
                selectors[:MAX_STYLE_LENGTH], text[:MAX_STYLE_LENGTH], always_applies
            ):
                styles[key] = (styles[key] + style)[-MAX_DECLARATION_COUNT:] if key in styles else style
                if is_unconditional:
                    unconditional_styles[key] = (unconditional_styles.get(key, ()) + style)[-MAX_DECLARATION_COUNT:]
    return Stylesheet(styles, unconditional_styles, set().union(*unconditional_styles.values()))


# Senders that use the same mail service share most of their rules.
@lru_cache(maxsize=2048)
def _parse_rule(selectors: str, body: str, always_applies: bool) -> list[tuple[str, Style, bool]]:
    """Return (key, declarations, whether they apply unconditionally) for each of the rule's `selectors`."""
    if selectors.startswith("@") or not (style := parse_style(body)[-MAX_DECLARATION_COUNT:]):
        return []
    entries = []
    for selector in map(str.strip, selectors.split(",")[:_MAX_SELECTOR_COUNT]):
        if (
            always_applies
            and (simple_selector := _SIMPLE_SELECTOR_PATTERN.fullmatch(selector))
            and _is_unconditional(selector, simple_selector[1])
        ):
            entries.append((simple_selector[1], style, True))
        elif selector and ":hover" not in selector and (unhiding_style := _filter_unhiding_declarations(style)):
            subject = _SELECTOR_SUBJECT_PATTERN.match(selector.replace(">", " ").rpartition(" ")[2])
            entries.append((subject[1] or subject[0] if subject else "body", unhiding_style, False))
    return entries


def _is_unconditional(selector: str, subject: str) -> bool:
    """Return whether `selector` is assumed to match every `subject`: true for `div .note`, false for `td p`."""
    return selector == subject or not subject.isalnum()


@lru_cache(maxsize=1024)
def _filter_unhiding_declarations(style: Style) -> Style:
    """Reduce the `style` of a conditional rule to the declarations that reveal text, with its colors as unknown."""
    declarations = []
    for declaration in style:
        name, value, _ = declaration
        if name in _UNKNOWN_COLOR_DECLARATIONS:
            declarations.append(_UNKNOWN_COLOR_DECLARATIONS[name])
        elif (name, value) in _UNHIDING_DECLARATIONS or (name in _UNHIDING_IF_FALSE_PROPERTIES and not value):
            declarations.append(declaration)
    return tuple(declarations)
