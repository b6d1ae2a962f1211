"""Classifies stored messages as delivery would, in parallel, preserving their order.

An unreadable file is skipped with a warning. Nothing stored is changed, except that this host's model is synchronized.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from mailfilter.app.classified_message import ClassifiedMessage, summarize_decision
from mailfilter.authentication.records import add_recorded_verification
from mailfilter.concurrency.pool import run_pipeline
from mailfilter.concurrency.progress import ProgressBar, map_with_progress
from mailfilter.config.settings import Settings
from mailfilter.errors import ConfigError, MailfilterError
from mailfilter.extraction import IncomingMessage, extract_excerpts
from mailfilter.message.envelope import parse_recorded_envelope
from mailfilter.message.excerpt import Excerpt
from mailfilter.sources.entry import Entry
from mailfilter.training.ingest.tasks import (
    EntryWithOrigin,
    WarningCallback,
    estimate_task_bytes,
    read_entry_groups,
    report_skipped,
)

# Imported lazily, so that the workers start reading before these modules load.
if TYPE_CHECKING:
    from mailfilter.engine import Filter

# Including the time to import the database driver, a command waits at most two seconds.
SYNC_TIMEOUT = 1.2

# Formats a message's output line. May be called in a worker process.
type LineFormatter = Callable[[ClassifiedMessage], str]


class _ExtractedTask(NamedTuple):
    task: list[EntryWithOrigin]
    excerpts: dict[Entry, Excerpt | None]


def create_synced_filter(settings: Settings, warn: WarningCallback) -> Filter:
    """Return a Filter with the latest model, or with this host's model if the sync fails or exceeds `SYNC_TIMEOUT`."""
    from mailfilter.engine import Filter
    from mailfilter.training.sync import try_configured_tokenizer

    engine = Filter(settings=settings)
    try:
        engine.sync(SYNC_TIMEOUT, apply_settings=False)
        if try_configured_tokenizer(settings, SYNC_TIMEOUT, map_with_progress):
            warn("the stored model has another segmenter or dictionary; run `mailfilter rebuild` to store this one")
    except ConfigError:
        raise
    except MailfilterError as error:
        warn(f"{error}; continuing with this host's model")
    except OSError as error:
        warn(f"cannot update the model in {settings.home}: {error.strerror}")
    if problem := engine.model_state().problem:
        warn(problem)
    return engine


def classify_tasks(
    settings: Settings,
    tasks: Iterator[list[EntryWithOrigin]],
    recipient: str,
    format_line: LineFormatter,
    progress: ProgressBar,
    warn: WarningCallback,
) -> Iterator[str]:
    """Yield blocks of output lines. If `recipient` is "", use the recipient that each message records."""

    def create_scorer() -> Callable[[_ExtractedTask], tuple[str, list[str]]]:
        return partial(_score_task, create_synced_filter(settings, warn), recipient, format_line)

    for lines, problems in run_pipeline(
        partial(_extract_task, settings, recipient),
        create_scorer,
        tasks,
        estimate_task_bytes,
        lambda extracted_task: estimate_task_bytes(extracted_task.task),
    ):
        report_skipped(problems, progress, warn)
        yield lines


def _extract_task(settings: Settings, recipient: str, task: list[EntryWithOrigin]) -> _ExtractedTask:
    excerpts: dict[Entry, Excerpt | None] = {}
    for group in read_entry_groups(task, []):
        group_excerpts = extract_excerpts(
            [attach_recorded_envelope(raw, recipient, settings) for _, _, raw in group], settings
        )
        excerpts.update(zip([entry for entry, _, _ in group], group_excerpts, strict=True))
    return _ExtractedTask(task, excerpts)


def _score_task(
    engine: Filter, recipient: str, format_line: LineFormatter, extracted_task: _ExtractedTask
) -> tuple[str, list[str]]:
    """Score a task. Rereading its files costs no more than passing their bytes along, and uses less memory."""
    lines: list[str] = []
    problems: list[str] = []
    for group in read_entry_groups(extracted_task.task, problems):
        excerpts = [extracted_task.excerpts.get(entry) for entry, _, _ in group]
        decisions = engine.decide_many(
            [attach_recorded_envelope(raw, recipient, engine.settings) for _, _, raw in group], excerpts
        )
        lines += [
            format_line(ClassifiedMessage(entry.source, raw, *summarize_decision(decision)))
            for (entry, _, raw), decision in zip(group, decisions, strict=True)
        ]
    return "".join(lines), problems


def attach_recorded_envelope(raw: bytes, recipient: str, settings: Settings) -> IncomingMessage:
    """Without a `recipient` there is no envelope, and the pipeline reads the recorded one if it needs it."""
    return raw, add_recorded_verification(raw, parse_recorded_envelope(raw, recipient), settings) if recipient else None
