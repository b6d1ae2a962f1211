"""Removes training examples by message, by user or by run. Raises MailfilterError if there is no ledger."""

from collections.abc import Sequence
from functools import partial

from mailfilter.concurrency.pool import map_in_parallel
from mailfilter.concurrency.progress import ProgressBar, map_with_progress
from mailfilter.engine import Filter
from mailfilter.errors import MailfilterError
from mailfilter.message.headers.upstream_filters import unwrap_spam_report
from mailfilter.message.parsing import MessageParser
from mailfilter.policy.users import ADMIN_USER, resolve_user
from mailfilter.sources.discovery import get_origin
from mailfilter.sources.imap.truncation import truncate_for_training
from mailfilter.training.forget import forget_identities, forget_labeler, rollback_run
from mailfilter.training.ingest.tasks import (
    EntryWithOrigin,
    WarningCallback,
    create_tasks,
    estimate_task_bytes,
    read_entries,
    report_skipped,
)
from mailfilter.training.transaction import require_ledger


def forget_paths(engine: Filter, paths: Sequence[str], warn: WarningCallback, user: str = "") -> tuple[int, int]:
    """Forget the messages at `paths`. Return how many were forgotten, and how many were not in the ledger."""
    require_ledger(engine.settings)
    identities: set[bytes] = set()
    reports: set[bytes] = set()
    with ProgressBar("reading") as progress:
        tasks = create_tasks(paths, engine.settings, progress)
        for identity_pairs, problems in map_in_parallel(
            partial(_compute_identities, engine.settings.subject_prefix), tasks, estimate_task_bytes
        ):
            identities.update(inner for inner, _ in identity_pairs)
            reports.update(outer for inner, outer in identity_pairs if outer != inner)
            report_skipped(problems, progress, warn)
    with engine.begin_training(map_with_progress) as transaction:
        # Version 1.0.0 learned SpamAssassin's reports, not the messages that they wrap.
        forgotten = forget_identities(transaction, sorted(identities | reports), resolve_user(user, engine.settings))
    return forgotten, max(len(identities) - forgotten, 0)


def forget_user(engine: Filter, user: str) -> int:
    """Remove all training examples and preferences of `user`."""
    labeler = resolve_user(user, engine.settings)
    if labeler == ADMIN_USER:
        raise MailfilterError(f"{user} is the admin, whose training examples are removed with --since or --source")
    require_ledger(engine.settings)
    with engine.begin_training(map_with_progress) as transaction:
        return forget_labeler(transaction, labeler)


def forget_run(engine: Filter, since: float, source: str) -> int:
    """Remove the examples learned after `since` from the path `source` or below it. "" matches any source."""
    require_ledger(engine.settings)
    with engine.begin_training(map_with_progress) as transaction:
        # An origin that is not a path, such as `quarantine` or one set through the API, is stored verbatim.
        count = rollback_run(transaction, since, source)
        if source and not count:
            count = rollback_run(transaction, since, get_origin(source))
    return count


def _compute_identities(
    subject_prefix: str, task: list[EntryWithOrigin]
) -> tuple[list[tuple[bytes, bytes]], list[str]]:
    """Return `(training identity, own identity)` for each message, which differ for a report, and the read errors."""
    problems: list[str] = []
    identity_pairs = []
    for _, _, raw in read_entries(task, problems):
        outer_identity = inner_identity = MessageParser(raw, subject_prefix).compute_identity()
        if (inner := unwrap_spam_report(raw)) is not raw:
            inner_identity = MessageParser(inner, subject_prefix).compute_identity()
        identity_pairs.append((inner_identity, outer_identity))
        if (prefix := truncate_for_training(raw)) is not raw:  # `sort` learns only this prefix over IMAP
            identity_pairs.append((inner_identity, MessageParser(prefix, subject_prefix).compute_identity()))
    return identity_pairs, problems
