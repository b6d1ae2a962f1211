"""The milter, tested with a client that emulates Postfix and Sendmail."""

import socket
import struct

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.store.quarantine.queries import Quarantine
from tests.support.daemon import GTUBE, Daemon, connect

FIELDS = [(b"From", b" a@example.org"), (b"Subject", b" hello\n\tthere")]


def encode_packet(command, data=b""):
    return (len(data) + 1).to_bytes(4) + command + data


class MilterClient:
    """`protocol` is 0x1FFFFF for a current mail server, and 0x7F for one that requires a reply to every command."""

    def __init__(self, daemon, version=6, protocol=0x1FFFFF, chunk_size=1 << 20):
        self.socket = connect(daemon.ports["milter"])
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = self.socket.makefile("rb")
        self.chunk_size = chunk_size
        self.send_packet(b"O", struct.pack("!III", version, 0x1FF, protocol))
        self.version, _, self.protocol = struct.unpack("!III", self.read_packet()[1:])
        assert self.protocol & ~protocol == 0
        self.send_command(b"C", b"out.example\x004\x00\x19192.0.2.1\0", 0x1000)

    def send_packet(self, command, data=b""):
        encoded = encode_packet(command, data)
        for start in range(0, len(encoded), self.chunk_size):
            self.socket.sendall(encoded[start : start + self.chunk_size])

    def read_packet(self):
        return self.reader.read(int.from_bytes(self.reader.read(4)))

    def send_command(self, command, data, no_reply_flag):
        self.send_packet(command, data)
        assert self.protocol & no_reply_flag or self.read_packet() == b"c"

    def begin_message(self, recipients=(b"<b@x>",), login=b""):
        if login:
            self.send_packet(b"D", b"M{auth_authen}\0" + login + b"\0")
        self.send_command(b"M", b"<a@example.org>\0SIZE=1\0", 0x4000)
        for recipient in recipients:
            self.send_command(b"R", recipient + b"\0NOTIFY=NEVER\0", 0x8000)

    def finish_message(self, body=GTUBE, fields=FIELDS):
        for name, value in fields:
            self.send_command(b"L", name + b"\0" + value[not self.protocol & 0x100000 :] + b"\0", 0x80)
        self.send_command(b"B", body.encode() + b"\r\n", 0x80000)
        self.send_packet(b"D", b"Ei\x004AbC\0")
        self.send_packet(b"E")
        responses = [self.read_packet()]
        while responses[-1][:1] in (b"i", b"m", b"+", b"-"):
            responses.append(self.read_packet())
        return responses

    def send_message(self, *arguments, **envelope):
        self.begin_message(**envelope)
        return self.finish_message(*arguments)


@pytest.mark.parametrize(
    ("version", "protocol", "chunk_size"), [(6, 0x1FFFFF, 1 << 20), (6, 0x1FFFFF, 1), (2, 0x7F, 1 << 20)]
)
def test_forged_fields_are_removed_and_filter_fields_prepended(version, protocol, chunk_size):
    forged = [(b"X-Spam-Flag", b" NO"), (b"x-spam-flag", b" "), (b"X-Note", b" a\rX-Spam-Flag: NO")]
    with Daemon("--subject-prefix", "[S]", protocols="milter") as daemon:
        server = MilterClient(daemon, version, protocol, chunk_size)
        responses = server.send_message(GTUBE, [*FIELDS, *forged])
        assert "queue_id=4AbC client=192.0.2.1 from=<a@example.org> to=<b@x>" in daemon.wait_for_log_line("way=milter")
    space = b" " if version == 6 else b""
    assert server.version == version
    assert responses == [
        b"m\0\0\0\1X-Note\0" + space + b"a\rX-Old-Spam-Flag: NO\0",
        b"m\0\0\0\2x-spam-flag\0\0",
        b"m\0\0\0\1X-Spam-Flag\0\0",
        b"m\0\0\0\1Subject\0" + space + b"[S] hello\n\tthere\0",
        b"i\0\0\0\0X-Mailfilter\0" + space + b"spam; reason=gtube; prefix=%5BS%5D\0",
        b"i\0\0\0\0X-Spam-Status\0" + space + b"Yes, score=1000.0 required=5.0 tests=GTUBE autolearn=no\0",
        b"i\0\0\0\0X-Spam-Level\0" + space + b"*" * 50 + b"\0",
        b"i\0\0\0\0X-Spam-Flag\0" + space + b"YES\0",
        b"c",
    ]


def test_reject_works_without_before_queue_and_state_resets_between_messages():
    with Daemon("--spam-action", "reject", protocols="milter") as daemon:
        server = MilterClient(daemon)
        assert server.send_message(login=b"alice")[-1] == b"c"
        server.begin_message([b"<postmaster@x>"], login=b"alice")
        server.send_packet(b"A")
        assert server.send_message() == [b"y550 5.7.1 Message rejected as spam\0"]
        assert server.send_message("hello")[-1] == b"c"


def test_quarantine_discards_message_only_after_storing_it(home):
    with Daemon("--spam-action", "quarantine", protocols="milter") as daemon:
        server = MilterClient(daemon)
        (home / "quarantine.sqlite").write_bytes(b"not a database" * 100)
        assert server.send_message()[0].startswith(b"y451 ")
        (home / "quarantine.sqlite").unlink()
        assert server.send_message(recipients=[b"<b@x>", b'<"c d"@x>']) == [b"d"]
    [entry] = Quarantine(load_settings()).iter_messages()
    assert (entry.sender, entry.recipients) == (b"a@example.org", [b"b@x", b'"c d"@x'])
    expected = f"From: a@example.org\r\nSubject: hello\r\n\tthere\r\n\r\n{GTUBE}\r\n"
    assert Quarantine(load_settings()).read(entry.id)[1] == expected.encode()


def test_redirect_replaces_recipients():
    with Daemon("--spam-action", "redirect", "--redirect-to", "junk@x", protocols="milter") as daemon:
        responses = MilterClient(daemon).send_message(recipients=[b"<b@x>", b"<c@x>"])
    assert responses[-4:] == [b"-<b@x>\0", b"-<c@x>\0", b"+<junk@x>\0", b"c"]


def test_limits_are_enforced_and_invalid_packets_close_connection():
    with Daemon("--max-size", "1000", "--max-recipients", "1", protocols="milter") as daemon:
        server = MilterClient(daemon)
        server.begin_message()
        server.send_packet(b"R", b"<c@x>\0")
        assert server.read_packet().startswith(b"y452 ")
        assert server.finish_message("x" * 1000)[0].startswith(b"y552 ")
        assert server.send_message("x")[-1] == b"c"
        for invalid_input in (b"EHLO there\r\n", encode_packet(b"E"), encode_packet(b"O", b"\0"), b"\0" * 5):
            with connect(daemon.ports["milter"]) as connection:
                connection.sendall(invalid_input)
                assert connection.recv(100) == b""


def test_sigterm_waits_for_message_in_progress():
    with Daemon(protocols="milter") as daemon:
        busy, idle = MilterClient(daemon), MilterClient(daemon)
        busy.begin_message()
        daemon.process.terminate()
        assert idle.read_packet() == b""
        assert busy.finish_message()[-1] == b"c"
        assert daemon.process.wait(30) == 0
