"""Every source that `classify` prints is a valid PATH argument."""

import gzip
import json

import pytest

from mailfilter.errors import MailfilterError
from tests.sources.folders import (
    create_maildir,
    list_entries,
    make_emlx,
    make_mbox,
    make_note,
    read_contents,
    write_file,
    write_tree,
)
from tests.support.commands import run_mailfilter

A, B, C = map(make_note, "abc")


def test_local_source_resolves_to_its_message(tmp_path):
    files = {
        "a:b@c": make_mbox(A, B),
        "one": make_mbox(C),
        "old.gz": gzip.compress(make_mbox(B, C)),
        "1.emlx": make_emlx(A, 0),
    }
    root = write_tree(tmp_path / "mail", files)
    create_maildir(root / "box", {"new/1": A})
    sources = [entry.source for entry in list_entries(root)]
    expected = [[raw] for raw in read_contents(root)]
    (root / "box/new/1").rename(root / "box/cur/1:2,S")
    assert len(sources) == 7
    assert [read_contents(source) for source in sources] == expected


def test_message_number_counts_deleted_messages_and_existing_file_takes_precedence(tmp_path):
    file = write_file(tmp_path / "mbox", make_mbox(make_note("gone", "X-Status: D\n"), B))
    assert read_contents(f"{file}:2") == [B]
    for number in (1, 3):
        with pytest.raises(MailfilterError, match=f"no message {number}"):
            read_contents(f"{file}:{number}")
    assert read_contents(write_file(tmp_path / "mbox:2", C)) == [C]


def test_explain_train_and_forget_accept_imap_source(dovecot, user):
    with dovecot.open_client(user) as client:
        client.multiappend("INBOX", [A, make_note("b", body="lottery"), C])
    source = json.loads(run_mailfilter("classify", "--json", dovecot.get_url(user)).stdout.splitlines()[1])["source"]
    assert "lottery" in json.loads(run_mailfilter("explain", "--json", source).stdout)["words"]
    assert json.loads(run_mailfilter("train", "--json", "--spam", source).stdout)["new"] == 1
    assert run_mailfilter("forget", source).stdout.startswith(b"1 forgotten, 0 not")
