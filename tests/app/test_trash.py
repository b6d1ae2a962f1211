"""Reversible deletion, on both databases."""

import time

import pytest

from mailfilter.app.history import build_query
from mailfilter.app.quarantine import expire_quarantined, search_quarantine, search_user_quarantine
from mailfilter.app.trash import list_deletions, move_to_trash, restore_deletion
from mailfilter.store.db.connection import OutOfSpaceError
from mailfilter.store.quarantine import trash
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.store.quarantine.rows import AlreadyClaimedError, NotQuarantinedError
from mailfilter.store.quarantine.trash import Trash

ANN, BO = "ann@example.org", "Bo@example.net"
RAW = b"Subject: offer\n\nconfidential \xff\0"


@pytest.fixture
def id(settings):
    recipients = [ANN.encode(), BO.encode()]
    return Quarantine(settings).add(RAW, b"a@x.example", recipients, score=9, subject="offer", signals=["program"])


def test_undo_restores_each_users_own_copy(settings, id):
    quarantine = Quarantine(settings)
    original = quarantine.read(id)
    deletion_ids = {user: move_to_trash(settings, [id], user=user)[0] for user in (ANN, BO)}
    assert quarantine.get_summary() == (0, 0, False)
    for other_user in (BO, None):
        assert restore_deletion(settings, deletion_ids[ANN], other_user) == []
    for user, deletion_id in deletion_ids.items():
        assert [deletion.messages[0].recipients for deletion in list_deletions(settings, user)] == [[user.encode()]]
        assert [result.error for result in restore_deletion(settings, deletion_id, user)] == [None]
        assert restore_deletion(settings, deletion_id, user) == []
        assert search_user_quarantine(settings, user, build_query(subject="offer")).items
    assert (quarantine.read(id), quarantine.get_summary()) == (original, (1, len(RAW), False))
    assert Trash(settings).read_raw_message(id) is None


@pytest.mark.parametrize("term", ["bo@", "example.net", "Bo <bo@example.net>"])
def test_recipient_search_selects_listed_and_deleted_copies(settings, id, term):
    assert search_quarantine(settings, build_query(recipients=[term])).items[0].recipients == [BO.encode()]
    [first], [second] = (move_to_trash(settings, [id], recipient_terms=[term])[1] for _ in range(2))
    assert (first.completed_recipients, type(second.error)) == ([BO.encode()], NotQuarantinedError)
    assert Quarantine(settings).read(id)[0].recipients == [ANN.encode()]


@pytest.mark.parametrize(
    ("term", "expected_recipients"),
    [
        ("John Smith", [b"john.smith@x.example"]),
        ("smith@, doe", []),
        ("smith, doe", [b"john.smith@x.example", b"john.doe@x.example"]),
    ],
)
def test_recipient_search_with_several_words_selects_only_listed_copies(settings, term, expected_recipients):
    id = Quarantine(settings).add(RAW, b"", [b"john.smith@x.example", b"john.doe@x.example"], score=9, subject="")
    messages = search_quarantine(settings, build_query(recipients=[term])).items
    assert [recipient for message in messages for recipient in message.recipients] == expected_recipients
    [first], [second] = (move_to_trash(settings, [id], recipient_terms=[term])[1] for _ in range(2))
    assert (list(first.completed_recipients), type(second.error)) == (expected_recipients, NotQuarantinedError)


def test_deletion_is_erased_after_one_day(settings, id, home, monkeypatch):
    deletion_id, _ = move_to_trash(settings, [id])
    now = time.time()
    for age, is_kept in ((trash.RETENTION_SECONDS - 600, True), (trash.RETENTION_SECONDS + 1, False)):
        monkeypatch.setattr(time, "time", lambda age=age: now + age)
        assert bool(list_deletions(settings, None)) == is_kept
        expire_quarantined(settings, 0)
        assert (Trash(settings).read_raw_message(id) == RAW) == is_kept
    assert restore_deletion(settings, deletion_id, None) == restore_deletion(settings, "\0", None) == []
    assert not any(b"confidential" in path.read_bytes() for path in home.glob("*.sqlite*"))


def test_connection_count_does_not_grow_with_deleted_messages(settings, monkeypatch):
    open_database, connections = trash.open_database, []

    def record_connection(*arguments, **options):
        connections.append(open_database(*arguments, **options))
        return connections[-1]

    def count_connections(message_count):
        quarantine = Quarantine(settings)
        ids = [quarantine.add(RAW, b"", [ANN.encode()], score=9, subject="offer") for _ in range(message_count)]
        connections.clear()
        deletion_id, _ = move_to_trash(settings, ids)
        restored_ids = [result.id for result in restore_deletion(settings, deletion_id, None) if not result.error]
        assert sorted(restored_ids) == sorted(ids)
        return len(connections)

    monkeypatch.setattr(trash, "open_database", record_connection)
    assert count_connections(1) == count_connections(5)


def test_message_stays_if_trash_is_unwritable_or_release_is_running(settings, id, monkeypatch):
    def fail_to_add(*_):
        raise OutOfSpaceError("the disk is full")

    monkeypatch.setattr(Trash, "add", fail_to_add)
    assert isinstance(move_to_trash(settings, [id])[1][0].error, OutOfSpaceError)
    assert len(Quarantine(settings).claim(id, 60)[0].recipients) == 2
    assert isinstance(move_to_trash(settings, [id])[1][0].error, AlreadyClaimedError)
