import re
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager

import pytest
from imapclient import SocketTimeout

from mailfilter.config.loading import load_settings
from mailfilter.errors import MailfilterError, TemporaryError
from mailfilter.sources.discovery import get_origin, read_account_batches, read_batches
from mailfilter.sources.imap import connection as imap_connection
from mailfilter.sources.imap import folders as imap_folders
from mailfilter.sources.imap import open_folder
from tests.sources.folders import (
    list_entries,
    make_note,
    read_account_folders,
    read_batch_contents,
    read_contents,
    write_file,
)
from tests.support.commands import find_free_port, require_program
from tests.support.dovecot import PASSWORD, Dovecot

A, B, C, D = (make_note(subject).replace(b"\n", b"\r\n") for subject in "abcd")


def populate_account(dovecot, user, folders):
    with dovecot.open_client(user) as client:
        for name, messages in folders.items():
            if name != "INBOX":
                client.create_folder(name)
            for raw in messages:
                client.append(name, raw)


def test_reading_preserves_flags_and_skips_deleted_messages(dovecot, user):
    with dovecot.open_client(user) as client:
        for raw, flags in ((A, []), (B, ["\\Seen"]), (C, ["\\Deleted"])):
            client.append("INBOX", raw, flags)
    assert read_contents(dovecot.get_url(user)) == read_contents(dovecot.get_url(user, "inbox")) == [A, B]
    assert [entry.unread for entry in list_entries(dovecot.get_url(user))] == [True, False]
    with dovecot.open_client(user) as client:
        assert client.select_folder("INBOX")[b"RECENT"] == 3
        assert (client.search("SEEN"), client.search("DELETED")) == ([2], [3])


def test_folders_are_labeled_by_special_use_and_name(dovecot, user):
    folders = ["Unwanted", "Unwanted.Old", "Everything", "Gone", "Gone.Junk", "垃圾箱", "已删除", "Sent", "工作.R&D"]
    populate_account(dovecot, user, {"INBOX": [A], "2026": [], 'a "b"': [C]} | {name: [B] for name in folders})
    assert read_account_folders(dovecot.get_url(user)) == {
        "INBOX": ("ham", [A]),
        "2026": ("ham", []),
        'a "b"': ("ham", [C]),
        "Unwanted": ("spam", [B]),
        "Unwanted/Old": ("spam", [B]),
        "Everything": ("all mail", []),
        "Gone": ("trash", []),
        "Gone/Junk": ("trash", []),
        "垃圾箱": ("spam", [B]),
        "已删除": ("trash", []),
        "Sent": ("sent", []),
        "工作/R&D": ("ham", [B]),
    }
    assert list(read_account_folders(dovecot.get_url(user, "Unwanted"))) == ["Unwanted", "Unwanted/Old"]
    assert list(read_account_folders(dovecot.get_url(user, "工作"))) == ["工作/R&D"]


@pytest.mark.parametrize("spelling", ["工作/a b", "工作.a b/", "%E5%B7%A5%E4%BD%9C/a%20b", "&XeVPXA-.a b"])
def test_folder_name_variants_resolve_to_same_origin(dovecot, user, spelling):
    populate_account(dovecot, user, {"工作.a b": [A]})
    [batch] = read_batches(dovecot.get_url(user.replace("@", "%40"), spelling), load_settings())
    assert batch.origin == get_origin(dovecot.get_url(user, "工作/a b"))
    assert batch.spam is None
    assert read_contents(batch.origin) == [A]


def test_large_folder_is_fetched_in_bounded_groups(dovecot, user, monkeypatch):
    monkeypatch.setattr(imap_folders, "_SEARCH_WINDOW", 100)
    monkeypatch.setattr(open_folder, "MAX_BATCH_BYTES", 5000)
    messages = [make_note(f"{number:03}").replace(b"\n", b"\r\n") for number in range(301)]
    with dovecot.open_client(user) as client:
        client.multiappend("INBOX", messages)
    groups = [
        group for batch in read_batches(dovecot.get_url(user), load_settings()) for group in batch.fetch(batch.entries)
    ]
    assert [entry.raw for group in groups for entry in group] == messages
    assert max(map(len, groups)) == 5000 / len(messages[0])


def test_oversized_message_is_truncated_by_server(dovecot, user, monkeypatch):
    monkeypatch.setattr(open_folder, "MAX_MESSAGE_LENGTH", 1000)
    populate_account(dovecot, user, {"INBOX": [A, B + b"x" * 5000]})
    assert read_contents(dovecot.get_url(user)) == [A, (B + b"x" * 5000)[:1000]]


def test_location_hash_survives_flag_change_but_not_folder_recreation(dovecot, user):
    def list_location_hashes():
        return [entry.location_hash for entry in list_entries(dovecot.get_url(user, "Work"), with_hashes=True)]

    populate_account(dovecot, user, {"Work": [A]})
    [first_hash] = list_location_hashes()
    with dovecot.open_client(user) as client:
        client.select_folder("Work")
        client.add_flags([1], ["\\Seen"])
        client.append("Work", B)
    flagged_hash, second_hash = list_location_hashes()
    with dovecot.open_client(user) as client:
        client.delete_folder("Work")
    populate_account(dovecot, user, {"Work": [C]})
    assert flagged_hash == first_hash
    assert len({0, first_hash, second_hash, *list_location_hashes()}) == 4


def test_deleted_or_damaged_messages_are_reported_and_skipped(dovecot, user):
    populate_account(dovecot, user, {"INBOX": [A, B, C, D]})
    batches = read_batches(dovecot.get_url(user), load_settings())
    batch = next(batches)
    files = {path.read_bytes(): path for path in (dovecot.root / "homes" / user / "Maildir").glob("[cn]*/*")}
    files[make_note("b")].unlink()
    files[make_note("c")].chmod(0)
    error_message = "/;UID={}: the server did not return this message; it is deleted or damaged"
    assert read_batch_contents(batch) == [
        A,
        batch.origin + error_message.format(2),
        batch.origin + error_message.format(3),
        D,
    ]
    assert list(batches) == []


def test_concurrently_deleted_folder_is_reported(dovecot, user):
    populate_account(dovecot, user, {"INBOX": [A], "Archive": [B]})
    batches = read_account_batches(dovecot.get_url(user), load_settings())
    shutil.rmtree(dovecot.root / "homes" / user / "Maildir/.Archive")
    [error_message], inbox = map(read_batch_contents, batches)
    assert re.search("/Archive: .*doesn't exist", error_message)
    assert inbox == [A]


def test_starttls_works_and_verifies_certificate(dovecot, user, monkeypatch):
    populate_account(dovecot, user, {"INBOX": [A]})
    url = f"imap://{user}@127.0.0.1:{dovecot.starttls_port}"
    assert read_contents(url) == [A]
    with pytest.raises(MailfilterError, match="does not use TLS"):
        read_contents(url.replace("imap:", "imaps:"))
    monkeypatch.delenv("MAILFILTER_IMAP_CA_FILE")
    with pytest.raises(MailfilterError, match="not trusted"):
        read_contents(url)


def test_untrusted_or_mismatched_certificate_is_rejected(dovecot, user, monkeypatch, tmp_path):
    with pytest.raises(MailfilterError, match=r"not trusted \(Hostname mismatch"):
        read_batches(dovecot.get_url(user).replace("127.0.0.1", "localhost"), load_settings())
    monkeypatch.setenv("MAILFILTER_IMAP_CA_FILE", str(write_file(tmp_path / "ca", b"text")))
    with pytest.raises(MailfilterError, match="contains no certificate"):
        read_batches(dovecot.get_url(user), load_settings())
    monkeypatch.delenv("MAILFILTER_IMAP_CA_FILE")
    with pytest.raises(MailfilterError, match=r"not trusted \(self.signed.*imap_ca_file"):
        read_batches(dovecot.get_url(user), load_settings())
    assert user not in dovecot.read_log()


def test_wrong_folder_or_password_raises_before_iteration(dovecot, user, monkeypatch):
    for read_source in (read_batches, read_account_batches):
        with pytest.raises(MailfilterError, match=r"Jnuk: no such folder; the account has .*INBOX"):
            read_source(dovecot.get_url(user, "Jnuk"), load_settings())
    monkeypatch.setenv("MAILFILTER_IMAP_PASSWORD", "wrong")
    with pytest.raises(MailfilterError, match=r"the login failed: \[AUTHENTICATIONFAILED\] Authentication failed.$"):
        read_batches(dovecot.get_url(user), load_settings())


@pytest.mark.parametrize(
    ("password", "file_template"),
    [('a "b" \\c', "{}\n"), ("口令é", "\ufeff{}\r\n"), ("plain", "\n {} \nlogin: a note\n")],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_password_is_read_from_file(dovecot, user, monkeypatch, tmp_path, password, file_template, encoding):
    dovecot.add_user(f"x{user}", password)
    content = file_template.format(password).lstrip("\ufeff" * (encoding == "utf-16")).encode(encoding)
    monkeypatch.delenv("MAILFILTER_IMAP_PASSWORD")
    monkeypatch.setenv("MAILFILTER_IMAP_PASSWORD_FILE", str(write_file(tmp_path / "secret", content)))
    assert read_account_folders(dovecot.get_url(f"x{user}")) == {"INBOX": ("ham", [])}


@pytest.mark.parametrize(
    "url",
    [
        "imaps://me:s3cret@127.0.0.1/INBOX",
        "imaps://me@example.org:s3cret@127.0.0.1",
        "imaps://me@example.org:12/s3cret@127.0.0.1/INBOX",
        "IMAPS://me:s3cret#?@x@127.0.0.1",
        "imaps://me:s3cret",
        "imaps://me@127.0.0.1:s3cret",
        "imaps:/me:s3cret@127.0.0.1",
        "imaps//me:s3cret@127.0.0.1",
        "pop3://me:s3cret@127.0.0.1",
    ],
)
def test_url_password_is_rejected_without_echo(url):
    for attempt in (
        lambda: read_batches(url, load_settings()),
        lambda: read_account_batches(url, load_settings()),
        lambda: get_origin(url),
    ):
        with pytest.raises(MailfilterError, match="URL") as exception_info:
            attempt()
        assert "s3cret" not in str(exception_info.value)


@contextmanager
def run_scripted_server(respond, dovecot=None):
    """Reply to each command with `respond(command)`, or not at all for None. With `dovecot`, use its key for TLS."""

    def serve():
        while True:
            try:
                connection = listener.accept()[0]
            except OSError:
                return
            with (
                tls_context.wrap_socket(connection, server_side=True) if dovecot else connection as connection,
                connection.makefile("rb") as lines,
            ):
                connection.sendall(b"* OK ready\r\n")
                for line in lines:
                    tag, command = line.decode().strip().split(" ", 1)
                    received_commands.append(command)
                    if command == "CAPABILITY":
                        connection.sendall(f"* CAPABILITY IMAP4rev1 ID\r\n{tag} OK done\r\n".encode())
                    elif reply := respond(command):
                        connection.sendall(reply.replace("TAG", tag).encode() + b"\r\n")

    received_commands = []
    tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if dovecot:
        tls_context.load_cert_chain(dovecot.certificate, dovecot.root / "key.pem")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"{'imaps' if dovecot else 'imap'}://me@127.0.0.1:{listener.getsockname()[1]}", received_commands
        listener.shutdown(socket.SHUT_RDWR)


def test_id_is_sent_before_read_only_selection(dovecot, user):
    untagged = {"ID": "* ID NIL\r\n", "LIST": '* LIST () "/" INBOX\r\n', "LOGOUT": "* BYE now\r\n"}
    with run_scripted_server(lambda command: untagged.get(command.split()[0], "") + "TAG OK done", dovecot) as (
        url,
        received_commands,
    ):
        assert read_contents(url) == []
    assert re.fullmatch(r'ID \("name" "mailfilter" .*\)', received_commands[-3])
    assert received_commands[-2:] == ['EXAMINE "INBOX"', "LOGOUT"]


@pytest.mark.parametrize("password", [PASSWORD, "s3\"cr\\e't"])
def test_password_echoed_by_server_is_masked(dovecot, user, monkeypatch, password):
    monkeypatch.setenv("MAILFILTER_IMAP_PASSWORD", password)
    with (
        run_scripted_server(lambda command: f"TAG BAD what is {command}", dovecot) as (url, _),
        pytest.raises(MailfilterError, match=r'what is LOGIN me "\*\*\*"'),
    ):
        read_batches(url, load_settings())


def test_password_is_not_sent_without_tls(monkeypatch):
    monkeypatch.setenv("MAILFILTER_IMAP_PASSWORD", PASSWORD)
    with (
        run_scripted_server(lambda _: "TAG OK done") as (url, received_commands),
        pytest.raises(MailfilterError, match="no STARTTLS"),
    ):
        read_batches(url, load_settings())
    assert received_commands == ["CAPABILITY"]


def test_refused_connection_or_timeout_is_temporary_error(dovecot, user, monkeypatch):
    with pytest.raises(TemporaryError, match="Connection refused"):
        read_batches(f"imaps://me@127.0.0.1:{find_free_port()}", load_settings())
    monkeypatch.setattr(imap_connection, "SOCKET_TIMEOUT", SocketTimeout(0.5, 0.5))
    with (
        socket.create_server(("127.0.0.1", 0)) as unresponsive_server,
        pytest.raises(TemporaryError, match="did not respond"),
    ):
        read_batches(f"imaps://me@127.0.0.1:{unresponsive_server.getsockname()[1]}", load_settings())
    with (
        run_scripted_server(lambda _: None, dovecot) as (url, _),
        pytest.raises(TemporaryError, match="did not respond"),
    ):
        read_batches(url, load_settings())


def test_printed_source_identifies_one_message(dovecot, user):
    populate_account(dovecot, user, {"INBOX": [A, B], "工作.a;b": [C, D]})
    for folder, messages in (("", [A, B]), ("工作/a;b", [C, D])):
        entries = list_entries(dovecot.get_url(user, folder))
        assert [read_contents(entry.source) for entry in entries] == [[raw] for raw in messages]
        assert list_entries(entries[1].source) == entries[1:]
    with pytest.raises(MailfilterError, match="UID=3: no such message"):
        read_contents(dovecot.get_url(user, "INBOX/;UID=3"))
    with pytest.raises(MailfilterError, match="the number of one message"):
        read_contents(dovecot.get_url(user, "INBOX/;UID=1:*"))
    with pytest.raises(MailfilterError, match="one message, not an account"):
        read_account_batches(dovecot.get_url(user, "INBOX/;UID=1"), load_settings())


def test_strict_ca_check_error_suggests_working_command(monkeypatch, tmp_path):
    def run_openssl(arguments):
        subprocess.run([require_program("openssl"), *arguments.split()], cwd=tmp_path, check=True, capture_output=True)

    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    run_openssl(f"req -x509 {new_key} -subj /CN=ca -keyout ca.key -out ca.pem")
    run_openssl(f"req {new_key} -subj /CN=imap -keyout key.pem -out request.pem")
    write_file(tmp_path / "extensions", b"subjectAltName=IP:127.0.0.1\nauthorityKeyIdentifier=keyid\n")
    run_openssl("x509 -req -in request.pem -CA ca.pem -CAkey ca.key -set_serial 1 -extfile extensions -out cert.pem")
    with Dovecot(f"ssl_cert = <{tmp_path}/cert.pem\nssl_key = <{tmp_path}/key.pem\n") as server:
        server.add_user("me")
        monkeypatch.setenv("MAILFILTER_IMAP_PASSWORD", PASSWORD)
        monkeypatch.setenv("MAILFILTER_IMAP_CA_FILE", str(tmp_path / "ca.pem"))
        with pytest.raises(MailfilterError, match=r"key usage extension.*Python 3\.13") as exception_info:
            read_contents(server.get_url("me"))
        assert "imap_ca_file" not in str(exception_info.value)
        run_openssl(re.search("`openssl (.*)`", str(exception_info.value))[1] + " -key ca.key -subj /CN=ca -out ca.pem")
        assert read_contents(server.get_url("me")) == []


@pytest.mark.parametrize(
    ("command", "error_class", "cause"),
    [
        ("echo s3cret", MailfilterError, "the login failed"),
        ("echo s3cret; exit 3", TemporaryError, "imap_token_command failed with status 3"),
        ("echo Visit the page s3cret", MailfilterError, "the access token alone"),
        ("true", MailfilterError, "the access token alone"),
    ],
)
def test_token_errors_do_not_contain_token(dovecot, user, monkeypatch, command, error_class, cause):
    monkeypatch.setenv("MAILFILTER_IMAP_TOKEN_COMMAND", command)
    with pytest.raises(error_class, match=cause) as exception_info:
        read_batches(dovecot.get_url(user), load_settings())
    assert "s3cret" not in str(exception_info.value)
