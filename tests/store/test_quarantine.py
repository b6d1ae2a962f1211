"""The quarantine's store, on both databases."""

import resource
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.errors import TemporaryError
from mailfilter.store import paging
from mailfilter.store.quarantine import queries
from mailfilter.store.quarantine.queries import Quarantine, QuarantineFullError
from mailfilter.store.quarantine.rows import AlreadyClaimedError, NotQuarantinedError
from mailfilter.store.search import Query

ANN, BO = b"ann@example.org", b"Bo@example.org"


@pytest.fixture
def quarantine(settings):
    return Quarantine(settings)


def add_message(quarantine, raw=b"0123456789"):
    return quarantine.add(raw, b"sender@example.com", [ANN, BO], score=7.5, subject="offer")


def test_unused_quarantine_is_empty_and_creates_no_files(quarantine, home):
    assert quarantine.get_summary() == (0, 0, False)
    assert list(quarantine.iter_messages()) == []
    assert quarantine.expire(time.time()) == (0, 0)
    for id in ("abc", "../x", "\udcff", "a\0", ""):
        with pytest.raises(NotQuarantinedError):
            quarantine.read(id)
    assert not home.exists()


def test_message_and_envelope_round_trip(quarantine):
    raw, recipients = bytes(range(256)) * 9, [b'"a, b"@example.org', "李@例子.example".encode(), b"\xff@example.org"]
    id = quarantine.add(raw, b"", recipients, score=1 / 3, subject="发\0票\udcff" + "x" * 2_000_000)
    message, stored_raw = quarantine.read(id)
    assert (stored_raw, message.sender, message.recipients, message.score, message.size) == (
        raw,
        b"",
        recipients,
        1 / 3,
        len(raw),
    )
    assert message.subject.startswith("发票?xxx")
    assert len(message.subject) <= 500


def test_size_limit_is_enforced_and_reported_until_space_is_freed(settings):
    quarantine = Quarantine(replace(settings, quarantine_limit=25))
    first_id, _ = add_message(quarantine), add_message(quarantine)
    assert quarantine.get_summary() == (2, 20, False)
    with pytest.raises(QuarantineFullError):
        add_message(quarantine)
    assert quarantine.get_summary() == (2, 20, True)
    assert Quarantine(settings).get_summary().is_full  # `status` may not know the limit that the daemon was given
    quarantine.delete(first_id)
    assert quarantine.get_summary() == (1, 10, False)
    add_message(quarantine)


def test_concurrent_adds_store_all_messages(quarantine):
    with ThreadPoolExecutor(12) as pool:
        ids = list(pool.map(lambda _: add_message(quarantine), range(60)))
    assert sorted(message.id for message in quarantine.iter_messages()) == sorted(ids)
    assert quarantine.get_summary() == (60, 600, False)


def test_deleting_last_recipient_deletes_message(quarantine):
    id = add_message(quarantine)
    with pytest.raises(NotQuarantinedError, match="not quarantined for cy@"):
        quarantine.delete(id, [ANN, b"cy@example.org"])
    assert quarantine.delete(id, [b"<bo@EXAMPLE.org>"]) == [BO]
    assert quarantine.read(id)[0].recipients == [ANN]
    assert quarantine.delete(id, [ANN]) == [ANN]
    assert quarantine.get_summary() == (0, 0, False)


def test_claim_blocks_claim_delete_and_expire(quarantine):
    id = add_message(quarantine)
    message, _ = quarantine.claim(id, 60)
    with pytest.raises(AlreadyClaimedError):
        quarantine.claim(id, 60)
    with pytest.raises(AlreadyClaimedError):
        quarantine.delete(id)
    assert quarantine.expire(time.time()) == (0, 0)
    quarantine.finish_claim(message, [ANN])
    assert quarantine.claim(id, 60)[0].recipients == [BO]


def test_finishing_expired_claim_keeps_newer_claim(quarantine):
    id = add_message(quarantine)
    stale_claim, _ = quarantine.claim(id, 0)
    quarantine.claim(id, 60)
    quarantine.finish_claim(stale_claim, [])
    with pytest.raises(AlreadyClaimedError):
        quarantine.claim(id, 60)


def test_listing_and_expiry_span_multiple_batches(quarantine, monkeypatch):
    monkeypatch.setattr(queries, "_EXPIRY_BATCH_SIZE", 2)
    monkeypatch.setattr(paging, "_PAGE_SIZE", 2)
    old_ids = [add_message(quarantine) for _ in range(5)]
    cutoff = time.time()
    new_id = add_message(quarantine)
    assert [message.id for message in quarantine.iter_messages(Query(before=cutoff))] == old_ids
    assert [message.id for message in quarantine.iter_messages(Query(since=cutoff))] == [new_id]
    assert quarantine.expire(cutoff) == (5, 50)
    assert [message.id for message in quarantine.iter_messages()] == [new_id]
    assert quarantine.get_summary() == (1, 10, False)


def test_failed_write_leaves_no_partial_entry():
    quarantine = Quarantine(load_settings())
    existing_id = add_message(quarantine)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(TemporaryError):
            add_message(quarantine, bytes(2 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [message.id for message in quarantine.iter_messages()] == [existing_id]
    assert quarantine.get_summary() == (1, 10, False)
