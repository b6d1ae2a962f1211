"""Terminal output. Text from mail must go through `escape_unprintable`, so that it cannot inject escape sequences."""

import os
import sys
from collections.abc import Iterable, Sequence

from mailfilter.text.printable import escape_unprintable as escape_unprintable

_VERDICT_COLORS = {"ham": "32", "unsure": "33", "spam": "31"}


def warn(text: str) -> None:
    print(f"mailfilter: {escape_unprintable(text)}", file=sys.stderr)


def format_verdict(verdict: str, width: int = 0) -> str:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not sys.stdout.isatty():
        return verdict.ljust(width)
    return f"\x1b[{_VERDICT_COLORS[verdict]}m{verdict.ljust(width)}\x1b[0m"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], align: str = "") -> None:
    """Print aligned columns. `align` has `<` (the default) or `>` per column. Chinese characters are two cells wide."""
    from wcwidth import wcswidth

    lines = [[escape_unprintable(cell) for cell in row] for row in (headings, *rows)]
    cell_widths = [[len(cell) if cell.isascii() else wcswidth(cell) for cell in line] for line in lines]
    column_widths = [max(column) for column in zip(*cell_widths, strict=True)]
    for line, line_widths in zip(lines, cell_widths, strict=True):
        cells = zip(line, line_widths, column_widths, align.ljust(len(headings), "<"), strict=True)
        padded = (f"{cell:{alignment}{len(cell) + width - cell_width}}" for cell, cell_width, width, alignment in cells)
        print("  ".join(padded).rstrip())


def print_json(value: object) -> None:
    import json

    text = json.dumps(value, ensure_ascii=False)
    # JSON is UTF-8 in every locale. If any character is unprintable, all non-ASCII characters are escaped.
    sys.stdout.buffer.write((text if text.isprintable() else json.dumps(value)).encode() + b"\n")


def format_size(size: float) -> str:
    for unit in ("bytes", "KB", "MB", "GB"):
        if size < 1024 or unit == "GB":
            break
        size /= 1024
    return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"


def truncate_text(text: str, max_length: int) -> str:
    text = escape_unprintable(text)
    return text if len(text) <= max_length else text[: max_length - 3] + "..."
