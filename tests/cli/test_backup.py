"""`mailfilter backup` and `restore`, with a trained filter and a quarantine."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.engine import Filter
from mailfilter.store.quarantine.queries import Quarantine
from tests.store.hosts import Host
from tests.support.commands import require_root, wait_until
from tests.support.daemon import GTUBE, Daemon, split_filter_fields
from tests.support.mail import make_message, make_sample, train_on_samples
from tests.support.next_hop import NextHop

QUARANTINED_RAW = make_message(GTUBE, "发票") + bytes(range(256))


def add_to_quarantine():
    return Quarantine(load_settings()).add(
        QUARANTINED_RAW, b"", [b"ann@example.org", b"bo@example.org"], score=9.25, subject="发票"
    )


def test_round_trip_through_both_databases_preserves_scores(home, tmp_path, postgres):
    train_on_samples(tmp_path)
    Filter().learn(make_sample(900, spam=True), spam=False)
    Filter().forget(make_sample(1, spam=False))
    id = add_to_quarantine()
    source = Host(home)
    expected = source.score_held_out_samples(tmp_path), source.get_class_counts(), source.list_quarantined()
    for index, database in enumerate(["", postgres.create_database(), postgres.create_database(), ""]):
        source.run("backup", tmp_path / "saved")
        source = Host(tmp_path / f"home{index}", database)
        source.run("restore", tmp_path / "saved")
        assert (
            source.score_held_out_samples(tmp_path),
            source.get_class_counts(),
            source.list_quarantined(),
        ) == expected
    assert source.run("quarantine", "show", "--raw", id).stdout == QUARANTINED_RAW
    source.run("train", "--ham", tmp_path / "taught-ham")
    assert source.get_class_counts() == (61, 60)


def test_backup_is_consistent_during_quarantining_and_training(home, tmp_path, database_setting):
    train_on_samples(tmp_path)
    stop_event = threading.Event()

    def send_and_learn(daemon):
        for index in range(1000, 2000):
            assert daemon.send(make_message(GTUBE, f"number {index}")).startswith("250")
            Filter().learn(make_sample(index, spam=True), spam=True)
            if stop_event.is_set():
                break

    with (
        NextHop() as hop,
        Daemon("--relay", hop.address, "--spam-action", "quarantine") as daemon,
        ThreadPoolExecutor() as pool,
    ):
        future = pool.submit(send_and_learn, daemon)
        try:
            wait_until(lambda: Filter().model_state().spam > 61)
            backup_bytes = Host(home, database_setting).run("backup", "-").stdout
        finally:
            stop_event.set()
        future.result()
    restored = Host(tmp_path / "copy")
    restored.run("restore", "-", stdin=backup_bytes)
    [status] = restored.run_json("status")
    assert status["quarantine"]["count"] == len(restored.list_quarantined()) >= 2
    restored.run("rebuild")
    assert restored.get_class_counts() == (60, status["spam"])


def test_forced_restore_reverts_running_daemon(home, tmp_path, database_setting):
    host, held_out = Host(home, database_setting), make_sample(900, spam=True)
    train_on_samples(tmp_path)
    scores = host.score_held_out_samples(tmp_path)
    host.run("backup", tmp_path / "saved")
    Filter().learn(held_out, spam=False)
    add_to_quarantine()
    assert b"--force" in host.run("restore", tmp_path / "saved", status=1).stderr
    assert (host.get_class_counts(), len(host.list_quarantined())) == ((61, 60), 1)
    with NextHop() as hop, Daemon("--relay", hop.address) as daemon:
        daemon.send(held_out)
        host.run("restore", "--force", tmp_path / "saved")
        daemon.send(held_out)
    assert [split_filter_fields(message.raw)[0].get("X-Spam-Flag") for message in hop.messages] == [None, "YES"]
    assert (host.score_held_out_samples(tmp_path), host.list_quarantined()) == (scores, [])


def test_restore_of_untrained_backup_removes_model(home, tmp_path):
    host = Host(home)
    add_to_quarantine()
    host.run("backup", tmp_path / "saved")
    train_on_samples(tmp_path)
    host.run("restore", "--force", tmp_path / "saved")
    assert (host.get_class_counts(), len(host.list_quarantined())) == ((0, 0), 1)


def test_restore_keeps_copy_of_damaged_ledger(home, tmp_path):
    host = Host(home)
    train_on_samples(tmp_path)
    host.run("backup", tmp_path / "saved")
    backup_bytes = (tmp_path / "saved").read_bytes()
    (home / "ledger.sqlite").write_bytes(b"rubbish" * 999)
    host.run("backup", tmp_path / "saved", status=1)
    assert (tmp_path / "saved").read_bytes() == backup_bytes
    host.run("restore", "--force", tmp_path / "saved")
    assert [path.read_bytes() for path in home.glob("ledger.sqlite.damaged-*")] == [b"rubbish" * 999]
    assert host.run_json("status")[0]["healthy"]


def test_truncated_backup_restores_nothing(home, tmp_path):
    add_to_quarantine()
    (tmp_path / "saved").write_bytes(Host(home).run("backup", "-").stdout[:-1])
    assert b"truncated" in Host(tmp_path / "new").run("restore", "--force", tmp_path / "saved", status=1).stderr
    assert not (tmp_path / "new").exists()


def test_backup_file_is_private_and_not_overwritten_from_missing_home(home, tmp_path):
    add_to_quarantine()
    backup_path = tmp_path / "saved"
    backup_path.touch(0o644)
    Host(home).run("backup", backup_path)
    assert backup_path.stat().st_mode & 0o777 == 0o600
    before = backup_path.read_bytes()
    Host(tmp_path / "mistyped").run("backup", backup_path, status=1)
    assert backup_path.read_bytes() == before
    assert sorted(os.listdir(tmp_path)) == ["home", "saved"]


@pytest.mark.parametrize("name", ["quarantine.sqlite", ".", "missing/saved", "link"])
def test_backup_rejects_state_files_and_invalid_paths(home, name):
    add_to_quarantine()
    (home / "link").symlink_to("quarantine.sqlite")
    assert str(home).encode() in Host(home).run("backup", home / name, status=1).stderr
    assert len(Host(home).list_quarantined()) == 1


def test_backup_by_root_changes_owner_only_to_home_owner(home, tmp_path):
    require_root()
    add_to_quarantine()
    os.chown(home, 65534, 65534)
    (tmp_path / "stranger").mkdir()
    os.chown(tmp_path / "stranger", 65533, 65533)
    for directory, owner in ((home, 65534), (tmp_path / "stranger", 0)):
        Host(home).run("backup", directory / "saved")
        assert (directory / "saved").stat().st_uid == owner
