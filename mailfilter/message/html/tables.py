"""Joins the cells of a data table's rows, for display. Never raises."""

from itertools import islice

from turbohtml import Element

_CELL_SEPARATOR = " | "
_MAX_ROW_COUNT = 5000
# A row with a longer cell, or with a nested row, is page layout.
_MAX_CELL_LENGTH = 200


def join_table_cells(root: Element) -> None:
    """Replace each row of short cells with one text node. The inline tags of `root` must already be stripped."""
    for row in list(islice(root.iter_elements("tr"), _MAX_ROW_COUNT)):
        if row.select_one("tr") is None:
            cells = [" ".join(" ".join(cell.strings).split()) for cell in row.children if isinstance(cell, Element)]
            if sum(map(bool, cells)) > 1 and max(map(len, cells)) <= _MAX_CELL_LENGTH:
                row.set_text(_CELL_SEPARATOR.join(cells).strip(_CELL_SEPARATOR))
