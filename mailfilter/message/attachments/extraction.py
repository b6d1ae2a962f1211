"""Extracts the text in a message's attachments as additional parts, and lists the files. Never raises.

A file's format is detected from its magic bytes and its name, as the program that opens it would, regardless of the
declared media type. A file that is corrupt, nested too deeply or over budget yields its name and what was already read.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from mailfilter.message.attachments.budget import STEP_COST, Budget, OverBudgetError
from mailfilter.message.body.condensing import truncate_middle
from mailfilter.message.headers.parsing import parse_header_and_body
from mailfilter.message.html.links import LinkOrigin
from mailfilter.message.media.detection import EncodedFile, find_ole_images, find_zip_document_images, is_image
from mailfilter.message.mime.transfer import decode_transfer_encoding
from mailfilter.message.mime.tree import Part, parse_mime_tree
from mailfilter.message.mime.uuencode import UUENCODE_LABELS, decode_uuencoded_part

if TYPE_CHECKING:
    from mailfilter.message.attachments.archives import ArchiveMember

MAX_NESTING_DEPTH = 4
MAX_NAME_LENGTH = 100

_TEXT_PLAIN, _TEXT_HTML = b"text/plain", b"text/html"
_PAGE_EXTENSIONS = (".htm", ".html", ".shtml", ".shtm", ".xhtml", ".xht", ".hta", ".svg")
_PAGE_MEDIA_TYPES = (b"image/svg+xml", b"application/xhtml+xml")
_PAGE_START_PATTERN = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*+(?:<\?xml[^>]*+>\s*+)?<(?:!doctype (?:html|svg)|html|body|head|svg|script)[\s>]", re.I
)
_MESSAGE_EXTENSIONS = (".eml", ".mht", ".mhtml")
_MESSAGE_START_PATTERN = re.compile(
    rb"(?:received|return-path|delivered-to|from|mime-version|message-id|date|subject): ", re.I
)
_CALENDAR_START_PATTERN = re.compile(rb"(?:\xef\xbb\xbf)?\s*+BEGIN:VCALENDAR", re.I)
_RTF_MAGIC = b"{\\rt"  # Word does not require the "f"
_ZIP_MAGIC, _OLE_MAGIC, _TNEF_MAGIC = b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x78\x9f\x3e\x22"
# The bytes of a part that identify its format. The magic number of a PDF may come later.
_PREFIX_SIZE = 1000
_PDF_MAGIC = b"%PDF-"
_RAR4_MAGIC, _RAR5_MAGIC, _7Z_MAGIC, _GZIP_MAGIC = (
    b"Rar!\x1a\7\0",
    b"Rar!\x1a\7\1\0",
    b"7z\xbc\xaf\x27\x1c",
    b"\x1f\x8b\x08",
)


class AttachedFile(NamedTuple):
    """For an archive member, `media_type` is "" and `archive_name` names the attachment that contains it."""

    media_type: str
    name: str
    archive_name: str = ""


class AttachmentExtractor:
    """`parts` are the message's parts, each followed or replaced by the parts extracted from it.

    `pdfs` and `images` are only collected: `MediaDecoder` decodes them in a child process.
    """

    __slots__ = ("_budget", "_listing_budget", "files", "flags", "images", "parts", "pdfs")

    def __init__(self, parts: list[Part], message_size: int) -> None:
        self.parts: list[Part] = []
        self.files: list[AttachedFile] = []
        self.flags: list[str] = []
        self.pdfs: list[EncodedFile] = []
        self.images: list[EncodedFile] = []
        self._budget = Budget.from_message_size(message_size)
        # A separate budget, so that a file that is expensive to open cannot hide the names of later files.
        self._listing_budget = Budget(self._budget.remaining)
        self._add_parts(parts, 0)

    def _add_parts(self, parts: list[Part], depth: int) -> None:
        for part in parts:
            if part.encoding in UUENCODE_LABELS:
                part = decode_uuencoded_part(part)
            if part.file_name_fields or part.media_type not in (_TEXT_PLAIN, _TEXT_HTML):
                self._add_part(part, "", depth)
            else:
                self.parts.append(part)

    def _add_part(self, part: Part, name: str, depth: int) -> None:
        """Add `part` and its contents. If `name` is "", the file name comes from the part's header."""
        index = len(self.parts)
        self.parts.append(part)
        try:
            self._listing_budget.consume(STEP_COST * (1 + 5 * b"".join(part.file_name_fields).count(b"=?")))
        except OverBudgetError:
            self.flags.append("too-complex")
            return
        name = sanitize_file_name(name or part.file_name)
        if name:
            self.files.append(AttachedFile(part.media_type.decode(), name))
        if part.media_type.startswith(b"image/"):
            self.flags.append("image")
        # Clients display these parts unchanged, regardless of their magic bytes.
        is_displayed = part.media_type in (_TEXT_PLAIN, _TEXT_HTML) and not part.is_attachment
        # Each format and library raises different exceptions, and the rest of the message must still be parsed.
        with suppress(Exception):
            if depth < MAX_NESTING_DEPTH and self._open_part(part, name, depth) and part.is_text and not is_displayed:
                del self.parts[index]

    def _open_part(self, part: Part, name: str, depth: int) -> bool:
        """Extract the contents of `part`, and return whether its format is supported."""
        prefix, lowercase_name = decode_transfer_encoding(part.body[:_PREFIX_SIZE], part.encoding), name.lower()
        # A file can be valid in one of these formats and also in another.
        if _PDF_MAGIC in prefix or (lowercase_name.endswith(".pdf") and len(part.body) > _PREFIX_SIZE):
            self.pdfs.append(EncodedFile(part.body, part.encoding))
        if is_image(prefix):
            self.images.append(EncodedFile(part.body, part.encoding))
        if prefix.startswith((_ZIP_MAGIC, _RAR4_MAGIC, _RAR5_MAGIC, _7Z_MAGIC, _GZIP_MAGIC)) or prefix.startswith(
            b"ustar", 257
        ):
            self._open_archive(self._decode_content(part), name, depth)
        elif prefix.startswith(_OLE_MAGIC):
            self._open_ole_file(self._decode_content(part), depth)
        elif prefix.startswith(_RTF_MAGIC):
            from mailfilter.message.attachments import office, rtf

            self._add_text(
                rtf.extract_rtf_text(self._decode_content(part), self._budget, office.MAX_DOCUMENT_LENGTH), "document"
            )
        elif prefix.startswith(_TNEF_MAGIC):
            from mailfilter.message.attachments.tnef import iter_tnef_files

            for media_type, inner_name, content in iter_tnef_files(self._decode_content(part), self._budget):
                self._add_part(_build_part(media_type, content, is_attachment=bool(inner_name)), inner_name, depth + 1)
        elif part.media_type.endswith(b"pkcs7-mime") or lowercase_name.endswith(".p7m"):
            self._open_smime(self._decode_content(part), name, depth)
        elif part.media_type == b"application/pgp-encrypted":
            self.flags.append("encrypted")
        elif _CALENDAR_START_PATTERN.match(prefix):
            self._open_calendar(part)
        elif part.media_type == _TEXT_HTML:
            return False
        elif (
            part.media_type in _PAGE_MEDIA_TYPES
            or lowercase_name.endswith(_PAGE_EXTENSIONS)
            or _PAGE_START_PATTERN.match(prefix)
        ):
            self.parts.append(part._replace(media_type=_TEXT_HTML, is_attachment=True, alternative=(0, 0)))
        elif lowercase_name.endswith(_MESSAGE_EXTENSIONS) or (
            not part.is_text and _MESSAGE_START_PATTERN.match(prefix)
        ):
            self._open_message(self._decode_content(part), depth, is_attachment=True)
        elif lowercase_name.endswith((".txt", ".csv")) and not part.is_text:
            self.parts.append(part._replace(media_type=_TEXT_PLAIN, is_attachment=True, alternative=(0, 0)))
        else:
            return False
        return True

    def add_pdf_text(self, text: str) -> None:
        self._add_text(text, "pdf")

    def _decode_content(self, part: Part) -> bytes:
        self._budget.consume(len(part.body) + 10 * STEP_COST)
        return decode_transfer_encoding(part.body, part.encoding)

    def _add_text(self, text: str, origin: LinkOrigin) -> None:
        self._budget.record_cost(5 * len(text))  # for processing the text later
        self.parts.append(
            _build_part(_TEXT_PLAIN, text.encode(errors="replace"), b"utf-8", is_attachment=True, origin=origin)
        )

    def _open_ole_file(self, data: bytes, depth: int) -> None:
        from mailfilter.message.attachments import office, outlook

        ole_file = office.open_ole_file(data, self._budget)
        if outlook.is_outlook_message(ole_file):
            self._open_message(outlook.convert_outlook_message(ole_file, self._budget), depth, is_attachment=True)
        elif (text := office.extract_ole_text(ole_file, self._budget)) is None:
            self.flags.append("encrypted-document")
        else:
            self._add_text(text, "document")
            self.images += find_ole_images(data)

    def _open_calendar(self, part: Part) -> None:
        from mailfilter.message.attachments.calendar import extract_calendar_html, extract_calendar_text

        data = self._decode_content(part)
        # Clients show an invitation in addition to the alternative that they select.
        for media_type, extract in ((_TEXT_PLAIN, extract_calendar_text), (_TEXT_HTML, extract_calendar_html)):
            if content := extract(data):
                self.parts.append(
                    _build_part(media_type, content, part.charset, is_attachment=part.is_attachment, origin="calendar")
                )

    def _open_smime(self, data: bytes, name: str, depth: int) -> None:
        from mailfilter.message.attachments.smime import extract_signed_content

        if name.lower() == "smime.p7m":
            self.files.pop()  # clients show the enclosed message, not an attachment
        if (content := extract_signed_content(data, self._budget)) is None:
            self.flags.append("encrypted")
        else:
            self._open_message(content, depth, is_attachment=False)

    def _open_message(self, raw: bytes, depth: int, *, is_attachment: bool) -> None:
        """Parse `raw` as a forwarded message, so that its Subject is extracted too."""
        tree = parse_mime_tree(
            *parse_header_and_body(b"Content-Type: message/rfc822\n\n" + raw), self._budget.remaining // 8 + 1
        )
        self._budget.record_cost(8 * tree.cost)
        # Alternatives are keyed by offset. Shift the keys so that they cannot collide with another message's.
        key_offset = len(self.parts) << 32
        parts = [
            part._replace(
                is_attachment=is_attachment or part.is_attachment,
                alternative=(part.alternative[0] + key_offset, part.alternative[1])
                if part.alternative[0]
                else part.alternative,
            )
            for part in tree.leaves
        ]
        self._add_parts(parts, depth + 1)

    def _open_archive(self, data: bytes, name: str, depth: int) -> None:
        for member in self._iter_members(data, name):
            if member.encrypted:
                self.flags.append("encrypted-archive")
            if member.name:
                self.files.append(AttachedFile("", sanitize_file_name(member.name), name or "archive"))
            if member.content and depth + 1 < MAX_NESTING_DEPTH:
                with suppress(Exception):  # a corrupt nested archive must not hide later members
                    self._open_archive(member.content, name, depth + 1)

    def _iter_members(self, data: bytes, name: str) -> Iterator[ArchiveMember]:
        from mailfilter.message.attachments import archives, office

        if data.startswith(_ZIP_MAGIC):
            archive = archives.open_zip(data, self._budget)
            is_document = office.is_document(archive, self._budget)
            # A document with an archive's extension opens as an archive.
            if not is_document or name.lower().endswith(archives.ARCHIVE_EXTENSIONS):
                yield from archives.iter_zip_members(archive, self._budget)
            if is_document:
                self._add_text(office.extract_zip_document_text(archive, self._budget), "document")
                self.images += find_zip_document_images(archive, self._budget)
            return
        iterators_by_magic = {
            _RAR4_MAGIC: archives.iter_rar4_members,
            _RAR5_MAGIC: archives.iter_rar5_members,
            _7Z_MAGIC: archives.iter_7z_members,
            _GZIP_MAGIC: archives.iter_gzip_members,
        }
        iter_members = next(
            (iterators_by_magic[magic] for magic in iterators_by_magic if data.startswith(magic)),
            archives.iter_tar_members,
        )
        yield from iter_members(data, self._budget)


def _build_part(
    media_type: bytes, content: bytes, charset: bytes = b"", *, is_attachment: bool, origin: LinkOrigin | None = None
) -> Part:
    return Part(media_type, charset, b"", (), is_attachment, (0, 0), False, content, origin)


def sanitize_file_name(name: str) -> str:
    """Return `name` on one line, truncated with its extension intact. Bidi overrides are kept for the signals."""
    return truncate_middle(" ".join(name.replace("\0", "").split()), MAX_NAME_LENGTH)
