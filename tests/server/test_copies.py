"""Separate copies for recipients whose decisions differ, through the SMTP proxy and the milter."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mailfilter.classifier.verdict import Verdict
from mailfilter.config.loading import load_settings
from mailfilter.message.envelope import Envelope
from mailfilter.policy.decision import make_decision
from mailfilter.server.copies import plan_copies_per_destination
from tests.server.test_actions import read_quarantined_messages
from tests.server.test_milter import MilterClient
from tests.server.test_recipients import RECIPIENT_LIST_FLAGS, pop_copies
from tests.support.daemon import Daemon, split_filter_fields
from tests.support.next_hop import DISCONNECT, STALL

RECIPIENTS = ("no@x", "a@x", "never@x", "yes@x")
MILTER_RECIPIENTS = [f"<{recipient}>".encode() for recipient in RECIPIENTS]
SPAM_COPY, INBOX_COPY = ("no@x", "never@x", "spam"), ("a@x", "yes@x", "unsure")
VERDICTS = [Verdict(-3.0, "ham", "corrected"), Verdict(2.0, "unsure", "model")]
VERDICTS += [Verdict(score, "spam", "model") for score in (6.0, 7.0, 20.0)]


def start_daemon(hop, *flags):
    return Daemon("--relay", hop.address, *RECIPIENT_LIST_FLAGS, *flags, protocols="smtp milter")


def list_removals(responses):
    return [response[1:-1].decode() for response in responses if response[:1] == b"-"]


@given(
    st.lists(st.sampled_from(VERDICTS), min_size=1, max_size=6),
    st.sampled_from(["tag", "quarantine", "redirect", "reject"]),
    st.booleans(),
)
def test_copies_partition_recipients_by_destination(verdicts, action, shadow):
    flags = {"spam_action": action, "action_threshold": 10, "redirect_to": "junk@x", "shadow": shadow}
    envelope = Envelope(b"a@y", tuple(b"%d@x" % index for index in range(len(verdicts))))
    decision = make_decision(verdicts[0], b"", envelope, load_settings(flags=flags), verdicts)
    copies = plan_copies_per_destination(decision.each)
    if shadow:
        assert not copies
        return
    copies = copies or [(decision, range(len(verdicts)))]
    assert sorted(index for _, indices in copies for index in indices) == list(range(len(verdicts)))
    can_divert = action != "reject" or all(verdict.score >= 10 for verdict in verdicts)
    for copy_decision, indices in copies:
        for verdict in (verdicts[index] for index in indices):
            assert (copy_decision.verdict == "spam") == (verdict.verdict == "spam")
            assert copy_decision.action == (action if can_divert and verdict.score >= 10 else "tag")


def test_smtp_proxy_accepts_only_if_every_copy_is_accepted(hop, ham):
    with start_daemon(hop, "--relay-timeout", "5") as daemon:
        assert daemon.send(ham, recipients=RECIPIENTS).startswith("250")
        assert [split_filter_fields(message.raw)[1] for message in hop.messages] == [ham, ham]
        assert not any(b"@x" in message.raw for message in hop.messages)
        assert pop_copies(hop) == [SPAM_COPY, INBOX_COPY]

        for data_replies, expected_code, expected_copies in [
            (["451 4.3.0 Later"], "451", [SPAM_COPY]),
            ([DISCONNECT], "451", [SPAM_COPY]),
            ([None, "452 4.3.1 Full"], "452", [SPAM_COPY, INBOX_COPY]),
            ([None, STALL], "451", [SPAM_COPY, INBOX_COPY]),
            (["550 5.7.1 No", None], "451", [SPAM_COPY, INBOX_COPY]),
            ([None, "550 5.7.1 No"], "451", [SPAM_COPY, INBOX_COPY]),
            (["554 5.7.1 Virus"] * 2, "554", [SPAM_COPY, INBOX_COPY]),
        ]:
            hop.script = {".": iter(data_replies).__next__}
            assert daemon.send(ham, recipients=RECIPIENTS)[:3] == expected_code, data_replies
            assert pop_copies(hop) == expected_copies

        hop.script = {"RCPT TO:<never": iter([None, "550 5.1.1 Gone"]).__next__}
        assert daemon.send(ham, recipients=RECIPIENTS).startswith("451")
        assert not hop.messages

        hop.script = {}
        assert daemon.send(ham, recipients=RECIPIENTS).startswith("250")
        assert pop_copies(hop) == [SPAM_COPY, INBOX_COPY]


def test_milter_removes_recipients_only_after_their_copy_is_accepted(hop):
    with start_daemon(hop) as daemon:
        client = MilterClient(daemon)
        for script in ({".": "451 4.3.0 Later"}, {".": "550 5.7.1 No"}, {"RCPT TO:<never": "550 5.1.1 Gone"}):
            hop.script = script
            [response] = client.send_message("hello", recipients=MILTER_RECIPIENTS)
            assert response.startswith(b"y451")
        hop.stop()
        [response] = client.send_message("hello", recipients=MILTER_RECIPIENTS)
        assert response.startswith(b"y451")

        hop.script, hop.messages = {}, []
        hop.start()
        responses = client.send_message("hello", recipients=MILTER_RECIPIENTS)
        assert (list_removals(responses), responses[-1]) == (["<no@x>", "<never@x>"], b"c")
        assert responses[0].endswith(b"X-Mailfilter\0 unsure; reason=untrained\0")
        [(commands, raw)] = hop.messages
        assert commands[:2] == [b"MAIL FROM:<a@example.org>", b"RCPT TO:<no@x> NOTIFY=NEVER"]
        assert split_filter_fields(raw)[1].startswith(b"Received: from unknown (unknown [192.0.2.1])\r\n")
        assert raw.endswith(b"\r\nFrom: a@example.org\r\nSubject: hello\r\n\tthere\r\n\r\nhello\r\n")
        assert b"@x" not in raw and pop_copies(hop) == [SPAM_COPY]

        assert not list_removals(client.send_message("hello", recipients=[b"<a@x>", b"<yes@x>"]))
        assert not list_removals(client.send_message("hello", recipients=MILTER_RECIPIENTS, login=b"li"))
        assert not hop.messages


def test_milter_without_next_hop_keeps_mildest_verdict(hop):
    source = f"""if True:
        from mailfilter.__main__ import main
        from mailfilter.config.settings import SETTING_FIELDS, Address
        SETTING_FIELDS["relay"].default = Address("127.0.0.1", {hop.port})
        raise SystemExit(main())
    """
    command = sys.executable, "-c", source
    with Daemon("--relay", hop.address, *RECIPIENT_LIST_FLAGS, protocols="milter", command=command) as daemon:
        hop.stop()
        responses = MilterClient(daemon).send_message("hello", recipients=MILTER_RECIPIENTS)
        assert (list_removals(responses), responses[-1]) == ([], b"c")
        assert responses[0].endswith(b"X-Mailfilter\0 unsure; reason=untrained\0")
        hop.start()
        responses = MilterClient(daemon).send_message("hello", recipients=MILTER_RECIPIENTS)
        assert list_removals(responses) == ["<no@x>", "<never@x>"]


@pytest.mark.parametrize(
    ("action", "relayed_copies"), [("quarantine", []), ("redirect", [("junk@x", "spam")]), ("reject", [SPAM_COPY])]
)
def test_spam_action_never_affects_other_recipients(hop, ham, action, relayed_copies):
    with start_daemon(hop, "--spam-action", action, "--redirect-to", "junk@x", "--before-queue") as daemon:
        assert daemon.send(ham, recipients=RECIPIENTS).startswith("250")
        assert pop_copies(hop) == [*relayed_copies, INBOX_COPY]
        responses = MilterClient(daemon).send_message("hello", recipients=MILTER_RECIPIENTS)
        assert (list_removals(responses), responses[-1]) == (["<no@x>", "<never@x>"], b"c")
        assert not any(response.startswith(b"+") for response in responses)
        assert pop_copies(hop) == relayed_copies
        expected_recipients = [[b"no@x", b"never@x"]] * 2 if action == "quarantine" else []
        assert [entry.recipients for entry, _ in read_quarantined_messages()] == expected_recipients
        assert daemon.send(ham, recipients=["no@x", "never@x"])[:3] == ("550" if action == "reject" else "250")
