"""Estimates the listed fraction of a PATH without a counting pass: all children of a directory have equal weight."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class ProgressSpan:
    total: int
    completed: int = 0


class ProgressTracker:
    """A stack of nested spans. An inner span subdivides the current step of the span that encloses it."""

    def __init__(self) -> None:
        self._spans: list[ProgressSpan] = []
        self._max_fraction = 0.0

    def get_fraction(self) -> float:
        fraction = 0.0
        for span in reversed(self._spans):
            fraction = min((span.completed + fraction) / max(span.total, 1), 1.0)
        self._max_fraction = max(self._max_fraction, fraction)
        return self._max_fraction

    @contextmanager
    def begin_span(self, total: int) -> Iterator[ProgressSpan]:
        self._spans.append(span := ProgressSpan(total))
        try:
            yield span
            span.completed = total
            self.get_fraction()
        finally:
            self._spans.pop()

    def track_steps[T](self, steps: Sequence[T]) -> Iterator[T]:
        with self.begin_span(len(steps)) as span:
            for step in steps:
                yield step
                span.completed += 1
