"""The metadata that a listing reports for folders and messages: role, account, owner, flags and arrival time."""

import os
from datetime import UTC, datetime

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.sources.discovery import read_account_batches
from mailfilter.sources.entry import FolderRole
from tests.sources.folders import (
    create_maildir,
    make_emlx,
    make_mbox,
    make_note,
    read_batch_contents,
    write_file,
    write_tree,
)

A, B = map(make_note, "ab")
ARRIVAL_TIME = datetime(2027, 1, 4, 9, 30, tzinfo=UTC)


def list_batches(path, **selection):
    return list(read_account_batches(str(path), load_settings(), **selection))


def list_flags_and_arrival_times(path):
    return [
        (entry.unread, entry.answered, entry.forwarded, entry.flagged, entry.arrived_at)
        for batch in list_batches(path)
        for entry in batch.entries
    ]


EXPECTED_FLAGS = [
    (True, False, False, False, ARRIVAL_TIME.timestamp()),
    (False, True, False, False, ARRIVAL_TIME.timestamp()),
    (False, False, True, False, ARRIVAL_TIME.timestamp()),
    (True, False, False, True, ARRIVAL_TIME.timestamp()),
]


def test_folder_name_determines_role(tmp_path):
    expected = {
        "INBOX": ("inbox", False, False),
        "病毒文件夹": ("virus", None, False),
        "病毒邮件": ("virus", None, False),
        "广告邮件": ("bulk", None, False),
        "Bulk": ("bulk", None, False),
        "Bulk Mail": ("junk", True, False),
        "Quarantine": ("quarantine", None, False),
        "Phishing": ("phishing", None, False),
        "Calendar": ("not mail", None, False),
        "Calendar/Birthdays": ("not mail", None, True),
        "Junk/误判": ("not spam", False, False),
        "Junk/Odd": ("junk", True, True),
        "Junk/Archive": ("junk", True, False),
        "Archives/2026": ("archive", False, True),
        "INBOX/Lists": ("unknown", False, True),
        "INBOX/Archive": ("archive", False, False),
    }
    root = create_maildir(tmp_path / "Maildir")
    for name in list(expected)[1:]:
        create_maildir(root / f".{name.replace('/', '.')}")
    assert {batch.name: (batch.role, batch.spam, batch.is_role_inferred) for batch in list_batches(root)} == expected


@pytest.mark.parametrize(
    ("tree_root", "inbox", "owner"),
    [
        ("vmail", "vmail/example.org/li.wei/Maildir", "li.wei@example.org"),
        ("vmail", "vmail/notes.example.org/li", "li@notes.example.org"),
        ("vmail", "vmail/example.org/calendar/Maildir", "calendar@example.org"),
        ("vmail/example.org", "vmail/example.org/li", "li@example.org"),
        ("vmail", "vmail/li@example.org/Maildir", "li@example.org"),
        ("vmail", "vmail/li", "li"),
        ("site/home", "site/home/li/Maildir", "li"),
    ],
)
def test_owner_is_same_for_account_path_and_parent_tree(tmp_path, tree_root, inbox, owner):
    root = create_maildir(tmp_path / inbox)
    create_maildir(root / ".Junk")
    for path in (tmp_path / tree_root, root):
        actual = [(batch.account, batch.owner, batch.name, batch.role) for batch in list_batches(path) if batch.owner]
        assert actual == [(str(root), owner, "INBOX", FolderRole.INBOX), (str(root), owner, "Junk", FolderRole.JUNK)]
    assert [batch.owner for batch in list_batches(root / ".Junk")] == [owner]


def test_spool_has_one_inbox_per_login(tmp_path):
    spool = write_tree(tmp_path / "var/mail", {"li": make_mbox(A), "wang": make_mbox(B)})
    assert [(batch.owner, batch.role) for batch in list_batches(spool)] == [
        ("li", FolderRole.INBOX),
        ("wang", FolderRole.INBOX),
    ]
    assert [(batch.owner, batch.role) for batch in list_batches(spool / "li")] == [("li", FolderRole.INBOX)]


def test_maildir_next_to_home_belongs_to_admin(tmp_path, monkeypatch):
    monkeypatch.setenv("MAILFILTER_HOME", str(tmp_path / "me/.mailfilter"))
    assert [batch.owner for batch in list_batches(create_maildir(tmp_path / "me/Maildir"))] == [""]


def test_domain_folder_name_is_not_split(tmp_path):
    root = write_tree(tmp_path / "Mail", {"Inbox": make_mbox(A), "example.org": make_mbox(B), "junk.old": make_mbox(B)})
    assert {batch.name: batch.spam for batch in list_batches(root)} == {
        "Inbox": False,
        "example.org": False,
        "junk/old": True,
    }


def test_trash_and_sent_are_listed_on_request(tmp_path):
    root = create_maildir(tmp_path / "Maildir", {".Trash/cur/1": A, ".Sent/cur/2": B, ".Drafts/cur/3": B})
    labeled_messages = [make_note("a", f"X-Gmail-Labels: {label}\n") for label in ("Trash", "Sent", "Drafts")]
    for path in (root, write_file(tmp_path / "takeout.mbox", make_mbox(*labeled_messages))):
        batches = list_batches(path, extra_roles=(FolderRole.TRASH, FolderRole.SENT))
        assert {batch.skip_reason: len(batch.entries) for batch in batches if batch.spam is None} == {
            "trash": 1,
            "sent": 1,
            "drafts": 0,
        }


@pytest.mark.parametrize(
    ("pattern", "excluded"),
    [
        ("lists", {"li Lists", "li Lists/a", "wang Lists", "wang Lists/a"}),
        ("Lists/*", {"li Lists/a", "wang Lists/a"}),
        ("li@example.org", {"li INBOX", "li Lists", "li Lists/a"}),
        ("wang@*/Lists/a", {"wang Lists/a"}),
        ("List", set()),
    ],
)
def test_exclude_pattern_matches_folders_and_accounts(tmp_path, pattern, excluded):
    for user in ("li", "wang"):
        create_maildir(tmp_path / "vmail/example.org" / user, {"cur/1": A, ".Lists/cur/2": A, ".Lists.a/cur/3": A})
    batches = list_batches(tmp_path / "vmail", exclude=[pattern])
    assert {f"{batch.owner.partition('@')[0]} {batch.name}" for batch in batches if not batch.entries} == excluded


def test_local_formats_report_flags_and_arrival_time(tmp_path):
    root = create_maildir(tmp_path / "Maildir", {"dovecot-keywords": b"0 Junk\n1 $Forwarded\n"})
    for name in ("1:2,a", "2:2,RS", "3:2,Sb", "4:2,F"):
        os.utime(write_file(root / "cur" / name, A), (0, ARRIVAL_TIME.timestamp()))
    mutt = ["", "Status: RO\nX-Status: A\n", "Status: RO\nX-Keywords: $Forwarded\n", "X-Status: F\n"]
    mozilla = [f"X-Mozilla-Status: {bits}\n" for bits in ("0000", "0003", "1001", "0004")]
    apple = write_tree(
        tmp_path / "INBOX.mbox", {f"{index}.emlx": make_emlx(A, bits) for index, bits in enumerate((0, 5, 0x101, 0x10))}
    )
    for file in apple.iterdir():
        os.utime(file, (0, ARRIVAL_TIME.timestamp()))
    assert list_flags_and_arrival_times(root) == list_flags_and_arrival_times(apple) == EXPECTED_FLAGS
    for headers in (mutt, mozilla):
        assert (
            list_flags_and_arrival_times(
                write_file(tmp_path / "mbox", make_mbox(*(make_note("a", header) for header in headers)))
            )
            == EXPECTED_FLAGS
        )
    line = b"From 1@xxx Mon Jan 04 09:30:00 +0000 2027\n"
    takeout = write_file(
        tmp_path / "mbox", make_mbox(make_note("a", "X-Gmail-Labels: Inbox,Starred,Unread\n"), from_line=line)
    )
    assert list_flags_and_arrival_times(takeout) == EXPECTED_FLAGS[3:]


def test_imap_reports_flags_arrival_time_owner_and_trash(dovecot, user):
    with dovecot.open_client(user) as client:
        for flags in ([], ["\\Seen", "\\Answered"], ["\\Seen", "$Forwarded"], ["\\Flagged"]):
            client.append("INBOX", A, flags, ARRIVAL_TIME)
        client.create_folder("Gone")
        client.append("Gone", B)
    assert list_flags_and_arrival_times(dovecot.get_url(user)) == EXPECTED_FLAGS
    batches = read_account_batches(
        dovecot.get_url(user), load_settings(), extra_roles=[FolderRole.TRASH], exclude=["inbox"]
    )
    assert {(batch.owner, batch.role, len(read_batch_contents(batch))) for batch in batches} == {
        (user, FolderRole.TRASH, 1),
        (user, FolderRole.EXCLUDED, 0),
    }


def test_has_read_flags_depends_on_folder_format(tmp_path):
    root = write_tree(
        tmp_path / "Mail",
        {"plain": make_mbox(A), "mutt": make_mbox(make_note("a", "Status: O\n"), B), "loose/a.eml": A},
    )
    create_maildir(root / "kept", {"new/1": A})
    assert {batch.name for batch in list_batches(root) if batch.has_read_flags} == {"mutt", "kept"}


def test_thunderbird_offline_copy_read_flags_are_ignored(tmp_path):
    stored = make_mbox(make_note("a", "X-Mozilla-Status: 0001\nX-Mozilla-Status2: 00000000\n"))
    root = write_tree(
        tmp_path / "profile", {"ImapMail/imap.example.org/INBOX": stored, "Mail/Local Folders/Inbox": stored}
    )
    assert [(batch.name, batch.owner, batch.entries[0].unread) for batch in list_batches(root)] == [
        ("INBOX", "", True),
        ("Inbox", "", False),
    ]
