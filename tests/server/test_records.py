"""What the daemon records: the history, correspondents and training examples."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

from mailfilter.app.history import iter_history
from mailfilter.app.trash import move_to_trash
from mailfilter.client.spamc import send_tell_request
from mailfilter.config.loading import load_settings
from mailfilter.message.envelope import Envelope
from mailfilter.store.history import History
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.quarantine.trash import RETENTION_SECONDS, Trash
from mailfilter.store.search import Query
from tests.server.test_actions import read_quarantined_messages
from tests.support.commands import wait_until
from tests.support.daemon import Daemon, send_spamd_request
from tests.support.mail import make_sample
from tests.support.next_hop import NextHop


def read_history():
    return sorted(iter_history(load_settings(), Query()))


def test_history_records_outcomes_flushes_on_shutdown_and_expires(ham, spam, home):
    with NextHop({". full@x": "452 4.2.2 Full"}, lmtp=True) as hop:
        with Daemon("--relay", hop.address, "--spam-action", "quarantine", protocols="smtp lmtp") as daemon:
            daemon.send(spam)
            [(entry, _)] = read_quarantined_messages()
            assert (entry.from_address, entry.reason) == ("a@example.org", "gtube")
            [spam_entry] = wait_until(read_history)
            assert (spam_entry.action, spam_entry.quarantine_id, spam_entry.subject) == ("quarantine", entry.id, "note")

            lock = sqlite3.connect(home / "history.sqlite")
            lock.execute("BEGIN EXCLUSIVE")
            with daemon.connect("lmtp") as client:
                assert client.send(ham, recipients=["a@x", "full@x", "b@x"]).startswith("250")
            send_spamd_request(home / "daemon.sock", "CHECK", ham, "User: c@x\r\n")
            lock.close()
            assert daemon.stop() == 0
        assert [(row.recipients, row.action, row.reply[:3]) for row in read_history()[1:]] == [
            ([b"a@x", b"b@x"], "tag", "250"),
            ([b"full@x"], "deferred", "452"),
            ([b"c@x"], "tag", ""),
        ]
        History(load_settings()).add([spam_entry._replace(time=time.time() - 31 * 86400)])
        assert len(read_history()) == 5
        with Daemon("--relay", hop.address):
            wait_until(lambda: len(read_history()) == 4)


def test_daemon_purges_only_expired_trash(hop, spam, monkeypatch):
    settings, expired_time = load_settings(), time.time() - RETENTION_SECONDS - 1
    recent_id, expired_id = (Quarantine(settings).add(spam, b"a@x", [b"b@x"], score=9, subject="") for _ in range(2))
    move_to_trash(settings, [recent_id])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: expired_time)
        move_to_trash(settings, [expired_id])
    trash = Trash(settings)
    assert trash.read_raw_message(expired_id) == spam
    with Daemon("--relay", hop.address):
        wait_until(lambda: trash.read_raw_message(expired_id) is None)
    assert trash.read_raw_message(recent_id) == spam


def test_zero_history_days_disables_history(hop, ham, home):
    with Daemon("--relay", hop.address, "--history-days", "0") as daemon:
        assert daemon.send(ham).startswith("250")
        assert daemon.stop() == 0
    assert not list(home.glob("history*"))


def test_accepted_authenticated_mail_records_correspondents(trained_filter, hop):
    def send_outgoing(recipient, protocol="ESMTPSA"):
        received_field = f"Received: from pc (pc [192.0.2.1]) by mx.example.net with {protocol} id 1\n"
        raw = f"{received_field}Message-ID: <q@example.net>\nFrom: ann@example.net\nTo: {recipient}\n\nA question\n"
        return daemon.send(raw.encode(), "ann@example.net", [recipient])[:3]

    def is_accepted_as_reply(from_address):
        body = make_sample(1000, spam=True).partition(b"\n\n")[2]
        raw = f"From: {from_address}\nIn-Reply-To: <q@example.net>\n\n".encode() + body
        return trained_filter.decide(raw, Envelope(from_address.encode(), (b"ann@example.net",))).reason == "reply"

    with Daemon("--relay", hop.address, "--local-domains", "example.net") as daemon:
        assert [send_outgoing("client@a.example"), send_outgoing("stranger@b.example", "ESMTP")] == ["250", "250"]
        assert "score=" in daemon.wait_for_log_line("outgoing=yes")
        hop.script["."] = "554 5.7.1 No"
        assert send_outgoing("refused@c.example") == "554"
        assert daemon.stop() == 0
    addresses = ("client@a.example", "stranger@b.example", "refused@c.example")
    assert [is_accepted_as_reply(address) for address in addresses] == [True, False, False]


def test_concurrent_training_requests_are_all_acknowledged_and_fitted(trained_filter, home):
    def train_sample(number):
        return send_tell_request(
            home / "daemon.sock", make_sample(number, spam=True), spam=True, user="Ann@example.net"
        )

    with Daemon(protocols="spamd") as daemon, ThreadPoolExecutor(6) as clients:
        assert list(clients.map(train_sample, range(2000, 2012))) == ["new"] * 12
        assert train_sample(2000) == "known"
        assert "teacher=ann@example.net" in daemon.wait_for_log_line("taught=spam")
        wait_until(lambda: trained_filter.model_state().spam == 72)

        def is_removed(user):
            fields = f"Remove: local\r\nUser: {user}\r\n"
            return (
                "DidRemove" in send_spamd_request(home / "daemon.sock", "TELL", make_sample(2000, spam=True), fields)[0]
            )

        assert [is_removed("bob@example.net"), is_removed("ann@example.net")] == [False, True]
