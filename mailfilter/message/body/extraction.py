"""Selects the parts that a mail client would show, and extracts their text and markup. Never raises."""

import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from mailfilter.message.body.condensing import (
    MAX_SCAN_LENGTH,
    MAX_TEXT_LENGTH,
    TAIL_LENGTH,
    normalize_whitespace,
    reduce_text,
    truncate_middle,
)
from mailfilter.message.body.links import find_text_links, normalize_links, truncate_links
from mailfilter.message.body.obfuscation import has_obfuscated_words
from mailfilter.message.body.plain_text import (
    apply_rtl_overrides,
    strip_ascii_armor,
    strip_page_armor,
    strip_uuencoded_files,
    unwrap_flowed_text,
)
from mailfilter.message.body.vertical import MAX_ROW_COUNT, has_isolated_letters, read_columns
from mailfilter.message.html.links import Anchor
from mailfilter.message.media.detection import (
    Drawing,
    EncodedFile,
    find_page_drawing,
    find_page_images,
    find_text_drawing,
)
from mailfilter.message.mime.charsets import decode_html, decode_text
from mailfilter.message.mime.transfer import decode_transfer_encoding, unquote_from_lines
from mailfilter.message.mime.tree import Part

if TYPE_CHECKING:
    from mailfilter.message.html.page import Page

MAX_TEXT_PART_COUNT = 2000
# Charset detection has a fixed cost per part, so the part limit grows with the message size.
_BASE_TEXT_PART_COUNT, _BYTES_PER_PART = 50, 4000
# These limits are shared by all parts of a message. Bytes beyond MAX_TEXT_SIZE are removed from the middle.
MAX_TEXT_SIZE = 8 << 20
MAX_HTML_TAG_COUNT = 150_000
_BASE_HTML_TAG_COUNT, _BYTES_PER_TAG = 6000, 24
MAX_MARKUP_LENGTH = 1000
MAX_VERBATIM_TEXT_LENGTH = 20_000

_TEXT_HTML = b"text/html"
_MIN_PART_TEXT_LENGTH = 100
_MAX_PREVIEW_LENGTH = 300
_SHORT_BODY_LENGTH = 200
_MAX_CACHED_BODY_SIZE, _MAX_CACHE_ENTRY_COUNT = 50_000, 1500
_HTML_START_PATTERN = re.compile(rb"\s{0,1000}+<(?:!doctype html|html|body|head)[\s>]", re.I)


class Body(NamedTuple):
    text: str
    markup: str
    links: tuple[Anchor, ...]
    flags: list[str]
    # The names of the files that were uuencoded in the text.
    file_names: list[str]
    # What may contain a QR code.
    images: list[EncodedFile]
    drawings: list[Drawing]
    # The start of each part that `text` may hold only in reduced form, with its original white space.
    verbatim_texts: list[str]


class _PartContent(NamedTuple):
    """The content extracted from one part. `is_visible` is true if the part displays any text or image."""

    text: str
    is_visible: bool
    markup: str
    links: tuple[Anchor, ...]
    flags: list[str]
    file_names: list[str]
    images: list[EncodedFile]
    drawing: Drawing | None
    # Empty unless `text` may be reduced.
    verbatim_text: str


# Campaigns and newsletters repeat the same body many times. The cache holds the extracted content, not the body.
_part_cache: dict[object, _PartContent] = {}


def extract_body(parts: list[Part]) -> Body:
    part_types = b" ".join([b" ".join((part.media_type, part.charset.lower(), part.encoding)) for part in parts[:10]])
    text_parts = [part for part in parts if part.is_text and part.body and not part.body.isspace()]
    if len(text_parts) == 1:
        contents = [_extract_part_cached(text_parts[0], 1.0)]
        text = contents[0].text
        inline_text = "" if text_parts[0].is_attachment else text
    else:
        text, inline_text, contents = _extract_parts(text_parts)
    markup = " ".join([part_types.decode("latin-1"), *[content.markup for content in contents if content.markup]])
    links = truncate_links([link for content in contents for link in content.links])
    flags = [flag for content in contents for flag in content.flags]
    file_names = [name for content in contents for name in content.file_names]
    if len(inline_text) < _SHORT_BODY_LENGTH:
        flags.append("short-body")
    images = [image for content in contents for image in content.images]
    drawings = [content.drawing for content in contents if content.drawing]
    verbatim_texts = [
        content.verbatim_text or content.text
        for content in contents
        if content.verbatim_text or content.text not in text
    ]
    markup = markup[:MAX_MARKUP_LENGTH].replace("\0", "")
    return Body(text, markup, links, flags, file_names, images, drawings, verbatim_texts)


def _extract_parts(parts: list[Part]) -> tuple[str, str, list[_PartContent]]:
    """Return the full text, the text excluding attachments, and the content of each displayed part."""
    total_size = sum([len(part.body) for part in parts])
    if len(parts) > (max_part_count := min(_BASE_TEXT_PART_COUNT + total_size // _BYTES_PER_PART, MAX_TEXT_PART_COUNT)):
        distinct_parts = list({part.body: part for part in parts}.values())
        # Keep the first and last parts, which a user is most likely to see, and the longest.
        kept_parts = {
            *distinct_parts[:5],
            *distinct_parts[-5:],
            *sorted(distinct_parts, key=lambda part: -len(part.body))[:max_part_count],
        }
        parts = [part for part in distinct_parts if part in kept_parts]
    contents: dict[int, _PartContent] = {}
    selected_branches: dict[int, int] = {}
    # Clients show the last HTML branch of a multipart/alternative, so visit HTML parts first, in reverse order.
    for is_plain, negated_index in sorted(
        [(part.media_type != _TEXT_HTML, -index) for index, part in enumerate(parts)]
    ):
        part = parts[-negated_index]
        alternative, branch = part.alternative
        if selected_branches.get(alternative, branch) == branch:
            contents[-negated_index] = content = _extract_part_cached(
                part, (len(part.body) / total_size + 1 / len(parts)) / 2
            )
            if content.is_visible and not is_plain:
                selected_branches[alternative] = branch
    indices = sorted(contents)
    text = inline_text = _join_truncated(
        [contents[index].text for index in indices if not parts[index].is_attachment], MAX_TEXT_LENGTH
    )
    if attached_texts := [contents[index].text for index in indices if parts[index].is_attachment]:
        text = f"{text} {_join_truncated(attached_texts, max(MAX_TEXT_LENGTH - len(text), TAIL_LENGTH))}".strip()
    return text, inline_text, list(contents.values())


def _extract_part_cached(part: Part, share: float) -> _PartContent:
    """Extract `part`, using the cache for small bodies. `share` is its fraction of the per-message limits."""
    if len(part.body) > _MAX_CACHED_BODY_SIZE:
        return _extract_part(part, share)
    # Python's hash has a secret key, so a sender cannot construct collisions.
    key = (
        hash(part.body),
        len(part.body),
        part.media_type,
        part.charset,
        part.encoding,
        _is_file(part),
        part.flowed,
        part.link_origin,
        share,
    )
    if len(_part_cache) >= _MAX_CACHE_ENTRY_COUNT:
        _part_cache.clear()
    content = _part_cache.get(key) or _extract_part(part, share)
    if not content.images and not content.drawing:  # these are as large as the body
        _part_cache[key] = content
    return content


def _extract_part(part: Part, share: float) -> _PartContent:
    data = decode_transfer_encoding(
        unquote_from_lines(_truncate_body(part.body, int(MAX_TEXT_SIZE * share))), part.encoding
    )
    markup_tokens: list[str] = []
    flags: list[str] = []
    anchors: list[Anchor] = []
    file_names: list[str] = []
    has_image = False
    if part.media_type != _TEXT_HTML and not _HTML_START_PATTERN.match(data):
        full_text, is_encrypted = strip_ascii_armor(
            decode_text(unwrap_flowed_text(data) if part.flowed else data, part.charset)
        )
        full_text, file_names = strip_uuencoded_files(full_text)
        anchors = find_text_links(full_text)
        images, drawing = [], find_text_drawing(full_text)
        columns = (
            read_columns(full_text.replace("\r", "").split("\n", 2 * MAX_ROW_COUNT))
            if has_isolated_letters(full_text)
            else []
        )
    else:
        max_tag_count = int(MAX_HTML_TAG_COUNT * share)
        # A small page of only tags would take 50 times as long as a real page of the same size.
        size_based_limit = int(_BASE_HTML_TAG_COUNT * share) + len(data) // _BYTES_PER_TAG
        if len(data) - len(data.replace(b"<", b"", size_based_limit + 1)) > size_based_limit:  # faster than `count`
            max_tag_count = min(max_tag_count, size_based_limit)
            markup_tokens.append("manytags")
        html = decode_html(data, part.charset)
        page = _import_page_parser()(html, max_tag_count, is_file=_is_file(part))
        images, drawing = find_page_images(html), find_page_drawing(html, page.text, page.may_have_cell_grid)
        full_text, is_encrypted = strip_page_armor(page.text)
        columns = page.columns
        anchors, has_image = page.anchors or find_text_links(page.text), "img" in page.tags
        markup_tokens += ["hiddentext"] * (page.hidden_character_count > _MAX_PREVIEW_LENGTH)
        markup_tokens += [tag[:20] for tag in page.tags]
        markup_tokens += [url[:60] for url in page.urls]
        flags += ["image"] * page.has_visible_image + ["password-form"] * (page.has_password_field and _is_file(part))
        flags += ["encoded-script"] * (
            page.has_encoded_script and len(normalize_whitespace(page.text[:100_000])) < _SHORT_BODY_LENGTH
        )
    flags += ["encrypted"] * is_encrypted
    if columns:
        full_text = " ".join([full_text, "，".join(columns)])
    if has_obfuscated_words(full_text):
        flags.append("disguised-body")
    if (displayed_text := apply_rtl_overrides(full_text)) != full_text:
        flags.append("rtl-override")
    text = reduce_text(displayed_text, int(MAX_SCAN_LENGTH * share))
    return _PartContent(
        text,
        bool(text) or has_image,
        " ".join(markup_tokens),
        normalize_links(anchors, part.link_origin),
        flags,
        file_names,
        images,
        drawing,
        displayed_text[:MAX_VERBATIM_TEXT_LENGTH] if len(displayed_text) > MAX_TEXT_LENGTH else "",
    )


def _is_file(part: Part) -> bool:
    return part.is_attachment or bool(part.file_name_fields)


def _truncate_body(body: bytes, max_size: int) -> bytes:
    """Remove the middle of `body` beyond `max_size`, at line boundaries if possible, so that base64 stays aligned."""
    if len(body) <= max_size:
        return body
    body = body.rstrip()
    end, start = max_size // 2, max(len(body) - max_size // 2, max_size // 2)
    return (
        body[: body.rfind(b"\n", end // 2, end) + 1 or end] + body[body.find(b"\n", start, start + 1000) + 1 or start :]
    )


def _join_truncated(texts: list[str], max_length: int) -> str:
    """Join the distinct `texts` in about `max_length` characters, truncating the longest so that none is displaced."""
    texts = list(dict.fromkeys(filter(None, texts)))
    if len(joined := " ".join(texts)) <= max_length:
        return joined
    remaining_length, length_per_text = max_length, max_length
    for index, length in enumerate(sorted(map(len, texts))):
        length_per_text = remaining_length // (len(texts) - index)
        if length > length_per_text:
            break
        remaining_length -= length
    joined = " ".join([truncate_middle(text, max(length_per_text, _MIN_PART_TEXT_LENGTH)) for text in texts])
    return joined if length_per_text >= _MIN_PART_TEXT_LENGTH else truncate_middle(reduce_text(joined), max_length)


@cache
def _import_page_parser() -> Callable[..., Page]:
    """Import the HTML parser lazily: the import is slow, and plain-text mail does not need it."""
    from mailfilter.message.html.page import parse_page

    return parse_page
