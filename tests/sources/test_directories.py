import gzip
import os
import re
import subprocess
import sys
import threading

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.errors import MailfilterError
from mailfilter.sources import reading
from mailfilter.sources.discovery import read_batches
from tests.sources.folders import (
    COMPRESSORS,
    FROM_LINE,
    create_maildir,
    list_entries,
    make_emlx,
    make_mbox,
    make_note,
    read_content_or_error,
    read_contents,
    take_snapshot,
    write_file,
    write_tree,
)

A, B, C, D = map(make_note, "abcd")


def test_directory_is_read_recursively_in_name_order(tmp_path, monkeypatch):
    files = {
        "b.box": make_mbox(B, C),
        "a": A,
        "c/邮件.eml": D,
        ".git/x": A,
        "b.box.msf": b"// mork",
        ".DS_Store": b"\0",
    }
    (write_tree(tmp_path / "mail", files) / "c/loop").symlink_to("..")
    monkeypatch.chdir(tmp_path)
    [batch] = read_batches("mail/", load_settings())
    assert batch.origin == str(tmp_path / "mail")
    assert [entry.source for entry in batch.entries] == ["mail/a", "mail/b.box:1", "mail/b.box:2", "mail/c/邮件.eml"]
    assert read_contents("mail") == [A, B, C, D]


def test_eml_file_quoting_mbox_is_one_message(tmp_path):
    raw = FROM_LINE + make_note("a", body=make_mbox(B, C).decode())
    assert read_contents(write_file(tmp_path / "in/a.eml", raw)) == read_contents(tmp_path / "in") == [raw]


@pytest.mark.parametrize("size", [65_535, 65_536, 65_537, 300_000])
def test_large_message_is_read_completely(tmp_path, size):
    raw = A.ljust(size, b"x")
    assert read_contents(write_file(tmp_path / "in/a", raw)) == read_contents(tmp_path / "in") == [raw]


def test_invalid_files_are_reported_and_skipped(tmp_path):
    root = write_tree(
        tmp_path / "in", {"1": A, "2.eml": b"", "3.png": b"\x89PNG\r\n", "4": gzip.compress(B)[:30], "7": C}
    )
    (root / "5").symlink_to("nowhere")
    os.mkfifo(root / "6")
    first, *error_messages, last = read_contents(root)
    assert (first, last) == (A, C)
    assert [error_message.removeprefix(f"{root}/") for error_message in error_messages] == [
        "2.eml: not mail: it is empty",
        "3.png: not mail: it has no header with From, To, Subject or the like",
        "4: its compressed data is truncated",
        "5: not mail: it is a broken link, a pipe or a device",
        "6: not mail: it is a broken link, a pipe or a device",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"Dear all,\nSubject: none\n", "not mail"),
        (b"name: tool\nversion: 2\n\nfrom: here\n", "not mail"),
        (b"From the desk of the editor\n\nHello\n", "not mail"),
        (A.decode().encode("utf-16"), "UTF-16"),
        (b"PK\x03\x04....", "zip archive"),
        (gzip.compress(b"a".ljust(257, b"\0") + b"ustar", mtime=0), "tar archive"),
        (b"\xd0\xcf\x11\xe0....", "Outlook"),
        (b"\x1f\x8b\x08" + b"\0" * 7 + b"\xff" * 20, "damaged"),
    ],
)
def test_non_mail_file_raises_before_iteration(tmp_path, content, cause):
    file = tmp_path / "x" if content is None else write_file(tmp_path / "x", content)
    with pytest.raises(MailfilterError, match=f"^{re.escape(str(file))}: .*{cause}"):
        read_batches(str(file), load_settings())


def test_empty_folders_yield_no_entries(tmp_path):
    (tmp_path / "plain").mkdir()
    for path in (tmp_path / "plain", create_maildir(tmp_path / "Maildir"), write_file(tmp_path / "Junk", b"")):
        assert read_contents(path) == []


def test_unstarted_iterators_keep_no_descriptors_open(tmp_path):
    file = str(write_file(tmp_path / "a", A))
    descriptor_count = len(os.listdir("/dev/fd"))
    iterators = [read_batches(file, load_settings()) for _ in range(50)]
    assert len(os.listdir("/dev/fd")) == descriptor_count
    assert [next(iterator).entries[0].raw for iterator in iterators] == [A] * 50


def test_named_pipe_is_read_without_location_hashes(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[gzip.compress(make_mbox(A, B))])
    writer.start()
    assert [(entry.raw, entry.location_hash) for entry in list_entries(tmp_path / "pipe", with_hashes=True)] == [
        (A, 0),
        (B, 0),
    ]
    writer.join()


def test_apple_mail_store_yields_undeleted_messages_with_flags(tmp_path):
    files = {
        "Info.plist": b"<plist/>",
        "ID/Data/Messages/1.emlx": make_emlx(A, 8590195713),
        "ID/Data/Messages/2.emlx": make_emlx(B, 3),
        "ID/Data/Messages/3.partial.emlx": make_emlx(C, 0),
        "ID/Data/Attachments/3/2/report.pdf": b"%PDF",
    }
    entries = list_entries(write_tree(tmp_path / "INBOX.mbox", files))
    assert [(read_content_or_error(entry), entry.unread) for entry in entries] == [(A, False), (C, True)]


def test_maildir_yields_undeleted_messages_and_is_unmodified(tmp_path):
    files = {
        "cur/1.host,S=9:2,RS": A,
        "new/2.T-host,S=9": B,
        "cur/3.host:2,ST": C,
        "cur/4.host!2,Sa": D,
        "tmp/5.host": C,
        "cur/.nfs1": C,
        "dovecot-uidlist": b"3 V1",
        ".Junk/cur/6.host:2,S": C,
    }
    root = create_maildir(tmp_path / "Maildir", files)
    before = take_snapshot(root)
    entries = list_entries(root, with_hashes=True)
    assert [(read_content_or_error(entry), entry.unread) for entry in entries] == [(A, False), (B, True), (D, False)]
    assert read_contents(root / "cur") == [A, D]
    assert take_snapshot(root) == before


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_compressed_maildir_files_are_read_up_to_the_limit(tmp_path, monkeypatch, compress):
    monkeypatch.setattr(reading, "MAX_MESSAGE_LENGTH", 100_000)
    long_message = A + b"x" * 1_000_000
    # The long message's file is truncated, so reading it without error shows that decompression stops at the limit.
    files = {"cur/1:2,": compress(A), "cur/2:2,": compress(long_message)[:-2], "cur/3:2,": compress(B)[:-12]}
    root = create_maildir(tmp_path / "Maildir", files)
    assert read_contents(root) == [A, long_message[:100_000], f"{root}/cur/3:2,: its compressed data is truncated"]


def test_renamed_maildir_files_are_located(tmp_path):
    root = create_maildir(tmp_path / "Maildir", {"new/1": A, "cur/2:2,": B, "cur/3:2,": C})
    first, second, third = list_entries(root)
    (root / "new/1").rename(root / "cur/1:2,")
    assert read_content_or_error(first) == A
    (root / "cur/1:2,").rename(root / "cur/1:2,S")
    (root / "cur/2:2,").rename(root / "cur/2:2,FS")
    (root / "cur/3:2,").unlink()
    assert [read_content_or_error(first), read_content_or_error(second)] == [A, B]
    assert read_content_or_error(third) == f"{root}/cur/3:2,: No such file or directory"


def test_concurrent_renames_lose_no_message(tmp_path):
    messages = [make_note(str(number)) for number in range(3000)]
    root = create_maildir(tmp_path / "Maildir", {f"new/{number:04}": raw for number, raw in enumerate(messages)})
    client_source = """if True:
        import os
        print(flush=True)
        for name in os.listdir("new"):
            os.rename(f"new/{name}", f"cur/{name}:2,")
        for name in os.listdir("cur"):
            os.rename(f"cur/{name}", f"cur/{name}S")
    """
    with subprocess.Popen([sys.executable, "-c", client_source], cwd=root, stdout=subprocess.PIPE) as client_process:
        client_process.stdout.readline()
        assert [read_content_or_error(entry) for entry in list_entries(root, with_hashes=True)] == messages


def test_location_hash_depends_on_content_and_folder_but_not_flags(tmp_path):
    def get_location_hash(folder):
        [entry] = list_entries(folder, with_hashes=True)
        return entry.location_hash

    inbox, junk = create_maildir(tmp_path / "inbox", {"new/1": A}), create_maildir(tmp_path / "junk")
    initial_hash = get_location_hash(inbox)
    file = (inbox / "new/1").rename(inbox / "cur/1:2,S")
    assert get_location_hash(inbox) == initial_hash
    file = file.rename(junk / "cur/1:2,S")
    moved_hash = get_location_hash(junk)
    file.write_bytes(A + b"more")
    plain_hash = get_location_hash(write_file(tmp_path / "plain/a", A).parent)
    assert get_location_hash(tmp_path / "plain") == plain_hash
    os.utime(write_file(tmp_path / "plain/a", B), (1, 1))
    assert (
        len({0, initial_hash, moved_hash, get_location_hash(junk), plain_hash, get_location_hash(tmp_path / "plain")})
        == 6
    )
