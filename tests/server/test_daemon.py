"""Starting, stopping, reloading and monitoring the daemon."""

import os
import signal
import socket
import stat
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mailfilter.config.loading import load_settings
from mailfilter.engine import Filter
from mailfilter.errors import ConfigError
from mailfilter.server.process.validation import get_listen_addresses, validate_daemon_settings
from mailfilter.server.service import is_allowed_peer
from tests.support.commands import find_free_port, is_listening, require_root, run_mailfilter, wait_until
from tests.support.daemon import Daemon, SmtpClient, send_spamd_request, split_filter_fields
from tests.support.mail import make_sample


def fetch_metrics_path(daemon, path):
    connection = HTTPConnection("127.0.0.1", daemon.ports["metrics"], timeout=30)
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read().decode()


def get_metric(daemon, name, **labels):
    families = text_string_to_metric_families(fetch_metrics_path(daemon, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples if sample.name == f"mailfilter_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def send_and_get_verdict(daemon, hop, raw):
    assert daemon.send(raw).startswith("250")
    return split_filter_fields(hop.messages[-1].raw)[0]["X-Mailfilter"]


def test_default_smtp_port_applies_only_without_mail_listeners():
    assert str(get_listen_addresses(load_settings(flags={"metrics": "127.0.0.1:9"}))["smtp"]) == "127.0.0.1:10025"
    assert str(load_settings().relay) == "127.0.0.1:10026"
    assert set(get_listen_addresses(load_settings(flags={"milter": "127.0.0.1:9"}))) == {"milter", "private"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"smtp": "0.0.0.0:2525"}, "not a loopback address"),
        ({"spamd": "[::]:783"}, "not a loopback address"),
        ({"metrics": "192.0.2.1:9000"}, "not a loopback address"),
        ({"spam_action": "reject"}, "before_queue"),
        ({"spam_action": "reject", "lmtp": "unix:/x"}, "before_queue"),
        ({"spam_action": "redirect"}, "redirect_to"),
        ({"relay": "localhost:10025"}, "would loop"),
        ({"smtp": "0.0.0.0:2525", "networks": "192.0.2.1", "relay": "127.0.0.2:2525"}, "would loop"),
        ({"lmtp": "unix:/x/y", "relay": "lmtp:unix:/x/../x/y"}, "would loop"),
        ({"smtp": "127.0.0.1:9", "milter": "127.0.0.1:9"}, "distinct address"),
        ({"score_socket": "/x"}, "score_group"),
        ({"teach_socket": "/x", "teach_group": "no-such-group"}, "no Unix group"),
    ],
)
def test_unsafe_settings_raise_config_error(flags, cause):
    with pytest.raises(ConfigError, match=cause):
        validate_daemon_settings(load_settings(flags=flags))


def test_only_loopback_and_configured_networks_are_allowed():
    settings = load_settings(flags={"networks": "192.0.2.0/24"})
    peers = ("127.0.0.1", "::1", "192.0.2.9", "198.51.100.1", "fe80::1%eth0")
    assert [is_allowed_peer(peer, settings) for peer in peers] == [True, True, True, False, False]


def test_startup_conflict_prints_one_line_and_keeps_existing_files(proxy, tmp_path, ham):
    (tmp_path / "file").write_text("precious")
    other_home_flags = ("--home", tmp_path / "other")
    for flags, cause in (
        (("--smtp", f"127.0.0.1:{find_free_port()}"), b"already running"),
        ((*other_home_flags, "--smtp", f"127.0.0.1:{proxy.ports['smtp']}"), b"already in use"),
        ((*other_home_flags, "--spamd", f"unix:{tmp_path}/file"), b"already in use"),
        ((*other_home_flags, "--spamd", f"unix:{tmp_path}/home/daemon.sock"), b"already in use"),
    ):
        [line] = run_mailfilter("serve", *flags, status=1).stderr.splitlines()
        assert cause in line
    assert (tmp_path / "file").read_text() == "precious"
    assert "Spam:" in send_spamd_request(tmp_path / "home/daemon.sock", "CHECK", ham)[0]


def test_files_created_by_root_belong_to_home_owner(home):
    require_root()
    home.mkdir()
    os.chown(home, 61000, 61000)
    with Daemon(protocols="spamd"):
        assert {(file.stat().st_uid, stat.S_IMODE(file.stat().st_mode)) for file in home.iterdir()} == {(61000, 0o600)}


def test_sigterm_drains_transactions_and_notifies_systemd(hop, ham, home, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(notify_path := str(tmp_path / "notify"))
        systemd.settimeout(30)
        with Daemon("--relay", hop.address, env={"NOTIFY_SOCKET": notify_path}) as daemon:
            assert systemd.recv(100) == b"READY=1"
            with daemon.connect() as busy, daemon.connect() as idle:
                busy.send_command("MAIL FROM:<a@b>")
                daemon.process.terminate()
                assert idle.read_reply().startswith("421")
                assert not is_listening(daemon.ports["smtp"])
                codes = [busy.send_command(line)[:3] for line in ("RCPT TO:<c@d>", "DATA", ham + b".")]
                assert codes == ["250", "354", "250"]
                assert daemon.process.wait(30) == 0
            assert systemd.recv(100) == b"STOPPING=1"
    assert not (home / "daemon.sock").exists()


def test_killed_children_are_replaced_and_counters_persist(hop, ham):
    with Daemon("--relay", hop.address, protocols="smtp metrics", workers=2) as daemon:
        daemon.send(ham)
        killed_pids = daemon.list_child_pids()
        for pid in killed_pids:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: len(set(daemon.list_child_pids()) - set(killed_pids)) == 3)
        assert daemon.send(ham).startswith("250")
        assert get_metric(daemon, "messages_total") == 2
        assert get_metric(daemon, "faults_total", kind="worker") == 3


def test_children_exit_with_killed_parent_and_daemon_restarts(proxy, ham):
    proxy.process.kill()
    wait_until(lambda: not is_listening(proxy.ports["smtp"]))
    assert proxy.start().send(ham).startswith("250")


def test_sighup_applies_valid_settings_and_rejects_invalid_settings(hop, ham, home):
    config, port = home / "config.toml", find_free_port()
    with Daemon("--relay", hop.address) as daemon, daemon.connect() as existing_client:
        existing_client.begin_transaction()
        config.write_text(f'block_senders = ["example.org"]\nspamd = "127.0.0.1:{port}"\n')
        assert daemon.reload()
        assert send_and_get_verdict(daemon, hop, ham) == "spam; reason=blocked"
        assert "Spam: True" in send_spamd_request(port, "CHECK", ham)[0]
        assert existing_client.send_command(ham + b".").startswith("250")
        for invalid_config, cause in (("treshold = 1", "treshold"), ('milter = "unix:none/x"', "cannot listen")):
            config.write_text(invalid_config)
            assert not daemon.reload()
            assert cause in daemon.log.splitlines()[-1]
        assert send_and_get_verdict(daemon, hop, ham) == "spam; reason=blocked"
        config.unlink()
        assert daemon.reload()
        wait_until(lambda: not is_listening(port))
        existing_client.send_command("QUIT")
        wait_until(lambda: len(daemon.list_child_pids()) == 2)


def test_updated_model_is_used_without_restart(trained_home, proxy, hop, home):
    message = make_sample(1000, spam=True, purity=0.6)
    assert send_and_get_verdict(proxy, hop, message) == "spam; reason=model"
    run_mailfilter("train", "--ham", "-", stdin=message)
    wait_until(lambda: send_and_get_verdict(proxy, hop, message).startswith("ham"))


def test_corrupt_model_is_rebuilt_and_corrupt_ledger_is_not_modified(trained_home, hop, home):
    spam = make_sample(1000, spam=True, purity=0.6)
    (home / "model.bin").write_bytes(b"damaged")
    with Daemon("--relay", hop.address) as daemon:
        wait_until(lambda: send_and_get_verdict(daemon, hop, spam) == "spam; reason=model")
    for file in home.glob("ledger.sqlite*"):
        file.unlink()
    (home / "ledger.sqlite").write_bytes(corrupt_content := b"not a database" * 1000)
    with Daemon("--relay", hop.address, protocols="smtp metrics") as daemon:
        assert send_and_get_verdict(daemon, hop, spam) == "spam; reason=model"
        wait_until(lambda: "ledger.sqlite" in fetch_metrics_path(daemon, "/health")[1])
        assert fetch_metrics_path(daemon, "/health")[0] == 200
        assert daemon.log.count("ledger.sqlite") == 1
    (home / "model.bin").write_bytes(b"damaged")
    with Daemon("--relay", hop.address) as daemon:
        assert send_and_get_verdict(daemon, hop, spam).startswith("unsure; reason=error; cause=")
        assert "cause=" in daemon.wait_for_log_line("way=smtp")
    assert (home / "ledger.sqlite").read_bytes() == corrupt_content


def test_mail_is_scored_while_the_database_hangs(hop, ham, spam, home):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        database = f"postgresql://user:hunter2@127.0.0.1:{unresponsive_server.getsockname()[1]}/mail"
        flags = ("--relay", hop.address, "--spam-action", "quarantine", "--relay-timeout", "1")
        with Daemon(*flags, env={"MAILFILTER_DATABASE": database}) as daemon:
            assert daemon.send(spam).startswith("451")
            response = send_spamd_request(home / "daemon.sock", "TELL", ham, "Message-class: ham\r\nSet: local\r\n")
            assert response[0].startswith("SPAMD/1.0 75 ")
            assert daemon.send(ham).startswith("250")
            assert daemon.stop() == 0
    assert "hunter2" not in daemon.log


def test_metrics_are_summed_over_workers(hop, ham, spam, home):
    Filter(home).learn(ham, spam=False)
    with Daemon("--relay", hop.address, "--spam-action", "quarantine", protocols="smtp metrics", workers=2) as daemon:
        for raw in [ham] * 20 + [spam] * 3:
            daemon.send(raw)
        hop.script["."] = "hang up"
        daemon.send(ham)
        assert get_metric(daemon, "messages_total", way="smtp") == get_metric(daemon, "message_seconds_count") == 24
        outcomes = [
            get_metric(daemon, "outcomes_total", outcome=outcome) for outcome in ("tag", "quarantine", "deferred")
        ]
        assert outcomes == [20, 3, 1]
        assert (get_metric(daemon, "faults_total"), get_metric(daemon, "model_ham")) == (1, 1)
        with SmtpClient(daemon.ports["smtp"]):
            wait_until(lambda: [get_metric(daemon, name) for name in ("connections", "quarantine_messages")] == [1, 3])
        assert fetch_metrics_path(daemon, "/health") == (200, "ok\n")
        assert fetch_metrics_path(daemon, "/other")[0] == 404
        for pid in wait_until(lambda: len(daemon.list_worker_pids()) == 2 and daemon.list_worker_pids()):
            os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: fetch_metrics_path(daemon, "/health")[0] == 503)


def test_message_content_cannot_inject_log_fields(proxy):
    proxy.send('Message-ID: <\x1b[2J" action=reject\u2028x>\n\nbody\n'.encode())
    assert r'message_id="<\x1b[2J\" action=reject\u2028x>"' in proxy.wait_for_log_line("way=smtp")


def test_dictionary_change_replaces_workers(trained_home, proxy, home, ham):
    old_pids = wait_until(proxy.list_worker_pids)
    (dictionary_path := home / "words.txt").write_text("代开发票 100\n")
    run_mailfilter("rebuild", "--dictionary", dictionary_path)
    wait_until(lambda: (new_pids := proxy.list_worker_pids()) and not set(new_pids) & set(old_pids))
    assert proxy.send(ham).startswith("250")
