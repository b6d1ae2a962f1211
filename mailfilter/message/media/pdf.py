"""Reads the text, links and QR codes on a PDF's first pages. Runs in the child process, and raises on a corrupt file.

No script, form or embedded file is loaded.
"""

import ctypes
import math
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice

import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_api

from mailfilter.message.html.links import MAX_TARGET_LENGTH
from mailfilter.message.media.content import DecodedContent
from mailfilter.message.media.detection import has_blocks
from mailfilter.message.media.images import read_pixel_qr_codes

MAX_PAGE_COUNT = 5
MAX_RENDERED_PAGE_COUNT = 3
MAX_TEXT_LENGTH = 20_000
MAX_LINKS_PER_PAGE = 200

# About 125 dpi on A4, which resolves a code that is 15 mm wide.
_RENDER_PIXEL_COUNT = 1_500_000
# In pixels, for a code that fills the page.
_MAX_MODULE_HEIGHT = 60
# A run of dark modules is shorter than this.
_MIN_RULE_ASPECT_RATIO = 25
_MAX_HIDDEN_OBJECT_COUNT = 1000
_MAX_TARGET_SIZE = 100_000


def iter_pdf_content(data: bytes) -> Iterator[DecodedContent]:
    """Yield text and links before any page is rendered, so that they survive a timeout during rendering."""
    try:
        document = pdfium.PdfDocument(data)  # tries the empty user password
    except pdfium.PdfiumError as error:
        yield DecodedContent(needs_password=error.err_code == pdfium_api.FPDF_ERR_PASSWORD)
        return
    with document:
        pages = []
        remaining_length = MAX_TEXT_LENGTH
        for page_index in range(min(len(document), MAX_PAGE_COUNT)):
            with suppress(pdfium.PdfiumError):  # a corrupt page must not hide the others
                page = document[page_index]
                text = _extract_text(page, remaining_length) if remaining_length > 0 else ""
                remaining_length -= len(text)
                pages.append((page, text))
                yield DecodedContent(text, list(_iter_link_targets(document, page)))
        for page, text in pages[:MAX_RENDERED_PAGE_COUNT]:
            if has_blocks(text) or _exclude_text_and_rules(page):
                yield DecodedContent(qr_payloads=_read_page_codes(page))


def _extract_text(page: pdfium.PdfPage, max_length: int) -> str:
    """Return the text in NFKC, because typesetters emit ligatures, math letters and radicals that look like evasion."""
    text = page.get_textpage().get_text_bounded()[:max_length]
    # PDFium marks a hyphen at the end of a line with U+0002.
    return unicodedata.normalize("NFKC", text)[:max_length].translate(dict.fromkeys((0x02, 0xAD, 0x200B, 0xFFFE)))


def _iter_link_targets(document: pdfium.PdfDocument, page: pdfium.PdfPage) -> Iterator[str]:
    position, link = ctypes.c_int(), pdfium_api.FPDF_LINK()
    for _ in range(MAX_LINKS_PER_PAGE):
        if not pdfium_api.FPDFLink_Enumerate(page, position, link):
            return
        action = pdfium_api.FPDFLink_GetAction(link)
        # The size includes a NUL, and is 0 if the action is not a URI.
        if 1 < (size := pdfium_api.FPDFAction_GetURIPath(document, action, None, 0)) <= _MAX_TARGET_SIZE:
            buffer = ctypes.create_string_buffer(size)
            pdfium_api.FPDFAction_GetURIPath(document, action, buffer, size)
            yield buffer.value[:MAX_TARGET_LENGTH].decode(errors="replace")


def _exclude_text_and_rules(page: pdfium.PdfPage) -> bool:
    """Exclude the text and rules of `page` from rendering, which they would dominate. Return if anything remains."""
    object_count, hidden_count = pdfium_api.FPDFPage_CountObjects(page), 0
    for index in range(min(object_count, _MAX_HIDDEN_OBJECT_COUNT)):
        page_object = pdfium_api.FPDFPage_GetObject(page.raw, index)
        object_type = pdfium_api.FPDFPageObj_GetType(page_object)
        if object_type == pdfium_api.FPDF_PAGEOBJ_TEXT or (
            object_type == pdfium_api.FPDF_PAGEOBJ_PATH and _is_rule(page_object)
        ):
            pdfium_api.FPDFPageObj_SetIsActive(page_object, False)
            hidden_count += 1
    return bool(hidden_count < object_count or pdfium_api.FPDFPage_GetAnnotCount(page))


def _is_rule(path: object) -> bool:
    """Return whether `path` is one long line or thin rectangle, such as a table's border."""
    left, bottom, right, top = bounds = [ctypes.c_float() for _ in range(4)]
    pdfium_api.FPDFPageObj_GetBounds(path, *bounds)
    thickness, length = sorted((right.value - left.value, top.value - bottom.value))
    return length > _MIN_RULE_ASPECT_RATIO * thickness and bool(pdfium_api.FPDFPath_CountSegments(path) <= 5)


def _read_page_codes(page: pdfium.PdfPage) -> list[str]:
    """Render `page`, since a code may consist of an image, of several images, of vector shapes or of glyphs."""
    width, height = page.get_size()
    bitmap = page.render(scale=math.sqrt(_RENDER_PIXEL_COUNT / (width * height)), grayscale=True)
    pixels, stride = memoryview(bitmap.buffer), bitmap.stride
    # Most rows are blank, and the search takes time for each.
    runs = groupby(bytes(pixels[offset : offset + stride]) for offset in range(0, len(pixels), stride))
    rows = [row for _, run in runs for row in islice(run, _MAX_MODULE_HEIGHT)]
    return read_pixel_qr_codes(b"".join(rows), stride, len(rows))
