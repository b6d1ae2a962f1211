"""The changes that delivery agents, mail clients and other filters make to a message that has no mbox From line."""

import re

from mailfilter.message.headers.tagging import Tag, add_tag

MBOX_FROM_LINE = b"From mei@example.com Mon Mar  2 09:00:00 2026\n"
ADDED_FIELDS = (
    b"Return-Path: <mei@example.com>\nDelivered-To: lee@example.net\nX-Original-To: lee@example.net\n"
    b"Status: RO\nX-Status: F\nX-UID: 41\nX-Keywords: Junk        \nX-Mozilla-Status: 0001\nX-Mozilla-Keys:     \n"
    b"Content-Length: 12\nLines: 3\nX-Bogosity: Spam, spamicity=0.99\nX-Spam-Report: points\n\t* 3.0 A_RULE\n"
    b"X-Rspamd-Action: add header\nAuthentication-Results: mx.example.net; spf=pass\n"
)


def _make_tagger(prefix):
    return lambda raw: add_tag(raw, Tag(9.0, 5.0, "spam", "score", subject_prefix=prefix))


def _to_mbox(raw):
    header, separator, body = raw.partition(b"\n\n")
    return MBOX_FROM_LINE + header + separator + re.sub(rb"(?m)^(>*From )", rb">\1", body) + b"\n"


TRANSFORMS = {
    "fields above": lambda raw: ADDED_FIELDS + raw,
    "fields below": lambda raw: raw.replace(b"\n\n", b"\n" + ADDED_FIELDS + b"\n", 1),
    "tagged": _make_tagger(""),
    "prefix": _make_tagger("(unwanted)"),
    "chinese prefix": _make_tagger("【疑似广告】"),
    "crlf": lambda raw: raw.replace(b"\n", b"\r\n"),
    "mbox": _to_mbox,
    "all at once": lambda raw: _to_mbox(ADDED_FIELDS + _make_tagger("广告:")(raw)).replace(b"\n", b"\r\n"),
}
