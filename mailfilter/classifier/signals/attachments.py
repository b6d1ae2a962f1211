"""Classifies attachments by file name and media type. Never raises."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from mailfilter.message.attachments.extraction import AttachedFile

AttachmentKind = Literal[
    "program", "archived-program", "archived-page", "macros", "double-extension", "document", "page"
]

# File types that Windows, macOS or Android executes, installs or mounts when they are opened.
_PROGRAM_EXTENSIONS = frozenset(
    "apk appx bat chm cmd com cpl exe hta img iso jar js jse lnk msc msi msix pif ps1 reg scf scr url vbe vbs vhd "
    "vhdx wsf wsh xll".split()
)
# Common in archives of source code and saved web pages.
_COMMON_ARCHIVE_MEMBER_EXTENSIONS = frozenset("bat cmd img jar js ps1 url".split())
_MAX_PHISHING_MEMBER_COUNT = 3
_COMPRESSED_EXTENSIONS = frozenset("bz2 gz lz xz z zst".split())
_PAGE_EXTENSIONS = frozenset("htm html shtml svg xhtml".split())
_DOCUMENT_EXTENSIONS = frozenset("doc docm docx ofd pdf ppt pptx rtf wps xls xlsm xlsx".split())
_MACRO_EXTENSIONS = frozenset("docm dotm potm ppam pptm xlam xlsm xltm".split())
_IMAGE_EXTENSIONS = frozenset("gif jpeg jpg png webp".split())
_DECOY_EXTENSIONS = _DOCUMENT_EXTENSIONS | _IMAGE_EXTENSIONS | {"txt", "mp3", "mp4", "wav", "zip"}
_PROGRAM_MEDIA_TYPES = frozenset({"application/x-msdownload", "application/x-dosexec", "application/hta"})
_RIGHT_TO_LEFT_OVERRIDE = "\u202e"


def classify_attachments(attachments: Iterable[AttachedFile]) -> frozenset[AttachmentKind]:
    kinds: set[AttachmentKind] = set()
    files = [(file.media_type.lower(), file.name.lower(), file.archive_name.lower()) for file in attachments]
    member_counts = Counter(archive for _, _, archive in files)
    for media_type, name, archive in files:
        # Windows strips trailing dots and spaces from a file name.
        *stem_parts, extension = [part.strip() for part in name.rstrip(". ").split(".")]
        if not stem_parts:
            extension = ""
        is_disguised = _RIGHT_TO_LEFT_OVERRIDE in name or (
            len(stem_parts) > 1 and stem_parts[-1].rstrip("_") in _DECOY_EXTENSIONS
        )
        # A message or a report may be named after an address or a domain.
        is_program = extension in _PROGRAM_EXTENSIONS and (
            extension != "com" or is_disguised or not _is_named_after_domain(media_type, name)
        )
        # Converters name a vectorized image logo.png.svg, which is no disguise.
        is_vectorized_image = extension == "svg" and stem_parts[-1] in _IMAGE_EXTENSIONS
        if is_disguised and (is_program or (extension in _PAGE_EXTENSIONS and not is_vectorized_image)):
            kinds.add("double-extension")
        # Decompressing a.exe.gz gives a.exe, whether or not the file stores a name.
        if (
            extension in _COMPRESSED_EXTENSIONS
            and len(stem_parts) > 1
            and stem_parts[-1] in _PROGRAM_EXTENSIONS - _COMMON_ARCHIVE_MEMBER_EXTENSIONS - {"com"}
        ):
            kinds.add("archived-program")
        if extension in _MACRO_EXTENSIONS:
            kinds.add("macros")
        if archive:
            if extension in _PAGE_EXTENSIONS - {"svg"} and member_counts[archive] <= _MAX_PHISHING_MEMBER_COUNT:
                kinds.add("archived-page")
            if is_program and (
                extension not in _COMMON_ARCHIVE_MEMBER_EXTENSIONS
                or member_counts[archive] <= _MAX_PHISHING_MEMBER_COUNT
            ):
                kinds.add("archived-program")
        elif is_program or (media_type in _PROGRAM_MEDIA_TYPES and not extension):
            kinds.add("program")
        elif extension in _PAGE_EXTENSIONS:
            kinds.add("page")
        elif extension in _DOCUMENT_EXTENSIONS or media_type == "application/pdf":
            kinds.add("document")
    return frozenset(kinds)


def _is_named_after_domain(media_type: str, name: str) -> bool:
    return "@" in name or media_type.startswith(("text/", "message/", "image/"))
