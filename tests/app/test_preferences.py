"""Adding sender preferences, and explaining the mail that is quarantined despite one."""

import pytest

from mailfilter import Filter
from mailfilter.app import preferences
from mailfilter.app.preferences import (
    InvalidSenderError,
    TooManyPreferencesError,
    add_preferences,
    find_quarantined_despite_preference,
    list_preferences,
)
from mailfilter.config.loading import load_settings
from mailfilter.feedback.preferences import Preference
from mailfilter.message.envelope import Envelope
from mailfilter.store.quarantine.queries import Quarantine
from tests.support.commands import run_mailfilter

LI, SENDER = "li@example.org", "news@shop.example"


def get_verdict(recipient, header=f"From: Shop <{SENDER}>"):
    decision = Filter().decide(f"{header}\nSubject: offer\n\nlamps\n".encode(), Envelope(b"", (recipient.encode(),)))
    return decision.verdict


def test_added_preference_decides_only_its_users_mail(settings):
    for is_spam, expected in ((True, "spam"), (False, "ham")):
        add_preferences(settings, "Li+x@example.org", [SENDER], spam=is_spam)
        assert [get_verdict(recipient) for recipient in (LI, "wang@example.org")] == [expected, "unsure"]
    assert get_verdict(LI, f'From: "boss@bank.example" <{SENDER}>') == "unsure"


def test_typed_sender_is_normalized_or_rejected(monkeypatch):
    settings = load_settings()
    for typed in (
        " News@Shop.Example. ",
        "ｎｅｗｓ＠shop。example\u200b",
        f'"Shop, Inc" <{SENDER}>;',
        f"mailto:{SENDER}",
    ):
        assert [added.sender for added in add_preferences(settings, LI, [typed], spam=False)] == [SENDER]
    assert add_preferences(settings, LI, ["a@例子.example"], spam=False)[0].sender == "a@xn--fsqu00a.example"
    for typed in ("", "news", "@shop.example", "*@shop.example", "a@b.example, c@d.example", "a\0@b.example", "a@b"):
        with pytest.raises(InvalidSenderError):
            add_preferences(settings, LI, [typed], spam=False)
    monkeypatch.setattr(preferences, "MAX_PREFERENCE_COUNT", 2)
    with pytest.raises(TooManyPreferencesError):
        add_preferences(settings, LI, [SENDER, "third@shop.example"], spam=True)
    assert [preference.label for preference in list_preferences(settings, LI)] == ["ham", "ham"]


def test_preferences_add_command():
    assert b"--for" in run_mailfilter("preferences", "add", SENDER, status=1).stderr
    output = run_mailfilter("preferences", "add", SENDER, "--spam", "--for", LI).stdout
    assert (output, get_verdict(LI)) == (f"Blocked {SENDER} for {LI}.\n".encode(), "spam")


@pytest.mark.parametrize(
    ("scope", "fields", "expected_cause"),
    [
        (Preference.HAM, {}, "earlier"),
        (Preference.HAM, {"signals": ["auth_failed"]}, "phishing"),
        (Preference.HAM, {"reason": "blocked"}, "other"),
        (Preference.HAM_IF_AUTHENTICATED, {}, "unauthenticated"),
    ],
)
def test_quarantined_mail_of_allowed_sender_has_cause(scope, fields, expected_cause):
    settings = load_settings()
    for recipient in (b"wang@example.org", LI.encode()):
        Quarantine(settings).add(b"\n", b"", [recipient], score=9, subject="", from_address=SENDER, **fields)
    preference = add_preferences(settings, LI, [SENDER], spam=False)[0]._replace(scope=scope)
    assert find_quarantined_despite_preference(settings, LI, [preference])[preference][:2] == (1, expected_cause)
