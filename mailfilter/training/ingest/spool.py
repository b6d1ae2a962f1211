"""Buffers a run's examples until all are read, then partitions them into rounds that mix ham and spam.

A single-round run stays in memory. A longer run is written to an anonymous, private temporary file.
"""

import os
import pickle
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

from mailfilter.store.files import make_home
from mailfilter.training.examples import ExampleBatch, TrainingExample
from mailfilter.training.ingest.strength import LabeledFolder
from mailfilter.training.refit import count_rounds, get_round_slice


class FolderBatch(NamedTuple):
    """Examples from one folder, and the source name of each example's message."""

    folder: LabeledFolder
    batch: ExampleBatch
    sources: list[str]


class Spool(ExitStack):
    """The temporary file is created in `directory`, since the system's temporary directory may be memory-backed."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.example_count = 0
        self.folder_counts: Counter[LabeledFolder] = Counter()
        self._directory = directory
        self._batches_by_label: tuple[list[FolderBatch | int], ...] = ([], [])

    def add(self, folder_batch: FolderBatch) -> None:
        was_in_memory = count_rounds(self.example_count) == 1
        self.example_count += len(folder_batch.sources)
        self.folder_counts[folder_batch.folder] += len(folder_batch.sources)
        if was_in_memory and count_rounds(self.example_count) > 1:
            for items in self._batches_by_label:
                items[:] = [self._write_batch(self._load_batch(item)) for item in items]
        self._batches_by_label[folder_batch.batch.examples[0].spam].append(
            self._write_batch(folder_batch) if count_rounds(self.example_count) > 1 else folder_batch
        )

    def iter_rounds(self) -> Iterator[list[FolderBatch]]:
        round_count = count_rounds(self.example_count)
        for round_index in range(round_count):
            yield [
                self._load_batch(item)
                for items in self._batches_by_label
                for item in get_round_slice(items, round_index, round_count)
            ]

    def sample_by_folder(self, max_count: int) -> dict[LabeledFolder, list[TrainingExample]]:
        """Return the last `max_count` examples of each folder."""
        samples: dict[LabeledFolder, list[TrainingExample]] = {}
        for folder, batch, _ in map(self._load_batch, chain(*self._batches_by_label)):
            samples[folder] = [*samples.get(folder, ()), *batch.examples][-max_count:]
        return samples

    def _write_batch(self, folder_batch: FolderBatch) -> int:
        offset = self._file.seek(0, os.SEEK_END)
        pickle.dump(folder_batch._replace(batch=ExampleBatch(folder_batch.batch.examples)), self._file)
        return offset

    def _load_batch(self, batch_or_offset: FolderBatch | int) -> FolderBatch:
        if isinstance(batch_or_offset, FolderBatch):
            return batch_or_offset
        self._file.seek(batch_or_offset)
        return FolderBatch(*pickle.load(self._file))

    @cached_property
    def _file(self) -> IO[bytes]:
        from tempfile import TemporaryFile

        make_home(self._directory)
        return self.enter_context(TemporaryFile(dir=self._directory))
