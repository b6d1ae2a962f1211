"""The labels that `sort` stores: from the keywords $Junk and $NotJunk, and again after the ledger has lost them."""

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.message.parsing import MessageParser
from mailfilter.sources.imap import account as imap_account
from mailfilter.store.ledger.queries import open_existing_ledger
from mailfilter.store.ledger.schema import LabelStrength
from tests.sources.mail_clients import make_named_sample
from tests.sources.sorting import SEEN, get_example_counts, run_sort
from tests.support.commands import run_mailfilter

WEAK, WEAK_READ, IMPLICIT = LabelStrength.WEAK, LabelStrength.WEAK_READ, LabelStrength.IMPLICIT


def get_label(name):
    """Return the class and strength of the spam sample `name` in the ledger, or None."""
    identity = MessageParser(make_named_sample(name, spam=True)).compute_identity()
    with open_existing_ledger(load_settings(), 30) as ledger:
        label = ledger.get_labels([identity]).get(identity)
    return label and ("spam" if label.spam else "ham", label.strength)


def add_messages(mail_client, cases):
    for name, (folder, flags, _) in cases.items():
        mail_client.add_message(folder, make_named_sample(name, spam=True), flags)


def test_keywords_of_unknown_origin_are_weak_labels(trained_filter, mail_client):
    cases = {
        "accepted": ("INBOX", ["$NotJunk"], ("ham", WEAK)),
        "marked": ("INBOX", ["$Junk"], ("spam", WEAK)),
        "opened": ("INBOX", [SEEN, "$Junk"], ("spam", WEAK_READ)),
        "answered": ("INBOX", ["\\Answered", "$Junk"], ("ham", IMPLICIT)),
        "both": ("INBOX", ["$Junk", "$NotJunk"], None),
        "archived": ("Archive", [SEEN, "$Junk"], None),
        "disputed": ("Junk", [SEEN, "$NotJunk"], ("ham", WEAK)),
    }
    add_messages(mail_client, cases)
    run_sort(mail_client)
    assert {name: get_label(name) for name in cases} == {name: case[2] for name, case in cases.items()}
    assert [line.split()[0] for line in mail_client.list_messages("Junk")] == ["both", "disputed", "marked"]


def test_owner_keyword_corrects_and_move_outranks_keyword(trained_filter, mail_client):
    cases = {
        "cleared": ("Junk", [], ("ham", IMPLICIT)),
        "reported": ("INBOX", [SEEN], ("spam", IMPLICIT)),
        "junked": ("INBOX", ["$NotJunk"], ("spam", IMPLICIT)),
        "restored": ("Junk", ["$Junk"], ("ham", IMPLICIT)),
    }
    add_messages(mail_client, cases)
    run_sort(mail_client)
    mail_client.add_flag("cleared", "Junk", "$NotJunk")
    mail_client.add_flag("reported", "INBOX", "$Junk")
    mail_client.move("junked", "INBOX", "Junk")
    mail_client.move("restored", "Junk", "INBOX")
    assert run_sort(mail_client).moved_count == 0
    assert {name: get_label(name) for name in cases} == {name: case[2] for name, case in cases.items()}


def test_train_does_not_learn_against_keyword(trained_filter, maildir_client):
    cases = {
        "accepted": ("INBOX", ["$NotJunk"], ("ham", WEAK)),
        "opened": ("INBOX", [SEEN, "$Junk"], None),
        "disputed": ("Junk", ["$NotJunk"], None),
    }
    add_messages(maildir_client, cases)
    run_mailfilter("train", "--mailbox", maildir_client.path)
    assert {name: get_label(name) for name in cases} == {name: case[2] for name, case in cases.items()}


@pytest.mark.parametrize("loss", ["forget --since", "lost ledger"])
def test_account_is_learned_again_after_ledger_loses_it(mail_client, home, monkeypatch, loss):
    monkeypatch.setattr(imap_account, "MAX_BATCH_ENTRY_COUNT", 4)
    for number in range(10):
        mail_client.add_message("Archive", make_named_sample(f"ham {number}", spam=False), [SEEN])
        mail_client.add_message("Junk", make_named_sample(f"spam {number}", spam=True))
    run_sort(mail_client)
    mail_client.move("spam 0", "Junk", "INBOX")
    run_sort(mail_client)
    assert get_example_counts() == (11, 9)
    if loss == "lost ledger":
        for file in home.glob("ledger.sqlite*"):
            file.unlink()
    else:
        run_mailfilter("forget", "--since", "1h")
    summary = run_sort(mail_client)
    assert (summary.learned_count, summary.moved_count, get_example_counts()) == (20, 0, (11, 9))
    assert get_label("spam 0") == ("ham", IMPLICIT)
    assert run_sort(mail_client).read_count == 0


def test_individually_forgotten_message_stays_forgotten(database_setting, maildir_client):
    for name in ("first", "second"):
        maildir_client.add_message("Archive", make_named_sample(name, spam=False), [SEEN])
    run_sort(maildir_client)
    run_mailfilter("forget", "-", stdin=make_named_sample("first", spam=False))
    run_mailfilter("forget", "--since", "1h")
    assert (run_sort(maildir_client).learned_count, get_example_counts()) == (1, (1, 0))
