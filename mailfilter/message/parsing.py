"""Parses raw mail into a ParsedMessage, and computes the hashes that identify it. Never raises.

Only the header fields in `_EXCERPT_FIELD_NAMES` reach the excerpt. Delivery agents, mail clients and other filters add
arbitrary fields, from which a model would learn which folder a message was stored in.
"""

import re
from binascii import crc32
from collections.abc import Iterable
from functools import lru_cache
from itertools import compress
from typing import TYPE_CHECKING
from unicodedata import normalize

from mailfilter.message.attachments.extraction import AttachedFile, AttachmentExtractor, sanitize_file_name
from mailfilter.message.body.condensing import normalize_whitespace, truncate_middle
from mailfilter.message.body.obfuscation import has_obfuscated_words
from mailfilter.message.body.plain_text import apply_rtl_overrides
from mailfilter.message.content import extract_content
from mailfilter.message.headers.parsing import MAX_FIELD_LENGTH, decode_field, parse_header_and_body
from mailfilter.message.headers.subject import MAX_SUBJECT_LENGTH, parse_recorded_prefix, strip_subject_prefixes
from mailfilter.message.identity import compute_identity
from mailfilter.message.mime.tree import MAX_PARSE_BUDGET, parse_mime_tree
from mailfilter.message.parsed import ParsedMessage

if TYPE_CHECKING:
    from mailfilter.message.headers.upstream_filters import RecordedVerdict

MAX_FILE_NAME_COUNT = 60
MAX_FILE_NAMES_LENGTH = 1000
MAX_EXCERPT_FIELD_LENGTH = 300
MAX_EXCERPT_FIELD_COUNT = 40
MAX_ADDRESS_FIELD_LENGTH = 500

_EXCERPT_FIELD_NAMES = frozenset(
    b"from to cc reply-to sender date message-id in-reply-to references received organization mime-version "
    b"content-type content-transfer-encoding content-disposition content-language content-class user-agent x-mailer "
    b"x-mimeole x-priority x-msmail-priority importance precedence list-id list-unsubscribe mailing-list errors-to "
    b"x-originating-ip x-sender x-accept-language thread-index auto-submitted disposition-notification-to "
    b"feedback-id x-php-originating-script".split()
)
_TRAILING_SPACE_PATTERN = re.compile(rb"\n(?<=[ \t]\n)")


class MessageParser:
    """Parses one message. `subject_prefix` is the Subject prefix that tagging may have added."""

    __slots__ = (
        "_body",
        "_charset",
        "_original_subject",
        "_parsed",
        "_subject_prefix",
        "_tree",
        "header",
        "subject",
        "verbatim_texts",
    )

    def __init__(self, raw: bytes, subject_prefix: str = "") -> None:
        self.header, self._body = parse_header_and_body(raw)
        self._subject_prefix = subject_prefix
        self._parsed: ParsedMessage | None = None
        self.verbatim_texts: list[str] = []  # see Body; set by `parse_content`
        self._tree = parse_mime_tree(self.header, self._body)
        self._charset = self._tree.leaves[0].charset if self._tree.leaves else b""
        self._original_subject = decode_field(self.header.get(b"subject"), self._charset)
        self.subject = strip_subject_prefixes(
            normalize_whitespace(apply_rtl_overrides(self._original_subject)), subject_prefix
        )[:MAX_SUBJECT_LENGTH]

    @property
    def is_too_complex(self) -> bool:
        """Whether the MIME structure exceeds the parse budget for its size. `compute_identity` is then slow."""
        return not self._tree.is_complete

    @property
    def charset(self) -> bytes:
        """The first part's charset, which is a hint for raw 8-bit text in the header."""
        return self._charset

    def parse_content(self) -> ParsedMessage:
        self._parsed = self._parsed or self._parse_content()
        return self._parsed

    def _parse_content(self) -> ParsedMessage:
        extractor = AttachmentExtractor(self._tree.leaves, len(self._body))
        body = extract_content(extractor)
        self.verbatim_texts = body.verbatim_texts
        original_sender, sender = _parse_address_field(self.header.get(b"from"), self._charset)
        files = extractor.files + [
            AttachedFile("application/octet-stream", sanitize_file_name(name)) for name in body.file_names
        ]
        file_names, attachments = _format_file_list(files) if files else ("", ())
        flags = {*extractor.flags, *body.flags}
        sender_and_subject = f"{original_sender} {self._original_subject}"
        if has_obfuscated_words(sender_and_subject, 1):
            flags.add("disguised")
        if "\u202e" in sender_and_subject or any(
            "\u202e" in file.name or "\u202e" in file.archive_name for file in attachments
        ):
            flags.add("rtl-override")
        if self.is_too_complex:
            flags.add("too-complex")
        if self._is_from_discussion_list():
            flags.add("discussion-list")
        return ParsedMessage(
            header=self._build_excerpt_header(),
            subject=normalize("NFC", self.subject),
            text=normalize("NFC", body.text),
            file_names=file_names,
            markup=body.markup,
            sender=sender,
            reply_to=_parse_address_field(self.header.get(b"reply-to"), self._charset)[1],
            links=body.links,
            attachments=attachments,
            flags=frozenset(flags),
        )

    def compute_identity(self) -> bytes:
        """Return the 16-byte ledger key of this message, which relaying, tagging and storage do not change."""
        parts = (
            parse_mime_tree(self.header, self._body, MAX_PARSE_BUDGET) if self.is_too_complex else self._tree
        ).leaves
        original_subject = self._original_subject
        if self.is_too_complex:
            original_subject = decode_field(self.header.get(b"subject"), parts[0].charset if parts else b"")
        subject = strip_subject_prefixes(
            normalize_whitespace(original_subject), self._subject_prefix, parse_recorded_prefix(self.header)
        )[:MAX_SUBJECT_LENGTH]
        return compute_identity(self.header, subject, parts)

    def compute_fingerprint(self) -> bytes:
        """Return a 16-byte hash that only copies with the same displayed content share.

        Releases and corrections are matched by it.
        """
        from mailfilter.message.fingerprint import compute_fingerprint

        return compute_fingerprint(
            self.header, self._tree.segments, (self._subject_prefix, parse_recorded_prefix(self.header))
        )

    def compute_header_key(self) -> int:
        """Return a cheap 32-bit key that is equal for messages with equal fingerprints or identities. It is stored."""
        get = self.header.get
        return crc32(b"\0".join((get(b"message-id"), get(b"from"), get(b"date"))).translate(None, b"\r\n\t\v\f >"))

    def parse_recorded_verdict(self) -> RecordedVerdict | None:
        """Return the verdict that a filter recorded in this copy's header at delivery, if any."""
        from mailfilter.message.headers.upstream_filters import parse_recorded_verdict

        return parse_recorded_verdict(self.header)

    def _is_from_discussion_list(self) -> bool:
        """Return whether a list that accepts posts sent it. List-Id and List-Unsubscribe also occur in newsletters."""
        get = self.header.get
        if post := get(b"list-post"):
            return not post.strip().lower().startswith(b"no")
        return bool(get(b"mailing-list") or get(b"x-beenthere") or get(b"x-mailing-list"))

    def _build_excerpt_header(self) -> bytes:
        fields = list(compress(self.header.last_fields, map(_EXCERPT_FIELD_NAMES.__contains__, self.header.last_names)))
        del fields[:-MAX_EXCERPT_FIELD_COUNT]
        header = b"\n".join([field[:MAX_EXCERPT_FIELD_LENGTH] for field in fields])
        if _TRAILING_SPACE_PATTERN.search(header):
            header = b"\n".join(map(_trim_field, fields))
        return header.replace(b"\0", b"").rstrip()


def populate_excerpts(messages: Iterable[MessageParser]) -> None:
    """Parse the content of all `messages` now.

    Running one stage over a whole batch is about 10% faster than running every stage per message, because the stage's
    code stays in the CPU caches.
    """
    for message in messages:
        message.parse_content()


def _format_file_list(files: list[AttachedFile]) -> tuple[str, tuple[AttachedFile, ...]]:
    """Return the distinct words of the file names, and at most MAX_FILE_NAME_COUNT distinct `files`."""
    files = list(dict.fromkeys(files))
    if len(files) > MAX_FILE_NAME_COUNT:
        # Put the first file with each extension in front, so that many documents cannot displace one executable.
        first_by_extension = {file.name.rpartition(".")[2].lower(): file for file in reversed(files)}
        files = list(dict.fromkeys([*reversed(first_by_extension.values()), *files]))
        del files[MAX_FILE_NAME_COUNT // 2 : -MAX_FILE_NAME_COUNT // 2]
    words = normalize_whitespace(" ".join([file.name for file in files])).split()
    names = truncate_middle(" ".join(dict.fromkeys(words)), MAX_FILE_NAMES_LENGTH)
    return normalize("NFC", names), tuple(files)


def _parse_address_field(value: bytes, charset: bytes) -> tuple[str, str]:
    """Return the decoded text of `value`, both unnormalized and normalized."""
    return _decode_address_field(_truncate_address_field(value, 2000), charset) if value else ("", "")


@lru_cache(maxsize=1024)
def _decode_address_field(value: bytes, charset: bytes) -> tuple[str, str]:
    decoded = _truncate_address_field(decode_field(value, charset), MAX_ADDRESS_FIELD_LENGTH)
    return decoded, normalize("NFC", normalize_whitespace(decoded))


def _truncate_address_field[Text: (bytes, str)](addresses: Text, max_length: int) -> Text:
    """Remove the middle of `addresses` beyond `max_length`, so that a long display name cannot displace the address."""
    if len(addresses) <= max_length:
        return addresses
    return addresses[: max_length // 2] + addresses[-max_length // 2 :]


def _trim_field(field: bytes) -> bytes:
    return b"\n".join(map(bytes.rstrip, field[:MAX_FIELD_LENGTH].split(b"\n")))[:MAX_EXCERPT_FIELD_LENGTH].rstrip()
