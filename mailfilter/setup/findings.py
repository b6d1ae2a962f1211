"""The result type of `doctor`'s checks."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """`check` is a stable key. `description` and `remedy` are sentences, and only an `ok` finding has no remedy."""

    check: str
    status: Literal["ok", "warning", "error"]
    description: str
    remedy: str = ""
