"""Training runs that are concurrent or killed."""

import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from mailfilter import Filter
from mailfilter.training.transaction import begin_transaction
from tests.support.commands import MAILFILTER, wait_until
from tests.support.mail import make_sample
from tests.training.helpers import (
    can_classify_held_out_samples,
    get_class_counts,
    get_model_counts,
    make_samples,
    query_ledger,
    rebuild_and_get_model_counts,
    run_json,
    run_train,
    score_held_out_samples,
    start_with_small_rounds,
    write_messages,
)


def test_concurrent_processes_on_new_home_lose_no_examples(database_setting, tmp_path):
    runs = []
    for first in range(0, 80, 20):  # consecutive runs overlap by ten messages per class
        ham, spam = (
            write_messages(tmp_path / f"{first}{is_spam}", make_samples(range(first, first + 30), spam=is_spam))
            for is_spam in (False, True)
        )
        runs.append(subprocess.Popen([MAILFILTER, "train", "--ham", ham, "--spam", spam], stdout=subprocess.PIPE))
    assert sum(int(run.communicate()[0].split()[0]) for run in runs) == 180
    assert get_class_counts() == (90, 90)
    assert not Filter().sync()
    assert can_classify_held_out_samples()
    assert get_model_counts() == rebuild_and_get_model_counts()


def test_threads_sharing_filter_lose_no_examples(database_setting):
    engine = Filter()
    examples = [(make_sample(number, spam=spam), spam) for number in range(6) for spam in (False, True)] * 2
    with ThreadPoolExecutor(6) as pool:
        outcomes = list(pool.map(lambda example: engine.learn(example[0], spam=example[1]), examples))
    assert sorted(outcomes) == ["known"] * 12 + ["new"] * 12
    assert get_class_counts() == (6, 6)
    assert get_model_counts() == rebuild_and_get_model_counts()


def test_reader_sees_consistent_and_latest_model_during_training(trained_filter, tmp_path):
    def train_samples():
        for number in range(700, 706):
            run_train("--spam", "-", stdin=make_sample(number, spam=True))

    reasons, observed_counts = set(), set()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(train_samples)
        while not future.done():
            reasons.add(trained_filter.check(make_sample(900, spam=True))[1:3])
            observed_counts.add(get_class_counts(trained_filter))
        future.result()
    assert reasons == {("spam", "model")}
    assert len(observed_counts) > 2
    assert get_class_counts(trained_filter) == (60, 66)


def test_killed_run_leaves_consistent_state_and_can_resume(database_setting, tmp_path, home):
    ham, spam = (write_messages(tmp_path / str(spam), make_samples(range(1000), spam=spam)) for spam in (False, True))
    rng, totals_after_kill = random.Random(0), set()

    def kill_after(condition, seconds):
        with start_with_small_rounds("train", "--ham", ham, "--spam", spam) as run:
            wait_until(lambda: run.poll() is not None or condition())
            time.sleep(seconds)
            run.kill()

    for attempt in range(6):
        # Kill the first run at startup, and the others at a random point in a round.
        before = get_class_counts()
        kill_after(
            (lambda known=before: get_class_counts() != known) if attempt else home.exists,
            attempt and rng.uniform(0, 0.15),
        )
        status = run_json("status")
        assert status["healthy"] == status["trained"], status
        assert status["trained"] or status["advice"][0].startswith("Nearly all mail passes as unsure"), status
        assert len(query_ledger("SELECT 1 FROM ledger_messages") or ()) == status["ham"] + status["spam"]
        totals_after_kill.add(status["ham"] + status["spam"])
    assert totals_after_kill - {0, 2000}
    assert sum(run_train("--ham", ham, "--spam", spam).values()) == 2000
    assert get_class_counts() == (1000, 1000)
    assert can_classify_held_out_samples()
    assert get_model_counts() == rebuild_and_get_model_counts()
    assert not list(home.glob(".model.bin.*"))


def test_sync_recovers_from_crash_between_commit_and_model_write(trained_filter, home):
    stale_model = (home / "model.bin").read_bytes()
    trained_filter.learn(make_sample(700, spam=False), spam=True)
    expected = score_held_out_samples()
    (home / "model.bin").unlink()
    (home / "model.bin").write_bytes(stale_model)
    assert score_held_out_samples() != expected
    assert trained_filter.sync()
    assert score_held_out_samples() == expected


def test_filter_reports_untrained_during_first_run():
    engine = Filter()
    with begin_transaction(engine.settings):
        assert engine.check(make_sample(1, spam=True)).reason == "untrained"
        assert not engine.sync()
        assert not engine.model_state().problem
