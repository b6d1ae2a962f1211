"""Two hosts, each with its own home and daemon, that share one PostgreSQL server."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.store.hosts import Host
from tests.support.commands import wait_until
from tests.support.daemon import GTUBE, Daemon, send_spamd_request, split_filter_fields
from tests.support.mail import make_message, make_sample, train_on_samples, write_samples
from tests.support.postgres import PASSWORD

HELD_OUT_SPAM = make_sample(900, spam=True)


@pytest.fixture
def hosts(postgres_url, tmp_path):
    return [Host(tmp_path / name, postgres_url) for name in ("mx1", "mx2")]


@pytest.fixture
def daemons(hosts, hop):
    """One daemon per host. They quarantine only GTUBE, and tag other spam."""
    flags = "--relay", hop.address, "--spam-action", "quarantine", "--action-threshold", "999"
    with ExitStack() as stack:
        running_daemons = [stack.enter_context(Daemon(*flags, protocols="smtp spamd", env=host.env)) for host in hosts]
        yield running_daemons
    assert not any(PASSWORD in daemon.log for daemon in running_daemons)


def is_spam(daemon, raw=HELD_OUT_SPAM):
    return "Spam: True" in send_spamd_request(daemon.ports["spamd"], "CHECK", raw)[0]


def test_training_replicates_to_all_daemons_and_new_host(hosts, daemons, tmp_path, postgres_url):
    assert not any(map(is_spam, daemons))
    train_on_samples(tmp_path, **hosts[0].env)
    wait_until(lambda: all(map(is_spam, daemons)))
    hosts[1].run("train", "--ham", "-", stdin=HELD_OUT_SPAM)
    wait_until(lambda: not any(map(is_spam, daemons)))
    all_hosts = [*hosts, Host(tmp_path / "joining", postgres_url)]
    scores = [host.score_held_out_samples(tmp_path) for host in all_hosts]
    assert scores[0] == scores[1] == scores[2]
    assert len(set(scores[0].values())) > 10
    assert [host.get_class_counts() for host in all_hosts] == [(61, 60)] * 3
    assert not list(tmp_path.glob("*/*.sqlite"))


def test_concurrent_training_on_two_hosts_keeps_all_examples(hosts, tmp_path):
    def train_batch(batch_index):
        numbers = range(batch_index * 20, batch_index * 20 + 30)  # overlaps the next batch by ten samples
        ham, spam = (write_samples(tmp_path / f"{batch_index}{spam}", numbers, spam=spam) for spam in (False, True))
        hosts[batch_index % 2].run("train", "--ham", ham, "--spam", spam)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train_batch, range(4)))
    assert [host.get_class_counts() for host in hosts] == [(90, 90)] * 2
    assert hosts[0].score_held_out_samples(tmp_path) == hosts[1].score_held_out_samples(tmp_path)


def test_concurrent_release_on_two_hosts_delivers_once(hosts, daemons, hop):
    assert daemons[0].send(make_message(GTUBE)).startswith("250")
    [entry] = hosts[1].list_quarantined()
    second_delivery = threading.Barrier(2)

    def wait_for_second_delivery():
        with suppress(threading.BrokenBarrierError):
            second_delivery.wait(2)

    hop.script["DATA"] = wait_for_second_delivery
    arguments = "quarantine", "release", entry["id"], "--relay", hop.address
    with ThreadPoolExecutor() as pool:
        statuses = pool.map(lambda host: host.run(*arguments, status=None).returncode, hosts)
    assert sorted(statuses) == [0, 1]
    assert len(hop.messages) == 1
    assert hosts[0].list_quarantined() == []


def test_released_message_passes_filter_on_other_host(hosts, daemons, hop):
    daemons[0].send(make_message(GTUBE))
    [entry] = hosts[1].list_quarantined()
    hosts[1].run("quarantine", "release", entry["id"], "--relay", f"127.0.0.1:{daemons[0].ports['smtp']}")
    assert (len(hop.messages), hosts[0].list_quarantined()) == (1, [])


@pytest.mark.parametrize("outage", ["simulate_outage", "simulate_hang"])
def test_daemons_relay_during_database_outage_and_recover(hosts, daemons, hop, postgres, tmp_path, outage):
    first, second = hosts
    train_on_samples(tmp_path, **first.env)
    wait_until(lambda: all(map(is_spam, daemons)))
    scores = second.score_held_out_samples(tmp_path)
    with getattr(postgres, outage)(), ThreadPoolExecutor() as pool:
        quarantine_future = pool.submit(daemons[0].send, make_message(GTUBE))
        train_future = pool.submit(first.run, "train", "--ham", "-", stdin=HELD_OUT_SPAM, status=75)
        for daemon in daemons:
            assert daemon.send(HELD_OUT_SPAM).startswith("250")
        assert [split_filter_fields(message.raw)[0]["X-Spam-Flag"] for message in hop.messages] == ["YES", "YES"]
        assert second.score_held_out_samples(tmp_path) == scores
        assert b"X-Spam-Flag: YES" in second.run("filter", stdin=HELD_OUT_SPAM).stdout
        assert quarantine_future.result().startswith("4")
        results = [train_future.result(), second.run("status"), second.run("quarantine", "list", status=75)]
        for result in results:
            assert b"is unavailable" in result.stdout + result.stderr
            assert PASSWORD.encode() not in result.stdout + result.stderr
        daemons[1].wait_for_log_line("is unavailable")
    assert daemons[0].send(make_message(GTUBE)).startswith("250")
    assert len(second.list_quarantined()) == 1
    first.run("train", "--ham", "-", stdin=HELD_OUT_SPAM)
    wait_until(lambda: not any(map(is_spam, daemons)))


def test_filter_command_without_daemon_does_not_block_on_hung_database(hosts, postgres, tmp_path):
    train_on_samples(tmp_path, **hosts[0].env)
    with postgres.simulate_hang():
        result = hosts[0].run("filter", stdin=HELD_OUT_SPAM)
    assert b"X-Spam-Flag: YES" in result.stdout
    assert result.stderr == b""


def test_status_and_config_commands_redact_password(hosts):
    for arguments in ("status", "status --json", "config show", "config check"):
        result = hosts[0].run(*arguments.split())
        assert PASSWORD.encode() not in result.stdout + result.stderr
    assert b"filter:***@127.0.0.1" in hosts[0].run("config", "show").stdout
