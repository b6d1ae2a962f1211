"""`init` and `doctor` as root, on a real Postfix and Dovecot."""

import os
import signal
import smtplib
import socket
import subprocess
import sys
import tomllib

import dkim
import pytest

from mailfilter.setup.service import find_daemon_pid
from tests.authentication.zones import BLOCKLISTS, build_txt_records, generate_rsa_key, make_mail, sign_mail
from tests.deploy.messages import make_gtube
from tests.support.commands import is_listening, require_program, wait_until
from tests.support.daemon import to_crlf
from tests.support.dns import run_dns_server
from tests.support.host import HOME
from tests.support.mail import make_message
from tests.support.mail_server import COMMAND, DOVECOT_CONF, MAIN_CF, MASTER_CF, USER, run_mail_server

CONFIG_PATH = f"{HOME}/config.toml"
# Enabling is real. `start` runs the daemon as its unit does, and `stop` signals it.
FAKE_SYSTEMCTL = f"""#!/bin/sh
echo "$*" >>/run/systemctl.log
case $1 in
enable | disable | is-enabled) exec /usr/bin/systemctl --root=/ $(echo "$*" | sed 's/--now//') ;;
start)
    install -d -o mailfilter /run/mailfilter
    MAILFILTER_HOME={HOME} setsid setpriv --reuid=mailfilter --regid=mailfilter --init-groups \\
        mailfilter serve >/var/log/mailfilter.log 2>&1 &
    echo $! >/run/daemon.pid ;;
stop) kill $(cat /run/daemon.pid) ;;
esac
"""


@pytest.fixture
def server():
    with run_mail_server() as server:
        yield server


@pytest.fixture
def resolver(server, tmp_path):
    with run_dns_server(tmp_path, build_txt_records(), BLOCKLISTS) as address:
        yield address


def read_config(server):
    return tomllib.loads(server.read_file(CONFIG_PATH))


def list_problems(findings):
    return [(check, status) for check, status, _ in findings if status != "ok"]


def test_initialized_server_verifies_senders_and_queries_blocklists(server, resolver):
    """The server is untrained, and has no other verifier."""
    server.start()
    server.run(f"mailfilter init --yes --dns-resolver {resolver}")
    settings = 'allow_senders = ["vendor.example"]\ndomain_blocklists = ["domain.test"]\n'
    server.host.configure(settings)
    os.kill(find_daemon_pid(server.host.resolve_path(HOME)), signal.SIGHUP)
    wait_until(lambda: ": reloaded" in server.read_file("/var/log/mailfilter.log"))

    folder, message = server.receive(make_mail("site.example"), "boss@site.example")
    assert folder == "Junk" and "OWN_DOMAIN_FORGED" in message["X-Spam-Status"].upper()

    invoice = sign_mail(make_mail())
    folder, message = server.receive(invoice, "billing@vendor.example")
    assert folder == "INBOX" and "reason=allowed" in message["X-Mailfilter"]

    forged_results = b"Authentication-Results: mx.site.example; dkim=pass header.d=vendor.example; dmarc=pass\n"
    _, message = server.receive(forged_results + invoice.replace(b"attached", b"overdue"), "billing@vendor.example")
    assert "allowed" not in message["X-Mailfilter"] and not message["X-Mailfilter"].startswith("ham")
    assert "AUTH_FAILED" in message["X-Spam-Status"].upper()

    for domain, is_listed in (("listed.example", True), ("unlisted.example", False)):
        _, message = server.receive(make_mail("other.example", f"See https://www.{domain}/offer"), "a@other.example")
        assert ("DOMAIN_LISTED" in message["X-Spam-Status"].upper()) == is_listed


def test_init_is_idempotent_and_undo_restores_every_file(server, resolver, deploy_home_template):
    server.run("rm /usr/local/bin/mailfilter; mkdir -p /run/systemd/system")
    server.run("mkdir -p /var/lib/vmail/site.example/a/Maildir", user="nobody")
    server.write_file("/usr/local/bin/systemctl", FAKE_SYSTEMCTL)
    server.run("chmod 755 /usr/local/bin/systemctl")
    server.start()
    original_files = server.describe_system_files()

    plan = server.run(f"{COMMAND} init --dry-run --yes")
    assert 'local_domains = ["site.example"]; dns_resolver = "system"' in plan and "the milter" in plan, plan
    assert "nothing was changed" in server.run(f"{COMMAND} init", stdin=b"n\n", status=1)
    assert "--yes" in server.run(f"{COMMAND} init", status=1)
    assert server.describe_system_files() == original_files and not server.host.resolve_path(HOME).exists()

    server.run(f"{COMMAND} init --dns-resolver {resolver}", stdin=b"y\n")
    assert "default_action=tempfail" in server.read_file("/etc/postfix/main.cf")
    assert "MAILBOXES=/var/lib/vmail/*/*/Maildir" in server.run(
        "cat /etc/systemd/system/mailfilter-nightly.service.d/*"
    )
    assert "start mailfilter.service mailfilter-nightly.timer" in server.read_file("/run/systemctl.log")
    assert server.receive(make_gtube())[0] == "Junk"
    installed_files = server.describe_system_files()
    assert server.run("mailfilter init --yes") == "Nothing to change.\n"
    assert "To undo:" in server.run("mailfilter init --undo --dry-run")
    assert server.describe_system_files() == installed_files

    server.host.install_model(deploy_home_template)
    findings = server.run_doctor(f"--send {USER}")
    assert list_problems(findings) == [], findings
    assert f"It arrived in INBOX of {USER}" in findings[-1][2] and "The filter classified it" in findings[-2][2]
    assert server.take_delivery()[1]["Subject"].startswith("mailfilter test")

    server.run("mailfilter init --undo --yes")
    assert server.describe_system_files() == original_files
    wait_until(lambda: not any(map(is_listening, (10026, 10027, 10031))))
    folder, message = server.receive(make_gtube())
    assert (folder, message["X-Mailfilter"]) == ("INBOX", None)
    assert server.run(f"{COMMAND} init --undo") == "Nothing to undo.\n"


def test_doctor_reports_each_fault_and_undo_keeps_later_edits(server, resolver):
    server.write_file("/etc/postfix/master.cf", MASTER_CF.replace("smtpd\n", "smtpd\n  -o smtpd_milters=\n", 1))
    server.start()
    assert {("daemon", "error"), ("hook", "error")} <= set(list_problems(server.run_doctor(status=1)))
    with socket.create_server(("127.0.0.1", 10026)), socket.create_server(("127.0.0.1", 10027)):
        assert "systemd is not running" in server.run(f"mailfilter init --yes --dns-resolver {resolver}")
    assert [read_config(server)[name][-5:] for name in ("relay", "digest_relay", "milter")] == [
        "10032",
        "10031",
        "10033",
    ]
    assert server.receive(make_gtube())[0] == "Junk"

    server.run("postconf -e 'virtual_mailbox_domains = site.example, new.example'; postfix reload")
    server.host.configure('ip_blocklists = ["refusing.test"]')
    findings = server.run_doctor("--send b@unknown.example", status=1)
    assert "lacks new.example" in str(findings) and "127.255.255.254" in str(findings), findings
    assert list_problems(findings) == [
        ("domains", "error"),
        ("blocklists", "error"),
        ("training", "error"),
        ("send", "error"),
    ]
    assert "Postfix, in" not in server.run("mailfilter init --yes")
    assert read_config(server)["local_domains"] == ["site.example", "new.example"]

    server.kill_daemon()
    findings = server.run_doctor(status=1)
    assert ("daemon", "error") in list_problems(findings)
    assert server.receive(make_message())[0] == "INBOX"

    server.run(
        "echo '# edited' >> /etc/dovecot/conf.d/95-mailfilter-junk.conf; postconf -M 'x/unix=x unix - - n - - smtp'"
    )
    assert "95-mailfilter-junk.conf.edited" in server.run("mailfilter init --undo --yes")
    assert server.read_file("/etc/postfix/main.cf") == MAIN_CF.replace("= site.example", "= site.example, new.example")
    assert "mailfilter" not in server.run("postconf -M; doveconf -n") and "x " in server.run("postconf -M x/unix")
    config = read_config(server)
    assert config["ip_blocklists"] == ["refusing.test"] and not {"milter", "relay", "local_domains"} & config.keys()


def test_failed_check_rolls_back_the_whole_run(server, resolver):
    server.write_file("/usr/local/bin/postfix", '#!/bin/sh\n[ "$1" != check ] || exit 3\nexec /usr/sbin/postfix "$@"\n')
    server.run("chmod 755 /usr/local/bin/postfix")
    server.start()
    original_files = server.describe_system_files()
    assert "postfix: exit status 3" in server.run(f"mailfilter init --yes --dns-resolver {resolver}", status=1)
    assert server.describe_system_files() == original_files
    assert "reload" not in server.read_file("/var/log/postfix.log") and not is_listening(10027)


def test_plan_omits_recipes_that_conflict_with_the_site(server):
    site_settings = "plugin {\n  sieve_before = /etc/site.sieve\n  sieve_global_extensions = +editheader\n}\n"
    server.write_file("/etc/dovecot/dovecot.conf", DOVECOT_CONF + site_settings)
    server.write_file("/etc/postfix/main.cf", MAIN_CF + "relay_domains = regexp:{{/^shop/ yes}}\n")
    plan = server.run("mailfilter init --dry-run")
    assert "sieve_before is already set" in plan and "remove +editheader" in plan and "Configure Dovecot" not in plan
    assert "local_domains stays unset" in plan
    plan = server.run("mailfilter init --dry-run --local-domains shop.example")
    assert 'local_domains = ["shop.example", "site.example"]' in plan

    server.write_file("/etc/postfix/main.cf", MAIN_CF + "smtpd_proxy_filter = 127.0.0.1:10024\n")
    assert "smtpd_proxy_filter" in server.run("mailfilter init --yes", status=1)

    server.write_file("/etc/postfix/main.cf", MAIN_CF + "content_filter = amavis:[127.0.0.1]:10026\n")
    assert 'relay = "127.0.0.1:10032"' in server.run("mailfilter init --dry-run")


def test_dovecot_without_postfix_filters_at_delivery(server, resolver):
    server.start()
    server.run("rm /etc/postfix/main.cf")
    assert "Postfix" not in server.run(f"mailfilter init --yes --dns-resolver {resolver} --local-domains site.example")
    with smtplib.LMTP("127.0.0.1", 24, "client.example") as client:
        client.sendmail("a@example.org", [USER], to_crlf(make_gtube()))
    assert server.take_delivery()[0] == "Junk"
    assert ("hook", "ok", "Dovecot tags mail at delivery. ") in server.run_doctor(status=1)
    server.run("mailfilter init --undo --yes")
    assert "mailfilter" not in server.run("id nobody; doveconf -n")


def test_init_keeps_existing_proxy_setup(server, resolver):
    server.run("deploy/systemd/install.sh; deploy/postfix/listener.sh; deploy/postfix/before-queue.sh")
    server.host.configure(server.host.recipes.build_config("postfix/before-queue.sh"))
    server.start()
    assert "milter" not in server.run(f"mailfilter init --yes --dns-resolver {resolver}")
    assert server.receive(make_gtube())[0] == "Junk"
    assert list_problems(server.run_doctor(f"--send {USER}", status=1)) == [("training", "error")]


def test_digest_is_signed_and_reinjected_mail_is_not(server, resolver, tmp_path):
    private_key, dns_record = generate_rsa_key()
    (tmp_path / "key").write_bytes(private_key)
    (tmp_path / "opendkim.conf").write_text(
        f"Socket inet:8891@127.0.0.1\nMode s\nDomain site.example\nSelector rsa\nKeyFile {tmp_path}/key\n"
        "RequireSafeKeys no\n"
    )
    signer = subprocess.Popen([require_program("opendkim"), "-f", "-x", tmp_path / "opendkim.conf"])
    server.host.exit_stack.enter_context(signer)
    server.host.exit_stack.callback(signer.kill)
    milters = "smtpd_milters = inet:127.0.0.1:8891\nnon_smtpd_milters = $smtpd_milters\n"
    server.write_file("/etc/postfix/main.cf", MAIN_CF + milters)
    server.start()
    server.run(f"mailfilter init --yes --dns-resolver {resolver}")
    forgery = "From: boss@site.example\\r\\nSubject: pay\\r\\n\\r\\nnow\\r\\n"
    quarantine_script = f"""
from mailfilter.config.loading import load_settings
from mailfilter.store.quarantine.queries import Quarantine
print(Quarantine(load_settings()).add(b"{forgery}", b"boss@site.example", [b"{USER}"], score=9, subject="pay"))
"""
    quarantine_id = server.run(f"{sys.executable} -", stdin=quarantine_script.encode()).strip()

    assert "Sent 1 digest" in server.run("mailfilter digest --web-url https://spam.site.example")
    folder, digest = server.take_delivery()
    assert (folder, digest["Return-Path"]) == ("INBOX", "<postmaster@site.example>")
    assert digest["X-Mailfilter"].startswith("ham") and "d=site.example" in digest["DKIM-Signature"]
    assert dkim.verify(server.last_delivery, dnsfunc=lambda *_, **__: dns_record.encode())

    server.run(f"mailfilter quarantine release {quarantine_id}")
    _, released = server.take_delivery()
    assert (released["Subject"], released["DKIM-Signature"]) == ("pay", None)
