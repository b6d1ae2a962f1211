"""How one user's training examples affect other users' mail."""

import random
import statistics

import pytest

from mailfilter import Filter
from mailfilter.app.forget import forget_paths, forget_user
from mailfilter.app.review import list_suspect_examples
from mailfilter.app.status import get_status
from mailfilter.app.train import train
from mailfilter.config.loading import load_settings
from mailfilter.store.ledger.queries import Vote, open_existing_ledger
from mailfilter.store.ledger.schema import ExampleState, LabelStrength
from mailfilter.training.labels.outliers import find_uncalibrated_numbers
from mailfilter.training.labels.votes import select_winning_vote
from tests.support.mail import make_message, make_sample
from tests.training.helpers import (
    can_classify_held_out_samples,
    get_class_counts,
    get_model_counts,
    make_samples,
    query_ledger,
    rebuild_and_get_model_counts,
    score_held_out_samples,
    write_messages,
)

NEWSLETTER_TEMPLATE = (
    "library notes agenda: the allotment society harvest gazette, marrows, dahlias and compost rota, number {}"
)


def make_newsletter(number, sender="gazette@allotments.example"):
    return make_message(
        NEWSLETTER_TEMPLATE.format(number), "gazette", f"Message-ID: <{number}@allotments.example>\n"
    ).replace(b"a@example.org", sender.encode())


@pytest.fixture
def site_filter(trained_filter):
    engine = Filter(settings=load_settings(flags={"local_domains": "example.net"}))
    assert engine.check(make_newsletter(99)).verdict == "ham"
    return engine


@pytest.mark.parametrize(
    ("second_labeler", "raw"),
    [
        ("bob", make_newsletter(1)),
        ("bob", make_newsletter(7)),
        ("bob", make_newsletter(7, "other@elsewhere.example")),
        ("", make_newsletter(1)),
    ],
    ids=["same message", "same sender", "same words", "admin"],
)
def test_spam_label_on_ham_applies_globally_only_after_confirmation(site_filter, second_labeler, raw):
    before = site_filter.check(make_newsletter(99)).score
    for number in range(1, 4):
        site_filter.learn(make_newsletter(number), spam=True, person="alice")
    assert site_filter.check(make_newsletter(99)).score == pytest.approx(before, abs=0.5)
    assert [example.state for example in list_suspect_examples(site_filter)] == ["awaiting"] * 3
    site_filter.learn(raw, spam=True, person=second_labeler)
    assert site_filter.check(make_newsletter(99)).verdict == "spam"
    assert get_model_counts() == rebuild_and_get_model_counts()
    if second_labeler:
        assert forget_user(site_filter, second_labeler) == 1
        assert (site_filter.check(make_newsletter(99)).verdict, get_class_counts()) == ("ham", (60, 60))


def test_unrelated_example_does_not_confirm_spam_label(site_filter):
    site_filter.learn(make_newsletter(1), spam=True, person="alice")
    site_filter.learn(make_sample(700, spam=True), spam=True, person="bob")
    assert (site_filter.check(make_newsletter(99)).verdict, get_class_counts()) == ("ham", (60, 61))


def test_single_label_applies_globally_to_unsure_campaign(site_filter):
    first, second = (make_message(f"claim the deposit: wire it to escrow in Zembla for review {n}") for n in (1, 2))
    assert site_filter.check(second).verdict == "unsure"
    site_filter.learn(first, spam=True, person="alice")
    assert site_filter.check(second).verdict == "spam"


def test_sole_labeler_is_trusted_until_second_labeler_appears(trained_filter):
    trained_filter.learn(make_newsletter(1), spam=True, person="alice")
    assert trained_filter.learn(make_sample(1, spam=False), spam=True, person="alice") == "relabelled"
    assert get_class_counts() == (59, 62)
    trained_filter.learn(make_sample(700, spam=False), spam=True, person="bob")
    assert get_class_counts() == (59, 62)


def test_tied_votes_resolve_to_ham_and_can_be_withdrawn_separately(database_setting, tmp_path):
    site_filter = Filter(settings=load_settings(flags={"local_domains": "example.net"}))
    raw = make_sample(700, spam=True)
    assert site_filter.learn(raw, spam=True, person="alice") == "new"
    assert site_filter.learn(raw, spam=False, person="bob") == "relabelled"
    assert site_filter.learn(raw, spam=True, person="alice") == "known"
    path = [str(write_messages(tmp_path / "one", [raw]))]
    assert (forget_paths(site_filter, path, print, "carol"), get_class_counts()) == ((0, 1), (1, 0))
    assert (forget_paths(site_filter, path, print, "bob"), get_class_counts()) == ((1, 0), (0, 1))
    assert (forget_user(site_filter, "alice"), get_class_counts()) == (1, (0, 0))
    assert query_ledger("SELECT COUNT(*) FROM ledger_votes") == [(0,)]


def test_winning_label_is_independent_of_vote_order():
    rng = random.Random(0)
    for _ in range(300):
        labelers = rng.sample(["", "a", "b", "c", "d"], rng.randint(1, 5))
        votes = [Vote(labeler, rng.randrange(2), rng.choice(list(LabelStrength))) for labeler in labelers]
        assert select_winning_vote(votes).spam == select_winning_vote(votes[::-1]).spam
        if explicit_admin_votes := [vote for vote in votes if vote[::2] == ("", LabelStrength.EXPLICIT)]:
            assert [select_winning_vote(votes)] == explicit_admin_votes


def make_offer(number, sender="offers@shop.example"):
    return (
        make_sample(700, spam=True)
        .replace(b"Message-ID: <", b"Message-ID: <%d." % number)
        .replace(b"a@example.org", sender.encode())
    )


@pytest.mark.parametrize(
    ("second_labeler", "raw", "is_confirmed"),
    [
        ("bob", make_offer(1), True),
        ("bob", make_offer(2), True),
        ("", make_offer(1), True),
        ("bob", make_offer(2, "other@elsewhere.example"), False),
        ("bob", make_newsletter(1, "offers@shop.example"), False),
    ],
    ids=["same message", "same sender and words", "admin", "other sender", "forgeable sender"],
)
def test_ham_label_on_spam_applies_globally_only_after_confirmation(site_filter, second_labeler, raw, is_confirmed):
    before = site_filter.check(make_offer(99))
    site_filter.learn(make_offer(1), spam=False, person="alice")
    assert (site_filter.check(make_offer(99)), get_status(site_filter).unconfirmed_count) == (before, 1)
    site_filter.learn(raw, spam=False, person=second_labeler)
    assert (get_status(site_filter).unconfirmed_count == 0) == is_confirmed
    assert (site_filter.check(make_offer(99)).score < before.score - 5) == is_confirmed
    if second_labeler:
        forget_user(site_filter, second_labeler)
        assert (get_class_counts(), get_status(site_filter).unconfirmed_count) == ((60, 60), 1)


def train_on_wrong_labels(engine, directory, numbers, spam):
    """Label messages of the other class as `spam`, some of which the model is unsure of."""
    raws = [make_sample(number, spam=not spam, purity=0.1 if number % 4 == 0 else 0.4) for number in numbers]
    train(engine, print, **{"spam" if spam else "ham": [str(write_messages(directory, raws))]}, user="mallory")


def get_outlier_warnings(engine):
    return [advice for advice in get_status(engine).advice if advice.topic == "outlier-labeler"]


@pytest.mark.parametrize("spam", [False, True])
@pytest.mark.parametrize("run_size", [216, 18])
def test_many_wrong_labels_barely_move_shared_scores(site_filter, tmp_path, spam, run_size):
    before = score_held_out_samples()
    for start in range(1000, 1000 + max(run_size, 90), run_size):
        train_on_wrong_labels(site_filter, tmp_path / str(start), range(start, start + run_size), spam)
    assert can_classify_held_out_samples()
    assert statistics.mean(score_held_out_samples()) == pytest.approx(statistics.mean(before), abs=1.5)
    [warning] = get_outlier_warnings(site_filter)
    assert "mallory@example.net" in warning.text
    assert warning.is_fault
    forget_user(site_filter, "mallory")
    assert (get_outlier_warnings(site_filter), get_class_counts()) == ([], (60, 60))


def test_sole_labeler_is_bounded_as_outlier(trained_filter, tmp_path):
    train_on_wrong_labels(trained_filter, tmp_path / "run", range(1000, 1216), False)
    assert can_classify_held_out_samples()
    assert "mallory" in get_outlier_warnings(trained_filter)[0].text


def test_user_displaces_few_of_others_examples(site_filter, tmp_path):
    junk = [str(write_messages(tmp_path / "junk", make_samples(range(100, 160), spam=True)))]
    train(site_filter, print, spam=junk, user="alice")
    train(site_filter, print, ham=junk, user="mallory")
    assert get_class_counts() == (60, 100)
    assert "mallory" in get_outlier_warnings(site_filter)[0].text
    forget_user(site_filter, "mallory")
    assert get_class_counts() == (60, 120)


def test_calibration_uses_few_unconfirmed_labels_of_each_user(site_filter, tmp_path):
    for user, numbers in (("alice", range(100, 110)), ("mallory", range(200, 230))):
        raws = [raw.replace(b"a@example", user.encode() + b"@far") for raw in make_samples(numbers, spam=True)]
        train(site_filter, print, ham=[str(write_messages(tmp_path / user, raws))], user=user)
    with open_existing_ledger(site_filter.settings, 10) as ledger:
        omitted_numbers = find_uncalibrated_numbers(ledger, False)
        rows = ledger.list_recent_rows(False, 100, ExampleState.UNCONFIRMED)
    assert (len(rows), [row.labeler for row in rows if row.number not in omitted_numbers]) == (
        40,
        ["alice@example.net"] * 3,
    )
