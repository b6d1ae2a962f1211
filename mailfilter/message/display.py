"""Builds the view of a message that is shown to a user: decoded header and text, link targets and attachment names.

Never raises. The view is plain text: no string contains a control, bidirectional or invisible character, except the
line feeds in the text. A web page must still escape it.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from mailfilter.message.attachments.extraction import AttachedFile, AttachmentExtractor
from mailfilter.message.body.condensing import normalize_whitespace
from mailfilter.message.body.extraction import MAX_HTML_TAG_COUNT, MAX_TEXT_SIZE
from mailfilter.message.body.links import find_text_links
from mailfilter.message.body.plain_text import unwrap_flowed_text
from mailfilter.message.content import extract_content
from mailfilter.message.headers.parsing import FIELD_END_PATTERN, decode_field, parse_header_and_body
from mailfilter.message.html.links import Anchor
from mailfilter.message.html.page import parse_page
from mailfilter.message.mime.charsets import decode_html, decode_text
from mailfilter.message.mime.transfer import decode_transfer_encoding
from mailfilter.message.mime.tree import Part, parse_mime_tree

MAX_DISPLAY_LENGTH = 200_000
MAX_DISPLAY_ITEM_COUNT = 200

# Line breaks in HTML source are not significant, so this character marks block boundaries.
_BLOCK_SEPARATOR = "\u2029"


class MessageView(NamedTuple):
    """`fields` is the whole header as (name, value) pairs. `is_truncated` is true if `text` is incomplete."""

    subject: str
    sender: str
    to: str
    reply_to: str
    date: str
    fields: list[tuple[str, str]]
    text: str
    is_truncated: bool
    links: list[Anchor]
    attachments: list[AttachedFile]


def build_message_view(raw: bytes) -> MessageView:
    """Return what a mail client would show of `raw`: one branch of each multipart/alternative, then attached text."""
    header, body = parse_header_and_body(raw)
    leaves = parse_mime_tree(header, body).leaves
    charset = leaves[0].charset if leaves else b""
    extractor = AttachmentExtractor(leaves, len(body))
    texts: list[str] = []
    links = [link for link in extract_content(extractor).links if link.origin in ("qr_code", "pdf")]
    remaining_length = MAX_DISPLAY_LENGTH
    for part in islice(_select_displayed_parts(extractor.parts), MAX_DISPLAY_ITEM_COUNT):
        if remaining_length >= 0:
            text, anchors = _extract_text_and_links(part)
            texts.append(text)
            links += [
                Anchor(normalize_whitespace(link.target), normalize_whitespace(link.text), part.link_origin)
                for link in anchors
            ]
            remaining_length -= len(text)
    fields = [
        decode_field(field, charset).partition(":")
        for field in FIELD_END_PATTERN.split(header.raw[:MAX_DISPLAY_LENGTH])
    ]
    subject, sender, to, reply_to, date = (
        normalize_whitespace(decode_field(header.get(name), charset))
        for name in (b"subject", b"from", b"to", b"reply-to", b"date")
    )
    return MessageView(
        subject,
        sender,
        to,
        reply_to,
        date,
        fields=[(normalize_whitespace(name), normalize_whitespace(value)) for name, _, value in fields if name][
            :MAX_DISPLAY_ITEM_COUNT
        ],
        text="\n\n".join(filter(None, texts))[:MAX_DISPLAY_LENGTH],
        is_truncated=remaining_length < 0,
        links=list(dict.fromkeys(links))[:MAX_DISPLAY_ITEM_COUNT],
        attachments=[
            AttachedFile(*map(normalize_whitespace, file)) for file in extractor.files[:MAX_DISPLAY_ITEM_COUNT]
        ],
    )


def format_message_lines(raw: bytes) -> Iterator[str]:
    """Yield the view of `raw` as lines for a terminal."""
    view = build_message_view(raw)
    yield from (f"{name}: {value}" for name, value in view.fields)
    yield ""
    yield from view.text.splitlines()
    if view.is_truncated:
        yield "[the rest is not shown]"
    if view.links or view.attachments:
        yield ""
    yield from (f"[link] {link.target} {link.text}".rstrip() for link in view.links)
    yield from (f"[{file.media_type or 'in ' + file.archive_name}] {file.name}" for file in view.attachments)


def _select_displayed_parts(parts: list[Part]) -> list[Part]:
    """Return the text parts, keeping the last HTML branch of each multipart/alternative, or all if none is HTML."""
    text_parts = [part for part in parts if part.is_text and part.body.strip()]
    selected_branches = dict(part.alternative for part in text_parts if part.media_type == b"text/html")
    return [
        part
        for part in text_parts
        if selected_branches.get(part.alternative[0], part.alternative[1]) == part.alternative[1]
    ]


def _extract_text_and_links(part: Part) -> tuple[str, list[Anchor]]:
    data = decode_transfer_encoding(part.body[:MAX_TEXT_SIZE], part.encoding)
    if part.media_type == b"text/html":
        page = parse_page(decode_html(data, part.charset), MAX_HTML_TAG_COUNT, _BLOCK_SEPARATOR, joins_cells=True)
        return "\n".join(
            filter(None, map(normalize_whitespace, page.text.split(_BLOCK_SEPARATOR, MAX_DISPLAY_LENGTH)))
        ), page.anchors
    text = decode_text(unwrap_flowed_text(data) if part.flowed else data, part.charset)[: 2 * MAX_DISPLAY_LENGTH]
    return "\n".join(map(normalize_whitespace, text.splitlines())).strip(), find_text_links(text)
