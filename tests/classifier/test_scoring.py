"""Scores, verdicts and their explanations, through the Python API."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mailfilter import Filter, Verdict
from mailfilter.classifier.scoring import GTUBE_TEXT
from mailfilter.config.loading import load_settings
from tests.support.mail import COMMON_WORDS, HAM_WORDS, SPAM_WORDS, make_message, make_sample
from tests.training.helpers import make_samples, score_held_out_samples

SCORERS = pytest.mark.parametrize("scorer", ["default", "bayes"])
_PROSE = st.lists(st.sampled_from([*COMMON_WORDS, *HAM_WORDS, *SPAM_WORDS]), max_size=150).map(" ".join)
MAIL = st.one_of(
    st.binary(max_size=200),
    st.builds(make_message, st.text(max_size=60), st.text(max_size=10)),
    st.builds(make_message, _PROSE, _PROSE),
)


def make_filter(**flags):
    return Filter(settings=load_settings(flags=flags))


@SCORERS
@given(raws=st.lists(MAIL, max_size=8))
@settings(max_examples=60)
@pytest.mark.slow
def test_score_is_independent_of_batch(trained_filter, scorer, raws):
    engine = make_filter(scorer=scorer)
    alone = [engine.check(raw) for raw in raws]
    assert engine.check_many(raws) == alone
    assert all(verdict.reason in ("model", "bayes") and math.isfinite(verdict.score) for verdict in alone)


def test_check_many_accepts_long_iterator(trained_filter):
    raws = make_samples(range(1000, 1600), spam=True, purity=0.1)
    assert trained_filter.check_many(iter(raws)) == [trained_filter.check(raw) for raw in raws]


@SCORERS
@given(raw=MAIL)
@settings(max_examples=60)
def test_explanation_parts_sum_to_score(trained_filter, scorer, raw):
    engine = make_filter(scorer=scorer)
    verdict, words, clues, parts, _ = engine.explain(raw)
    assert verdict == engine.check(raw)
    assert sum(parts.values()) == pytest.approx(verdict.score, abs=1e-3)
    assert {clue.word for clue in clues} <= set(words)
    strengths = [abs(clue.points) for clue in clues]
    assert strengths == sorted(strengths, reverse=True)


@SCORERS
def test_word_contributions_sum_to_words_part(trained_filter, scorer):
    explanation = make_filter(scorer=scorer).explain(make_message("cheap pills for the meeting 发票", "casino"))
    assert sum(clue.points for clue in explanation.clues) == pytest.approx(explanation.parts["words"], abs=1e-3)
    points = {clue.word: clue.points for clue in explanation.clues}
    assert points["发票"] > 0 > points["meeting"]


def test_explanation_reports_prefix_view(trained_filter):
    explanation = trained_filter.explain(make_sample(500, spam=True) + " ".join(HAM_WORDS * 5).encode())
    assert "opening" in explanation.parts
    assert sum(explanation.parts.values()) == pytest.approx(explanation.verdict.score, abs=1e-3)
    assert {clue.word for clue in explanation.clues} <= {*SPAM_WORDS, *COMMON_WORDS}


@SCORERS
@pytest.mark.parametrize("threshold", [0.1, 5, 9.5, 1000])
def test_verdict_is_spam_iff_score_reaches_threshold(trained_filter, scorer, threshold):
    engine = make_filter(scorer=scorer, threshold=threshold)
    raws = [make_sample(n, spam=spam, purity=n / 100) for n in range(0, 60, 2) for spam in (False, True)]
    assert all((result.verdict == "spam") == (result.score >= threshold) for result in engine.check_many(raws))
    assert score_held_out_samples(engine) == score_held_out_samples(make_filter(scorer=scorer))


def test_mail_between_the_classes_is_unsure(trained_filter):
    mixes = [make_message(" ".join(HAM_WORDS[count:] + SPAM_WORDS[:count]), "") for count in range(len(SPAM_WORDS) + 1)]
    verdicts = trained_filter.check_many(mixes)
    assert [*dict.fromkeys(result.verdict for result in verdicts)] == ["ham", "unsure", "spam"]
    assert all(0 <= result.score < 5 for result in verdicts if result.verdict == "unsure")


def test_untrained_mail_is_unsure_and_nothing_is_created(home):
    assert Filter().check(make_sample(1, spam=True)) == Verdict(0.0, "unsure", "untrained")
    assert Filter().explain(make_message("Hello 發票", "Hi"))[1:] == (["hi", "hello", "发票"], [], {}, [])
    assert not Filter().sync()
    assert not Filter().forget(make_sample(1, spam=True))
    assert not home.exists()


def test_gtube_is_spam_untrained_and_after_ham_label():
    engine, raw = Filter(), make_message(f"a test {GTUBE_TEXT}")
    assert engine.check(raw) == Verdict(1000.0, "spam", "gtube")
    engine.learn(raw, spam=False)
    assert engine.check(raw).reason == "gtube"


def test_scoring_error_affects_only_its_message(trained_filter, monkeypatch):
    from mailfilter import extraction

    def parse_or_fail(raw, prefix, parse=extraction.MessageParser):
        return 1 / 0 if raw == b"poison" else parse(raw, prefix)

    monkeypatch.setattr(extraction, "MessageParser", parse_or_fail)
    ham, failed, spam = trained_filter.check_many(
        [make_sample(900, spam=False), b"poison", make_sample(900, spam=True)]
    )
    assert (ham.verdict, spam.verdict) == ("ham", "spam")
    assert failed == Verdict(0.0, "unsure", "error", "scoring failed with ZeroDivisionError")


@pytest.mark.parametrize("call", [Filter.check, Filter.explain, Filter.forget])
def test_str_message_raises_type_error(call):
    with pytest.raises(TypeError, match="must be raw bytes, not str"):
        call(Filter(), "Subject: hi")
