"""The wording of common scams, and honest mail that resembles it."""

import pytest

from mailfilter.classifier.signals.scams import SCAM_SIGNALS, detect_scams
from tests.classifier.phishing_pairs import make_mail
from tests.classifier.test_reputation import get_signals, learn_from, make_filter

ACCOUNT_THREAT = "Your mailbox will be suspended. Verify your password immediately."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I am the WIDOW of a diplomat, with a sum of 9 million in a foreign bank.", "scam_advance_fee"),
        ("My trojan recorded you through your webcam. Pay in Bitcoin.", "scam_extortion"),
        (ACCOUNT_THREAT, "scam_account_threat"),
        ("您的邮箱即将停用，请立即验证并升级。", "scam_account_threat"),
        ("Congratulations, you were selected! Claim your reward.", "scam_prize"),
        ("年度补贴已发放，请扫码申领，逾期作废。", "scam_prize"),
        ("Your package is on hold. Pay the redelivery fee today.", "scam_parcel_fee"),
        ("您的包裹已滞留，请支付费用后重新派送。", "scam_parcel_fee"),
        ("This weird morning trick melts belly fat.", "scam_miracle_cure"),
        ("祖传秘方，三天见效，根治失眠。", "scam_miracle_cure"),
    ],
)
def test_scam_is_detected(text, expected):
    assert detect_scams("", text) == [expected]


@pytest.mark.parametrize(
    "text",
    [
        "Kindly transfer the overdue USD funds to our beneficiary bank urgently.",
        "Verify your account, and choose a password to unlock your mailbox.",
        "Redeem your exclusive bonus voucher: you are eligible for a reward.",
        "The courier will hold your parcel. Reschedule the delivery, or pay at the door.",
        "Your doctor has the results: blood sugar, cholesterol and weight are fine, with no sign of diabetes.",
        "Your card has expired, expired, expired, expired.",
        "We are claiming surveys of rewarding prizewinners.",
    ],
)
def test_honest_wording_is_not_detected(text):
    assert detect_scams("", text) == []


@pytest.mark.parametrize(
    ("sender", "dmarc", "expected"),
    [
        ("a@stranger.example", "pass", {"scam_account_threat"}),
        ("a@gmail.com", "pass", {"scam_account_threat"}),
        ("a@python.org", "pass", set()),
        ("a@python.org", None, set()),
    ],
)
def test_scam_signal_needs_stranger(sender, dmarc, expected):
    assert get_signals(make_mail(sender, text=ACCOUNT_THREAT, dmarc=dmarc)) & SCAM_SIGNALS == expected


def test_history_of_ham_cancels_scam_signal():
    engine, raw = make_filter(), make_mail("b@supplier.example", text=ACCOUNT_THREAT, dmarc="pass")
    assert "scam_account_threat" in get_signals(raw, engine)
    learn_from(engine, "a@supplier.example", spam=False)
    assert "scam_account_threat" not in get_signals(raw, engine)
