"""Finds the images and drawings that may contain a QR code. Never raises, and loads no decoder."""

import re
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from mailfilter.message.attachments.budget import Budget
from mailfilter.message.mime.transfer import decode_transfer_encoding

if TYPE_CHECKING:
    from zipfile import ZipFile

# In characters of a part's source.
MAX_DRAWING_LENGTH = 1_000_000
# Per document or page.
MAX_EMBEDDED_IMAGE_COUNT, MAX_EMBEDDED_IMAGE_SIZE = 20, 1 << 20
# The smallest QR code needs more than this.
MIN_CELL_COUNT, _MIN_BLOCK_COUNT = 150, 90
# The row of a code's timing pattern has this many cells, even if equal neighbors are merged.
MIN_ROW_CELL_COUNT = 9

# These patterns are compiled on first use, since most mail needs none of them.
_IMAGE_START_PATTERN = rb"(?s)\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|BM.{4}\0{4}|RIFF.{4}WEBP|II\*\0|MM\0\*|.{4}ftypavi[fs]"
_DATA_URL_PATTERN = r";base64,([A-Za-z0-9+/=\s]{60,}+)"
_BLOCK_PATTERN = "[▀-▟■⬛]"
_EMPTY_CELL = r"<[tT][dD][^<>]*+>(?:\s|&nbsp;|&#160;)*+(?:</[tT][dD]>\s*+)?"
_EMPTY_CELLS_PATTERN = f"{_EMPTY_CELL}(?:{_EMPTY_CELL}){{{MIN_ROW_CELL_COUNT - 1}}}"
_JPEG_MAGIC = b"\xff\xd8\xff"
_MEDIA_DIRECTORIES = ("media/", "Pictures/")


class EncodedFile(NamedTuple):
    """`encoding` is the transfer encoding of `body`, which is decoded only if the file is selected."""

    body: bytes
    encoding: bytes = b""

    @property
    def is_jpeg(self) -> bool:
        return decode_transfer_encoding(self.body[:20], self.encoding).startswith(_JPEG_MAGIC)


class Drawing(NamedTuple):
    source: str
    is_html: bool


def is_image(prefix: bytes) -> bool:
    return bool(re.match(_IMAGE_START_PATTERN, prefix))


def find_text_drawing(text: str) -> Drawing | None:
    return Drawing(text[:MAX_DRAWING_LENGTH], is_html=False) if has_blocks(text) else None


def find_page_drawing(html: str, visible_text: str, may_have_cell_grid: bool) -> Drawing | None:
    source = html[:MAX_DRAWING_LENGTH]
    cell_count = source.count("<td") + source.count("<TD") if may_have_cell_grid else 0
    has_cells = cell_count >= MIN_CELL_COUNT and re.search(_EMPTY_CELLS_PATTERN, source)
    return Drawing(source, is_html=True) if has_cells or has_blocks(visible_text) else None


def find_page_images(html: str) -> list[EncodedFile]:
    """Return the content of the data: URLs in `html`."""
    if ";base64," not in html:
        return []
    matches = islice(re.finditer(_DATA_URL_PATTERN, html), MAX_EMBEDDED_IMAGE_COUNT)
    return [EncodedFile("".join(match[1].split()).encode(), b"base64") for match in matches]


def find_zip_document_images(archive: ZipFile, budget: Budget) -> list[EncodedFile]:
    """Return the smallest images in an Office Open XML or OpenDocument `archive`."""
    from mailfilter.message.attachments.archives import read_zip_member

    entries = [entry for entry in archive.infolist() if any(name in entry.filename for name in _MEDIA_DIRECTORIES)]
    images, remaining_size = [], MAX_EMBEDDED_IMAGE_SIZE
    for entry in sorted(entries, key=lambda entry: entry.file_size)[:MAX_EMBEDDED_IMAGE_COUNT]:
        if (remaining_size := remaining_size - entry.file_size) < 0:
            break
        if is_image(content := read_zip_member(archive, entry, entry.file_size, budget)):
            images.append(EncodedFile(content))
    return images


def find_ole_images(data: bytes) -> list[EncodedFile]:
    """Return the PNG and JPEG images in an Office 97-2003 file, which stores them unchanged and usually contiguous."""
    data = data[:MAX_EMBEDDED_IMAGE_SIZE]
    images = []
    for start_marker, end_marker in ((b"\x89PNG\r\n", b"IEND\xaeB`\x82"), (_JPEG_MAGIC, b"\xff\xd9")):
        for piece in data.split(start_marker, MAX_EMBEDDED_IMAGE_COUNT // 2)[1:]:
            images.append(EncodedFile(start_marker + piece.partition(end_marker)[0] + end_marker))
    return images


def has_blocks(text: str) -> bool:
    """Return whether `text` has enough block characters to draw a QR code."""
    # Substring tests are many times faster than the pattern.
    has_block = not text.isascii() and ("█" in text or "▀" in text or "■" in text or "⬛" in text)
    return has_block and re.subn(_BLOCK_PATTERN, "", text, count=_MIN_BLOCK_COUNT)[1] == _MIN_BLOCK_COUNT
