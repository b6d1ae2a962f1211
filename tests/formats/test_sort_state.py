"""The sort states of releases 1.1.0 (format 1) and 1.2.0 (format 2) open intact.

Each release wrote its fixture by sorting a Maildir whose inbox had the messages of `make_spam`, all of which it moved.
For 1.2.0 it also had one read ham. The account's hash depends on its path and rows expire, so each test replaces the
hash and the time of writing.
"""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from mailfilter.classifier.scoring import GTUBE_TEXT
from mailfilter.config.loading import load_settings
from mailfilter.store import sort_state
from tests.formats.test_released_formats import unpack_home
from tests.sources.mail_clients import MaildirMailClient
from tests.sources.sorting import run_sort
from tests.support.dovecot import PASSWORD, create_certificate
from tests.support.imap_provider import YAHOO, ImapProvider
from tests.support.mail import make_message

FORMAT_BY_RELEASE = {"1.1.0": 1, "1.2.0": 2}
parametrize_releases = pytest.mark.parametrize("release", FORMAT_BY_RELEASE)


def make_spam():
    """Return a small message, and one that is larger than the prefix that is trained on over IMAP."""
    return [make_message(GTUBE_TEXT + "\nmore text" * line_count, "restored") for line_count in (0, 60_000)]


def unpack_state(release, home, account):
    unpack_home(Path(__file__).with_name(f"{release}-sort"), home, "sort.sqlite")
    with closing(sqlite3.connect(home / "sort.sqlite")) as database, database:
        for table in sort_state.SCHEMA.get_tables(FORMAT_BY_RELEASE[release]):
            database.execute(f"UPDATE {table.name} SET account = ?", (sort_state._hash_account(account),))
            if "written" in table.columns:
                database.execute(f"UPDATE {table.name} SET written = ?", (time.time(),))


def assert_restored_mail_stays(mail_client):
    for raw in [*make_spam(), make_message(GTUBE_TEXT, "new")]:
        mail_client.add_message("INBOX", raw)
    summary = run_sort(mail_client)
    assert (summary.learned_count, summary.moved_count) == (2, 1)
    assert mail_client.list_messages("INBOX") == ["restored", "restored"]


@parametrize_releases
@pytest.mark.parametrize("name", ["Maildir", "link"])
def test_maildir_state_opens_intact(release, home, tmp_path, name):
    mail_client = MaildirMailClient(tmp_path / "Maildir")
    (tmp_path / "link").symlink_to(mail_client.root)
    mail_client.path = str(tmp_path / name)
    unpack_state(release, home, mail_client.path)
    assert_restored_mail_stays(mail_client)
    mail_client.path = str(mail_client.root)
    assert run_sort(mail_client).moved_count == 0


@parametrize_releases
def test_imap_state_opens_intact(release, home, tmp_path, monkeypatch):
    create_certificate(tmp_path)
    monkeypatch.setenv("MAILFILTER_IMAP_PASSWORD", PASSWORD)
    monkeypatch.setenv("MAILFILTER_IMAP_CA_FILE", str(tmp_path / "cert.pem"))
    with ImapProvider(YAHOO, tmp_path) as provider:
        unpack_state(release, home, provider.path)
        assert_restored_mail_stays(provider)


def test_account_counters_and_folder_states_open_intact(home):
    unpack_state("1.2.0", home, "account")
    with sort_state.open_sort_state(load_settings(), "account", "account", create=False) as state:
        assert state.get_counters() == (1_799_523_380.7235143, 1, 20_827, 0, 0)
        assert state.get_folder_states() == {"/home/li/Maildir": "listed"}
