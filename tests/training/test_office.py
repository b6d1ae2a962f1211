"""Labels inferred from an account's folders and its owner's ordinary actions. Runs in-process."""

import os
import random
import shutil
import time
from collections import Counter

import pytest

from mailfilter import Filter
from mailfilter.app.evaluate import evaluate_folders
from mailfilter.app.forget import forget_paths
from mailfilter.app.review import list_suspect_examples, set_example_labels
from mailfilter.app.status import get_status
from mailfilter.app.train import train
from mailfilter.store.ledger.schema import LabelStrength
from tests.support.mail import make_message, make_sample
from tests.training.helpers import (
    can_classify_held_out_samples,
    execute_on_ledger,
    get_class_counts,
    make_samples,
    query_ledger,
    score_held_out_samples,
    write_messages,
)

HAM, SPAM = make_samples(range(100, 140), spam=False), make_samples(range(100, 140), spam=True)
VERDICT_FIELD = b"X-Mailfilter: %b; reason=model\n"
SPAM_STATUS_FIELD = b"X-Spam-Status: %b, score=1.0 required=5.0 tests=MAILFILTER_%b autolearn=no\n"


class Account:
    def __init__(self, root):
        self.root = root
        self.add_messages("", [])

    def add_messages(self, name, raws, flags="S", tag=b""):
        directory = self.root / f".{name}" if name else self.root
        for subdirectory in ("cur", "new", "tmp"):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        paths = [directory / "cur" / f"{os.urandom(8).hex()}:2,{flags}" for _ in raws]
        for path, raw in zip(paths, raws, strict=True):
            path.write_bytes(tag + raw)
        return paths

    def run_training(self, **options):
        return train(Filter(), lambda _: None, accounts=[str(self.root)], **options)


@pytest.fixture
def account(tmp_path):
    return Account(tmp_path / "Maildir")


def get_fault_topics():
    status = get_status(Filter())
    return {advice.topic for advice in status.advice if advice.is_fault}


@pytest.mark.parametrize(
    "tag", [b"", VERDICT_FIELD % b"ham", VERDICT_FIELD % b"spam", SPAM_STATUS_FIELD % (b"Yes", b"SPAM")]
)
def test_unread_inbox_spam_is_neither_learned_nor_corrected(trained_filter, account, tag):
    before = score_held_out_samples()
    account.add_messages("", SPAM, flags="", tag=tag)
    for _ in range(2):
        summary = account.run_training()
        assert (summary.new_count, summary.unread_count) == (0, 40)
    assert score_held_out_samples() == before
    assert {verdict[1:3] for verdict in trained_filter.check_many(SPAM)} == {("spam", "model")}


def test_first_run_learns_read_mail_and_junk_except_contradicted_labels(account):
    account.add_messages("", HAM + SPAM[:3])
    for path in account.add_messages("", SPAM[3:6], flags=""):
        os.utime(path, (time.time() - 30 * 86400,) * 2)
    account.add_messages("Junk", SPAM[6:] + make_samples([99], spam=False), flags="")
    summary = account.run_training()
    assert (summary.unread_count, summary.excluded_count, summary.counts_by_strength["left"]) == (3, 4, 74)
    assert get_class_counts() == (40, 34)
    assert can_classify_held_out_samples()
    assert Counter(example.label for example in list_suspect_examples(Filter())) == {"ham": 3, "spam": 1}


@pytest.mark.parametrize(
    ("name", "flags", "tag", "spam", "strength", "reason"),
    [
        ("", "S", VERDICT_FIELD % b"ham", False, "left", "model"),
        ("", "S", VERDICT_FIELD % b"ham", True, None, "model"),
        ("", "S", b"X-Spam-Flag: YES\n", True, None, "model"),
        ("", "RS", b"", False, "done", "model"),
        ("", "F", b"", False, "done", "model"),
        ("Archive", "", b"", False, "done", "model"),
        ("", "S", VERDICT_FIELD % b"spam", True, "done", "corrected"),
        ("", "S", SPAM_STATUS_FIELD % (b"Yes", b"SPAM"), True, "done", "corrected"),
        ("Junk", "", VERDICT_FIELD % b"spam", True, "left", "model"),
        ("Junk", "S", VERDICT_FIELD % b"spam", False, None, "model"),
        ("Junk", "", b"", False, None, "model"),
        ("Junk", "", VERDICT_FIELD % b"ham", False, "done", "corrected"),
        ("Trash", "S", b"", True, None, "model"),
    ],
)
def test_label_strength_follows_user_action(trained_filter, account, name, flags, tag, spam, strength, reason):
    raw = make_sample(700, spam=spam, purity=0.7)
    account.add_messages(name, [raw], flags, tag)
    assert [strength_name for strength_name, count in account.run_training().counts_by_strength.items() if count] == [
        strength
    ] * bool(strength)
    assert (sum(get_class_counts()), trained_filter.check(raw).reason) == (120 + bool(strength), reason)


def test_reading_tagged_spam_delivered_to_inbox_is_not_correction(trained_filter, account):
    account.add_messages("", SPAM[:5], flags="", tag=VERDICT_FIELD % b"spam")
    account.add_messages("", SPAM[5:7], tag=VERDICT_FIELD % b"spam")
    assert account.run_training().new_count == 0
    assert {verdict.verdict for verdict in trained_filter.check_many(SPAM[:7])} == {"spam"}


def test_weak_label_is_replaced_by_later_action_but_not_by_absence(trained_filter, account):
    paths = account.add_messages("", HAM[:4]) + account.add_messages("", HAM[4:5], flags="RS")
    account.run_training()
    for path in paths:
        path.unlink()
    account.add_messages("Trash", [HAM[0], HAM[4]], flags="")
    account.add_messages("Trash", HAM[1:2])
    account.add_messages("Junk", HAM[2:3])
    summary = account.run_training()
    assert (summary.withdrawn_count, summary.relabeled_count, get_class_counts()) == (1, 1, (63, 61))
    assert trained_filter.check(HAM[2]).verdict == "spam"


def test_excluded_message_is_learned_once_answered(trained_filter, account):
    [path] = account.add_messages("", SPAM[:1])
    assert (account.run_training().excluded_count, account.run_training().excluded_count) == (1, 1)
    path.rename(f"{path}R")
    assert (account.run_training().new_count, get_class_counts()) == (1, (61, 60))


def test_contradicted_folder_with_guessed_label_is_skipped(account):
    account.add_messages("", HAM[:30])
    account.add_messages("Junk", SPAM[:30])
    account.add_messages("Projects", HAM[30:35])
    account.add_messages("Old", HAM[35:])
    account.add_messages("Caught", SPAM[30:])
    for _ in range(2):
        assert [folder.name for folder in account.run_training(exclude=["Old"]).contradicted_folders] == ["Caught"]
        assert get_class_counts() == (35, 30)
    account.add_messages("Projects", make_samples([99], spam=True))
    assert [folder.name for folder in account.run_training(exclude=["Old"]).contradicted_folders] == ["Caught"]


def wrap_in_spam_report(raw):
    return (
        b"From: a@example.org\nSubject: report\nX-Spam-Flag: YES\nContent-Type: multipart/mixed; boundary=b\n\n"
        b"--b\nContent-Type: text/plain\n\nSoftware has identified this as possible spam.\n"
        b"--b\nContent-Type: message/rfc822; x-spam-type=original\n\n%b\n--b--\n" % raw
    )


def test_spam_report_trains_wrapped_message_and_can_be_forgotten(account):
    account.add_messages("", HAM)
    paths = account.add_messages("Junk", list(map(wrap_in_spam_report, SPAM)), flags="")
    account.run_training()
    assert can_classify_held_out_samples()
    assert Filter().learn(SPAM[0], spam=True) == "known"
    assert forget_paths(Filter(), [str(paths[1])], print) == (1, 0)


def test_mailbox_training_repairs_legacy_labels(account):
    """Version 1.0.0 learned the whole inbox, and every folder with an unknown name, as ham."""
    account.add_messages("", HAM)
    account.add_messages("", SPAM[:10], flags="")
    account.add_messages("", SPAM[10:15])
    account.add_messages("Quarantine", SPAM[15:25])
    account.add_messages("Caught", SPAM[25:])
    account.add_messages("Junk", junk := make_samples(range(30), spam=True))
    train(
        Filter(),
        print,
        ham=[str(write_messages(account.root.parent / "ham", HAM + SPAM))],
        spam=[str(write_messages(account.root.parent / "spam", junk))],
    )
    execute_on_ledger("UPDATE ledger_messages SET strength = ?", (int(LabelStrength.WEAK),))
    assert not can_classify_held_out_samples()
    assert account.run_training().withdrawn_count == 35
    assert get_class_counts() == (40, 30)
    assert can_classify_held_out_samples()


def test_status_reports_wrong_labels_until_reviewed(tmp_path):
    ham, spam = make_samples(range(150), spam=False) + SPAM[:8], make_samples(range(200, 350), spam=True)
    train(
        Filter(),
        print,
        ham=[str(write_messages(tmp_path / "ham", ham))],
        spam=[str(write_messages(tmp_path / "spam", spam))],
    )
    assert can_classify_held_out_samples()
    assert (get_fault_topics(), get_status(Filter()).false_negative_rate) == ({"wrong-labels"}, None)
    identities = [example.identity for example in list_suspect_examples(Filter())]
    assert set_example_labels(Filter(), identities[1:], spam=True) == 7
    assert set_example_labels(Filter(), identities[:1], spam=False) == 1
    assert (get_fault_topics(), list_suspect_examples(Filter()), get_class_counts()) == (set(), [], (151, 157))


def test_status_reports_stalled_class(trained_filter, account):
    execute_on_ledger("UPDATE ledger_messages SET learned = learned - 20 * 86400")
    account.add_messages("", HAM)
    account.run_training()
    assert get_fault_topics() == {"spam-stalled"}
    account.add_messages("Junk", SPAM, tag=VERDICT_FIELD % b"spam")
    account.run_training()
    assert (get_fault_topics(), get_status(trained_filter).false_negative_rate) == (set(), None)


def test_banner_on_one_class_is_reported_as_artifact(tmp_path):
    rng = random.Random(0)

    def make_messages(banner):
        return [
            make_message(banner + " ".join("".join(rng.choices("abcdefgh", k=6)) for _ in range(20))) for _ in range(40)
        ]

    ham = [str(write_messages(tmp_path / "ham", make_messages("")))]
    assert (
        evaluate_folders(Filter(), ham, [str(write_messages(tmp_path / "spam", make_messages("")))], print).warnings
        == []
    )
    shutil.rmtree(tmp_path / "spam")
    spam = [str(write_messages(tmp_path / "spam", make_messages("Blocked by gateway\n")[:32] + make_messages("")[:8]))]
    assert "(blocked, by, gateway)" in evaluate_folders(Filter(), ham, spam, print).warnings[0]
    train(Filter(), print, ham=ham, spam=spam)
    assert "delivery-added" in get_fault_topics()


def test_sent_folder_is_read_once_and_yields_no_examples(trained_filter, account, monkeypatch):
    recorded = []
    monkeypatch.setattr(Filter, "record_sent", lambda _, sent_messages: recorded.extend(sent_messages))
    account.add_messages("Sent", HAM[:2])
    account.run_training()
    account.run_training()
    assert [sent.recipients for sent in recorded] == [(("", "b@example.net"),)] * 2
    assert query_ledger("SELECT COUNT(*) FROM ledger_messages") == [(120,)]


@pytest.mark.parametrize("user", ["", "ann@example.net"])
@pytest.mark.parametrize("is_scanned_first", [False, True])
def test_move_replaces_earlier_explicit_label_of_folder(site_filter, account, user, is_scanned_first):
    inbox, junk = account.root, account.root / ".Junk"
    missed = account.add_messages("", HAM[:5] + SPAM[:1])[-1]
    junked = account.add_messages("Junk", SPAM[1:6] + HAM[5:6])[-1]
    if is_scanned_first:
        account.run_training(user=user)
    train(site_filter, print, ham=[str(inbox)], spam=[str(junk)])
    missed.rename(junk / "cur" / missed.name)
    junked.rename(inbox / "cur" / junked.name)
    assert [account.run_training(user=user).relabeled_count for _ in range(2)] == [2, 0]
    assert [site_filter.check(raw).verdict for raw in (SPAM[0], HAM[5])] == ["spam", "ham"]
    assert get_class_counts() == (66, 66)


def test_explicit_label_of_unmoved_message_outranks_its_folder(trained_filter, account):
    [path] = account.add_messages("", HAM[:1], flags="RS")
    account.add_messages("Junk", SPAM[:1])
    train(trained_filter, print, spam=[str(path)])
    assert (account.run_training().relabeled_count, trained_filter.check(HAM[0]).verdict) == (0, "spam")


@pytest.mark.parametrize("removed_prefix", [b"none", b"X-Mailfilter:"])
def test_mail_junked_by_a_rule_is_learned_only_from_a_users_action(account, home, removed_prefix):
    """Some mail servers copy only the X-Spam fields."""
    home.mkdir()
    (home / "config.toml").write_text('[[rules]]\nname = "all"\nsender = "example.org"\nverdict = "spam"')
    lines_by_message = [Filter().process(raw).message.splitlines(keepends=True) for raw in HAM[:2]]
    left, rescued = (
        b"".join(line for line in lines if not line.startswith(removed_prefix)) for lines in lines_by_message
    )
    account.add_messages("Junk", [left])
    account.add_messages("", [rescued])
    account.run_training()
    assert Filter().model_state()[:2] == (1, 0)
