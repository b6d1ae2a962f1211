"""Outlook's .msg files and localized Takeout labels are read, and a source with no readable message is an error."""

import gzip

import pytest

from mailfilter.errors import MailfilterError
from mailfilter.message.parsing import MessageParser
from mailfilter.sources.entry import FolderRole
from tests.message.attachment_builders import make_doc, make_msg
from tests.sources.folders import (
    create_maildir,
    list_entries,
    make_mbox,
    make_note,
    read_account_folders,
    read_contents,
    write_file,
    write_tree,
)
from tests.support.commands import run_mailfilter
from tests.training.helpers import run_json

_HEADER = "From: a@example.org\nSubject: offer\nMessage-ID: <1@example.org>\n"
_MSG = make_msg({0x007D001F: _HEADER.replace("\n", "\r\n"), 0x1000001F: "cheap lamps\r\n"})
_DBOX_FILE = b"2 M1e C6b4106a1\n\x01\x02N          0000000000000040\n" + make_note("a")


def write_takeout(directory, *label_fields):
    messages = [make_note(labels, f"X-Gmail-Labels: {labels}\n") for labels in label_fields]
    return write_file(directory / "export.mbox", make_mbox(*messages))


def test_msg_has_identity_of_its_eml_in_every_source(tmp_path):
    root = write_tree(tmp_path / "files", {"a.msg": _MSG, "b.eml": _MSG, "c.gz": gzip.compress(_MSG)})
    maildir = create_maildir(tmp_path / "maildir", {"cur/1": _MSG})
    contents = [*read_contents(root), *read_contents(root / "a.msg"), *read_contents(maildir)]
    expected = MessageParser(f"{_HEADER}\ncheap lamps\n".encode()).compute_identity()
    assert [MessageParser(raw).compute_identity() for raw in contents] == [expected] * 5


def test_msg_is_read_from_standard_input():
    assert run_json("train", "--spam", "-", stdin=_MSG)["new"] == 1
    assert "lamps" in run_json("explain", stdin=_MSG)["words"]


@pytest.mark.parametrize(("data", "reason"), [(_MSG[:600], "damaged"), (make_doc("a", "b"), "Office document")])
def test_other_ole_file_is_not_mail(tmp_path, data, reason):
    with pytest.raises(MailfilterError, match=reason):
        list_entries(write_file(tmp_path / "a.msg", data))


@pytest.mark.parametrize(
    "files",
    [
        {"mailboxes/INBOX/dbox-Mails/dovecot.index.log": b"x", "storage/m.1": _DBOX_FILE},
        {"INBOX/dbox-Mails/dovecot.index.log": b"x"},
        {"INBOX/dbox-Mails/u.1": _DBOX_FILE},
        {"m.1": _DBOX_FILE},
        {"cur/1": b"CRYPTED\3\7", "new/2": b"Dovecot-LZ4"},
        {"notes.eml": b"not mail"},
    ],
)
@pytest.mark.parametrize("read_source", [list_entries, read_account_folders])
def test_directory_without_readable_message_names_remedy(tmp_path, files, read_source):
    with pytest.raises(MailfilterError, match=r"no message can be read: .*IMAP"):
        read_source(write_tree(tmp_path / "mail", files))


@pytest.mark.parametrize("option", ["--spam", "--mailbox"])
def test_directory_without_readable_message_fails_after_other_sources_are_learned(tmp_path, option):
    drop_directory = write_tree(tmp_path / "drop", {"README.txt": b"Save spam here."})
    ham_file = write_file(tmp_path / "a.eml", make_note("a"))
    result = run_mailfilter("train", option, drop_directory, "--ham", ham_file, status=1)
    assert result.stderr.count(f"{drop_directory}: no message can be read: ".encode()) == 1
    assert run_json("train", "--ham", ham_file)["known"] == 1


def test_empty_folder_is_no_error(tmp_path):
    root = create_maildir(tmp_path / "mail", {"dovecot.index": b"x"})
    assert (list_entries(root), read_account_folders(root)) == ([], {"INBOX": ("ham", [])})


@pytest.mark.parametrize(
    "label_fields",
    [
        ("Boîte de réception,Non lus", "Archivés,Envoyé", "Messages envoyés,Ouvert", "Corbeille"),
        ("Recibidos,No leídos", "Archivados,Enviado", "Enviados,Abierto", "Papelera"),
        ("Doručené,Nepřečtené", "Odesláno", "Odeslaná pošta", "Koš"),
    ],
)
def test_localized_labels_map_to_roles(tmp_path, label_fields):
    file = write_takeout(tmp_path, *label_fields)
    assert [role for role, _ in read_account_folders(file).values()] == ["ham", "sent", "sent", "trash"]
    assert [entry.unread for entry in list_entries(file)] == [True, False, False, False]


def test_unknown_language_is_skipped_and_reported(tmp_path):
    file = write_takeout(tmp_path, "Spam", "Kikasha", "Zilizotumwa")
    result = run_mailfilter("train", "--mailbox", file)
    assert result.stdout.startswith(b"1 new")
    assert b"not understood: Kikasha, Zilizotumwa. Their mail is skipped" in result.stderr


@pytest.mark.parametrize("label", ["Kategorija Ažuriranja", "Notes", "Posao/Inbox", "Sent 2024"])
def test_only_exact_inbox_or_sent_label_identifies_language(tmp_path, label):
    folders = read_account_folders(write_takeout(tmp_path, label, "Poslano", "Otpad"))
    assert [folders[name][0] for name in ("Archive/Poslano", "Archive/Otpad")] == [FolderRole.UNKNOWN_LANGUAGE] * 2


def test_user_label_is_ham_and_reported_unless_excluded(tmp_path):
    file = write_takeout(tmp_path, "Work", "Lists,Opened", "Inbox,Travel", "Archived,Category Updates")
    result = run_mailfilter("train", "--mailbox", file, "--exclude", "lists")
    assert result.stdout.startswith(b"3 new")
    assert b"not understood: Work. Their mail counts as archived ham" in result.stderr
