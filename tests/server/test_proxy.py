"""The SMTP and LMTP proxy in normal operation and at its limits."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import wait_until
from tests.support.daemon import Daemon, SmtpClient, split_filter_fields, to_crlf
from tests.support.mail import make_message, make_sample
from tests.support.next_hop import NextHop

ENVELOPE = [
    b"XFORWARD NAME=out.example ADDR=192.0.2.1",
    b"XFORWARD IDENT=4AbC HELO=[UNAVAILABLE]",
    b"MAIL FROM:<> SIZE=100 BODY=8BITMIME SMTPUTF8 RET=HDRS ENVID=Mixed+2BCase AUTH=<>",
    rb'RCPT TO:<"odd \" > name"@Example.NET> NOTIFY=SUCCESS,FAILURE ORCPT=rfc822;Odd@example.net',
    "RCPT TO:<用户@例子.example>".encode(),
    b"RCPT to: <\xff" + b"long" * 200 + b"@example.net>",
]


def test_envelope_and_message_are_relayed_unchanged(proxy, hop):
    with proxy.connect() as client:
        assert [client.send_command(command)[:3] for command in [*ENVELOPE, "DATA"]] == ["250"] * 6 + ["354"]
        assert client.send_command(b"Message-ID: <1@x>\r\n\r\n..secret\r\n.") == "250 2.0.0 Queued as Q1"
    [received] = hop.messages
    fields, rest = split_filter_fields(received.raw)
    assert (received.commands, rest) == (ENVELOPE, b"Message-ID: <1@x>\r\n\r\n.secret\r\n")
    assert fields["X-Mailfilter"] == "unsure; reason=untrained"
    line = proxy.wait_for_log_line("way=smtp")
    for part in (
        "message_id=<1@x>",
        "queue_id=4AbC",
        "client=192.0.2.1",
        "from=<>",
        "用户@",
        "score=0.0",
        "action=tag",
    ):
        assert part in line
    assert 'reply="250 2.0.0 Queued as Q1" ms=' in line
    assert "secret" not in proxy.log


def test_edge_case_messages_are_relayed_unchanged(proxy, hop):
    edge_cases = [
        make_message("x" * 300_000),
        make_message("a\0b\rc"),
        b"Subject: \xc4\xe3\xba\xc3\xff\n\nbody\n",
        make_message(".line of text that goes on\n" * 800_000),
        b"Subject: no body\n",
        b"no header at all\n",
        b"\nbody\n",
        b".\n",
        b"",
        make_message(subject="long " * 400_000),
        b"Content-Type: text/html\n\n" + b"<b>" * 300_000 + b"\n",
        b"".join(b"Content-Type: multipart/mixed; boundary=%d\n\n--%d\n" % (index, index) for index in range(20_000)),
    ]
    with proxy.connect() as client:
        for raw in edge_cases:
            assert client.send(raw).startswith("250")
    assert [split_filter_fields(message.raw)[1] for message in hop.messages] == [to_crlf(raw) for raw in edge_cases]


def test_dot_between_bare_line_endings_does_not_split_message(proxy, hop):
    terminators = [b"\n.\n", b"\n.\r\n", b"\r\n.\n", b"\r.\r", b"\r.\r\n", b"\r\n.\r\r\n"]
    embedded_transaction = b"MAIL FROM:<x@example.org>\r\nRCPT TO:<y@example.net>\r\nDATA\r\nsecond\r\n"
    with proxy.connect() as client:
        for terminator in terminators:
            client.begin_transaction()
            assert client.send_command(
                b"Subject: one\r\n\r\nfirst" + terminator + embedded_transaction + b"."
            ).startswith("250")
        assert client.send_command("QUIT").startswith("221")
    assert [message.raw.endswith(embedded_transaction) for message in hop.messages] == [True] * len(terminators)


@pytest.mark.parametrize("chunk_size", [1, 7, 10_000])
def test_pipelined_session_works_at_any_chunk_size(proxy, hop, chunk_size):
    transaction = b"MAIL FROM:<a@b>\r\nRCPT TO:<c@d>\r\nDATA\r\nA: b\r\n\r\n..\r\n.\r\n"
    session = b"EHLO x\r\n" + transaction * 2 + b"QUIT\r\n"
    with SmtpClient(proxy.ports["smtp"]) as client:
        client.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(session), chunk_size):
            client.socket.sendall(session[start : start + chunk_size])
        client.socket.shutdown(socket.SHUT_WR)
        assert [reply[:3] for reply in iter(client.read_reply, "")] == ["250", *["250", "250", "354", "250"] * 2, "221"]
    assert [split_filter_fields(message.raw)[1] for message in hop.messages] == [b"A: b\r\n\r\n.\r\n"] * 2


def test_out_of_order_or_malformed_commands_are_rejected(proxy, hop):
    transcript = [
        ("MAIL FROM:<a@b>", "503"),
        ("LHLO x", "500"),
        ("HELO x", "250"),
        ("RCPT TO:<c@d>", "503"),
        ("DATA", "503"),
        ("MAIL", "501"),
        ("MAIL FROM:<a@b>\rRSET", "501"),
        ("MAIL FROM:<a@b>", "250"),
        ("MAIL FROM:<a@b>", "503"),
        ("XFORWARD ADDR=192.0.2.1", "503"),
        ("DATA", "503"),
        ("RCPT TO:<c@d", "501"),
        ("NOOP", "250"),
        ("VRFY c@d", "252"),
        ("RSET", "250"),
        ("RCPT TO:<c@d>", "503"),
    ]
    with SmtpClient(proxy.ports["smtp"]) as client:
        assert [(command, client.send_command(command)[:3]) for command, _ in transcript] == transcript


def test_disconnect_during_data_delivers_nothing(proxy, hop):
    with proxy.connect() as client:
        client.begin_transaction()
        client.socket.sendall(b"Subject: half\r\n\r\nof it\r\n")
    wait_until(lambda: hop.sessions[0][-1] == b"QUIT")
    assert not hop.messages


def test_relay_rejections_are_passed_through(proxy, hop, ham):
    hop.script = {"MAIL FROM:<bad": "553 5.7.1 Not you", "RCPT TO:<no": "550-5.1.1 Who?\r\n550 5.1.1 Nobody"}
    with proxy.connect() as client:
        assert client.send(ham, "bad@example.org") == "553 5.7.1 Not you"
        assert client.begin_transaction(recipients=["yes@x", "no@x"]) == "550-5.1.1 Who?\n550 5.1.1 Nobody"
        assert client.send_command("DATA").startswith("354")
        assert client.send_command(".").startswith("250")
        for step, refusal in (("DATA", "452 4.3.1 Full"), (".", "554 5.6.0 No")):
            hop.script = {step: refusal}
            assert client.send(ham) == refusal
    assert hop.messages[0].recipients == ["yes@x"]


@pytest.mark.parametrize(
    ("hop_extensions", "expected_extensions"),
    [
        ((), []),
        (("SIZE 1000", "DSN", "CHUNKING", "STARTTLS", "AUTH PLAIN", "XCLIENT ADDR"), ["DSN", "SIZE 1000"]),
        (
            ("8BITMIME", "SMTPUTF8", "XFORWARD ADDR", "SIZE 0"),
            ["8BITMIME", "SMTPUTF8", "XFORWARD ADDR", "SIZE 67108864"],
        ),
    ],
)
def test_only_extensions_of_next_hop_are_advertised(hop_extensions, expected_extensions, ham):
    with (
        NextHop(extensions=hop_extensions) as hop,
        Daemon("--relay", hop.address) as daemon,
        daemon.connect() as client,
    ):
        assert [line[4:] for line in client.ehlo_reply.split("\n")[1:]] == ["PIPELINING", *expected_extensions]
        assert client.send(ham).startswith("250")


def test_lmtp_to_smtp_repeats_reply_per_recipient(proxy, ham):
    with proxy.connect("lmtp") as client:
        assert [client.send(ham, recipients=["a@x", "b@x"]), client.read_reply()] == ["250 2.0.0 Queued as Q1"] * 2
        assert client.send_command("EHLO x").startswith("500")


def test_lmtp_next_hop_replies_per_recipient(ham):
    script = {". full@x": "452 4.2.2 Full", ". cut@x": "hang up"}
    with NextHop(script, lmtp=True) as hop, Daemon("--relay", hop.address, protocols="smtp lmtp") as daemon:
        with daemon.connect("lmtp") as client:
            first_reply = client.send(ham, recipients=["full@x", "a@x", "cut@x", "b@x"])
            assert [first_reply[:3], *(client.read_reply()[:3] for _ in range(3))] == ["452", "250", "451", "451"]
        assert len(hop.messages) == 1
        with daemon.connect() as client:
            assert client.begin_transaction(recipients=["a@x", "b@x"]).startswith("452 4.5.3")
            replies = [client.send_command("DATA")[:3], client.send_command(".")[:3], client.send_command("NOOP")]
            assert replies == ["354", "250", "250 2.0.0 Ok"]
        assert hop.messages[1].recipients == ["a@x"]


def test_message_is_relayed_over_unix_socket_to_maildir(tmp_path, ham):
    with Daemon("--smtp", f"unix:{tmp_path}/in", "--relay", f"maildir:{tmp_path}/Mail", protocols=""):
        outer = Daemon("--relay", f"unix:{tmp_path}/in", env={"MAILFILTER_HOME": tmp_path / "outer"})
        with outer:
            assert outer.send(ham).startswith("250")
    [file] = (tmp_path / "Mail/new").iterdir()
    envelope = b"Return-Path: <a@example.org>\nDelivered-To: b@example.net\n"
    assert split_filter_fields(file.read_bytes().removeprefix(envelope))[1] == ham.replace(b"\r\n", b"\n")


def test_concurrent_clients_get_their_own_verdicts(trained_home, hop):
    messages = [make_sample(number, spam=number % 2 == 0, purity=0.6) for number in range(1000, 1200)]
    with Daemon("--relay", hop.address, workers=2) as daemon, ThreadPoolExecutor(50) as pool:
        replies = list(
            pool.map(lambda index: daemon.send(messages[index], recipients=[f"{index}@x"]), range(len(messages)))
        )
    assert {reply[:3] for reply in replies} == {"250"}
    delivered = {int(message.recipients[0][:-2]): split_filter_fields(message.raw) for message in hop.messages}
    assert [delivered[index][1] for index in range(200)] == [to_crlf(raw) for raw in messages]
    assert ["X-Spam-Flag" in delivered[index][0] for index in range(200)] == [True, False] * 100


def test_size_and_recipient_limits_are_enforced(hop):
    with Daemon("--relay", hop.address, "--max-size", "1000", "--max-recipients", "2") as daemon:
        with daemon.connect() as client:
            assert client.send_command("MAIL FROM:<a@b> SIZE=1001").startswith("552")
            assert client.send(b"x" * 999 + b"\r\n").startswith("552")
            assert client.send(b"x" * 5_000_000 + b"\r\n").startswith("552")
            assert client.send(b".\r\n" * 100 + b"x" * 698 + b"\r\n").startswith("250")
            assert client.begin_transaction(recipients="abc").startswith("452 4.5.3")
        assert len(hop.messages) == 1
        with daemon.connect() as client:
            client.begin_transaction()
            client.socket.sendall(b"x" * 100_000)
            assert client.read_reply().startswith("552")
        with daemon.connect() as client:
            client.socket.sendall(b"x" * 10_000)
            assert [client.read_reply()[:3], client.read_reply()] == ["500", ""]


def test_connection_limit_applies_across_workers(hop, ham):
    with Daemon("--relay", hop.address, "--max-connections", "4", workers=2) as daemon:
        clients = [SmtpClient(daemon.ports["smtp"]) for _ in range(6)]
        assert [client.banner[:3] for client in clients] == ["220"] * 4 + ["421"] * 2
        for client in clients:
            client.__exit__()
        wait_until(lambda: SmtpClient(daemon.ports["smtp"]).banner.startswith("220"))


def test_idle_timeout_excludes_time_waiting_for_reply(hop, ham):
    hop.script["."] = lambda: hop.stopped.wait(1) and None
    with Daemon("--relay", hop.address, "--idle-timeout", "0.5") as daemon, daemon.connect() as client:
        assert client.send(ham).startswith("250")
        client.begin_transaction()
        assert [client.read_reply()[:9], client.read_reply()] == ["421 4.4.2", ""]


def test_client_that_never_reads_is_throttled_and_disconnected(hop, ham):
    with Daemon("--relay", hop.address, "--idle-timeout", "1") as daemon, daemon.connect() as client:
        with pytest.raises(ConnectionError):
            client.socket.sendall(b"VRFY\r\n" * 20_000_000)
        assert daemon.send(ham).startswith("250")
