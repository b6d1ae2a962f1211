"""The types of `init`'s plan. Building a plan changes nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mailfilter.setup.journal import StepData


class Component(NamedTuple):
    """Something that steps change. The journal stores `name`, so it must stay the same across releases.

    `activate` checks the configuration and reloads it, after a step and after undoing one. `revert` undoes a step
    that has no files, or whose files were edited since, and keeps those edits.
    """

    name: str
    activate: Callable[[StepData], None] = lambda _: None
    revert: Callable[[StepData], None] | None = None


class Step(NamedTuple):
    """`apply` may return warnings, one per line. `patterns` are globs that cover every file that it changes."""

    component: Component
    description: str
    apply: Callable[[], str | None]
    patterns: Sequence[str]
    data: StepData


@dataclass
class Plan:
    """`notes` describe what was left out, and what the user must do instead."""

    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
