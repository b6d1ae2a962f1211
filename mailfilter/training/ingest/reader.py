"""Reads labeled folders into spools of training examples, in parallel, skipping the locations that the ledger knows.

An unreadable message is skipped with a warning.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np

from mailfilter.concurrency.pool import map_in_parallel, run_pipeline
from mailfilter.concurrency.progress import ProgressBar
from mailfilter.config.settings import Settings
from mailfilter.policy.users import ADMIN_USER, resolve_user
from mailfilter.sources.discovery import can_share_credentials, read_account_batches, read_batches
from mailfilter.sources.entry import Batch, Entry, FolderRole, compute_location_hash
from mailfilter.store.feedback import lookup_file
from mailfilter.store.ledger.queries import Ledger, StoredLabel
from mailfilter.store.ledger.schema import ExampleState, LabelStrength
from mailfilter.store.popular_domains import update_site_index
from mailfilter.text.tokenizer import TokenizerConfig
from mailfilter.training.examples import ExampleBatch
from mailfilter.training.ingest.spool import FolderBatch, Spool
from mailfilter.training.ingest.strength import (
    SUSPECT_ROLES,
    Handling,
    LabeledFolder,
    infer_handling,
)
from mailfilter.training.ingest.tasks import (
    EntryWithOrigin,
    WarningCallback,
    estimate_task_bytes,
    fetch_entry_groups,
    iter_batches_with_progress,
    merge_small_groups,
    report_skipped,
)
from mailfilter.training.ingest.worker import (
    ReadRequest,
    ScanUpdates,
    add_features,
    estimate_result_bytes,
    read_examples,
    to_unlabeled_hash,
)
from mailfilter.training.refit import count_rounds, extract_packed_features

# Folders that yield no training examples, but whose messages are still read.
UNLABELED_ROLES = (FolderRole.TRASH, FolderRole.SENT, *SUSPECT_ROLES)
# A folder with this much unread tagged spam is a delivery target for spam, so reading one there is not a correction.
_MIN_DELIVERED_SPAM_COUNT = 3
_MAX_REPORTED_LABEL_COUNT = 30
_UNKNOWN_LABEL_REMEDIES = {
    FolderRole.ARCHIVE: "Their mail counts as archived ham; use --exclude LABEL for any that is not",
    FolderRole.UNKNOWN_LANGUAGE: "Their mail is skipped; set the account's language to English and export it again",
}


class ExampleReader:
    """Reads examples from paths and accounts. The constructor raises for an invalid path, before any message is read.

    Examples are attributed to `labeler`. If it is None, they are attributed to the account's owner, or else the admin.
    `message_counts` and `unlabeled_counts` count all messages and the unlabeled ones, by folder.
    `known_count` and `excluded_count` count the messages that an earlier run processed.
    `folder_labels` is a FolderLabels.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizer_config: TokenizerConfig,
        ham: Sequence[str],
        spam: Sequence[str],
        accounts: Sequence[str | Iterable[Batch]] = (),
        labeler: str | None = None,
        exclude: Sequence[str] = (),
    ) -> None:
        self._settings, self._tokenizer_config, self._labeler = settings, tokenizer_config, labeler
        self._path_labels = [False] * len(ham) + [True] * len(spam)
        allow_shared = can_share_credentials(path for path in (*ham, *spam, *accounts) if isinstance(path, str))
        self._source_batches = [
            read_batches(path, settings, with_hashes=True, allow_shared_credentials=allow_shared)
            for path in (*ham, *spam)
        ]
        self._source_batches += [
            read_account_batches(
                account, settings, extra_roles=UNLABELED_ROLES, exclude=exclude, allow_shared_credentials=allow_shared
            )
            if isinstance(account, str)
            else iter(account)
            for account in accounts
        ]
        # The first eight bytes of each identity, concatenated, keyed by (labeler, is_explicit, spam).
        self._identity_prefixes: defaultdict[tuple[str, bool, bool], bytearray] = defaultdict(bytearray)
        self._handling_by_source: dict[str, Handling] = {}
        self._folders_with_read_mail: set[LabeledFolder] = set()
        self._unread_spam_counts: Counter[LabeledFolder] = Counter()
        self.message_counts: Counter[LabeledFolder] = Counter()
        self.unlabeled_counts: Counter[LabeledFolder] = Counter()
        self.folder_labels: defaultdict[tuple[str, bytes], set[bool | None]] = defaultdict(set)
        self._unknown_labels: defaultdict[tuple[str, FolderRole], Counter[str]] = defaultdict(Counter)
        self.updates = ScanUpdates()
        self.known_count = self.excluded_count = self.skipped_count = 0

    def fill_spools(self, spool: Spool, guessed_spool: Spool, ledger: Ledger | None, warn: WarningCallback) -> None:
        """Read all sources into `spool`, except that folders with a guessed label go into `guessed_spool`."""
        update_site_index(self._settings)
        is_first_run = not (ledger or lookup_file.load(self._settings.home / lookup_file.FILE_NAME).size)
        with ProgressBar("reading") as progress:
            # Features are extracted now only for the examples that stay in memory.
            requests = (
                ReadRequest(
                    folder,
                    task,
                    {entry.source: self._handling_by_source.pop(entry.source, Handling.UNREAD) for entry, _ in task},
                    self._tokenizer_config
                    if count_rounds(spool.example_count + guessed_spool.example_count) < 2
                    else None,
                    is_first_run,
                )
                for folder, task in merge_small_groups(self._iter_new_entries(ledger, progress))
            )
            read_task = partial(read_examples, self._settings)
            results = run_pipeline(
                read_task,
                lambda: add_features,
                requests,
                lambda request: estimate_task_bytes(request.task),
                estimate_result_bytes,
            )
            for folder_batch, _, updates, unread_spam_count, problems in results:
                folder = folder_batch.folder
                report_skipped(problems, progress, warn)
                self.skipped_count += len(problems)
                self.unlabeled_counts[folder] += len(updates.locations) if folder.spam is not None else 0
                self._unread_spam_counts[folder] += unread_spam_count
                self.updates.locations += updates.locations
                self.updates.withdrawals += updates.withdrawals
                self.updates.sent_messages += updates.sent_messages
                if folder_batch.sources:
                    self._record_identities(folder, [example.identity for example in folder_batch.batch.examples])
                    (guessed_spool if folder.is_guessed else spool).add(folder_batch)
        for (origin, role), label_counts in self._unknown_labels.items():
            names = ", ".join([label for label, _ in label_counts.most_common(_MAX_REPORTED_LABEL_COUNT)])
            names += ", ..." * (len(label_counts) > _MAX_REPORTED_LABEL_COUNT)
            warn(f"{origin}: Gmail labels not understood: {names}. {_UNKNOWN_LABEL_REMEDIES[role]}")

    def iter_rounds(self, spool: Spool, warn: WarningCallback) -> Iterator[list[FolderBatch]]:
        """Yield the rounds of `spool` with features, omitting messages that one labeler gave as both ham and spam."""
        conflicts = {key[:2]: self._find_conflicting_identities(*key[:2]) for key in list(self._identity_prefixes)}
        for spooled_batches in spool.iter_rounds():
            folder_batches = [
                self._remove_conflicting_examples(
                    conflicts[folder_batch.folder.labeler, folder_batch.folder.is_explicit], folder_batch, warn
                )
                for folder_batch in spooled_batches
            ]
            yield self._add_missing_features(
                [self._clear_false_corrections(folder_batch) for folder_batch in folder_batches if folder_batch.sources]
            )

    def _iter_new_entries(
        self, ledger: Ledger | None, progress: ProgressBar
    ) -> Iterator[tuple[LabeledFolder, list[EntryWithOrigin]]]:
        for index, batch in iter_batches_with_progress(self._source_batches, progress):
            folder = self._get_labeled_folder(index, batch)
            self.message_counts[folder] += len(batch.entries)
            if batch.unknown_labels and batch.role in _UNKNOWN_LABEL_REMEDIES:
                self._unknown_labels[batch.origin, batch.role].update(batch.unknown_labels)
            if not folder.is_explicit:
                self.folder_labels[folder.labeler, os.fsencode(batch.origin)].add(folder.spam)
            entries = self._attach_handling(folder, batch)
            if ledger:
                entries = self._filter_known_entries(ledger, folder, entries)
            self._handling_by_source.update((entry.source, handling) for entry, handling in entries)
            for group in fetch_entry_groups(batch, [entry for entry, _ in entries]):
                yield folder, group

    def _get_labeled_folder(self, index: int, batch: Batch) -> LabeledFolder:
        if index < len(self._path_labels):
            spam = self._path_labels[index]
            return LabeledFolder("--spam" if spam else "--ham", spam, self._labeler or ADMIN_USER, is_explicit=True)
        labeler = resolve_user(batch.owner, self._settings) if self._labeler is None else self._labeler
        is_guessed = batch.is_role_inferred and batch.spam is not None
        return LabeledFolder(batch.name, batch.spam, labeler, False, batch.role, is_guessed, batch.account)

    def _attach_handling(self, folder: LabeledFolder, batch: Batch) -> list[tuple[Entry, Handling]]:
        """Pair each entry with its handling. Salt its location hash with the label's inputs, so a change rereads it."""
        if batch.has_read_mail or not all(entry.unread for entry in batch.entries):
            self._folders_with_read_mail.add(folder)
        has_read_mail = folder in self._folders_with_read_mail or (
            folder.role == FolderRole.TRASH and batch.has_read_flags
        )
        entries = []
        for entry in batch.entries:
            handling = Handling.READ if folder.is_explicit else infer_handling(entry, batch, has_read_mail)
            # Users delete ham after reading it, so only unread messages in Trash are informative.
            if folder.role != FolderRole.TRASH or handling == Handling.UNREAD:
                location_hash = entry.location_hash
                if location_hash:
                    location_hash ^= _compute_location_salt(folder, handling, entry.verdict)
                entries.append((entry._replace(location_hash=location_hash), handling))
        return entries

    def _filter_known_entries(
        self, ledger: Ledger, folder: LabeledFolder, entries: list[tuple[Entry, Handling]]
    ) -> list[tuple[Entry, Handling]]:
        location_hashes = [entry.location_hash for entry, _ in entries if entry.location_hash]
        labels = ledger.get_labels_by_location(location_hashes)
        unlabeled = (
            {}
            if folder.is_explicit
            else ledger.get_labels_by_location(
                [to_unlabeled_hash(location_hash) for location_hash in location_hashes if location_hash not in labels]
            )
        )
        new_entries, known_labels = [], []
        for entry, handling in entries:
            label = labels.get(entry.location_hash)
            if to_unlabeled_hash(entry.location_hash) in unlabeled:
                self.unlabeled_counts[folder] += folder.spam is not None
            elif label and _is_label_current(label, folder):
                known_labels.append(label)
            else:
                new_entries.append((entry, handling))
        excluded_count = sum(label.state == ExampleState.EXCLUDED for label in known_labels)
        self.excluded_count += excluded_count
        self.known_count += len(known_labels) - excluded_count
        self._record_identities(folder, [label.identity for label in known_labels])
        return new_entries

    def _record_identities(self, folder: LabeledFolder, identities: list[bytes]) -> None:
        self._identity_prefixes[folder.labeler, folder.is_explicit, bool(folder.spam)] += b"".join(
            [identity[:8] for identity in identities]
        )

    def _find_conflicting_identities(self, labeler: str, is_explicit: bool) -> set[bytes]:
        ham, spam = (
            np.frombuffer(self._identity_prefixes[labeler, is_explicit, label], np.uint64) for label in (False, True)
        )
        if not len(spam):
            return set()
        # np.isin would import numpy.ma, which takes longer than the rest of a small run's fit.
        spam = np.sort(spam)
        return {prefix.tobytes() for prefix in ham[spam.take(spam.searchsorted(ham), mode="clip") == ham]}

    def _remove_conflicting_examples(
        self, conflicts: set[bytes], folder_batch: FolderBatch, warn: WarningCallback
    ) -> FolderBatch:
        remaining = []
        for example, source in zip(folder_batch.batch.examples, folder_batch.sources, strict=True):
            if example.identity[:8] in conflicts:
                self.skipped_count += 1
                warn(f"{source}: this message is given as both ham and spam; not learned")
            else:
                remaining.append((example, source))
        if len(remaining) == len(folder_batch.sources):
            return folder_batch
        return FolderBatch(
            folder_batch.folder,
            ExampleBatch([example for example, _ in remaining]),
            [source for _, source in remaining],
        )

    def _clear_false_corrections(self, folder_batch: FolderBatch) -> FolderBatch:
        if self._unread_spam_counts[folder_batch.folder] >= _MIN_DELIVERED_SPAM_COUNT:
            examples = folder_batch.batch.examples
            examples[:] = [
                example._replace(strength=LabelStrength.WEAK_READ, moved=False) if example.moved else example
                for example in examples
            ]
        return folder_batch

    def _add_missing_features(self, folder_batches: list[FolderBatch]) -> list[FolderBatch]:
        missing_indices = [
            index for index, folder_batch in enumerate(folder_batches) if not folder_batch.batch.features
        ]
        packed_excerpts = (
            [example.excerpt for example in folder_batches[index].batch.examples] for index in missing_indices
        )
        extracted_features = list(
            map_in_parallel(partial(extract_packed_features, self._tokenizer_config), packed_excerpts)
        )
        for index, features in zip(missing_indices, extracted_features, strict=True):
            batch = ExampleBatch(folder_batches[index].batch.examples, features, self._tokenizer_config)
            folder_batches[index] = folder_batches[index]._replace(batch=batch)
        return folder_batches


@lru_cache(maxsize=64)
def _compute_location_salt(folder: LabeledFolder, handling: Handling, verdict: str) -> int:
    return compute_location_hash(
        f"{folder.labeler} {folder.spam} {folder.is_explicit} {folder.role} {handling.value} {verdict}"
    )


def _is_label_current(label: StoredLabel, folder: LabeledFolder) -> bool:
    """Return whether rereading a message in `folder`, where it yielded an example before, would leave `label` as is."""
    if folder.is_explicit:
        return (label.spam, label.strength, label.labeler) == (folder.spam, LabelStrength.EXPLICIT, folder.labeler)
    if label.strength == LabelStrength.EXPLICIT:  # the message may have been moved back here since
        return label.spam in (None, folder.spam) or label.labeler not in (ADMIN_USER, folder.labeler)
    return label.spam in (None, folder.spam) or label.labeler != folder.labeler
