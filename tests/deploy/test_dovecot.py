"""deploy/dovecot, on a real Dovecot whose mail is owned by a different Unix user than the daemon's."""

import json
import smtplib

import pytest

from tests.deploy.messages import FORGED_FIELDS, get_field_values, make_ham, make_spam, parse_verdict
from tests.support.commands import require_program
from tests.support.daemon import to_crlf
from tests.support.mail import make_message
from tests.support.sieve import SieveDovecot

USER = "b@example.net"


def start_dovecot(host, recipes):
    dovecot = SieveDovecot(host)
    host.run(f"deploy/dovecot/install.sh {recipes}")
    host.exit_stack.enter_context(dovecot).add_user(USER)
    return dovecot


def count_new_examples(host):
    status = json.loads(host.run("mailfilter status --json").stdout)
    return status["ham"] - 60, status["spam"] - 60


def check_sorting(dovecot, signer, port=None):
    for raw, folder, expected in ((make_ham(), "INBOX", "ham"), (make_spam(), "Junk", "spam")):
        signed = signer.sign(raw)
        dovecot.deliver(FORGED_FIELDS + signed, USER, port=port)
        [delivered] = dovecot.fetch_messages(USER, folder)
        assert parse_verdict(delivered) == expected
        assert delivered.endswith(to_crlf(signed)) and signer.verify(delivered)
    assert "Error" not in dovecot.read_log()


def test_sieve_tags_and_files_mail(trained_host, signer):
    host = trained_host
    host.run("usermod --append --groups mailfilter-score nobody")
    host.configure('allow_senders = ["example.org"]\nauthserv_id = "mx.test"\nblock_recipients = ["trap@example.net"]')
    daemon, dovecot = host.start_daemon(), start_dovecot(host, "junk filter teach")
    check_sorting(dovecot, signer)
    assert count_new_examples(host) == (0, 0), "filing by the filter's own verdict must not train the model"

    # Dovecot prepends its own Received field to the mail server's.
    pass_field, received_field = (
        b"Authentication-Results: mx.test; dkim=pass header.d=example.org\n",
        b"Received: by mx.test\n",
    )
    for user, extra_fields, reason in (
        ("c", pass_field + received_field, "allowed"),
        ("d", received_field + pass_field, "model"),
        ("trap", b"", "blocked"),
    ):
        dovecot.add_user(f"{user}@example.net")
        dovecot.deliver(extra_fields + make_message(make_spam().decode()), f"{user}@example.net")
        [delivered] = dovecot.fetch_messages(f"{user}@example.net", "INBOX") or dovecot.fetch_messages(
            f"{user}@example.net", "Junk"
        )
        assert get_field_values(delivered, "X-Mailfilter")[0].endswith(f"reason={reason}")

    daemon.stop()
    dovecot.deliver(make_spam(1001), USER)
    host.run("rm /usr/local/bin/mailfilter")
    dovecot.deliver(make_spam(1002), USER)
    _, without_daemon, without_program = dovecot.fetch_messages(USER, "INBOX")
    assert parse_verdict(without_daemon) == "unsure" and without_daemon.endswith(to_crlf(make_spam(1001)))
    assert parse_verdict(without_program) is None and without_program.endswith(to_crlf(make_spam(1002)))


def test_install_refuses_to_override_existing_sieve_script(host):
    require_program("sievec")
    host.run("deploy/dovecot/install.sh junk filter teach; deploy/dovecot/install.sh junk filter teach")
    host.run("printf 'plugin {\\n sieve_before = /etc/site.sieve\\n}\\n' > /etc/dovecot/conf.d/99-site.conf")
    assert b"sieve_before" in host.run("deploy/dovecot/install.sh junk", status=1).stderr


def test_lmtp_proxy_relays_to_dovecot(trained_host, signer):
    host = trained_host
    dovecot, port = start_dovecot(host, "junk"), host.recipes.ports["lmtp"]
    host.configure(f'lmtp = "127.0.0.1:{port}"\nrelay = "lmtp:unix:{dovecot.root}/run/lmtp"')
    host.start_daemon()
    check_sorting(dovecot, signer, port)
    with pytest.raises(smtplib.SMTPRecipientsRefused, match="550"):
        dovecot.deliver(make_ham(), "unknown@example.net", port=port)


def test_moving_messages_trains_model(trained_host):
    host = trained_host
    host.start_daemon()
    dovecot = start_dovecot(host, "junk teach")
    dovecot.deliver(make_ham(), USER)

    def get_verdict():
        return parse_verdict(host.run("mailfilter filter", stdin=make_ham()).stdout)

    dovecot.move_last_message(USER, "INBOX", "Junk")
    assert (count_new_examples(host), get_verdict()) == ((0, 1), "spam")
    for folder in ("Trash", "Papierkorb", "Deleted Messages", "已删除", "Trash.2026", "Junk.old", "垃圾邮件"):
        dovecot.move_last_message(USER, "Junk", folder)
        assert count_new_examples(host) == (0, 1), folder
        dovecot.move_last_message(USER, folder, "Junk")
    dovecot.move_last_message(USER, "Junk", "工作")
    assert (count_new_examples(host), get_verdict()) == ((1, 0), "ham")

    dovecot.deliver(make_ham(1001), USER)
    dovecot.move_last_message(USER, "INBOX", "Trash")
    assert count_new_examples(host) == (1, 0)
    assert "Error" not in dovecot.read_log()


def test_moving_by_append_trains_model(trained_host):
    trained_host.start_daemon()
    dovecot = start_dovecot(trained_host, "junk teach")
    tagged = to_crlf(b"X-Spam-Flag: YES\n" + make_spam())
    with dovecot.open_client(USER) as client:
        for folder, raw, expected_counts in (
            ("INBOX", to_crlf(make_ham()), (0, 0)),
            ("Trash", tagged, (0, 0)),
            ("Junk", to_crlf(make_ham()), (0, 1)),
            ("INBOX", tagged, (1, 1)),
            ("Junk", tagged, (0, 2)),
        ):
            client.append(folder, raw)
            assert count_new_examples(trained_host) == expected_counts, folder
    assert "Error" not in dovecot.read_log()


def test_large_message_is_trained_within_dovecot_limits(trained_host):
    trained_host.start_daemon()
    dovecot = start_dovecot(trained_host, "junk teach")
    dovecot.deliver(make_spam() + "代开发票 and more of the same\n".encode() * 700_000, USER)
    dovecot.move_last_message(USER, "INBOX", "Junk")
    assert count_new_examples(trained_host) == (0, 1), dovecot.read_log()


def test_move_during_daemon_outage_is_learned_by_nightly_job(trained_host):
    host = trained_host
    dovecot = start_dovecot(host, "junk teach")
    dovecot.deliver(host.run("mailfilter filter", stdin=make_ham()).stdout, USER)
    dovecot.move_last_message(USER, "INBOX", "Junk")
    assert len(dovecot.fetch_messages(USER, "Junk")) == 1 and count_new_examples(host) == (0, 0)
    assert "no response from /run/mailfilter/teach.sock" in dovecot.read_log()
    host.run_nightly(f"{dovecot.root}/homes/*/Maildir")
    assert count_new_examples(host) == (0, 1)
