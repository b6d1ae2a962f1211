"""The types that every mail source yields: entries, batches and folder roles."""

from collections.abc import Callable, Container, Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

from mailfilter.errors import MailfilterError

MAX_BATCH_ENTRY_COUNT = 256
MAX_BATCH_BYTES = 4 << 20


class UnreadableSourceError(MailfilterError):
    """A file in a folder is not mail or cannot be read. It is reported and skipped."""


class FolderRole(StrEnum):
    """The purpose of a folder in an account."""

    INBOX = "inbox"
    ARCHIVE = "archive"
    NOT_SPAM = "not spam"  # where users file false positives
    UNKNOWN = "unknown"
    JUNK = "junk"
    # The remaining roles imply neither ham nor spam.
    TRASH = "trash"
    SENT = "sent"
    DRAFTS = "drafts"
    ALL_MAIL = "all mail"
    CHATS = "chats"
    VIRUS = "virus"
    QUARANTINE = "quarantine"
    PHISHING = "phishing"
    BULK = "bulk"
    NOT_MAIL = "not mail"
    UNKNOWN_LANGUAGE = "unknown language"  # Gmail labels that may mean Sent or Trash
    EXCLUDED = "excluded"


class Entry(NamedTuple):
    """One message in a folder. It is cheap to create and to send to another process.

    `raw` is None for a file, which `read_entry` opens, and for IMAP mail until its batch's `fetch` has run.
    `location_hash` is a signed 64-bit hash that is stable while the message is unchanged, so that a later run can
    skip it. It is 0 if hashes were not requested, and for standard input.
    `unread` is true unless the folder records that the message was read.
    `error_message` describes an error during listing, which `read_entry` raises.
    `answered`, `forwarded` and `flagged` are the flags that the folder records. They do not affect `location_hash`.
    `arrived_at` is the delivery time as a Unix timestamp. It is 0 if the folder does not record it, and may be 0 if
    hashes were not requested.
    `verdict` is set by `sort`, and then replaces our header field, which any sender can forge in hosted mail: "spam"
    or "rule" if a filter put the message in Junk, "ham" or "unsure" if it reached the inbox, and otherwise "none".
    `junk_keyword` is True for the keyword $Junk, False for $NotJunk, and None for neither.
    `is_truncated` is true if `fetch` downloaded only a prefix of the message.
    """

    source: str
    raw: bytes | None = None
    location_hash: int = 0
    unread: bool = True
    error_message: str = ""
    answered: bool = False
    forwarded: bool = False
    flagged: bool = False
    arrived_at: float = 0.0
    verdict: str = ""
    junk_keyword: bool | None = None
    is_truncated: bool = False


class Batch(NamedTuple):
    """Up to a few hundred entries, or a few megabytes, of one folder.

    `origin` is the folder's absolute path, or its URL without a password. `spam` is the label that the folder
    implies, and None outside `--mailbox`. `fetch` yields the given entries ready for `read_entry`, in groups of
    bounded size, and is valid until the next batch is requested.

    In an account, `name` is the folder name as a mail client displays it. `is_role_inferred` is true if the folder's
    own name is not recognized, so that its label is inherited from its parent or defaults to ham.
    A folder that is neither ham nor spam has no label, and no entries unless they were requested; `skip_reason` is
    then its role. `account` is the account's path or URL, and `owner` its login or address, or "" if unknown.
    `has_read_flags` is false if the folder does not store read state, as with loose files; `unread` is then a default.
    `unknown_labels` are the Gmail labels that were not understood, if no other label determines the folder.
    `has_read_mail` is true if the folder is known to contain a read message, whether or not it is in `entries`.
    `omitted_count` counts the messages that were listed but omitted, because they are also in another folder.

    `progress` estimates the fraction of the PATH that is complete after this batch, from 0 to 1. For a pipe it is 0.
    """

    origin: str
    entries: list[Entry]
    spam: bool | None = None
    fetch: Callable[[list[Entry]], Iterable[list[Entry]]] = lambda entries: [entries]
    name: str = ""
    skip_reason: str = ""
    progress: float = 0.0
    role: FolderRole = FolderRole.UNKNOWN
    is_role_inferred: bool = False
    account: str = ""
    owner: str = ""
    has_read_flags: bool = False
    unknown_labels: tuple[str, ...] = ()
    has_read_mail: bool = False
    omitted_count: int = 0


def parse_junk_keyword(keywords: Container[bytes]) -> bool | None:
    """Return `Entry.junk_keyword` for lowercase `keywords`. Both together count as neither (RFC 9051, section 2.3.2).

    Thunderbird's `NonJunk` is ignored, because its filter sets that on all the mail that it accepts.
    """
    is_junk = b"$junk" in keywords
    return None if is_junk == (b"$notjunk" in keywords) else is_junk


def compute_location_hash(location: str, content: bytes = b"") -> int:
    """Hash `content` together with `location`, so that a message moved to another folder gets a new hash."""
    from xxhash import xxh3_64_intdigest

    seed = xxh3_64_intdigest(location.encode(errors="surrogateescape"))
    return xxh3_64_intdigest(content, seed) - (1 << 63)


def group_entries(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Split `entries` into lists that end at MAX_BATCH_ENTRY_COUNT entries or MAX_BATCH_BYTES."""
    group: list[Entry] = []
    byte_count = 0
    for entry in entries:
        group.append(entry)
        if entry.raw:
            byte_count += len(entry.raw)
        if byte_count >= MAX_BATCH_BYTES or len(group) >= MAX_BATCH_ENTRY_COUNT:
            yield group
            group, byte_count = [], 0
    if group:
        yield group
