"""The lookup file stays consistent with the database, on every host."""

import random
import shutil

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.feedback.records import FeedbackRecord
from mailfilter.store.feedback import database as module
from mailfilter.store.feedback import lookup_file
from mailfilter.store.feedback.database import begin_feedback_update, open_or_create_feedback_store


def read_values(home, keys):
    lookup = lookup_file.load(home / lookup_file.FILE_NAME)
    return {key: value for key in keys if (value := lookup.get(*key))}


def test_changes_reach_host_that_syncs_intermittently(database_setting, home, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_MAX_APPENDED_COUNT", 20)
    monkeypatch.setattr(module, "_RETAINED_CHANGE_COUNT", 4)
    rng, expected, other = random.Random(0), {}, tmp_path / "other"
    keys = [(topic << 56 | bucket, item << 3) for topic in (1, 3) for bucket in range(3) for item in range(5)]
    for _ in range(30):
        with begin_feedback_update(load_settings()) as feedback_store:
            for key in rng.sample(keys, 4):
                expected[key] = rng.randrange(5)
                if expected[key]:
                    feedback_store.put_records([FeedbackRecord(*key, expected[key])])
                else:
                    feedback_store.remove_records([key])
        with open_or_create_feedback_store(load_settings(), 5) as feedback_store:
            if rng.random() < 0.3:
                module.FeedbackStore(feedback_store.database, other).publish_lookup_file(compact=True)
                assert read_values(other, keys) == read_values(home, keys)
        assert read_values(home, keys) == {key: value for key, value in expected.items() if value}


@pytest.mark.parametrize("length", [0, 30, 50, -1])
def test_truncated_file_is_repaired(home, length):
    keys = [(1 << 56, item << 3) for item in range(3)]
    for key in keys:
        with begin_feedback_update(load_settings()) as feedback_store:
            feedback_store.put_records([FeedbackRecord(*key, 1)])
    path = home / lookup_file.FILE_NAME
    data = path.read_bytes()[:length]
    path.unlink()
    path.write_bytes(data)
    assert len(read_values(home, keys)) < 3
    with open_or_create_feedback_store(load_settings(), 5) as feedback_store:
        assert feedback_store.publish_lookup_file()
    assert len(read_values(home, keys)) == 3


def test_restored_database_replaces_newer_records(home, tmp_path):
    keys = [(1 << 56, item << 3) for item in range(3)]
    for number, key in enumerate(keys):
        if number:
            paths = home / "people.sqlite", tmp_path / "copy"
            shutil.copy(*(paths if number == 1 else paths[::-1]))
        with begin_feedback_update(load_settings()) as feedback_store:
            feedback_store.put_records([FeedbackRecord(*key, 1)])
    assert list(read_values(home, keys)) == [keys[0], keys[2]]


def test_large_file_keeps_all_records(home):
    rng = random.Random(0)
    keys = [(1 << 56 | rng.getrandbits(56), rng.getrandbits(60) << 3) for _ in range(140_000)]
    lookup_file.write(
        (home.mkdir() or home) / lookup_file.FILE_NAME,
        sorted((bucket, item_hash | 2) for bucket, item_hash in keys),
        (1, 1),
    )
    assert len(read_values(home, keys[::7])) == 20_000
