"""Idempotent training, label conflicts, multi-round runs and rebuilding."""

import pytest

from mailfilter import Filter, MailfilterError
from tests.support.commands import run_mailfilter
from tests.support.mail import make_message, make_sample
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
    write_account,
    write_messages,
)


def write_labeled_samples(directory, count):
    ham, spam = (write_messages(directory / str(spam), make_samples(range(count), spam=spam)) for spam in (False, True))
    return "--ham", ham, "--spam", spam


def test_training_is_idempotent(database_setting, tmp_path):
    flags = write_labeled_samples(tmp_path, 30)
    assert run_train(*flags) == {"new": 60}
    before = score_held_out_samples(), Filter().model_state()
    assert run_train(*flags) == {"known": 60}
    assert run_train(*write_labeled_samples(tmp_path / "copied", 30)) == {"known": 60}
    assert Filter().learn(make_sample(3, spam=True), spam=True) == "known"
    assert (score_held_out_samples(), Filter().model_state()) == before


def test_duplicates_in_one_run_count_once(tmp_path):
    raw = make_sample(1, spam=True)
    copies = [raw, raw.replace(b"\n", b"\r\n"), b"Delivered-To: b@example.net\nStatus: RO\n" + raw]
    assert run_train("--spam", write_messages(tmp_path / "copies", copies)) == {"new": 1, "known": 2}
    assert max(get_model_counts()[2]) == 1


def test_distinct_messages_with_same_or_missing_id_are_all_learned():
    for headers in ("", "Message-ID: <same@example.org>\n"):
        assert [Filter().learn(make_message(body, headers=headers), spam=True) for body in ("one", "two")] == [
            "new"
        ] * 2


def test_training_is_deterministic(trained_filter, tmp_path):
    other = tmp_path / "other"
    run_train(*write_labeled_samples(tmp_path, 60), "--home", other)
    assert score_held_out_samples(Filter(other)) == score_held_out_samples(trained_filter)


def test_empty_message_or_directory_is_not_learned(tmp_path, home):
    with pytest.raises(MailfilterError, match="empty"):
        Filter().learn(b" \n", spam=True)
    assert run_train("--ham", write_messages(tmp_path / "empty", [])) == {}
    assert not home.exists()


def test_invalid_path_aborts_run_before_training(tmp_path, home):
    result = run_mailfilter("train", *write_labeled_samples(tmp_path, 3), tmp_path / "mistyped", status=1)
    assert b"mistyped" in result.stderr
    assert not home.exists()


@pytest.mark.parametrize("known_as", [None, False, True])
def test_message_with_conflicting_labels_is_reported_and_skipped(tmp_path, known_as):
    flags = write_labeled_samples(tmp_path, 3)
    conflicting = make_message("which am I?")
    if known_as is not None:
        Filter().learn(conflicting, spam=known_as)
    for directory in flags[1::2]:
        write_messages(directory, [conflicting])
    for _ in range(2):
        assert b"000003.eml: this message is given as both ham and spam" in run_mailfilter("train", *flags).stderr
        assert get_class_counts() == (3 + (known_as is False), 3 + (known_as is True))


def test_explicit_label_overrides_folder_label_in_same_and_later_runs(tmp_path):
    false_negative = make_sample(1, spam=True)
    mailbox = write_account(tmp_path / "Maildir", inbox=[false_negative, make_sample(1, spam=False)])
    result = run_mailfilter("train", "--mailbox", mailbox, "--spam", "-", stdin=false_negative)
    assert (result.stderr, get_class_counts()) == (b"", (1, 1))
    assert run_train("--mailbox", mailbox) == {"known": 2}


def test_folder_move_relabels_until_label_is_explicit(tmp_path):
    raw = make_sample(1, spam=True)
    assert run_train("--mailbox", write_account(tmp_path / "monday", inbox=[raw])) == {"new": 1}
    assert run_train("--mailbox", write_account(tmp_path / "tuesday", inbox=[], Junk=[raw])) == {"relabelled": 1}
    assert run_train("--spam", "-", stdin=raw) == {"known": 1}
    assert run_train("--mailbox", write_account(tmp_path / "wednesday", inbox=[raw])) == {"known": 1}
    assert get_class_counts() == (0, 1)


def test_run_with_swapped_labels_is_repaired_by_correct_run(tmp_path):
    _, ham, _, spam = flags = write_labeled_samples(tmp_path, 60)
    run_train("--ham", spam, "--spam", ham)
    assert run_train(*flags) == {"relabelled": 120}
    assert can_classify_held_out_samples()
    assert run_json("status")["ham_lost"] < 0.05
    assert get_model_counts() == rebuild_and_get_model_counts()


def test_multi_round_run_matches_single_round_counts(tmp_path):
    _, ham, _, spam = flags = write_labeled_samples(tmp_path, 600)
    write_messages(ham, [make_sample(0, spam=False), make_message("torn")])  # in different rounds than their duplicates
    write_messages(spam, [make_message("torn")])
    summary, _ = start_with_small_rounds("train", *flags).communicate()
    assert summary == b"1200 new, 1 already known, 0 relabelled, 2 skipped\n"
    assert Filter().model_state().revision >= 3
    assert can_classify_held_out_samples()
    run_train(*flags, "--home", tmp_path / "at-once")
    assert get_model_counts() == get_model_counts(Filter(tmp_path / "at-once"))
    assert start_with_small_rounds("rebuild").communicate()[0] == b"Refitted from 600 ham and 600 spam\n"
    assert get_model_counts() == get_model_counts(Filter(tmp_path / "at-once"))
    assert can_classify_held_out_samples()


def test_rebuild_needs_only_ledger_and_is_deterministic(trained_filter):
    trained_filter.learn(make_sample(700, spam=True), spam=True)
    assert run_mailfilter("rebuild").stdout == b"Refitted from 60 ham and 61 spam\n"
    first = score_held_out_samples()
    run_mailfilter("rebuild")
    assert score_held_out_samples() == first
    assert can_classify_held_out_samples()


def test_stored_margin_is_computed_before_training(trained_filter):
    raw = make_sample(700, spam=True)
    second_stage, score = trained_filter.get_model().metadata.second_stage, trained_filter.check(raw).score
    trained_filter.learn(raw, spam=True, origin="this test")
    [(margin, novelty)] = query_ledger("SELECT margin, novelty FROM ledger_messages WHERE origin = ?", (b"this test",))
    assert second_stage.compute_score(margin, novelty, "") == pytest.approx(score)
