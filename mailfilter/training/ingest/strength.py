"""Infers a label's strength from the message's folder, its flags, and the verdict that it was delivered with."""

import time
from enum import Enum
from typing import NamedTuple

from mailfilter.message.headers.upstream_filters import RecordedVerdict
from mailfilter.sources.entry import Batch, Entry, FolderRole
from mailfilter.store.ledger.schema import LabelStrength

# A message that was moved to one of these folders loses its weak ham label.
SUSPECT_ROLES = (FolderRole.VIRUS, FolderRole.QUARANTINE, FolderRole.PHISHING, FolderRole.BULK, FolderRole.NOT_MAIL)
# If no message in a folder is marked as read, unread mail older than this may only lack the flag.
_MAX_UNREAD_AGE_SECONDS = 7 * 86400


class Handling(Enum):
    """The values are hashed into the stored location hashes, and must not change."""

    UNREAD = "unread"
    UNRECORDED = "unrecorded"  # the folder has no reliable read flags
    READ = "read"
    ANSWERED = "answered"  # or flagged
    NOT_JUNK = "not junk"  # unread in a ham folder, with the keyword $NotJunk
    DISPUTED = "disputed"  # the keyword $Junk or $NotJunk contradicts the folder


class LabeledFolder(NamedTuple):
    """An account's folder or, if `is_explicit`, all paths given for one class. `spam` is None for a skipped folder.

    `is_guessed` means that the label does not follow from the folder's own name.
    """

    name: str
    spam: bool | None
    labeler: str
    is_explicit: bool = False
    role: FolderRole = FolderRole.UNKNOWN
    is_guessed: bool = False
    account: str = ""


def infer_handling(entry: Entry, batch: Batch, has_read_mail: bool) -> Handling:
    if entry.answered or entry.flagged:
        return Handling.ANSWERED
    if batch.spam is not None and entry.junk_keyword == (not batch.spam):
        return Handling.DISPUTED
    if not entry.unread:
        return Handling.READ
    if batch.spam is False and entry.junk_keyword is False:
        return Handling.NOT_JUNK
    is_flag_reliable = has_read_mail or (
        batch.has_read_flags and not 0 < entry.arrived_at < time.time() - _MAX_UNREAD_AGE_SECONDS
    )
    return Handling.UNREAD if is_flag_reliable else Handling.UNRECORDED


def get_filing_verdict(entry: Entry, recorded: RecordedVerdict | None, *, shadow: bool) -> RecordedVerdict | None:
    """Return the verdict by which the message was filed, if known. In `shadow` mode, ours is not used for filing."""
    if entry.verdict == "rule":
        return RecordedVerdict("spam", is_from_mailfilter=True, reason="rule")
    if entry.verdict:
        return None if entry.verdict == "none" else RecordedVerdict(entry.verdict, is_from_mailfilter=True)
    if recorded and recorded.is_from_mailfilter and (shadow or recorded.reason in ("untrained", "error")):
        return None
    return recorded


def infer_label_strength(
    folder: LabeledFolder, entry: Entry, handling: Handling, verdict: RecordedVerdict | None
) -> tuple[LabelStrength | None, bool]:
    """Return the label strength (None if unlabeled), and whether a user moved the message against our verdict."""
    if folder.is_explicit:
        return LabelStrength.EXPLICIT, False
    if handling == Handling.DISPUTED:  # a keyword survives a move, so it outranks only a weaker label than a move
        read_handling = Handling.UNREAD if entry.unread else Handling.READ
        strength, is_moved = infer_label_strength(folder, entry, read_handling, verdict)
        return (strength, True) if is_moved else (None, False)
    is_opened = handling in (Handling.READ, Handling.ANSWERED)
    opposing_verdict = verdict if verdict and (verdict.verdict == "spam") != folder.spam else None
    if folder.spam:
        if opposing_verdict:
            return (
                (LabelStrength.IMPLICIT, True)
                if opposing_verdict.is_from_mailfilter
                else (LabelStrength.WEAK_READ, False)
            )
        # The site's policy put it there, which says nothing of its content.
        if verdict and verdict.reason in ("rule", "protected_name"):
            return None, False
        is_filed_by_filter = verdict or handling in (Handling.UNREAD, Handling.ANSWERED)
        return (LabelStrength.WEAK if is_filed_by_filter else LabelStrength.WEAK_READ), False
    is_filed_as_ham = folder.role in (FolderRole.ARCHIVE, FolderRole.NOT_SPAM)
    # Without a filing rule, tagged spam stays unread in the inbox. Only `sort` records that it had been in Junk.
    if opposing_verdict and opposing_verdict.is_from_mailfilter and (is_opened or is_filed_as_ham or entry.verdict):
        return LabelStrength.IMPLICIT, True
    if folder.role == FolderRole.JUNK:  # labeled ham only by $NotJunk, which a filter may have set
        return LabelStrength.WEAK, False
    if is_filed_as_ham or handling == Handling.ANSWERED:
        return LabelStrength.IMPLICIT, False
    if handling == Handling.NOT_JUNK:
        return LabelStrength.WEAK, False
    if opposing_verdict and not is_opened:
        return None, False
    if folder.role != FolderRole.INBOX:  # filed by either a user or a rule
        return (LabelStrength.WEAK if handling == Handling.UNREAD else LabelStrength.IMPLICIT), False
    return {Handling.READ: LabelStrength.WEAK_READ, Handling.UNRECORDED: LabelStrength.WEAK}.get(handling), False
