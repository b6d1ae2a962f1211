"""The synthetic mail of the demo and the tests, half in English and half in Chinese.

It was written and labeled by a language model, and is far easier to classify than real mail.
Each line of the text files in this package is one message: sender | subject | body.
"""

from datetime import UTC, datetime, timedelta
from email.message import EmailMessage
from hashlib import sha256
from importlib.resources import files
from typing import NamedTuple

DOMAIN = "example.org"
RECIPIENT = f"team@{DOMAIN}"
_PAYROLL_NOTICE_TEMPLATE = (
    "payroll@{domain} | Payroll details, from {domain} | Hi all, the finance team has updated the payroll schedule for "
    "next quarter. Please review your details before Friday's meeting. Thanks. https://portal.{domain}/payroll"
)
_PARCEL_NOTICE = (
    "notice@parcels.example | Your parcel is waiting | Open the attached label now to claim your free delivery!"
)


class SampleMail(NamedTuple):
    sender: str
    subject: str
    raw: bytes
    spam: bool


def load_training_mail() -> list[SampleMail]:
    return _load_samples("ham.txt", spam=False) + _load_samples("spam.txt", spam=True)


def load_held_out_mail() -> list[SampleMail]:
    return _load_samples("held-out-ham.txt", spam=False) + _load_samples("held-out-spam.txt", spam=True)


def build_phishing_pair() -> list[SampleMail]:
    """Return the same notice twice: from a look-alike of DOMAIN, and from DOMAIN itself."""
    return [
        _build_sample(_PAYROLL_NOTICE_TEMPLATE.format(domain=domain), domain != DOMAIN)
        for domain in ("examp1e.org", DOMAIN)
    ]


def build_spam_with_executable() -> SampleMail:
    """Return spam whose attachment has an executable's file name and contains only a line of text."""
    return _build_sample(_PARCEL_NOTICE, True, attachment_name="label.pdf.exe")


def _load_samples(file_name: str, *, spam: bool) -> list[SampleMail]:
    lines = files("mailfilter.demo").joinpath(file_name).read_text(encoding="utf-8").splitlines()
    return [_build_sample(line, spam) for line in lines]


def _build_sample(line: str, spam: bool, attachment_name: str = "") -> SampleMail:
    """Build a deterministic message from `line`. Ham and spam get the same fields, so the header leaks no label."""
    sender, subject, body = line.split(" | ")
    digest = sha256(line.encode()).digest()
    message = EmailMessage()
    message["From"] = sender
    message["To"] = RECIPIENT
    message["Subject"] = subject
    message["Date"] = datetime(2026, 3, 1, tzinfo=UTC) + timedelta(minutes=int.from_bytes(digest[:2]))
    message["Message-ID"] = f"<{digest[2:10].hex()}@{sender.partition('@')[2]}>"
    message.set_content(body)
    if attachment_name:
        message.add_attachment(b"Not a program.", "application", "octet-stream", filename=attachment_name)
        message.set_boundary("part")
    return SampleMail(sender, subject, message.as_bytes(), spam)
