"""The `forget` command and the ledger's size limit."""

import random
import subprocess
from datetime import datetime

import pytest

from mailfilter import Filter
from mailfilter.store.ledger.queries import open_existing_ledger
from tests.support.commands import run_mailfilter
from tests.support.mail import make_message, make_sample
from tests.training.helpers import (
    can_classify_held_out_samples,
    execute_on_ledger,
    get_class_counts,
    get_model_counts,
    make_samples,
    query_ledger,
    read_home_files,
    rebuild_and_get_model_counts,
    run_train,
    score_held_out_samples,
    write_account,
    write_messages,
)

SECRET = make_message("my diagnosis is zyxomatosis", "private")


def run_forget(*arguments, **options):
    return run_mailfilter("forget", *arguments, **options).stdout.decode()


def test_forget_restores_counts_immediately_and_scores_after_rebuild(trained_filter):
    run_mailfilter("rebuild")
    expected_counts, expected_scores = get_model_counts(), score_held_out_samples()
    trained_filter.learn(SECRET, spam=True)
    assert run_forget("-", stdin=SECRET) == "1 forgotten, 0 not in the ledger\n"
    assert get_model_counts() == expected_counts
    assert run_forget("-", stdin=SECRET) == "0 forgotten, 1 not in the ledger\n"
    run_mailfilter("rebuild")
    assert score_held_out_samples() == expected_scores


@pytest.mark.parametrize("arguments", [("-",), ("--source", "secret-origin")])
def test_forget_erases_text_from_all_files_while_ledger_is_open(trained_filter, home, arguments):
    def is_in_any_file(needle):  # read in a subprocess, since closing the file here would drop our POSIX locks
        return needle in subprocess.check_output(["cat", *home.iterdir()])

    with open_existing_ledger(trained_filter.settings, 10) as ledger:
        ledger.get_last_row_number()
        trained_filter.learn(SECRET, spam=False, origin="secret-origin")
        trained_filter.learn(SECRET, spam=True, origin="secret-origin")
        [(stored,)] = query_ledger("SELECT excerpt FROM ledger_messages WHERE origin = ?", (b"secret-origin",))
        assert is_in_any_file(stored)
        run_forget(*arguments, stdin=SECRET)
        assert not any(map(is_in_any_file, (stored, b"zyxomatosis", b"secret-origin")))


def test_tombstone_blocks_mailbox_training_but_not_explicit_training(database_setting, tmp_path):
    mailbox = write_account(tmp_path / "Maildir", inbox=[SECRET, make_sample(1, spam=False)])
    run_train("--mailbox", mailbox)
    assert Filter().forget(SECRET)
    assert query_ledger("SELECT spam, origin, margin, excerpt FROM ledger_messages WHERE kept = 0") == [(None,) * 4]
    assert run_train("--mailbox", write_account(mailbox, Archive=[SECRET])) == {"known": 3}
    assert get_class_counts() == (1, 0)
    assert run_train("--ham", "-", stdin=SECRET) == {"new": 1}


@pytest.mark.parametrize("selector", ["age", "time", "source", "parent", "both"])
def test_rolled_back_run_is_fully_removed_and_repeatable(trained_filter, tmp_path, monkeypatch, selector):
    run_mailfilter("rebuild")
    before = get_model_counts(), score_held_out_samples()
    execute_on_ledger("UPDATE ledger_messages SET learned = learned - 7200")
    started = datetime.now().isoformat()
    mailbox = write_account(tmp_path / "users" / "al", inbox=[], Archive=make_samples(range(700, 725), spam=True))
    run_train("--mailbox", mailbox)
    monkeypatch.chdir(tmp_path)
    flags = {
        "age": ("--since", "1h"),
        "time": ("--since", started),
        "source": ("--source", "users/al/"),
        "parent": ("--source", tmp_path / "users"),
        "both": ("--since", "1d", "--source", mailbox),
    }
    assert run_forget(*flags[selector]) == "25 forgotten\n"
    assert (get_model_counts(), score_held_out_samples()) == before
    assert run_train("--mailbox", mailbox) == {"new": 25}


def test_forget_source_matches_whole_path_components(database_setting, tmp_path):
    for number, name in enumerate(("al", "alice", "a%")):
        run_train("--ham", write_messages(tmp_path / name, [make_sample(number, spam=False)]))
    for number, origin in enumerate(("api", "webmail", "-")):
        Filter().learn(make_sample(number, spam=True), spam=True, origin=origin)
    for source in (tmp_path / "a%", tmp_path / "al", "webmail", "api", "-"):
        assert run_forget("--source", source) == "1 forgotten\n"
    assert get_class_counts() == (1, 0)


def test_forgetting_all_examples_leaves_filter_untrained(trained_filter):
    assert run_forget("--since", "2001-01-01") == "120 forgotten\n"
    assert trained_filter.check(SECRET).reason == "untrained"
    assert get_model_counts() == ((0,) * 5, [], [])


@pytest.mark.parametrize("arguments", [(), ("--source", ""), ("--since", "soon"), ("--since", "1h", "-")], ids=str)
def test_invalid_forget_arguments_remove_nothing(trained_filter, arguments):
    run_forget(*arguments, status=75)
    assert get_class_counts() == (60, 60)


def test_forget_without_ledger_preserves_model(trained_filter, home):
    (home / "ledger.sqlite").unlink()
    before = read_home_files(home)
    assert b"there is no ledger" in run_mailfilter("forget", "-", stdin=SECRET, status=1).stderr
    assert not trained_filter.forget(SECRET)
    assert read_home_files(home) == before


def test_expired_examples_are_not_relearned(database_setting, tmp_path):
    limit = "--ledger-limit", 40
    mail = {"inbox": make_samples(range(50), spam=False), "Junk": make_samples(range(50), spam=True)}
    mailbox = write_account(tmp_path / "Maildir", **mail)
    assert run_train("--mailbox", mailbox, *limit) == {"new": 100}
    assert get_class_counts() == (20, 20)
    assert query_ledger("SELECT COUNT(excerpt) FROM ledger_messages") == [(40,)]
    before = Filter().model_state()
    assert run_train("--mailbox", mailbox, *limit) == {"known": 100}
    assert run_train("--mailbox", write_account(tmp_path / "moved", **mail), *limit) == {"known": 100}
    assert run_train("--spam", mailbox / ".Junk", *limit) == {"known": 50}
    assert Filter().model_state() == before
    assert get_model_counts() == rebuild_and_get_model_counts()
    assert can_classify_held_out_samples()


def test_flood_of_one_class_expires_its_own_oldest_examples(trained_filter, tmp_path):
    flood = write_messages(tmp_path / "flood", make_samples(range(100, 300), spam=True))
    run_train("--spam", flood, "--ledger-limit", 150)
    assert get_class_counts() == (60, 90)
    fitted_origins = query_ledger("SELECT DISTINCT origin FROM ledger_messages WHERE spam = 1 AND kept = 1")
    assert fitted_origins == [(bytes(flood),)]
    assert can_classify_held_out_samples()


def test_expired_example_can_be_relabeled_or_forgotten(trained_filter):
    run_train("--ham", "-", "--ledger-limit", 100, stdin=SECRET)
    assert trained_filter.learn(make_sample(0, spam=True), spam=False) == "relabelled"
    assert trained_filter.forget(make_sample(1, spam=True))
    assert get_class_counts() == (51, 50)
    assert get_model_counts() == rebuild_and_get_model_counts()


def test_expiry_frees_excerpt_storage(tmp_path):
    rng = random.Random(0)
    long_messages = [make_message(rng.randbytes(1500).hex(" ", 3)) for _ in range(400)]
    run_train("--spam", write_messages(tmp_path / "long", long_messages), "--ledger-limit", 10)
    [(page_count,)], [(free_page_count,)] = query_ledger("PRAGMA page_count"), query_ledger("PRAGMA freelist_count")
    [(model,)] = query_ledger("SELECT SUM(size) FROM ledger_revisions")
    # Each excerpt takes over 1,500 bytes. An expired row takes about a third of that, including its index entries.
    assert (page_count - free_page_count) * 8192 - model < 400 * 600
