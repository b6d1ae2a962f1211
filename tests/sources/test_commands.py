"""`train`, `classify` and `forget` on each kind of folder, through the installed command."""

import gzip
import json
import os
import pty
import re
import subprocess

import pytest

from mailfilter.demo.sample import load_held_out_mail, load_training_mail
from tests.sources.folders import (
    COMPRESSORS,
    FROM_LINE,
    create_maildir,
    make_emlx,
    make_mbox,
    make_note,
    take_snapshot,
    write_file,
    write_tree,
)
from tests.support.commands import MAILFILTER, find_free_port, require_program, require_root, run_mailfilter, wait_until
from tests.support.dovecot import PASSWORD

HAM, SPAM = ([sample.raw for sample in load_training_mail() if sample.spam == spam] for spam in (False, True))
HELD_OUT_MESSAGES = [sample.raw for sample in load_held_out_mail()]


def run_train(*arguments, **options):
    """Run `train` and return the nonzero counts of its summary."""
    counts = json.loads(run_mailfilter("train", "--json", *arguments, **options).stdout)
    return {name: count for name, count in counts.items() if count}


def run_classify(*arguments, **options):
    return [
        json.loads(line) for line in run_mailfilter("classify", "--json", *arguments, **options).stdout.splitlines()
    ]


def assign_file_names(pattern, messages):
    return {pattern.format(f"{number:03}"): raw for number, raw in enumerate(messages)}


def write_thunderbird_mbox(path, messages):
    deleted = make_note("deleted", "X-Mozilla-Status: 0009\n")
    stored = [b"X-Mozilla-Status: 0001\nX-Mozilla-Status2: 00000000\n" + raw for raw in messages]
    return write_file(
        path, make_mbox(deleted, *stored, from_line=b"From - Mon Jan 04 09:30:00 2027\n").replace(b"\n", b"\r\n")
    )


def write_compressed_maildir(path, messages):
    compressors = list(COMPRESSORS.values())
    return create_maildir(
        path, assign_file_names("cur/{}:2,S", (compressors[index % 4](raw) for index, raw in enumerate(messages)))
    )


FORMATS = {
    "files": lambda path, messages: write_tree(path, assign_file_names("{}.eml", messages)),
    "mbox": lambda path, messages: write_file(path, make_mbox(*messages)),
    "mbox.gz": lambda path, messages: write_file(path, gzip.compress(make_mbox(*messages))),
    "thunderbird": write_thunderbird_mbox,
    "apple": lambda path, messages: write_tree(
        path, assign_file_names("Messages/{}.emlx", (make_emlx(raw, 1) for raw in messages))
    ),
    "maildir": lambda path, messages: create_maildir(path, assign_file_names("cur/{}:2,S", messages)),
    "compressed maildir": write_compressed_maildir,
}


@pytest.mark.parametrize("write_folder", FORMATS.values(), ids=FORMATS)
def test_format_yields_same_messages_as_plain_files(tmp_path, write_folder):
    root = tmp_path / "mail"
    ham, spam = write_folder(root / "Inbox", HAM), write_folder(root / "Junk", SPAM)
    before = take_snapshot(root)
    assert run_train("--mailbox", root) == {"new": 128}
    assert run_train("--mailbox", root) == run_train("--ham", ham, "--spam", spam) == {"known": 128}
    assert run_train("--spam", FORMATS["files"](tmp_path / "spam", SPAM)) == {"known": 64}
    assert take_snapshot(root) == before
    rows = run_classify(
        write_folder(tmp_path / "unseen", HELD_OUT_MESSAGES), FORMATS["files"](tmp_path / "plain", HELD_OUT_MESSAGES)
    )
    assert [row["verdict"] == "spam" for row in rows[:12]] == [sample.spam for sample in load_held_out_mail()]
    assert [row["score"] for row in rows[:12]] == pytest.approx([row["score"] for row in rows[12:]])


def test_standard_input_and_process_substitution_are_read(tmp_path):
    message = FROM_LINE + make_note("a", body="first\n\nFrom here on\nNote: nothing")
    assert run_train("--spam", "-", stdin=message) == {"new": 1}
    assert [row["source"] for row in run_classify("-", stdin=message)] == ["-"]
    assert [row["source"] for row in run_classify("-", stdin=make_mbox(*HAM[:2]))] == ["-:1", "-:2"]
    files = write_file(tmp_path / "ham", make_mbox(*HAM)), write_file(tmp_path / "spam", make_mbox(*SPAM))
    script = '"$0" train --ham <(cat "$1") --spam <(gzip < "$2")'
    assert subprocess.check_output(["bash", "-c", script, MAILFILTER, *files]).startswith(b"128 new")
    for non_mail in (b"", b"a.eml\nb.eml\n"):
        assert b"standard input: not mail" in run_mailfilter("train", "--ham", "-", stdin=non_mail, status=1).stderr


def test_missing_path_is_fatal_but_invalid_file_or_empty_folder_is_not(tmp_path):
    ham = write_tree(tmp_path / "ham", {"a": HAM[0], "b": HAM[1], "photo\x1b.png": b"\x89PNG"})
    assert b"No such file" in run_mailfilter("train", "--ham", ham, tmp_path / "missing", status=1).stderr
    process = run_mailfilter(
        "train", "--ham", ham, "--spam", create_maildir(tmp_path / "empty"), write_file(tmp_path / "b", HAM[1])
    )
    assert process.stdout.startswith(b"1 new, 0 already known, 0 relabelled")
    assert b"photo\\x1b.png: not mail" in process.stderr
    assert b"both ham and spam" in process.stderr


def add_tag(verdict, raw):
    return b"X-Mailfilter: %b; reason=model\n%b" % (verdict, raw)


def test_repeated_maildir_training_tracks_moves(tmp_path, home):
    root = create_maildir(
        tmp_path / "Maildir", {"cur/1:2,S": add_tag(b"ham", HAM[0]), "new/2": add_tag(b"ham", SPAM[0])}
    )
    junk = create_maildir(root / ".&V4NXPpCuTvY-", {"new/3": add_tag(b"spam", SPAM[1]), "cur/4:2,S": SPAM[2]})
    create_maildir(root / ".Trash", {"cur/5:2,S": SPAM[3]})
    output = run_mailfilter("train", "--mailbox", root, "--dry-run").stdout.decode()
    assert re.search(r"INBOX +ham +2 +1\n.*垃圾邮件 +spam +2 +0\n.*Trash +skipped", output), output
    assert not home.exists()
    assert run_train("--mailbox", root) == {"new": 3, "left": 1}
    assert run_train("--mailbox", root) == {"known": 3, "left": 1}
    (root / "new/2").rename(junk / "cur/2:2,")
    (junk / "new/3").rename(junk / "cur/3:2,S")
    (root / "cur/1:2,S").rename(junk / "cur/1:2,S")
    assert run_train("--mailbox", root) == {"new": 1, "known": 2, "relabelled": 1}
    (junk / "cur/1:2,S").rename(root / "cur/1:2,S")
    assert run_train("--mailbox", root) == {"known": 3, "relabelled": 1}


def test_takeout_mbox_is_trained_by_label(tmp_path):
    labeled_messages = [
        b"X-Gmail-Labels: Inbox,Opened\n" + add_tag(b"ham", HAM[0]),
        b"X-Gmail-Labels: Spam,Unread\n" + add_tag(b"spam", SPAM[0]),
        b"X-Gmail-Labels: Spam\n" + SPAM[1],
        b"X-Gmail-Labels: Trash\n" + SPAM[2],
    ]
    assert run_train("--mailbox", write_file(tmp_path / "All mail.mbox", make_mbox(*labeled_messages))) == {"new": 3}
    assert run_train("--ham", "-", stdin=HAM[0]) == run_train("--spam", "-", stdin=SPAM[1]) == {"known": 1}


def count_fetched_bodies(dovecot, user, logout_count):
    """Wait for `logout_count` logouts of `user`, and return the number of message bodies that Dovecot sent."""
    pattern = rf"imap\({user}\).*Logged out.* body_count=(\d+)"
    wait_until(lambda: len(re.findall(pattern, dovecot.read_log())) >= logout_count)
    return sum(map(int, re.findall(pattern, dovecot.read_log())))


def test_imap_messages_are_fetched_once(dovecot, user, tmp_path):
    url = dovecot.get_url(user)
    with dovecot.open_client(user) as client:
        client.create_folder("垃圾邮件")
        client.multiappend("INBOX", [*HAM, add_tag(b"ham", HELD_OUT_MESSAGES[0])])
        client.multiappend("垃圾邮件", SPAM)
        client.select_folder("INBOX")
        client.add_flags(range(1, 65), ["\\Seen"])
    assert run_train("--mailbox", url) == {"new": 128, "left": 1}
    assert run_train("--mailbox", url) == {"known": 128, "left": 1}
    assert count_fetched_bodies(dovecot, user, 5) == 129
    with dovecot.open_client(user) as client:
        client.select_folder("INBOX")
        assert client.search("UNSEEN") == [65]
        client.add_flags([65], ["\\Seen"])
        client.move([1], "垃圾邮件")
    assert run_train("--mailbox", url) == {"new": 1, "relabelled": 1, "known": 127}
    assert count_fetched_bodies(dovecot, user, 8) == 131

    assert re.search(r"垃圾邮件 +spam +65", run_mailfilter("train", "--mailbox", url, "--dry-run").stdout.decode())
    rows = run_classify(url + "垃圾邮件", write_file(tmp_path / "a.eml", SPAM[0]))
    assert rows[0]["source"].endswith("/垃圾邮件/;UID=1")
    assert (len(rows), rows[0]["score"]) == (66, pytest.approx(rows[-1]["score"]))
    assert run_mailfilter("forget", "--source", url + "垃圾邮件").stdout.startswith(b"65 forgotten")
    assert run_mailfilter("forget", "--source", url).stdout.startswith(b"64 forgotten")
    assert sum(run_train("--mailbox", url).values()) == 129


def test_password_prompt_appears_once_without_echo(dovecot, user, monkeypatch):
    monkeypatch.delenv("MAILFILTER_IMAP_PASSWORD")
    arguments = ["train", "--ham", dovecot.get_url(user), "--mailbox", dovecot.get_url(user)]
    assert b"no password; set MAILFILTER_IMAP_PASSWORD" in run_mailfilter(*arguments, status=1).stderr
    master_descriptor, terminal_descriptor = pty.openpty()
    streams = {"stdin": terminal_descriptor, "stdout": terminal_descriptor, "stderr": terminal_descriptor}
    with subprocess.Popen([MAILFILTER, *arguments], start_new_session=True, **streams) as process:
        output = b""
        while b"Password for imaps://" not in output:
            output += os.read(master_descriptor, 1000)
        os.write(master_descriptor, PASSWORD.encode() + b"\n")
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()
    output += os.read(master_descriptor, 10_000)
    os.close(master_descriptor)
    os.close(terminal_descriptor)
    assert b"0 new" in output
    assert PASSWORD.encode() not in output


@pytest.mark.parametrize(
    "arguments",
    ["train --ham", "train --mailbox", "train", "classify", "forget", "forget --source", "explain", "status"],
)
def test_commands_do_not_print_url_password(arguments):
    process = run_mailfilter(*arguments.split(), f"imaps://me:s3cret@127.0.0.1:{find_free_port()}/INBOX", status=None)
    assert process.returncode
    assert b"s3cret" not in process.stdout + process.stderr


def test_cap_dac_read_search_allows_reading_private_maildir(tmp_path):
    require_root()
    root = create_maildir(tmp_path / "Maildir", {"cur/1": HAM[0], ".Junk/cur/2": SPAM[0], ".index/x": b"\0"})
    for directory in (root, root / "cur", root / ".Junk", root / ".index"):
        directory.chmod(0o700)
    setpriv_options = (
        "--reuid 65534 --regid 65534 --clear-groups --inh-caps=+dac_read_search --ambient-caps=+dac_read_search"
    )
    if subprocess.run([require_program("setpriv"), *setpriv_options.split(), "true"], capture_output=True).returncode:
        pytest.skip("this container withholds CAP_DAC_READ_SEARCH")
    arguments = [MAILFILTER, "train", "--mailbox", root, "--dry-run", "--json"]
    rows = map(
        json.loads,
        subprocess.check_output([require_program("setpriv"), *setpriv_options.split(), *arguments]).splitlines(),
    )
    assert [(row["folder"], row["messages"]) for row in rows] == [("INBOX", 1), ("Junk", 1)]
