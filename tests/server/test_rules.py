"""Rules in the daemon's LMTP and spamd listeners, and across reloads. tests/deploy/test_tickets.py uses Postfix."""

from mailfilter.config.loading import load_settings
from mailfilter.store.rule_hits import count_rule_hits
from tests.support.commands import run_mailfilter
from tests.support.daemon import Daemon, send_spamd_request, split_filter_fields
from tests.support.mail import make_message

RULE = '[[rules]]\nname = "notes"\nrecipient = "b@example.net"\nsubject = "/note/"\nverdict = "spam"\n'


def test_rule_applies_on_each_listener_and_survives_a_bad_reload(home, hop, tmp_path):
    home.mkdir()
    (home / "config.toml").write_text(RULE)
    with Daemon("--relay", hop.address, protocols="lmtp spamd") as daemon:

        def list_symbols():
            raw = b"Delivered-To: b@example.net\nReceived: by mx with SMTP\n" + make_message()
            return send_spamd_request(daemon.ports["spamd"], "SYMBOLS", raw)[1].split(b",")

        with daemon.connect("lmtp") as client:
            client.send(make_message(), recipients=["b@example.net", "c@example.net"])
            client.read_reply()
        statuses = {
            message.recipients[0]: split_filter_fields(message.raw)[0]["X-Spam-Status"] for message in hop.messages
        }
        assert ",NOTES" in statuses["b@example.net"] and "NOTES" not in statuses["c@example.net"]
        assert b"NOTES" in list_symbols()

        # A user's own rules follow the site's.
        (user_home := tmp_path / "user").mkdir()
        own_rule = RULE.replace("notes", "own").replace("spam", "ham")
        (user_home / "config.toml").write_text(f'socket = "{home}/daemon.sock"\n{own_rule}')
        result = run_mailfilter("filter", "--home", user_home, "--for", "b@example.net", stdin=make_message())
        assert b"tests=MAILFILTER_SPAM,MAILFILTER_RULE,NOTES,OWN" in result.stdout

        (home / "config.toml").write_text(RULE.replace("/note/", "/(note/"))
        assert not daemon.reload()
        assert "rule notes: subject" in daemon.wait_for_log_line("not reloaded")
        assert b"NOTES" in list_symbols()
        (home / "config.toml").write_text(RULE.replace("notes", "renamed"))
        assert daemon.reload()
        assert b"RENAMED" in list_symbols()
        daemon.stop()
    hits_by_name = count_rule_hits(load_settings(), 0)
    assert {name: hits.message_count for name, hits in hits_by_name.items()} == {"notes": 4, "own": 1, "renamed": 1}
    assert b"spam notes" in run_mailfilter("history").stdout
