"""Lets a scheduler decide what happens when code that it calls is about to wait for a child process."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Literal

# "wait_optional" and "skip_optional" apply to optional work, and act as "raise" for other work.
type BlockingPolicy = Literal["wait", "wait_optional", "skip_optional", "raise"]

_policy: ContextVar[BlockingPolicy] = ContextVar("blocking_policy", default="wait")


class WouldBlock(BaseException):
    """Raised if the policy allows neither waiting nor skipping. Not an Exception, so it passes parsers' handlers."""

    def __init__(self, *, is_optional: bool) -> None:
        self.is_optional = is_optional


def can_block(*, is_optional: bool) -> bool:
    """Return whether the caller may wait, or must skip that work. Raises WouldBlock."""
    policy = _policy.get()
    if policy == "raise" or not (is_optional or policy == "wait"):
        raise WouldBlock(is_optional=is_optional)
    return policy != "skip_optional"


def call_with_blocking_policy[T](policy: BlockingPolicy, function: Callable[[], T]) -> T:
    with _policy.set(policy):
        return function()
