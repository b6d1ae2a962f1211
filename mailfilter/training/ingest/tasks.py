"""Groups the messages at many paths into tasks that are large enough to send to a worker process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched

from mailfilter.concurrency.progress import ProgressBar
from mailfilter.config.settings import Settings
from mailfilter.sources.discovery import can_share_credentials, read_batches
from mailfilter.sources.entry import MAX_BATCH_BYTES, MAX_BATCH_ENTRY_COUNT, Batch, Entry, UnreadableSourceError
from mailfilter.sources.reading import read_entry

# A run starts with small tasks, so that small runs are parallelized too. Large tasks have less overhead per message.
_SMALL_TASK_SIZE, _SMALL_TASK_COUNT = 64, 32
# Approximate size of the data extracted from one message.
RESULT_BYTES_PER_MESSAGE = 8000

# An entry, and the origin of its batch.
type EntryWithOrigin = tuple[Entry, str]
type WarningCallback = Callable[[str], None]


def iter_batches_with_progress(
    sources: Sequence[Iterable[Batch]], progress: ProgressBar
) -> Iterator[tuple[int, Batch]]:
    """Yield the batches of each source, with the source's index in `sources`."""
    for index, batches in enumerate(sources):
        for batch in batches:
            yield index, batch
            progress.update((index + batch.progress) / len(sources), len(batch.entries))


def merge_small_groups[Key](
    groups: Iterable[tuple[Key, list[EntryWithOrigin]]],
) -> Iterator[tuple[Key, list[EntryWithOrigin]]]:
    """Merge adjacent small groups that have the same key, as when a shell glob names each file separately."""
    task: tuple[Key, list[EntryWithOrigin]] | None = None
    task_bytes = task_count = 0
    for key, group in groups:
        max_entry_count = _SMALL_TASK_SIZE if task_count < _SMALL_TASK_COUNT else MAX_BATCH_ENTRY_COUNT
        if task and (key != task[0] or len(task[1]) + len(group) > max_entry_count or task_bytes >= MAX_BATCH_BYTES):
            yield task
            task, task_bytes, task_count = None, 0, task_count + 1
        task = task or (key, [])
        task[1].extend(group)
        task_bytes += estimate_task_bytes(group)
    if task:
        yield task


def estimate_task_bytes(task: list[EntryWithOrigin]) -> int:
    """Estimate the memory use of `task` or of its result."""
    return sum(len(entry.raw or b"") for entry, _ in task) + RESULT_BYTES_PER_MESSAGE * len(task)


def fetch_entry_groups(batch: Batch, entries: list[Entry]) -> Iterator[list[EntryWithOrigin]]:
    for group in batch.fetch(entries) if entries else ():
        for chunk in batched(group, _SMALL_TASK_SIZE, strict=False):
            yield [(entry, batch.origin) for entry in chunk]


def create_tasks(paths: Sequence[str], settings: Settings, progress: ProgressBar) -> Iterator[list[EntryWithOrigin]]:
    """Return an iterator of tasks for `paths`. An invalid path raises immediately, before any message is read."""
    allow_shared = can_share_credentials(paths)
    sources = [read_batches(path, settings, allow_shared_credentials=allow_shared) for path in paths]
    groups = (
        (None, group)
        for _, batch in iter_batches_with_progress(sources, progress)
        for group in fetch_entry_groups(batch, batch.entries)
    )
    return (task for _, task in merge_small_groups(groups))


def read_entries(task: list[EntryWithOrigin], problems: list[str]) -> Iterator[tuple[Entry, str, bytes]]:
    for entry, origin in task:
        try:
            yield entry, origin, read_entry(entry)
        except UnreadableSourceError as error:
            problems.append(str(error))


def read_entry_groups(task: list[EntryWithOrigin], problems: list[str]) -> Iterator[list[tuple[Entry, str, bytes]]]:
    """Read the messages of `task` in groups of about `MAX_BATCH_BYTES`, appending read errors to `problems`."""
    group, group_bytes = [], 0
    for entry, origin, raw in read_entries(task, problems):
        group.append((entry, origin, raw))
        group_bytes += len(raw)
        if group_bytes >= MAX_BATCH_BYTES:
            yield group
            group, group_bytes = [], 0
    if group:
        yield group


def report_skipped(problems: list[str], progress: ProgressBar, warn: WarningCallback) -> None:
    for problem in problems:
        progress.clear()
        warn(f"{problem}; skipped")
