"""The classification of one message."""

from typing import Literal, NamedTuple

Label = Literal["ham", "unsure", "spam"]


class Verdict(NamedTuple):
    """`score` is on SpamAssassin's scale. `reason` is a stable identifier, and `detail` the cause of an `error`.

    The reasons are `model`, `bayes`, `signals`, `untrained`, `corrected`, `released`, `protected_name`, `gtube`
    and `error`.
    """

    score: float
    verdict: Label
    reason: str
    detail: str = ""
