"""Edits a page's tree so that it contains only the visible content, in display order. Never raises.

Most elements are never visited. Traversal starts at each candidate, and descends only while text is hidden or reversed.
"""

import re
from collections.abc import Iterable
from itertools import repeat

from turbohtml import Element, Text

from mailfilter.message.html.candidates import find_candidates
from mailfilter.message.html.cascade import Cascade, get_background_color, get_color, is_right_to_left
from mailfilter.message.html.sheets import Stylesheet
from mailfilter.message.html.styles import ComputedStyle
from mailfilter.message.html.tags import BLOCK_TAGS, WORD_SEPARATING_TAGS
from mailfilter.message.html.values import UNKNOWN_COLOR, is_low_contrast

_UNKNOWN_COLOR_STYLE = ComputedStyle(color=UNKNOWN_COLOR, background_color=UNKNOWN_COLOR)
_RIGHT_TO_LEFT_LETTER_PATTERN = re.compile("[\u0590-\u08ff]")
_CHARACTERS_PER_DECLARATION = 15
# The cost of moving a node is proportional to its depth.
_MAX_MOVE_COUNT = 1000


def remove_hidden_content(root: Element, tags: list[str], sheet: Stylesheet, max_css_length: int) -> int:
    """Remove the hidden text under `root`, and return its length in characters.

    After `max_css_length` characters of CSS, the remaining text is treated as visible.
    """
    candidates = find_candidates(root, tags, sheet, max_css_length)
    if not (candidates.bidi_override or candidates.low_contrast or candidates.others):
        return 0
    cascade = Cascade(sheet, max_css_length // _CHARACTERS_PER_DECLARATION)
    editor = _VisibilityEditor(cascade, candidates.may_restore_visibility)
    # For each kind of candidate, look up only the inherited properties that affect it.
    get_inherited = cascade.get_inherited_value
    direction_styles = [
        ComputedStyle(color=UNKNOWN_COLOR, right_to_left=get_inherited(element, is_right_to_left))
        for element in candidates.bidi_override
    ]
    editor.visit(zip(candidates.bidi_override, direction_styles, strict=True))
    element_colors = [
        (element, get_inherited(element, get_color), get_inherited(element, get_background_color))
        for element in candidates.low_contrast
    ]
    editor.visit(
        [
            (element, ComputedStyle(color=color, background_color=background_color, is_visible=False))
            for element, color, background_color in element_colors
            if is_low_contrast(color, background_color)
        ]
    )
    editor.visit(zip(candidates.others, repeat(_UNKNOWN_COLOR_STYLE)))
    return editor.finish()


class _VisibilityEditor:
    """Edits text nodes immediately. Elements move only in `finish`, because their styles depend on their position."""

    def __init__(self, cascade: Cascade, may_restore_visibility: bool) -> None:
        self._cascade, self._may_restore_visibility = cascade, may_restore_visibility
        self._hidden_character_count = 0
        self._moves_left = _MAX_MOVE_COUNT
        # The elements to remove with their content, and whether each leaves a gap.
        self._elements_to_remove: dict[Element, bool] = {}
        self._elements_to_reverse: dict[Element, None] = {}
        self._displays: dict[Element, str] = {}

    def visit(self, roots: Iterable[tuple[Element, ComputedStyle]]) -> None:
        """Traverse the tree from each (element, parent style) pair in `roots`."""
        stack = list(roots)
        visited = set()
        while stack:
            element, parent_style = stack.pop()
            # A candidate that was visited as a root is visited again if an ancestor hides it.
            if (
                visit_key := (
                    element,
                    parent_style.has_tiny_font,
                    parent_style.is_visibility_hidden,
                    parent_style.is_reversed,
                )
            ) in visited:
                continue
            visited.add(visit_key)
            style, display = self._cascade.compute_style(element, parent_style)
            if style.is_removed or (style.is_visibility_hidden and not self._may_restore_visibility):
                self._elements_to_remove[element] = not style.is_removed and (
                    element.tag in WORD_SEPARATING_TAGS or not style.has_tiny_font
                )
                continue
            if display:
                self._displays[element] = display
            if style.is_reversed:
                self._elements_to_reverse[element] = None
            elif style.is_visible:
                continue
            for child in element:
                if isinstance(child, Element):
                    stack.append((child, style))
                elif not style.is_visible and isinstance(child, Text) and (text := child.data):
                    self._hidden_character_count += len(text.strip())
                    child.data = (
                        "" if style.has_tiny_font else " "
                    )  # hidden text occupies space unless its font is tiny

    def finish(self) -> int:
        removed: set[Element] = set()
        for element, leaves_gap in self._elements_to_remove.items():
            if element not in removed:
                removed.update(element.iter_elements())
                length = sum(map(len, element.stripped_strings))
                self._hidden_character_count += length
                element.text = " " if leaves_gap and length else ""
                element.tag = "span"  # it no longer separates words or counts as an image or a form
        for element in self._elements_to_reverse:
            if element not in removed:
                self._apply_bidi_override(element)
        for element, display in self._displays.items():
            if display == "inline" and element.tag in BLOCK_TAGS:
                element.tag = "span"
            elif display == "block" and element.tag not in WORD_SEPARATING_TAGS and element not in removed:
                element.wrap_children(Element("p"))
        return self._hidden_character_count

    def _apply_bidi_override(self, element: Element) -> None:
        """Reverse the text nodes of `element` and the order of its children. Child elements are handled separately."""
        children = list(element)
        texts = [child for child in children if isinstance(child, Text)]
        # Hebrew and Arabic are already right-to-left, so an override does not change their reading order.
        if any(_RIGHT_TO_LEFT_LETTER_PATTERN.search(text.data) for text in texts):
            return
        for text in texts:
            text.data = text.data[::-1]
        if 1 < len(children) <= self._moves_left:
            self._moves_left -= len(children)
            element.extend(reversed(children))
