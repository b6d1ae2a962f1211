"""The model's statistics and second stage, and their stored form."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from mailfilter.classifier.features import FEATURE_VERSION
from mailfilter.classifier.second_stage import SecondStage

# The training examples of each class that the default scorer requires.
MIN_EXAMPLE_COUNT = 5


class ModelMetadata(NamedTuple):
    ham_count: int = 0
    spam_count: int = 0
    # The sum of each class's word counts, and the number of word indices in use.
    ham_word_count: int = 0
    spam_word_count: int = 0
    vocabulary_size: int = 0
    second_stage: SecondStage = SecondStage()
    # The estimated error rates at a score of 5.0.
    false_positive_rate: float | None = None
    false_negative_rate: float | None = None
    # The false-negative rate on the ledger's spam. It is a lower bound where that spam is a biased sample.
    min_false_negative_rate: float | None = None
    # The class counts at the last full refit, and the number of examples changed since.
    refit_ham_count: int = 0
    refit_spam_count: int = 0
    changes_since_refit: int = 0
    fitted_at: float = 0.0
    feature_version: int = FEATURE_VERSION
    segmenter: str = "rjieba"

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Deserialize the output of `to_dict`. Missing keys get their defaults, and unknown keys are ignored."""
        values = {**cls().to_dict(), **stored}
        return cls(
            ham_count=values["ham"],
            spam_count=values["spam"],
            ham_word_count=values["ham_words"],
            spam_word_count=values["spam_words"],
            vocabulary_size=values["vocabulary"],
            second_stage=SecondStage(*values["second_stage"]),
            false_positive_rate=values["ham_lost"],
            false_negative_rate=values["spam_missed"],
            min_false_negative_rate=values["least_missed"],
            refit_ham_count=values["refit_ham"],
            refit_spam_count=values["refit_spam"],
            changes_since_refit=values["changes"],
            fitted_at=values["fitted"],
            feature_version=values["features"],
            segmenter=values["segmenter"],
        )

    def to_dict(self) -> dict[str, Any]:
        """Serialize for the ledger and the model file. The keys are a stored format and must not change."""
        return {
            "ham": self.ham_count,
            "spam": self.spam_count,
            "ham_words": self.ham_word_count,
            "spam_words": self.spam_word_count,
            "vocabulary": self.vocabulary_size,
            "second_stage": self.second_stage,
            "ham_lost": self.false_positive_rate,
            "spam_missed": self.false_negative_rate,
            "least_missed": self.min_false_negative_rate,
            "refit_ham": self.refit_ham_count,
            "refit_spam": self.refit_spam_count,
            "changes": self.changes_since_refit,
            "fitted": self.fitted_at,
            "features": self.feature_version,
            "segmenter": self.segmenter,
        }

    @property
    def is_trained(self) -> bool:
        return min(self.ham_count, self.spam_count) >= MIN_EXAMPLE_COUNT
