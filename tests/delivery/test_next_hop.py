"""Next-hop failures, the connection pool, and `deliver_message`."""

import socket
import threading

import pytest

from mailfilter.config.values import Address
from mailfilter.delivery.next_hop import deliver_message
from tests.support.commands import find_free_port, wait_until
from tests.support.daemon import Daemon, connect
from tests.support.next_hop import DISCONNECT, STALL, NextHop


@pytest.mark.parametrize("fault", [DISCONNECT, STALL, "nonsense", "399 What?", "421 4.3.2 Going down"])
def test_relay_failure_at_any_step_defers_without_duplicates(fault, ham):
    with NextHop() as hop, Daemon("--relay", hop.address, "--relay-timeout", "0.3") as daemon:
        for step in ("connect", "EHLO", "MAIL", "RCPT", "DATA", "."):
            hop.script = {step: fault}
            assert daemon.send(ham)[:3] in ("451", "421"), step
        assert len(hop.messages) == 1
        hop.script = {}
        daemon.wait_for_log_line("next hop" if fault[0] != "4" else fault)
        wait_until(lambda: daemon.send(ham).startswith("250"))


@pytest.mark.parametrize(
    "script", [{"connect": "554 5.3.2 No service"}, {"DATA": "250 Ok"}, {"EHLO": "550 No", "HELO": "550 No"}]
)
def test_unexpected_relay_reply_defers_message(script, ham):
    with NextHop(script) as hop, Daemon("--relay", hop.address) as daemon:
        assert daemon.send(ham).startswith("451")


def test_unreachable_relay_defers_until_it_recovers(proxy, hop, ham):
    hop.stop()
    with proxy.connect() as client:
        assert "8BITMIME" in client.ehlo_reply
        codes = [client.send_command(command)[:3] for command in ("MAIL FROM:<a@b>", "RCPT TO:<c@d>", "DATA")]
        assert codes == ["451"] * 3
        assert f"next hop {hop.address}: cannot connect" in proxy.log
        hop.start()
        assert client.send(ham).startswith("250")


def test_extension_advertised_during_relay_outage_causes_no_bounce(proxy, hop):
    hop.stop()
    with proxy.connect() as client:
        hop.extensions, hop.script = (), {"MAIL": "555 5.5.4 Unknown parameter"}
        hop.start()
        assert client.send_command("MAIL FROM:<a@b> SMTPUTF8").startswith("421")


def test_commands_after_relay_disconnect_are_deferred(proxy, hop):
    hop.script = {"RCPT TO:<2": DISCONNECT}
    with proxy.connect() as client:
        commands = ("MAIL FROM:<a@b>", "RCPT TO:<1@d>", "RCPT TO:<2@d>", "RCPT TO:<3@d>", "DATA")
        assert [client.send_command(command)[:3] for command in commands] == ["250", "250", "451", "451", "451"]


def test_connections_are_reused_and_closed_when_idle(proxy, hop, ham):
    for _ in range(3):
        proxy.send(ham)
    assert (len(hop.sessions), len(hop.messages)) == (1, 3)
    wait_until(lambda: hop.sessions[0][-1] == b"QUIT")


@pytest.mark.parametrize("stale_response", [DISCONNECT, STALL, "421 4.4.2 Timeout", "554 5.7.0 Too many messages"])
def test_stale_pooled_connection_is_retried(hop, ham, stale_response):
    with Daemon("--relay", hop.address, "--relay-timeout", "2") as daemon:
        daemon.send(ham)
        responses = iter([stale_response])
        hop.script["MAIL"] = lambda: next(responses, None)
        assert daemon.send(ham).startswith("250")
    assert len(hop.messages) == 2


def test_transaction_state_does_not_leak_into_next_transaction(proxy, hop, ham):
    with proxy.connect() as client:
        client.send_command("XFORWARD ADDR=192.0.2.1")
        client.send(ham)
        for command in ("XFORWARD ADDR=192.0.2.2", "MAIL FROM:<left@x>", "RCPT TO:<left@x>", "RSET"):
            client.send_command(command)
        client.send_command("XFORWARD ADDR=192.0.2.3")
        client.send(ham)
        client.send(ham, "last@x")
    expected_commands = [b"MAIL FROM:<last@x>", b"RCPT TO:<b@example.net>"]
    assert hop.messages[2].commands == hop.sessions[-1][1:3] == expected_commands


def test_relay_loop_through_forwarded_port_is_detected(ham):
    with socket.create_server(("127.0.0.1", 0)) as forwarder:

        def forward():
            for _ in range(2):
                with forwarder.accept()[0] as outer, connect(daemon.ports["smtp"]) as inner:
                    outer.sendall(inner.recv(1000))

        with Daemon("--relay", f"127.0.0.1:{forwarder.getsockname()[1]}") as daemon:
            threading.Thread(target=forward, daemon=True).start()
            assert daemon.send(ham).startswith("451")
            daemon.wait_for_log_line("loops back to this daemon")


@pytest.mark.parametrize("lmtp", [False, True])
def test_deliver_message_returns_reply_per_recipient(lmtp):
    with NextHop({"RCPT TO:<no": "550 5.1.1 Nobody"}, lmtp=lmtp) as hop:
        address = Address("127.0.0.1", hop.port, scheme="lmtp" if lmtp else "smtp")
        replies = deliver_message(address, b"", [b"a@x", b"no@x", "好@x".encode()], "Subject: 好\n\n.\nend".encode())
    assert [reply.code for reply in replies] == [250, 550, 250]
    assert hop.messages[0].commands[0] == b"MAIL FROM:<> BODY=8BITMIME SMTPUTF8"
    assert hop.messages[0].raw == "Subject: 好\r\n\r\n.\r\nend\r\n".encode()


def test_deliver_message_falls_back_to_helo(ham):
    with NextHop({"EHLO": "502 What?"}) as hop:
        assert deliver_message(Address("127.0.0.1", hop.port), b"a@x", [b"b@x"], ham)[0].ok


def test_deliver_message_reports_cause_of_failure(tmp_path, ham):
    [reply] = deliver_message(address := Address("127.0.0.1", find_free_port()), b"a@x", [b"b@x"], ham)
    assert str(reply).startswith(f"451 4.4.1 {address}: cannot connect")
    (tmp_path / "file").touch()
    [reply] = deliver_message(Address(path=f"{tmp_path}/file", scheme="maildir"), b"a@x", [b"b@x"], ham)
    assert str(reply) == f"451 4.4.1 maildir:{tmp_path}/file: Not a directory"
    assert deliver_message(address, b"a@x", [b"b@x>\r\nRCPT TO:<c@x"], ham)[0].code == 501
