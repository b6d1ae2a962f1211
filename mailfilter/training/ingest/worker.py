"""The part of reading training examples that runs in worker processes: messages become examples, and then features."""

from dataclasses import dataclass, field
from typing import NamedTuple

from mailfilter.classifier.features import extract_features
from mailfilter.config.settings import Settings
from mailfilter.feedback.correspondents import SentMessage, parse_sent_message
from mailfilter.feedback.overrides import compute_keyed_fingerprint
from mailfilter.message.excerpt import Excerpt
from mailfilter.message.headers.upstream_filters import unwrap_spam_report
from mailfilter.message.parsing import MessageParser
from mailfilter.policy.users import ADMIN_USER
from mailfilter.sources.entry import Entry, FolderRole
from mailfilter.store.ledger.schema import LabelStrength
from mailfilter.text.tokenizer import TokenizerConfig, get_tokenizer
from mailfilter.training.examples import ExampleBatch, TrainingExample, build_examples_with_excerpts
from mailfilter.training.forget import LabelWithdrawal
from mailfilter.training.ingest.spool import FolderBatch
from mailfilter.training.ingest.strength import (
    Handling,
    LabeledFolder,
    get_filing_verdict,
    infer_label_strength,
)
from mailfilter.training.ingest.tasks import (
    RESULT_BYTES_PER_MESSAGE,
    EntryWithOrigin,
    read_entry_groups,
)
from mailfilter.training.learn import MANUAL_RUN_SIZE_LIMIT


@dataclass
class ScanUpdates:
    """The results of a scan other than examples. `locations` are those of the messages that yielded no example."""

    locations: list[tuple[int, bytes]] = field(default_factory=list)
    withdrawals: list[LabelWithdrawal] = field(default_factory=list)
    sent_messages: list[SentMessage] = field(default_factory=list)


class ReadRequest(NamedTuple):
    """A worker's input. Location hashes reflect the current handling. With `tokenizer_config`, it extracts features.

    `is_first_run` means that the home has neither a ledger nor feedback.
    """

    folder: LabeledFolder
    task: list[EntryWithOrigin]
    handling_by_source: dict[str, Handling]
    tokenizer_config: TokenizerConfig | None
    is_first_run: bool


class ReadResult(NamedTuple):
    """A worker's output. `excerpts` are those of the examples, and are dropped once the features are extracted."""

    folder_batch: FolderBatch
    excerpts: list[Excerpt]
    updates: ScanUpdates
    unread_spam_count: int
    problems: list[str]


def to_unlabeled_hash(location_hash: int) -> int:
    """Return the hash under which an unlabeled message is stored, to distinguish it from one whose row was removed."""
    return location_hash ^ 1


def read_examples(settings: Settings, request: ReadRequest) -> ReadResult:
    folder, labeler = request.folder, request.folder.labeler
    examples: list[TrainingExample] = []
    excerpts, sources, updates, unread_spam_count = [], [], ScanUpdates(), 0
    problems: list[str] = []
    for group in read_entry_groups(request.task, problems):
        mail, labels = [], []
        for entry, origin, raw in group:
            outer = message = MessageParser(raw, settings.subject_prefix)
            if (inner := unwrap_spam_report(raw)) is not raw:
                message = MessageParser(inner, settings.subject_prefix)
                # Version 1.0.0 learned the report itself.
                updates.withdrawals.append(
                    LabelWithdrawal(outer.compute_identity(), labeler, bool(folder.spam), LabelStrength.EXPLICIT)
                )
            verdict = (
                None
                if folder.is_explicit
                else get_filing_verdict(entry, outer.parse_recorded_verdict(), shadow=settings.shadow)
            )
            strength, moved = None, False
            if folder.spam is not None:
                strength, moved = infer_label_strength(folder, entry, request.handling_by_source[entry.source], verdict)
            if strength is None:
                _record_unlabeled(updates, folder, entry, message.compute_identity(), raw)
                unread_spam_count += bool(verdict and verdict.is_from_mailfilter and verdict.verdict == "spam")
                continue
            mail.append((message, inner, origin))
            labels.append((strength, moved, entry))
        built_examples = build_examples_with_excerpts(mail, settings, bool(folder.spam), labeler)
        for (example, excerpt), (message, _, _), (strength, moved, entry) in zip(
            built_examples, mail, labels, strict=True
        ):
            needs_fingerprint = _may_need_override(request, strength, len(mail))
            fingerprint = compute_keyed_fingerprint(message) if needs_fingerprint else b""
            examples.append(
                example._replace(
                    fingerprint=fingerprint, strength=strength, moved=moved, location_hash=entry.location_hash
                )
            )
            excerpts.append(excerpt)
            sources.append(entry.source)
    if folder.is_guessed:  # labels that version 1.0.0 learned from this folder must not validate the guess
        updates.withdrawals += [
            LabelWithdrawal(example.identity, ADMIN_USER, example.spam, LabelStrength.WEAK) for example in examples
        ]
    folder_batch = FolderBatch(folder, ExampleBatch(examples, None, request.tokenizer_config), sources)
    return ReadResult(folder_batch, excerpts if request.tokenizer_config else [], updates, unread_spam_count, problems)


def _may_need_override(request: ReadRequest, strength: LabelStrength, example_count: int) -> bool:
    """Return whether an example needs its fingerprint, which takes a fifth of the time to read it.

    A first run has no verdict to correct, so there only a user's deliberate label or a manual run records an override.
    `example_count` is a lower bound for the size of the run, which excludes unreadable messages.
    """
    if not request.is_first_run or example_count < MANUAL_RUN_SIZE_LIMIT:
        return True
    return strength == LabelStrength.IMPLICIT or (request.folder.is_explicit and request.folder.labeler != ADMIN_USER)


def _record_unlabeled(updates: ScanUpdates, folder: LabeledFolder, entry: Entry, identity: bytes, raw: bytes) -> None:
    updates.locations.append((to_unlabeled_hash(entry.location_hash), identity))
    if folder.role != FolderRole.SENT:
        updates.withdrawals.append(LabelWithdrawal(identity, folder.labeler))
    elif sent := parse_sent_message(raw):
        updates.sent_messages.append(sent._replace(user=folder.labeler or sent.user))


def estimate_result_bytes(result: ReadResult) -> int:
    """Estimate the memory use of `result`. Features are about twice the size of their excerpt."""
    return 2 * RESULT_BYTES_PER_MESSAGE * len(result.folder_batch.sources)


def add_features(result: ReadResult) -> ReadResult:
    batch = result.folder_batch.batch
    if batch.tokenizer_config and result.excerpts:
        batch = batch._replace(features=extract_features(result.excerpts, get_tokenizer(batch.tokenizer_config)))
    return result._replace(folder_batch=result.folder_batch._replace(batch=batch), excerpts=[])
