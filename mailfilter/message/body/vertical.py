"""Reads Chinese that is laid out in columns, as rows of single characters between separators. Never raises."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby, islice

MAX_ROW_COUNT = 200
_MAX_ROW_LENGTH = 120
_MIN_ROW_COUNT = 3
_MAX_SEARCH_LENGTH = 2000
_SEPARATORS = " \t\xa0\u3000|｜丨│┃║┆┊/／*＊"
# A letter outside Latin-1. A range of Han characters takes far longer to compile.
_LETTER = r"[^\W\0-\xff]"
_ISOLATED_LETTERS_PATTERN = re.compile(f"[{_SEPARATORS}]{_LETTER}[{_SEPARATORS}\r\n]++{_LETTER}[{_SEPARATORS}]")
_ADJACENT_LETTERS_PATTERN = re.compile(r"[^\W丨]{2}")


def has_isolated_letters(text: str) -> bool:
    """Return whether the start of `text` may contain columns. This is a cheap prefilter for `read_columns`."""
    return not text.isascii() and _ISOLATED_LETTERS_PATTERN.search(text, 0, _MAX_SEARCH_LENGTH) is not None


def read_columns(lines: Iterable[str]) -> list[str]:
    """Return the text of each column, top to bottom, in the first MAX_ROW_COUNT non-blank `lines`."""
    columns = []
    for is_grid, group in groupby(islice(filter(str.strip, lines), MAX_ROW_COUNT), _is_grid_row):
        rows = [_index_cells(line) for line in group] if is_grid else []
        if len(rows) < _MIN_ROW_COUNT or max(map(len, rows)) < 2:
            continue
        # Full rows need no alignment. Where a column is shorter, the display offset tells which cell is blank.
        has_full_rows = len(set(map(len, rows))) == 1
        text_by_column: defaultdict[int, str] = defaultdict(str)
        for row in rows:
            for index, (offset, character) in enumerate(row):
                text_by_column[index if has_full_rows else offset] += character
        columns += [text for _, text in sorted(text_by_column.items()) if len(text) > 1]
    return columns


def _is_grid_row(line: str) -> bool:
    return (
        len(line) <= _MAX_ROW_LENGTH
        and not _ADJACENT_LETTERS_PATTERN.search(line)
        and any("\u4e00" <= character <= "\u9fff" for character in line)
    )


def _index_cells(line: str) -> list[tuple[int, str]]:
    """Return the display offset and the character of each cell in `line`."""
    cells, offset = [], 0
    for character in line:
        if character not in _SEPARATORS:
            cells.append((offset, character))
        offset += 1 if character <= "\xff" else 2
    return cells
