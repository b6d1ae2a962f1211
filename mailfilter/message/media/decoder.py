"""Sends one message's PDF files, images and drawings to a child process, within the message's limits.

Never raises an Exception. A file that is corrupt, crashes its decoder or exceeds a limit yields what was already read.
"""

import re
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from mailfilter.concurrency.blocking import can_block
from mailfilter.concurrency.limited_process import run_limited
from mailfilter.message.body.links import find_text_links, normalize_links
from mailfilter.message.html.links import Anchor, LinkOrigin
from mailfilter.message.media.content import DecodedContent
from mailfilter.message.media.detection import Drawing, EncodedFile
from mailfilter.message.mime.transfer import decode_transfer_encoding
from mailfilter.message.public_suffixes import has_listed_suffix

# Each limit is per message. Sizes are in bytes, before transfer decoding.
MAX_CPU_SECONDS = 3.0
MAX_PDF_COUNT, MAX_TOTAL_PDF_SIZE = 5, 30 << 20
MAX_IMAGE_COUNT = 30
# The total size, and the pixel count after which no further image is decoded. JPEG files are mostly photos, which are
# slow to decode, so they have separate, lower limits.
JPEG_LIMITS, OTHER_IMAGE_LIMITS = (1_500_000, 1_200_000), (4_000_000, 3_000_000)
MAX_DRAWING_COUNT = 4

_PDF_FUNCTION_PATH = "pdf:iter_pdf_content"
_MAX_CACHE_ENTRY_COUNT = 200
_WEB_URL_PATTERN = re.compile(r"https?:[^\n]++", re.I)
# Phones and PDF viewers also open an address that has no scheme.
_BARE_ADDRESS_PATTERN = re.compile(r"((?:[a-z0-9-]++\.)+[a-z]{2,24})(?:[/?#]\S*+)?", re.I)


class _FileContent(NamedTuple):
    text: str = ""
    links: tuple[Anchor, ...] = ()
    needs_password: bool = False
    pixel_count: int = 0
    cpu_seconds: float = 0.0


# Logos and campaigns repeat, and a message is parsed again after DNS verification. The keys are hashes.
_content_cache: dict[object, _FileContent] = {}


class MediaDecoder:
    """`links` and `flags` accumulate over the calls."""

    def __init__(self) -> None:
        self.links: list[Anchor] = []
        self.flags: list[str] = []
        self._cpu_seconds = 0.0

    def read_pdfs(self, files: Iterable[EncodedFile]) -> list[str]:
        """Return the text of each PDF in `files` that has any."""
        selected = _select_within_limits(files, MAX_PDF_COUNT, MAX_TOTAL_PDF_SIZE)
        return [text for file in selected if (text := self._read_file(_PDF_FUNCTION_PATH, file).text)]

    def read_images(self, files: list[EncodedFile]) -> None:
        """Read the smallest `files`: an image of a code compresses far better than a photo."""
        for is_jpeg, (max_size, remaining_pixel_count) in ((False, OTHER_IMAGE_LIMITS), (True, JPEG_LIMITS)):
            for file in _select_within_limits(
                [file for file in files if file.is_jpeg == is_jpeg], MAX_IMAGE_COUNT, max_size
            ):
                if remaining_pixel_count > 0:
                    remaining_pixel_count -= self._read_file("images:iter_image_content", file).pixel_count

    def read_drawings(self, drawings: Iterable[Drawing]) -> None:
        for drawing in islice(drawings, MAX_DRAWING_COUNT):
            self._read_file("drawings:iter_drawing_content", drawing)

    def _read_file(self, function_path: str, file: EncodedFile | Drawing) -> _FileContent:
        if self._cpu_seconds >= MAX_CPU_SECONDS or not (content := _decode_cached(function_path, file)):
            return _FileContent()
        self._cpu_seconds += content.cpu_seconds
        self.links += content.links
        self.flags += ["encrypted-document"] * content.needs_password
        return content


def _decode_cached(function_path: str, file: EncodedFile | Drawing) -> _FileContent | None:
    """Return the content of `file`, or None if the caller's blocking policy skips decoding."""
    # Python's hash has a secret key, so a sender cannot construct collisions.
    key = (function_path, hash(file))
    if (cached := _content_cache.get(key)) or not can_block(is_optional=function_path != _PDF_FUNCTION_PATH):
        return cached
    arguments = file if isinstance(file, Drawing) else [decode_transfer_encoding(*file)]
    result = run_limited(f"{__package__}.{function_path}", *arguments)
    items: list[DecodedContent] = result.items
    content = _FileContent(
        "\n".join([item.text for item in items]).strip(),
        _collect_links([payload for item in items for payload in item.qr_payloads], "qr_code")
        + _collect_links([target for item in items for target in item.link_targets], "pdf"),
        any(item.needs_password for item in items),
        sum([item.pixel_count for item in items]),
        result.cpu_seconds,
    )
    if result.is_complete:
        if len(_content_cache) >= _MAX_CACHE_ENTRY_COUNT:
            _content_cache.clear()
        _content_cache[key] = content
    return content


def _collect_links(texts: list[str], origin: LinkOrigin) -> tuple[Anchor, ...]:
    return normalize_links([link for text in dict.fromkeys(texts) for link in _parse_links(text.strip())], origin)


def _select_within_limits(files: Iterable[EncodedFile], max_count: int, max_total_size: int) -> list[EncodedFile]:
    """Return the smallest distinct `files` that fit the limits."""
    selected: dict[EncodedFile, None] = {}
    for file in sorted(files, key=lambda file: len(file.body)):
        if len(file.body) > max_total_size or len(selected) == max_count:
            break
        if file not in selected:
            selected[file] = None
            max_total_size -= len(file.body)
    return list(selected)


def _parse_links(text: str) -> list[Anchor]:
    """Return the web links in `text`. A ticket number or a payment string has none."""
    if _WEB_URL_PATTERN.fullmatch(text):
        return [Anchor(text, "")]
    if address_match := _BARE_ADDRESS_PATTERN.fullmatch(text):
        return [Anchor(f"http://{text}", "")] if has_listed_suffix(address_match[1]) else []
    return find_text_links(text)
