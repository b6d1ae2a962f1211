"""The tuned parameters that turn a content score and signals into a score. docs/threshold.md explains them."""

from typing import NamedTuple


class Parameters(NamedTuple):
    """One set of values for all sites. A precision is the inverse variance of a Gaussian prior, in log odds."""

    # The log odds of spam that score 5.0, where ham and spam are equally common.
    spam_log_odds: float = 4.0
    points_per_log_odds: float = 1.5

    # The prior of the second stage: its log odds per unit of margin, and the margins that score 5.0 without signals.
    prior_slope: float = 10.5
    familiar_spam_margin: float = 0.44
    novel_spam_margin: float = 0.735
    # The precision of the slope and the biases, of a signal's weight, and of one whose meaning depends on the site.
    content_precision: float = 0.8
    signal_precision: float = 3.2
    site_signal_precision: float = 0.35

    # The label noise. The initial estimate of the fraction of spam that has a deliberate ham label.
    prior_mislabel_rate: float = 0.01
    # The likelihood of a deliberate spam label on ham, relative to that on spam. It also absorbs spam that is
    # indistinguishable from ham, which would otherwise flatten the slope.
    spam_outlier_rate: float = 0.08
    # The likelihood of a weak label on mail of the other class, relative to that on mail of its own class.
    # Below about 0.2, false negatives that are left in the inbox raise the threshold without bound.
    weak_label_error: float = 0.45
    # Weak labels cannot reveal ham that resembles spam, so the log odds fall by this times their share of the sample.
    weak_label_penalty: float = 1.6

    # A novel message loses this fraction of the margin that exceeds its word-count term.
    novelty_discount: float = 0.3
    # It loses this much more if its text or header is novel, and its margin is capped if its header is.
    novelty_offset: float = 0.15
    novel_header_margin_cap: float = 0.47
    # The fractions of unseen features at which a message is wholly novel: of its text, and of its markup or header.
    novel_text_fraction: float = 0.7
    novel_structure_fraction: float = 0.3
    # A message with fewer words is novel in proportion, since it is scored mostly by its header.
    short_text_word_count: int = 20

    # Without training, spam needs this many points of signals. Each counts at most the cap, so one never suffices.
    untrained_required_points: float = 8.5
    untrained_signal_cap: float = 6.0


PARAMETERS = Parameters()
