"""deploy/procmailrc and deploy/maildroprc, as Postfix runs them for a Unix user."""

import pytest

from tests.deploy.messages import FORGED_FIELDS, make_ham, make_spam, parse_verdict, read_maildir
from tests.support.commands import find_free_port, require_program, wait_until
from tests.support.postfix import Postfix

AGENTS = {"procmail": ("procmailrc", ".procmailrc", "-t"), "maildrop": ("maildroprc", ".mailfilter", "")}


@pytest.fixture(params=AGENTS)
def deliver(request, trained_host):
    """A function that sends a message to the user, and returns (destination folder, delivered message)."""
    host, (recipe, rules, flags) = trained_host, AGENTS[request.param]
    agent = require_program(request.param)
    home = host.add_user("li", "mailfilter-score")
    host.run(f"install -o li -g li -m 600 deploy/{recipe} {home / rules}")
    host.run(f"""echo 'DEFAULT="$HOME/Maildir/"' > /etc/{recipe}""")
    postfix = Postfix(find_free_port(), host.nsenter_command)
    postfix.configure("-e", "mydestination = example.net", "relay_domains =", f"mailbox_command = {agent} {flags}")
    host.exit_stack.enter_context(postfix)

    def deliver(raw):
        sent_count = postfix.read_log().count("status=")
        assert postfix.send(raw, recipients=["li@example.net"]) == 250
        wait_until(lambda: postfix.read_log().count("status=") > sent_count)
        assert postfix.read_log().count("status=sent") == sent_count + 1, postfix.read_log()
        [file] = (home / "Maildir").glob("**/new/*")
        [delivered] = read_maildir(file.parent.parent)
        file.unlink()
        return file.parent.parent.name, delivered

    return deliver


def test_spam_is_filed_in_junk_and_content_is_unchanged(deliver, host, signer):
    host.start_daemon()
    large = make_ham(1001) + b"a line of a large message\n" * 100_000
    for raw, expected in (
        (make_ham(), ("Maildir", "ham")),
        (make_spam(), (".Junk", "spam")),
        (large, ("Maildir", "ham")),
    ):
        signed = signer.sign(raw)
        folder, delivered = deliver(FORGED_FIELDS + signed)
        assert (folder, parse_verdict(delivered)) == expected
        assert signed in delivered and signer.verify(delivered)


def test_mail_is_delivered_intact_when_daemon_or_program_fails(deliver, host):
    folder, delivered = deliver(make_spam())
    assert (folder, parse_verdict(delivered)) == ("Maildir", "unsure") and make_spam() in delivered

    install_failing_program = "printf '#!/bin/sh\\nhead -n 3; exit 75' > $PROGRAM; chmod 755 $PROGRAM"
    for fault_command in ("rm $PROGRAM", install_failing_program, "gpasswd --delete li mailfilter-score"):
        host.run(f"PROGRAM=/usr/local/bin/mailfilter; {fault_command}")
        folder, delivered = deliver(make_spam())
        assert (folder, parse_verdict(delivered)) == ("Maildir", None) and make_spam() in delivered, fault_command
