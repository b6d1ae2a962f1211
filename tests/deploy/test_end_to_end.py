"""Runs the documented setup on a real Postfix and Dovecot, from initial training to correcting misclassified mail."""

import json
import random
import re
from email.utils import formatdate

import pytest
from imapclient import SEEN

from tests.deploy.messages import parse_verdict
from tests.support.commands import find_free_port, wait_until
from tests.support.mail import make_message, make_sample
from tests.support.postfix import Postfix
from tests.support.recipes import DEPLOY_DIRECTORY
from tests.support.sieve import SieveDovecot

USER, COLLEAGUE = "b@example.net", "c@example.net"
HAM_IN_INBOX, SPAM_IN_JUNK = ("INBOX", "ham"), ("Junk", "spam")
CAMPAIGN_WORDS = "crypto wallet airdrop token staking miner 比特币 矿机 空投 钱包 合约 杠杆".split()


def make_campaign_spam(number):
    """Return a distinct message per `number`, from a spam campaign that is absent from the training set."""
    rng = random.Random(number)
    header = f"Message-ID: <{number}@coins.example>\nDate: {formatdate(1e9 + number)}\nX-Mailer: CoinBlast 3\n"
    raw = make_message(" ".join(rng.choices(CAMPAIGN_WORDS, k=40)), " ".join(rng.sample(CAMPAIGN_WORDS, 3)), header)
    return raw.replace(b"From: a@example.org", b"From: a@coins%d.example" % number)


def make_newsletter(number):
    return b"List-Unsubscribe: <https://news.example/leave>\n" + make_sample(2000 + number, spam=False).replace(
        b"From: a@example.org", b"From: The Weekly <weekly@news.example>"
    )


class Admin:
    """Runs the commands in the docs, and emulates systemd."""

    def __init__(self, host):
        self.host = host
        self.dovecot = host.exit_stack.enter_context(SieveDovecot(host))
        for user in (USER, COLLEAGUE):
            self.dovecot.add_user(user)
        self.mailboxes = f"{self.dovecot.root}/homes/*/Maildir"
        self.postfix = Postfix(find_free_port())
        self.postfix.configure("-e", f"relay_transport = lmtp:inet:127.0.0.1:{self.dovecot.lmtp_port}")
        host.exit_stack.enter_context(self.postfix)

    def run_doc_section(self, page, heading):
        """Run the first shell block under `heading` in `page`, and return its output."""
        text = (DEPLOY_DIRECTORY.parent / "docs" / page).read_text()
        commands = re.search(rf"(?s)## {heading}\n.*?```sh\n(.*?)```", text)[1].splitlines()
        return "".join(self._run_command(command) or "" for command in commands)

    def _run_command(self, command):
        match command.split():
            case ["systemctl", "enable", "--now", "mailfilter"]:
                self.daemon = self.host.start_daemon()
            case ["systemctl", "reload", "mailfilter"]:
                assert self.daemon.reload()
            case ["systemctl", "reload", "dovecot"]:
                self.dovecot.reload()
            case ["postfix", "reload"]:
                self.postfix.kill()
                self.postfix.start()
            case ["deploy/postfix/domains.sh"]:
                self.host.run(f"MAIL_CONFIG={self.postfix.root}/etc {command}")
            case [script] if script.startswith("deploy/postfix/"):
                self.postfix.apply_recipes((self.host.checkout / script).read_text())
            case _:
                command = command.replace("/home/*/Maildir", self.mailboxes).replace("vmail", "nobody")
                return self.host.run(command).stdout.decode()
        return None

    def receive(self, raw, *users):
        """Send one copy of `raw` to `users`, and return (folder, verdict) for each user."""
        users = users or (USER,)
        assert self.postfix.send(raw, recipients=users) == 250
        return [self._wait_for_delivery(re.search(rb"Message-ID: (.*)", raw)[1], user) for user in users]

    def _wait_for_delivery(self, message_id, user):
        wait_until(lambda: re.search(rf"lmtp\({user}\).*msgid={message_id.decode()}: ", self.dovecot.read_log()))
        folders = ((name, self.dovecot.fetch_messages(user, name)) for name in ("INBOX", "Junk"))
        [delivery] = [(name, parse_verdict(raw)) for name, messages in folders for raw in messages if message_id in raw]
        return delivery

    def wait_for_spam(self, count):
        """Wait until the model has `count` spam examples. The daemon fits an example after it has responded."""
        wait_until(lambda: json.loads(self.host.run("mailfilter status --json").stdout)["spam"] == count)


@pytest.mark.parametrize("setup", ["Milter", "Before the queue", "After the queue"])
def test_documented_setup_filters_mail_and_learns_from_corrections(host, setup):
    admin = Admin(host)
    with admin.dovecot.open_client(USER) as client:
        client.create_folder("Junk")
        for folder, spam in (("INBOX", False), ("Junk", True)):
            client.multiappend(
                folder, [{"msg": make_sample(number, spam=spam), "flags": [SEEN]} for number in range(60)]
            )
    # The docs use the default ports, and `relay` is the only one that they do not set explicitly.
    host.configure(f'relay = "127.0.0.1:{host.recipes.ports["relay"]}"')

    output = admin.run_doc_section("deployment.md", "Train and start")
    assert "120 new" in output and "60 ham, 60 spam" in output and re.search("Daemon +running", output)
    admin.run_doc_section("postfix.md", setup)
    admin.run_doc_section("dovecot.md", "Filing spam and training on moves")

    assert admin.receive(make_sample(1000, spam=False)) == [HAM_IN_INBOX]
    assert admin.receive(make_sample(1000, spam=True)) == [SPAM_IN_JUNK]

    # The model classifies this campaign as ham, so it becomes spam for all users only after two users report it.
    for number, user in enumerate((USER, COLLEAGUE)):
        assert admin.receive(make_campaign_spam(number), user)[0][0] == "INBOX"
        admin.dovecot.move_last_message(user, "INBOX", "Junk")
    admin.wait_for_spam(62)
    assert admin.receive(make_campaign_spam(2)) == [SPAM_IN_JUNK]
    assert admin.receive(make_sample(1001, spam=False)) == [HAM_IN_INBOX]

    # The nightly job does not train unread mail as ham, and relabels nothing.
    nightly_output = host.run_nightly(admin.mailboxes)
    assert (
        "0 relabelled" in nightly_output and "0 implicit" in nightly_output and "2 skipped as unread" in nightly_output
    ), nightly_output
    assert admin.receive(make_campaign_spam(3)) == [SPAM_IN_JUNK]

    # One of two users reports a newsletter, which affects only that user, even in a message to both.
    assert admin.receive(make_newsletter(1), USER, COLLEAGUE) == [HAM_IN_INBOX, HAM_IN_INBOX]
    admin.dovecot.move_last_message(USER, "INBOX", "Junk")
    assert admin.receive(make_newsletter(2), USER) == [SPAM_IN_JUNK]
    assert admin.receive(make_newsletter(3), COLLEAGUE)[0][0] == "INBOX"
    assert [folder for folder, _ in admin.receive(make_newsletter(4), USER, COLLEAGUE)] == ["Junk", "INBOX"]
    admin.run_doc_section("dovecot.md", "Tagging at delivery")
    assert [folder for folder, _ in admin.receive(make_newsletter(5), USER, COLLEAGUE)] == ["Junk", "INBOX"]
    assert "Error" not in admin.dovecot.read_log()
