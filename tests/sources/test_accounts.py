import gzip
import os

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.errors import MailfilterError
from mailfilter.sources.discovery import read_account_batches
from tests.sources.folders import (
    FROM_LINE,
    create_maildir,
    make_emlx,
    make_mbox,
    make_note,
    read_account_folders,
    take_snapshot,
    write_file,
    write_tree,
)

A, B, C, D = map(make_note, "abcd")


@pytest.mark.parametrize(
    ("directory", "name", "role"),
    [
        (".Junk", "Junk", "spam"),
        (".SPAM", "SPAM", "spam"),
        (".Junk E-mail", "Junk E-mail", "spam"),
        (".INBOX.Junk", "INBOX/Junk", "spam"),
        (".Junk.2026", "Junk/2026", "spam"),
        (".spam-2026-12", "spam-2026-12", "spam"),
        (".&V4NXPpCuTvY-", "垃圾邮件", "spam"),
        (".垃圾箱", "垃圾箱", "spam"),
        (os.fsdecode(".垃圾邮件".encode("gbk")), "垃圾邮件", "spam"),
        ("[Gmail].Spam", "[Gmail]/Spam", "spam"),
        (".Junk.Not spam", "Junk/Not spam", "ham"),
        (".Archive", "Archive", "ham"),
        (".Spam filter project", "Spam filter project", "ham"),
        (".R&D-team", "R&D-team", "ham"),
        (".Trash", "Trash", "trash"),
        (".Trash.Junk", "Trash/Junk", "trash"),
        (".&XfJSIJZk-", "已删除", "trash"),
        (".Deleted Items", "Deleted Items", "trash"),
        (".Drafts", "Drafts", "drafts"),
        (".草稿箱", "草稿箱", "drafts"),
        (".sent-mail", "sent-mail", "sent"),
        (".Sent.2026", "Sent/2026", "sent"),
        (".[Gmail].All Mail", "[Gmail]/All Mail", "all mail"),
    ],
)
def test_maildir_folder_name_determines_label(tmp_path, directory, name, role):
    root = create_maildir(tmp_path / "Maildir", {"new/1": A, "dovecot.index": b"\7", "subscriptions": b"Junk\n"})
    create_maildir(root / directory, {"cur/2:2,S": B, "maildirfolder": b""})
    assert read_account_folders(root) == {"INBOX": ("ham", [A]), name: (role, [B] if role in ("ham", "spam") else [])}


def test_single_folder_path_keeps_its_role(tmp_path):
    assert read_account_folders(create_maildir(tmp_path / ".Junk", {"new/1": A})) == {"Junk": ("spam", [A])}
    assert read_account_folders(write_file(tmp_path / "Junk.mbox.gz", gzip.compress(make_mbox(A)))) == {
        "Junk": ("spam", [A])
    }
    assert read_account_folders(write_file(tmp_path / "Junk.mbox/mbox", make_mbox(A))) == {"Junk": ("spam", [A])}


def test_thunderbird_tree_is_listed_unmodified(tmp_path):
    files = {
        "Inbox": make_mbox(A, B),
        "Inbox.msf": b"// mork",
        "Inbox.sbd/Lists": make_mbox(C),
        "Junk": make_mbox(D),
        "Archives": b"",
        "Trash": make_mbox(A),
        "Trash.sbd/Old": make_mbox(A),
        "msgFilterRules.dat": b'version="9"',
    }
    root = write_tree(tmp_path / "Local Folders", files)
    before = take_snapshot(root)
    assert read_account_folders(root) == {
        "Archives": ("ham", []),
        "Inbox": ("ham", [A, B]),
        "Inbox/Lists": ("ham", [C]),
        "Junk": ("spam", [D]),
        "Trash": ("trash", []),
        "Trash/Old": ("trash", []),
    }
    assert take_snapshot(root) == before


def test_apple_mail_export_and_store_are_listed(tmp_path):
    files = {
        "INBOX.mbox/mbox": make_mbox(A),
        "INBOX.mbox/table_of_contents": b"\0\r",
        "Junk.mbox/ID/Data/1/Messages/1001.emlx": make_emlx(B, 1),
        "[Gmail].mbox/Spam.mbox/ID/Data/Messages/2.emlx": make_emlx(C, 1),
        "Sent Messages.mbox/mbox": make_mbox(D),
    }
    assert read_account_folders(write_tree(tmp_path / "V10", files)) == {
        "INBOX": ("ham", [A]),
        "Junk": ("spam", [B]),
        "[Gmail]": ("ham", []),
        "[Gmail]/Spam": ("spam", [C]),
        "Sent Messages": ("sent", []),
    }


def test_message_directories_report_invalid_file(tmp_path):
    root = write_tree(
        tmp_path / "Mail", {"work/1": A, "work/2": FROM_LINE + B, "work/spam/c.eml": C, "work/x": b"\0\1"}
    )
    (root / "work/again").symlink_to(root)
    error_message = f"{root}/work/x: not mail: it has no header with From, To, Subject or the like"
    assert read_account_folders(root) == {"work": ("ham", [A, B, error_message]), "work/spam": ("spam", [C])}


def test_permission_errors_name_the_path(tmp_path, monkeypatch):
    root = create_maildir(tmp_path / "Maildir", {"cur/1": A, "cur/2": B, ".Junk/cur/3": C})
    monkeypatch.chdir(root)
    monkeypatch.setenv("MAILFILTER_HOME", "/nonexistent")
    read_account_folders(".")  # trigger lazy imports before dropping privileges
    for path in (root, *root.rglob("*")):
        path.chmod(0 if path.name in ("2", ".Junk") else 0o755)
    uid = os.getuid()
    os.setresuid(uid or 65534, uid or 65534, uid)  # root may read anything
    try:
        folders = read_account_folders(".")
        with pytest.raises(MailfilterError, match="Junk: Permission denied"):
            read_account_batches(".Junk", load_settings())
    finally:
        os.setresuid(uid, uid, uid)
        (root / ".Junk").chmod(0o755)
    assert folders == {
        "INBOX": ("ham", [A, "./cur/2: Permission denied"]),
        "Junk": ("spam", ["./.Junk: Permission denied"]),
    }


def make_labeled_note(labels):
    return make_note(labels, f"X-GM-THRID: 1\nX-Gmail-Labels: {labels}\n")


def test_takeout_labels_map_to_folders(tmp_path):
    inbox = [make_labeled_note("Important,Inbox,Opened"), make_labeled_note('Inbox,"Junk, bikes and such"')]
    archive = [make_labeled_note("Archived,Category Updates"), make_labeled_note("")]
    spam, chinese = make_labeled_note("Unread,Spam"), make_labeled_note("=?UTF-8?B?5Z6D5Zy+6YKu5Lu2LOacquivuw==?=")
    others = map(make_labeled_note, ["Spam,Trash", "Sent", "Drafts", "Chat"])
    file = tmp_path / "Takeout/Mail/All mail Including Spam and Trash.mbox"
    write_file(file, make_mbox(inbox[0], spam, *archive, chinese, *others, inbox[1]))
    expected = {
        "Inbox": ("ham", inbox),
        "Archive": ("ham", archive),
        "Spam": ("spam", [spam]),
        "垃圾邮件": ("spam", [chinese]),
        "Trash": ("trash", []),
        "Sent": ("sent", []),
        "Drafts": ("drafts", []),
        "Chat": ("chats", []),
    }
    assert read_account_folders(file) == read_account_folders(tmp_path / "Takeout") == expected


def test_large_takeout_loses_no_message_between_batches(tmp_path):
    messages = [make_labeled_note(f"{'Spam' if number % 3 else 'Inbox'},n{number}") for number in range(900)]
    spam = [raw for number, raw in enumerate(messages) if number % 3]
    file = write_file(tmp_path / "mail.mbox", make_mbox(*messages))
    assert read_account_folders(file) == {"Inbox": ("ham", messages[::3]), "Spam": ("spam", spam)}
    assert max(len(batch.entries) for batch in read_account_batches(str(file), load_settings())) <= 256


def test_relabeled_takeout_message_gets_new_location_hash(tmp_path):
    def get_location_hash(labels):
        file = write_file(tmp_path / "mail.mbox", make_mbox(make_note("a", f"X-Gmail-Labels: {labels}\n")))
        return next(read_account_batches(str(file), load_settings())).entries[0].location_hash

    assert get_location_hash("Inbox,Unread") == get_location_hash("Inbox,Opened")
    assert len({get_location_hash("Inbox"), get_location_hash("Archived"), get_location_hash("Spam")}) == 3


def test_forged_gmail_label_is_ignored(tmp_path):
    forged_ham = make_note("a", "X-Gmail-Labels: Inbox\n")
    forged_spam = make_note("b", "Received: from x\nX-Gmail-Labels: Spam\n")
    root = write_tree(tmp_path / "mail", {"Junk": make_mbox(forged_ham), "Inbox": make_mbox(A, forged_spam)})
    assert read_account_folders(root) == {"Inbox": ("ham", [A, forged_spam]), "Junk": ("spam", [forged_ham])}


def test_non_account_path_raises_before_iteration(tmp_path):
    with pytest.raises(MailfilterError, match="No such file"):
        read_account_batches(str(tmp_path / "missing"), load_settings())
    with pytest.raises(MailfilterError, match="one message, not an account"):
        read_account_batches(str(write_file(tmp_path / "a.eml", A)), load_settings())
