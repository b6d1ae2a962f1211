"""Releases and corrections of single messages."""

import pytest

from mailfilter import Filter
from mailfilter.app.backup import backup_to_file
from mailfilter.config.loading import load_settings
from mailfilter.feedback.recording import record_feedback
from mailfilter.message.headers.tagging import add_tag
from mailfilter.store.backup import transfer as backup
from mailfilter.store.feedback.database import begin_feedback_update
from mailfilter.store.ledger.queries import open_existing_ledger
from tests.feedback.messages import ANN, BOB, EVE, get_decision, make_message_from
from tests.support.commands import run_mailfilter
from tests.training.helpers import get_class_counts, run_json

SPAM = make_message_from(700, spam=True)
RELEASED, JUNKED = ("ham", "released"), ("spam", "model")


def test_release_applies_to_its_recipients_and_its_token(site_filter):
    copy = site_filter.begin_release(SPAM, [ANN.encode()])
    assert get_decision(site_filter, SPAM, ANN) == get_decision(site_filter, SPAM, "Ann+shop@Example.net") == RELEASED
    assert get_decision(site_filter, SPAM, BOB) == JUNKED
    assert get_decision(site_filter, copy, BOB) == RELEASED
    twice_filtered = add_tag(copy, site_filter.decide(copy).tag)
    assert get_decision(site_filter, twice_filtered, EVE) == RELEASED
    assert site_filter.check(SPAM).reason == "released"


def test_release_token_is_bound_to_its_message(site_filter):
    copy = site_filter.begin_release(SPAM, [ANN.encode()])
    assert get_decision(site_filter, copy + b"buy more\n", BOB) == JUNKED
    assert get_decision(site_filter, b"X-Mailfilter: ham; release=" + b"0" * 32 + b"\n" + SPAM, BOB) == JUNKED


def test_release_is_canceled_per_recipient(site_filter):
    copy = site_filter.begin_release(SPAM, [ANN.encode(), BOB.encode()])
    site_filter.cancel_release(SPAM, [BOB.encode()])
    assert [get_decision(site_filter, SPAM, recipient) for recipient in (ANN, BOB)] == [RELEASED, JUNKED]
    site_filter.cancel_release(SPAM, [ANN.encode()])
    assert get_decision(site_filter, SPAM, ANN) == get_decision(site_filter, copy, ANN) == JUNKED
    assert site_filter.check(SPAM).verdict == "spam"


def test_release_overrides_blocklist_until_learned_as_spam(site_filter, home):
    blocking = Filter(settings=load_settings(home, {"block_senders": "paper.example"}))
    copy = site_filter.begin_release(SPAM, [ANN.encode()])
    site_filter.submit(SPAM, spam=False, person=ANN)
    assert [get_decision(blocking, SPAM, recipient) for recipient in (ANN, BOB)] == [RELEASED, ("spam", "blocked")]
    site_filter.learn(copy, spam=True)
    assert get_decision(site_filter, copy, BOB)[0] == "spam"


@pytest.mark.parametrize(
    ("old", "new"), [(b"To: ", b"Reply-To: x@else.example\nTo: "), (b"text/plain", b"text/html")], ids=["reply", "type"]
)
def test_modified_copy_inherits_no_override(site_filter, old, new):
    site_filter.mark_released(SPAM)
    assert get_decision(site_filter, SPAM.replace(b"\n", b"\r\n"), EVE) == RELEASED
    assert get_decision(site_filter, SPAM.replace(old, new), EVE) == JUNKED


def test_forged_prefix_hides_no_subject_text(site_filter):
    forged = b"X-Mailfilter: ham; prefix=Buy%20pills\n" + SPAM.replace(b"Subject: ", b"Subject: Buy pills ")
    assert "pills" in site_filter.explain(forged).words
    assert site_filter.check(forged) == site_filter.check(forged.partition(b"\n")[2])


def test_correction_applies_only_to_its_labeler(site_filter):
    site_filter.submit(SPAM, spam=False, person=ANN)
    assert [get_decision(site_filter, SPAM, recipient) for recipient in (ANN, BOB)] == [("ham", "corrected"), JUNKED]


def test_sole_labeler_corrects_for_all_users(trained_filter):
    trained_filter.submit(SPAM, spam=False, person="ann")
    assert trained_filter.check(SPAM)[1:3] == get_decision(trained_filter, SPAM, BOB) == ("ham", "corrected")


def test_feedback_needs_no_training_lock_and_survives_rebuild(site_filter, home):
    false_positive = make_message_from(701, spam=True)
    with open_existing_ledger(site_filter.settings, 1) as ledger, ledger.database.begin_write():
        site_filter.begin_release(SPAM, [ANN.encode()])
        assert [site_filter.submit(false_positive, spam=False) for _ in range(2)] == ["new", "known"]
    assert get_class_counts() == (60, 60)
    for name in ("model.bin", "people.bin"):
        (home / name).unlink()
    run_mailfilter("rebuild")
    assert get_class_counts() == (61, 60)
    assert get_decision(site_filter, SPAM, ANN) == RELEASED
    assert site_filter.check(false_positive).verdict == "ham"


def test_pending_examples_are_fitted_in_order_before_later_changes(database_setting):
    engine = Filter()
    outcomes = [engine.submit(SPAM, spam=label) for label in (True, False)] + [
        engine.submit(make_message_from(1), spam=True)
    ]
    assert outcomes == ["new", "relabelled", "new"]
    assert engine.forget(make_message_from(1))
    assert (engine.sync(), get_class_counts()) == (False, (1, 0))
    assert engine.check(make_message_from(1)).reason == "untrained"


def test_single_example_updates_model_file_in_place(trained_filter, home):
    before, score = (home / "model.bin").stat().st_ino, trained_filter.check(make_message_from(702, spam=True)).score
    trained_filter.submit(SPAM, spam=False)
    assert trained_filter.sync(durable=False)
    assert (home / "model.bin").stat().st_ino == before
    fresh = run_json("classify", "-", stdin=make_message_from(702, spam=True))["score"]
    assert fresh == trained_filter.check(make_message_from(702, spam=True)).score < score


def test_partially_updated_model_file_scores_and_is_replaced(trained_filter, home):
    with open(home / "model.bin", "r+b") as file:
        file.seek(12)
        file.write(bytes(8))
    assert trained_filter.check(SPAM).verdict == "spam"
    assert [trained_filter.sync(), trained_filter.sync()] == [True, False]


def test_classify_and_explain_name_the_list(trained_filter):
    for arguments in (("classify", "-"), ("explain",)):
        result = run_json(*arguments, "--block-senders", "paper.example", stdin=make_message_from(703))
        assert (result["verdict"], result["reason"], result["list"]) == ("spam", "blocked", "block_senders")
        assert (
            b"block_senders"
            in run_mailfilter(*arguments, "--block-senders", "paper.example", stdin=make_message_from(703)).stdout
        )


def test_self_sent_mail_is_delivered_and_never_learned(site_filter):
    site_filter.mark_self_sent(SPAM)
    site_filter.submit(SPAM, spam=True)
    site_filter.sync()
    assert (get_decision(site_filter, SPAM, ANN), get_class_counts()) == (RELEASED, (60, 60))


def test_many_labels_of_one_message_make_one_revision(site_filter):
    before = site_filter.model_state().revision
    site_filter.submit_many([site_filter.build_example(SPAM, spam=True, user=f"p{number}") for number in range(30)])
    site_filter.sync()
    assert (site_filter.model_state().revision, get_class_counts()) == (before + 1, (60, 61))


def test_recording_feedback_makes_one_database_call(site_filter, monkeypatch):
    """Releases block while a training run records its feedback."""
    site_filter.begin_release(SPAM, [ANN.encode()])
    examples = [
        site_filter.build_example(make_message_from(800 + n, f"n{n}@paper.example"), spam=True, user=ANN)
        for n in range(50)
    ]
    calls = []
    with begin_feedback_update(site_filter.settings) as feedback_store:
        for original in (feedback_store._select_rows, feedback_store.put_records, feedback_store.remove_records):
            name = original.__name__
            monkeypatch.setattr(
                feedback_store, name, lambda *given, original=original: calls.append(1) or original(*given)
            )
        record_feedback(feedback_store, site_filter.settings, [(example, True) for example in examples])
    assert len(calls) == 1
    assert get_decision(site_filter, make_message_from(849, "n49@paper.example"), ANN) == ("spam", "corrected")


def test_example_fitted_during_backup_is_included(site_filter, tmp_path, monkeypatch):
    site_filter.submit(SPAM, spam=True)
    open_database = backup.open_database

    def open_after_sync(settings, schema, **options):
        if schema.name == "quarantine":
            site_filter.sync()
        return open_database(settings, schema, **options)

    with monkeypatch.context() as patch:
        patch.setattr(backup, "open_database", open_after_sync)
        backup_to_file(site_filter.settings, tmp_path / "backup")
    run_mailfilter("restore", "--force", tmp_path / "backup")
    assert get_class_counts() == (60, 61)
