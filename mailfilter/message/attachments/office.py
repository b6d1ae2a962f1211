"""Extracts the start of the text in Word, Excel, PowerPoint and OpenDocument files. Raises on a corrupt file.

Libraries for these formats load the whole document, with no bound on their work. No XML parser is used, so entities
that a file declares are never expanded.
"""

import posixpath
import re
import struct
from html import unescape
from itertools import islice
from typing import TYPE_CHECKING

from mailfilter.message.attachments.archives import read_zip_member
from mailfilter.message.attachments.budget import STEP_COST, Budget, MeteredFile

if TYPE_CHECKING:
    from zipfile import ZipFile

    from olefile import OleFileIO  # type: ignore[import-untyped]

# In characters, per document. The excerpt holds a fifth of this.
MAX_DOCUMENT_LENGTH = 20_000
MAX_XML_SIZE = 1 << 20

_MAX_MEMBER_COUNT = 10
_MAX_LINK_COUNT = 20
_OLE_OPEN_BUDGET = 200_000
# The cost of one text run, in addition to its bytes.
_RUN_COST = STEP_COST // 8
# A member is read only if this much budget remains, so that OverBudgetError cannot discard the text read so far.
_MIN_MEMBER_BUDGET = 40 * STEP_COST
_MAIN_MEMBERS = ("word/document.xml", "xl/workbook.xml", "ppt/presentation.xml", "content.xml")
_TEXT_MEMBER_PATTERN = re.compile(
    r"word/(?:document|header\d|footer\d)\.xml|xl/(?:sharedStrings|worksheets/sheet1|drawings/drawing1)\.xml"
    r"|ppt/slides/slide\d\.xml|content\.xml"
)
_LINK_MEMBER_PATTERN = re.compile(
    r"(?:word|xl/worksheets|xl/drawings|ppt/slides)/_rels/(?:document|[a-z]+1)\.xml\.rels"
)
# A text run, or a tag that separates words. Word splits a word into runs wherever its style or spelling state changes.
_RUN_OR_BREAK_PATTERN = re.compile(
    rb"<(?:(?:\w{1,4}:)?t(?: [^<>]*+)?>([^<]++)|/(?:\w{1,4}:)?(?:p|si|is)>|[wa]:(?:br|tab|cr)\b)"
)
_OPEN_DOCUMENT_RUN_PATTERN = re.compile(
    rb"<(?:/?text:[^<>]*+>([^<]++)|/text:[ph]>(?=<)|text:(?:s|tab|line-break)\b[^<>]*+>(?=<))"
)
_CHARACTER_REFERENCE_PATTERN = re.compile(r"&(?:amp|lt|gt|quot|apos|#x?[0-9a-fA-F]{1,7});")
_RELATIONSHIP_PATTERN = re.compile(r"""<Relationship\s(?=[^<>]*/officeDocument["'])[^<>]*?Target=["']/?([^"'<>]++)""")
_LINK_PATTERN = re.compile(rb'Target="(https?://[^"\s]{1,2000})"')
# Sectors of 512 or 4,096 bytes, and mini sectors of 64. olefile accepts any size.
_SECTOR_SHIFTS = (b"\x09\0\x06\0", b"\x0c\0\x06\0")
# Word's control characters for paragraphs, cells and pages, and for the parts of a field such as a hyperlink.
_WORD_CONTROL_CHARACTERS = dict.fromkeys((0x07, 0x0B, 0x0C, 0x0D, 0x13, 0x14, 0x15), "\n")


def is_document(archive: ZipFile, budget: Budget) -> bool:
    return any(name in archive.NameToInfo for name in _MAIN_MEMBERS) or bool(_find_main_member(archive, budget))


def _find_main_member(archive: ZipFile, budget: Budget) -> str:
    """Return the member that `_rels/.rels` names as the document, or "". Word Online's is `word/document2.xml`."""
    if not (entry := archive.NameToInfo.get("_rels/.rels")) or budget.remaining < _MIN_MEMBER_BUDGET:
        return ""
    match = _RELATIONSHIP_PATTERN.search(read_zip_member(archive, entry, MAX_DOCUMENT_LENGTH, budget).decode("latin-1"))
    return match[1] if match and match[1] in archive.NameToInfo else ""


def extract_zip_document_text(archive: ZipFile, budget: Budget) -> str:
    """Return the text of an Office Open XML or OpenDocument `archive`, followed by its link targets."""
    main_name = _find_main_member(archive, budget)
    main_links_name = posixpath.join(posixpath.dirname(main_name), "_rels", posixpath.basename(main_name) + ".rels")
    # Sorted by name, a document's body precedes its headers, and a workbook's strings precede its sheets.
    entries = sorted(
        archive.infolist(), key=lambda entry: (entry.filename not in (main_name, main_links_name), entry.filename)
    )
    text_entries = [
        entry for entry in entries if entry.filename == main_name or _TEXT_MEMBER_PATTERN.fullmatch(entry.filename)
    ]
    link_entries = [
        entry
        for entry in entries
        if entry.filename == main_links_name or _LINK_MEMBER_PATTERN.fullmatch(entry.filename)
    ]
    runs: list[bytes] = []
    for entry in text_entries[:_MAX_MEMBER_COUNT]:
        if budget.remaining < _MIN_MEMBER_BUDGET:
            break
        pattern = _OPEN_DOCUMENT_RUN_PATTERN if entry.filename == "content.xml" else _RUN_OR_BREAK_PATTERN
        xml = read_zip_member(archive, entry, MAX_XML_SIZE, budget)
        # The pattern is tried at each "<". Real documents have about one per 20 bytes, so scan less of denser XML.
        matches = pattern.finditer(xml, 0, len(xml) if 8 * xml.count(b"<") < len(xml) else len(xml) // 4 + 10_000)
        member_runs = [run[1] or b"\n" for run in islice(matches, budget.remaining // (2 * _RUN_COST))]
        budget.consume(len(member_runs) * _RUN_COST)
        runs += member_runs
    text = b"".join(runs).decode(errors="replace")[:MAX_DOCUMENT_LENGTH]
    for entry in link_entries[:3]:
        if budget.remaining >= _MIN_MEMBER_BUDGET:
            targets = _LINK_PATTERN.findall(read_zip_member(archive, entry, MAX_DOCUMENT_LENGTH, budget))[
                :_MAX_LINK_COUNT
            ]
            text += b"\n".join([b"", *targets]).decode(errors="replace")
    budget.record_cost(text.count("&") * STEP_COST // 4)
    return _CHARACTER_REFERENCE_PATTERN.sub(lambda matches: unescape(matches[0]), text, 2000)


def open_ole_file(data: bytes, budget: Budget, base_open_limit: int = _OLE_OPEN_BUDGET) -> OleFileIO:
    """Open an OLE compound file, whose later reads are charged to `budget`."""
    from olefile import OleFileIO

    if data[30:34] not in _SECTOR_SHIFTS:
        raise ValueError("unsupported OLE sector size")
    # olefile's time is quadratic in the directory size, so opening has a small budget even in a large message.
    open_limit = min(base_open_limit + len(data) // 20, budget.remaining // 3)
    open_budget = Budget(open_limit)
    file = MeteredFile(data, open_budget)
    try:
        ole_file = OleFileIO(file)
    finally:
        budget.consume(3 * (open_limit - open_budget.remaining))
    file.budget = budget
    return ole_file


def extract_ole_text(ole_file: OleFileIO, budget: Budget) -> str | None:
    """Return the text of a Word or Excel 97-2003 document, or None for an encrypted document of any version."""

    def read_stream(name: str) -> bytes:
        content: bytes = ole_file.openstream(name).read() if ole_file.exists(name) else b""
        return content

    if document := read_stream("WordDocument"):
        flags = int.from_bytes(document[10:12], "little")
        is_encrypted = flags & 0x100
        return (
            None
            if is_encrypted
            else _extract_word_text(document, read_stream("1Table" if flags & 0x200 else "0Table"), budget)
        )
    if workbook := read_stream("Workbook"):
        return _extract_excel_text(workbook, budget)
    return None if ole_file.exists("EncryptedPackage") else ""


def _extract_word_text(document: bytes, table: bytes, budget: Budget) -> str:
    """Read the text through the piece table, which gives each piece's offset and character width (MS-DOC 2.4.1)."""
    (position,) = struct.unpack_from("<I", document, 0x1A2)
    while table[position] == 1:  # skip the formatting entries
        budget.consume(STEP_COST)
        position += 3 + struct.unpack_from("<H", table, position + 1)[0]
    piece_count = struct.unpack_from("<I", table, position + 1)[0] // 12
    text = ""
    for piece_index in range(min(piece_count, budget.remaining // STEP_COST)):
        budget.consume(STEP_COST)
        start, end = struct.unpack_from("<II", table, position + 5 + 4 * piece_index)
        (offset,) = struct.unpack_from("<I", table, position + 5 + 4 * (piece_count + 1) + 8 * piece_index + 2)
        length = min(max(end - start, 0), MAX_DOCUMENT_LENGTH - len(text))
        if offset & 1 << 30:
            offset = (offset ^ 1 << 30) // 2
            text += document[offset : offset + length].decode("cp1252", "replace")
        else:
            text += document[offset : offset + 2 * length].decode("utf-16-le", "replace")
    return text.translate(_WORD_CONTROL_CHARACTERS)


def _extract_excel_text(workbook: bytes, budget: Budget) -> str | None:
    """Read the shared string table (MS-XLS 2.4.265): its first record of 8 KB, without the continuation records."""
    shared_strings_type, password_type = 0xFC, 0x2F
    record_type = offset = size = 0
    while record_type != shared_strings_type:
        budget.consume(STEP_COST // 4)
        record_type, size = struct.unpack_from("<HH", workbook, offset)
        offset += 4 + size
        if record_type == password_type:
            return None
    record, offset = workbook[offset - size : offset], 8
    strings = []
    while offset + 3 < len(record) and budget.remaining > STEP_COST:
        budget.consume(STEP_COST // 2)
        length, flags = struct.unpack_from("<HB", record, offset)
        is_wide, has_phonetics, has_styles = flags & 1, flags & 4, flags & 8
        offset += 3
        trailer_size = 0
        if has_styles:
            trailer_size, offset = 4 * int.from_bytes(record[offset : offset + 2], "little"), offset + 2
        if has_phonetics:
            trailer_size, offset = trailer_size + int.from_bytes(record[offset : offset + 4], "little"), offset + 4
        end = offset + (length << is_wide)
        strings.append(record[offset:end].decode("utf-16-le" if is_wide else "latin-1", "replace"))
        offset = end + trailer_size
    return "\n".join(strings)
