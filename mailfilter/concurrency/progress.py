"""A progress bar for long-running work, shown on standard error if that is a terminal."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from mailfilter.concurrency.pool import map_in_parallel


class ProgressBar:
    is_hidden = False  # set for a whole process by `--quiet`

    def __init__(self, title: str, *, enabled: bool = True) -> None:
        self._bar = None
        self._message_count = 0
        if enabled and not self.is_hidden and sys.stderr.isatty():
            from tqdm import tqdm

            tqdm.monitor_interval = 0  # a thread must not be running when workers fork
            bar_format = "{desc} {percentage:3.0f}% |{bar}| {elapsed}<{remaining}{postfix}"
            # By default tqdm shows nothing on a terminal that reports no size, as in some containers.
            columns = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
            self._bar = tqdm(
                desc=title,
                total=1.0,
                bar_format=bar_format,
                delay=0.3,
                leave=False,
                miniters=0,
                ncols=columns,
                nrows=24,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def update(self, fraction: float, message_count: int = 0) -> None:
        """Set the completed `fraction`, from 0 to 1, and add `message_count` to the displayed total."""
        self._message_count += message_count
        if self._bar is not None:
            self._bar.set_postfix_str(f"{self._message_count:,} messages" if self._message_count else "", refresh=False)
            self._bar.update(min(fraction, 1.0) - self._bar.n)

    def clear(self) -> None:
        """Erase the bar so that a line of text can be printed."""
        if self._bar is not None:
            self._bar.clear()


def map_with_progress(function: Callable[[Any], Any], tasks: Iterable[Any]) -> Iterator[Any]:
    """Run `map_in_parallel` over one round of the ledger's messages, with its own progress bar."""
    task_list = list(tasks)
    with ProgressBar("refitting", enabled=len(task_list) > 1) as progress:
        for completed_count, result in enumerate(map_in_parallel(function, task_list), 1):
            progress.update(completed_count / len(task_list))
            yield result
