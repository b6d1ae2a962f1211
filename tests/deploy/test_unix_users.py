"""Permissions with real UIDs: root, the daemon's user, and users who may score, train or do neither."""

import json

from tests.deploy.messages import FORGED_FIELDS, make_gtube, make_ham, make_spam, parse_verdict
from tests.support.commands import require_program
from tests.support.daemon import GTUBE
from tests.support.host import HOME
from tests.support.mail import write_samples

SCORE_SOCKET, TEACH_SOCKET = "/run/mailfilter/score.sock", "/run/mailfilter/teach.sock"


def test_groups_grant_only_their_own_permissions(trained_host):
    host = trained_host
    for user, groups in (("scorer", ["mailfilter-score"]), ("trainer", ["mailfilter-teach"]), ("outsider", [])):
        host.add_user(user, *groups)
    host.start_daemon()

    def get_verdict(user, socket):
        return parse_verdict(host.run(f"mailfilter filter --socket {socket}", user, make_spam()).stdout)

    def can_train(user, socket):
        result = host.run(f"mailfilter train --socket {socket} --spam -", user, make_spam(), status=None)
        assert result.stderr.count(b"\n") == bool(result.returncode), result.stderr
        return not result.returncode

    cases = [(user, socket) for user in ("scorer", "trainer", "outsider") for socket in (SCORE_SOCKET, TEACH_SOCKET)]
    assert [case for case in cases if get_verdict(*case) == "spam"] == [
        ("scorer", SCORE_SOCKET),
        ("trainer", TEACH_SOCKET),
    ]
    assert [case for case in cases if can_train(*case)] == [("trainer", TEACH_SOCKET)]
    assert json.loads(host.run("mailfilter status --json").stdout)["spam"] == 61
    assert b"denied" in host.run(f"ls {HOME}", "trainer", status=2).stderr


def test_spamc_works_unchanged(trained_host, signer):
    host, spamc = trained_host, require_program("spamc")
    host.add_user("trainer", "mailfilter-teach")
    host.configure(host.recipes.build_config("exim/main.conf"))
    daemon = host.start_daemon()
    tcp_command = f"{spamc} -d 127.0.0.1 -p {host.recipes.ports['spamd']} --connect-retries 1"

    signed = signer.sign(make_spam())
    for command in (tcp_command, f"{tcp_command} --headers", f"{spamc} -U {TEACH_SOCKET}"):
        tagged = host.run(command, "trainer", FORGED_FIELDS + signed).stdout
        assert parse_verdict(tagged) == "spam" and tagged.endswith(signed) and signer.verify(tagged), command
    assert host.run(f"{tcp_command} -c", stdin=make_gtube(), status=1).stdout == b"1000.0/5.0\n"
    assert host.run(f"{tcp_command} -c", stdin=make_ham()).stdout.endswith(b"/5.0\n")
    assert host.run(f"{tcp_command} -y", stdin=make_gtube()).stdout == b"GTUBE"
    assert b"points" in host.run(f"{tcp_command} -R", stdin=make_ham()).stdout
    assert host.run(f"{tcp_command} -K").stdout == b"SPAMD/1.5 0\n"

    assert host.run(f"{tcp_command} -L spam", "trainer", make_spam(), status=None).returncode
    for action, expected in (("spam", b"successfully"), ("spam", b"already"), ("forget", b"successfully")):
        assert expected in host.run(f"{spamc} -U {TEACH_SOCKET} -L {action}", "trainer", make_spam()).stdout

    daemon.stop()
    assert host.run(tcp_command, stdin=signed).stdout == signed


def test_commands_run_as_root_keep_files_owned_by_daemon_user(host):
    sample_directories = [write_samples(host.homes / str(label), range(60), spam=label) for label in (False, True)]
    host.configure(f'smtp = "127.0.0.1:{host.recipes.ports["smtp"]}"\nspam_action = "quarantine"')
    host.configure(f'relay = "maildir:{HOME}/delivered"')
    for command in (
        "status",
        "train --ham {} --spam {}".format(*sample_directories),
        f"forget {sample_directories[0]}/000000.eml",
        "rebuild",
        f"classify --segmenter rjieba {sample_directories[0]}",
        f"train --segmenter jieba --ham {sample_directories[0]}",
        "rebuild",
        "quarantine expire",
        f"backup {host.homes}/backup",
        f"restore --force {host.homes}/backup",
    ):
        host.run(f"mailfilter {command}")
        assert not host.run(f"find {HOME} ! -user mailfilter").stdout, command

    daemon = host.start_daemon()
    daemon.ports["smtp"] = host.recipes.ports["smtp"]
    assert daemon.send(make_gtube()).startswith("250")
    host.run(f"mailfilter quarantine release {json.loads(host.run('mailfilter quarantine list --json').stdout)['id']}")
    assert GTUBE.encode() in host.run(f"cat {HOME}/delivered/new/*", "mailfilter").stdout
    assert daemon.send(make_ham()).startswith("250")
    assert daemon.send(make_spam()).startswith("250")
    assert b"1 new" in host.run(f"mailfilter train --home {HOME} --ham -", "mailfilter", make_ham()).stdout
    assert not host.run(f"find {HOME} ! -user mailfilter").stdout
