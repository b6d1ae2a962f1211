"""Detects label leakage: words added during delivery, not by the sender, that separate ham from spam.

A filter's report around each spam, or a gateway's footer under each ham, makes every evaluation on that mail look
perfect. New mail has neither, and is then classified at random. Never raises.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mailfilter.message.excerpt import Excerpt

# Number of messages per class that callers should sample.
SAMPLE_SIZE = 200
_MIN_SAMPLE_SIZE = 30
# Document frequency limits. In real mail, no word is this frequent in one class and this rare in the other. The ham
# limit is higher, since most of a site's ham may come from one mailing list.
_MIN_HAM_FREQUENCY, _MIN_SPAM_FREQUENCY, _MAX_OTHER_CLASS_FREQUENCY = 0.95, 0.7, 0.02
_MIN_WORD_COUNT, _MAX_REPORTED_WORD_COUNT = 3, 5
# A class that consists of one campaign, or of one program's notices, does have such words, but a small vocabulary.
_MIN_DISTINCT_WORDS_PER_MESSAGE = 6
_WORD_PATTERN = re.compile(r"[^\W\d_]{2,40}")


class DeliveryArtifact(NamedTuple):
    spam: bool
    words: list[str]

    @property
    def warning(self) -> str:
        label, other_label = ("spam", "ham") if self.spam else ("ham", "spam")
        return (
            f"Most of the {label}, and almost none of the {other_label}, has the same words ({', '.join(self.words)}). "
            "If a filter or a gateway added them, the model depends on them, and will fail on new mail. "
            "Train on the original messages, and remove these with `mailfilter forget --source PATH`."
        )


def detect_artifact(ham: Sequence[Excerpt], spam: Sequence[Excerpt]) -> DeliveryArtifact | None:
    if min(len(ham), len(spam)) < _MIN_SAMPLE_SIZE:
        return None
    counts = [
        Counter(word for excerpt in excerpts for word in _extract_distinct_words(excerpt)) for excerpts in (ham, spam)
    ]
    for is_spam, same_class, other_class, min_frequency in (
        (True, spam, ham, _MIN_SPAM_FREQUENCY),
        (False, ham, spam, _MIN_HAM_FREQUENCY),
    ):
        leaked_words = [
            word
            for word, count in counts[is_spam].items()
            if count >= min_frequency * len(same_class)
            and counts[not is_spam][word] <= _MAX_OTHER_CLASS_FREQUENCY * len(other_class)
        ]
        if len(leaked_words) >= _MIN_WORD_COUNT and len(counts[is_spam]) >= _MIN_DISTINCT_WORDS_PER_MESSAGE * len(
            same_class
        ):
            return DeliveryArtifact(is_spam, leaked_words[:_MAX_REPORTED_WORD_COUNT])
    return None


def _extract_distinct_words(excerpt: Excerpt) -> list[str]:
    """Return the distinct words in order. A run of Chinese characters is one word, since added text never varies."""
    return list(dict.fromkeys(_WORD_PATTERN.findall(f"{excerpt.subject} {excerpt.text} {excerpt.file_names}".lower())))
