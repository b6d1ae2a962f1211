"""Test messages for the deployment recipes, and functions that inspect delivered mail."""

import re

from tests.support.daemon import GTUBE
from tests.support.mail import make_message, make_sample

FORGED_FIELDS = (
    b"X-Spam-Flag: YES\nX-Spam-Status: Yes, score=99\nx-mailfilter: spam; reason=forged\nX-Spam-Level: *****\n"
)
DATE_FIELD = b"Date: Mon, 4 Jan 2027 10:00:00 +0800\n"
# Content that relays tend to normalize: folding, trailing whitespace, leading dots and 8-bit text.
_EDGE_CASE_FIELDS = b"Cc:no-space@example.net,\n\t  folded@example.net \nContent-Transfer-Encoding: 8bit\n"
_EDGE_CASE_LINES = ".\n..two dots \n\ttab\t\n你好\n".encode()


def make_ham(number=1000):
    return DATE_FIELD + _EDGE_CASE_FIELDS + make_sample(number, spam=False, purity=0.7) + _EDGE_CASE_LINES


def make_spam(number=1000):
    return DATE_FIELD + _EDGE_CASE_FIELDS + make_sample(number, spam=True, purity=0.7) + _EDGE_CASE_LINES


def make_gtube():
    return DATE_FIELD + make_message(GTUBE, "test", "Message-ID: <gtube@example.org>\n")


def get_field_values(raw, name):
    header = re.split(rb"\r?\n\r?\n", raw, maxsplit=1)[0].decode(errors="replace")
    header = re.sub(r",\r?\n\t", ",", header)
    return [value.strip() for value in re.findall(rf"(?im)^{name}:(.*)", header)]


def parse_verdict(raw):
    """Return the verdict, or None if `raw` is untagged. Assert that the filter's fields are unique and consistent."""
    mailfilter_values, status, level, flag = (
        get_field_values(raw, name) for name in ("X-Mailfilter", "X-Spam-Status", "X-Spam-Level", "X-Spam-Flag")
    )
    assert len(mailfilter_values) == len(status) == len(level) <= 1, raw[:2000]
    verdict = mailfilter_values[0].partition(";")[0] if mailfilter_values else None
    assert flag == ["YES"] * (verdict == "spam"), raw[:2000]
    assert not verdict or re.match(rf"{'Yes' if flag else 'No'}, score=-?[\d.]+ required=5.0 ", status[0]), status
    return verdict


def read_maildir(maildir):
    """Return the messages in one Maildir folder, oldest first."""
    files = [*maildir.glob("new/*"), *maildir.glob("cur/*")]
    return [file.read_bytes() for file in sorted(files, key=lambda file: file.stat().st_mtime_ns)]
