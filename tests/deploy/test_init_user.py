"""`init` and `doctor` for one Unix user, with real procmail, maildrop and crontab."""

import pytest

from tests.deploy.messages import make_gtube, parse_verdict
from tests.support.commands import require_program
from tests.support.mail import make_message
from tests.support.mail_server import MAIN_CF, run_mail_server

OWN_RULES = b'# caf\xe9, in Latin-1\nDEFAULT="$HOME/Maildir/"'
OWN_CRON_JOB = "0 0 * * * true\n"


@pytest.fixture
def server():
    require_program("crontab")
    with run_mail_server() as server:
        yield server


@pytest.mark.parametrize(("agent", "file_name"), [("procmail", ".procmailrc"), ("maildrop", ".mailfilter")])
def test_init_adds_working_rule_and_cron_job_and_undo_removes_them(server, agent, file_name):
    require_program(agent)
    home = server.host.add_user("li")
    rules = home / file_name
    main_cf = MAIN_CF.replace("= localhost", "= local.example") + f"mailbox_command = {agent}\n"
    server.write_file("/etc/postfix/main.cf", main_cf)
    server.start()
    server.run(f"umask 077; cat > ~/dotfile; ln -s dotfile {rules}", user="li", stdin=OWN_RULES + b"\n")
    server.run("crontab -", user="li", stdin=OWN_CRON_JOB.encode())
    home_option = f"--home '{home}/邮件 filter'"

    server.run(f"mailfilter init --yes {home_option}", user="li")
    assert server.run(f"mailfilter init {home_option}", user="li") == "Nothing to change.\n"
    assert rules.is_symlink() and rules.read_bytes().endswith(OWN_RULES + b"\n")
    findings = server.run_doctor(f"{home_option} --send li@local.example", user="li", status=1)
    assert [check for check, status, _ in findings if status != "ok"] == ["training"], findings
    assert f"It arrived in {home}/Maildir." in findings[-1][2]
    server.run(f"cd; {agent}", user="li", stdin=make_gtube())
    assert [parse_verdict(file.read_bytes()) for file in home.glob("Maildir/.Junk/new/*")] == ["spam"]

    server.run("cat > ~/Maildir/cur/1.host:2,S", user="li", stdin=make_message())
    [cron_job] = [line for line in server.run("crontab -l", user="li").splitlines() if " train " in line]
    assert server.run(cron_job.split(maxsplit=5)[5], user="li") == ""
    assert " 1 ham" in server.run(f"mailfilter status {home_option}", user="li")

    server.run("crontab -l | sed 's/^17 3/5 4/' | crontab -", user="li")
    assert "is kept" in server.run(f"mailfilter init --yes {home_option}", user="li")
    assert "\n5 4 * * * " in server.run("crontab -l", user="li")

    server.run(f"echo '# later' >> {rules}", user="li")
    server.run(f"mailfilter init --undo --yes {home_option}", user="li")
    assert rules.read_bytes() == OWN_RULES + b"\n# later\n"
    assert server.run("crontab -l", user="li") == OWN_CRON_JOB


def test_member_of_score_group_uses_site_daemon(server):
    require_program("procmail")
    server.run("deploy/systemd/install.sh")
    home = server.host.add_user("li", "mailfilter-score")
    server.host.start_daemon()
    assert "crontab" not in server.run("mailfilter init --yes", user="li")
    assert "--socket /run/mailfilter/score.sock" in (home / ".procmailrc").read_text()
    assert server.run_doctor(user="li")[-1][:2] == ("training", "ok")


def test_user_without_maildir_gets_only_the_tagging_rule(server):
    require_program("procmail")
    home = server.host.add_user("li")
    server.run("rm -r ~/Maildir", user="li")
    assert "special to cron" in server.run("mailfilter init --yes --home ~/100%", user="li", status=1)
    assert "does not deliver through procmail" in server.run("mailfilter init --yes", user="li")
    assert "Junk" not in (home / ".procmailrc").read_text()
    server.run("crontab -l", user="li", status=1)
    server.run("mailfilter init --undo --yes", user="li")
    assert not (home / ".procmailrc").exists()
