"""Quarantine operations used by the web pages and the digest, as the admin and as a user."""

import time

import pytest

from mailfilter.app import release
from mailfilter.app.history import build_query, search_history
from mailfilter.app.quarantine import (
    delete_quarantined,
    list_unnotified_messages,
    read_quarantined,
    search_quarantine,
    search_user_quarantine,
)
from mailfilter.app.release import AdminOnlyError, release_messages
from mailfilter.delivery.records import add_to_quarantine
from mailfilter.engine import Filter
from mailfilter.message.envelope import Envelope
from mailfilter.store.db.database import open_database
from mailfilter.store.ledger.queries import open_or_create_ledger
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.quarantine.rows import NotQuarantinedError
from mailfilter.store.quarantine.schema import SCHEMA_V1
from tests.support.next_hop import NextHop

ANN, BO = "ann@example.org", "Bo@example.org"
RECIPIENTS = ANN.encode(), BO.encode()
MESSAGE = b"From: Sales <sales@supplier.example>\r\nSubject: =?gbk?B?t6LGsQ==?=\r\n\r\ntext\r\n"
EXECUTABLE_MESSAGE = b'From: x@a.example\r\nContent-Type: application/octet-stream; name="order.pdf.scr"\r\n\r\nMZ\r\n'


@pytest.fixture
def next_hop(settings, monkeypatch):
    monkeypatch.setattr(release, "_REPLICATION_DELAY_SECONDS", 0)
    with NextHop() as next_hop:
        monkeypatch.setenv("MAILFILTER_RELAY", next_hop.address)
        monkeypatch.setenv("MAILFILTER_BLOCK_SENDERS", "@supplier.example")
        yield next_hop


def quarantine_message(settings, raw=MESSAGE, recipients=RECIPIENTS, score=9.0):
    envelope = Envelope(b"bounce@mailer.example", recipients)
    decision = Filter(settings=settings).decide(raw, envelope)
    return add_to_quarantine(
        Quarantine(settings), raw, envelope, decision._replace(tag=decision.tag._replace(score=score))
    )


def is_released_for(address):
    return Filter().decide(MESSAGE, Envelope(b"bounce@mailer.example", (address.encode(),))).reason == "released"


def test_search_matches_from_field_and_remaining_recipients(settings):
    id, other = quarantine_message(settings), quarantine_message(settings, EXECUTABLE_MESSAGE)
    [entry] = search_quarantine(settings, build_query(senders=["@supplier.example"], subject="发票")).items
    assert (entry.id, entry.from_name, entry.reason) == (id, "Sales", "untrained")
    assert "double_extension" in read_quarantined(settings, other).quarantined.signals
    delete_quarantined(settings, [id], [BO.encode()])
    assert [entry.id for entry in search_quarantine(settings, build_query(recipients=[BO])).items] == [other]


def test_v1_migration_populates_from_address_and_recipient_copies(settings):
    entries, mail, _ = SCHEMA_V1.tables
    raws = {
        "a": b'To: x@y.example\r\nFROM: "boss@ours.example"\r\n <sales@supplier.example> (a@b.example)\r\n\r\n',
        "b": b"Subject: none\n\nFrom: sales@supplier.example\n",
    }
    with open_database(settings, SCHEMA_V1, create=True, timeout=5) as database:
        database.execute_many(
            entries.insert_sql, [(id, 1.0, b"", b"\0".join(RECIPIENTS), "发票", 9.0, 9, 0.0) for id in raws]
        )
        database.execute_many(mail.insert_sql, raws.items())
    assert [
        (entry.id, entry.from_address)
        for entry in search_user_quarantine(settings, BO, build_query(subject="发票")).items
    ] == [
        ("a", "sales@supplier.example"),
        ("b", ""),
    ]
    assert [entry.id for entry in search_quarantine(settings, build_query(senders=["@supplier.example"])).items] == [
        "a"
    ]


def test_user_can_access_only_own_copies(settings):
    high, low, middle = (quarantine_message(settings, score=score) for score in (20.0, 6.0, 9.0))
    other_users_id = quarantine_message(settings, recipients=RECIPIENTS[:1])
    first = search_user_quarantine(settings, BO.upper(), build_query(recipients=["nobody@example.org"]), limit=2)
    listed = first.items + search_user_quarantine(settings, BO, build_query(), first.next_cursor).items
    assert [(entry.id, entry.recipients) for entry in listed] == [(id, [RECIPIENTS[1]]) for id in (low, middle, high)]
    assert read_quarantined(settings, low, user=BO).quarantined.recipients == [RECIPIENTS[1]]
    for user in (BO, "", "@example.org"):
        with pytest.raises(NotQuarantinedError, match="no message"):
            read_quarantined(settings, other_users_id, user=user)
    deleted, refused = delete_quarantined(settings, [low, other_users_id], RECIPIENTS, user=BO)
    assert (deleted.completed_recipients, refused.completed_recipients, type(refused.error)) == (
        [RECIPIENTS[1]],
        (),
        NotQuarantinedError,
    )
    assert [len(search_user_quarantine(settings, user, build_query()).items) for user in (ANN, BO)] == [4, 2]


def test_user_search_does_not_match_envelope_sender(settings):
    sender = b"bounce-ann=example.org@service.example"
    Quarantine(settings).add(
        b"\n", sender, RECIPIENTS, score=9.0, from_address="a@shop.example", from_name="Lumen", subject=""
    )
    queries = [
        build_query(senders=[sender_term])
        for sender_term in ("ann", sender.decode(), "@shop.example", "a@shop.example", "lumen")
    ]
    assert [len(search_user_quarantine(settings, BO, query).items) for query in queries] == [0, 0, 1, 1, 1]
    assert [len(search_quarantine(settings, query).items) for query in queries] == [1] * 5


def test_digest_lists_each_copy_once(settings):
    id, (ann, bo) = quarantine_message(settings), (address.lower() for address in RECIPIENTS)
    with Quarantine(settings).begin_batch() as quarantine:
        assert quarantine.list_unnotified_recipients() == [ann, bo]
        assert [quarantine.set_notified(bo, [id]) for _ in range(2)] == [[id], []]
        assert (quarantine.list_unnotified_recipients(), list_unnotified_messages(quarantine, bo)) == ([ann], [])
        quarantine.set_notified(bo, [id], False)
        assert [entry.id for entry in list_unnotified_messages(quarantine, bo)] == [id]


def test_dangerous_attachment_requires_admin_release(settings, next_hop):
    dangerous, harmless = quarantine_message(settings, EXECUTABLE_MESSAGE), quarantine_message(settings)
    refused, released = release_messages(Filter(), [dangerous, harmless], user=BO)
    assert (type(refused.error), released.error, released.completed_recipients) == (
        AdminOnlyError,
        None,
        [RECIPIENTS[1]],
    )
    assert release_messages(Filter(), [dangerous])[0].completed_recipients == list(RECIPIENTS)
    assert [message.recipients for message in next_hop.messages] == [[BO], [ANN, BO]]
    recorded = search_history(settings, build_query()).items
    assert [(entry.action, entry.quarantine_id) for entry in recorded] == [
        ("release", dangerous),
        ("release", harmless),
    ]


def test_release_override_remains_only_for_accepted_recipients(settings, next_hop):
    next_hop.script[f"RCPT TO:<{BO}"] = "550 5.1.1 Unknown"
    [result] = release_messages(Filter(), [quarantine_message(settings)], learn=False)
    assert result.completed_recipients == [RECIPIENTS[0]]
    assert [is_released_for(address) for address in (ANN, BO, "cy@example.org")] == [True, False, False]


def test_interrupted_release_leaves_no_override_or_claim(settings, next_hop, monkeypatch):
    def interrupt_delivery(*_):
        assert is_released_for(ANN)
        raise KeyboardInterrupt

    monkeypatch.setattr(release, "deliver_message", interrupt_delivery)
    ids = [quarantine_message(settings), quarantine_message(settings, EXECUTABLE_MESSAGE)]
    with pytest.raises(KeyboardInterrupt):
        release_messages(Filter(), ids)
    assert not is_released_for(ANN)
    assert [result.error for result in delete_quarantined(settings, ids)] == [None, None]


def test_release_does_not_wait_for_training_lock(settings, next_hop):
    with open_or_create_ledger(settings, 5) as ledger, ledger.database.begin_write():
        [result] = release_messages(Filter(), [quarantine_message(settings)], user=ANN)
    assert (result.completed_recipients, result.error, result.warning) == ([RECIPIENTS[0]], None, "")
    Filter().sync()
    assert Filter().model_state().ham == 1


def test_batch_timeout_defers_remaining_ids_to_next_batch(settings, next_hop, monkeypatch):
    ids = [quarantine_message(settings, MESSAGE + b"%d\r\n" % number) for number in range(3)]
    deliver, clock = release.deliver_message, time.monotonic

    def deliver_slowly(*arguments):
        replies = deliver(*arguments)
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 40 * len(next_hop.messages))
        return replies

    monkeypatch.setattr(release, "deliver_message", deliver_slowly)
    assert [(result.id, result.error) for result in release_messages(Filter(), ids, learn=False)] == [
        (id, None) for id in ids
    ]
    assert len(next_hop.messages) == 3
