"""Renders a digest, or a requested sign-in link, as a message with a plain text and an HTML part. Never raises.

The recipient's language is unknown, so the message is in both English and Chinese.
"""

import re
from base64 import b64encode, encodebytes
from email.utils import formatdate, make_msgid
from typing import NamedTuple

from mailfilter.app.digest import Digest
from mailfilter.message.address import get_domain
from mailfilter.text.printable import escape_unprintable
from mailfilter.web.language import Translator
from mailfilter.web.rendering import render_template, sanitize_mail_text

MAX_ROW_COUNT = 100
_MAX_FIELD_LENGTH = 150
# Mail clients turn URL-like text into links, and a spammer's URL must not be clickable in a trusted message.
_AUTOLINK_PATTERN = re.compile(
    r"""
    \.(?=[^\W\d_]{2})                    # before a top-level domain, in any script
    | (?<=[a-z0-9])[。．｡](?=[a-z]{2})     # browsers read these as dots too
    | \.(?=\d{1,3}\.\d{1,3}\.\d)         # in an IP address
    | :(?=//) | \\(?=\\)                 # a scheme, or a Windows share
    """,
    re.I | re.X,
)
_SCHEME_OR_PATH_PATTERN = re.compile(r"www\.|[/?\\]", re.I)
# The header has no untrusted text, and the structure is fixed. The `email` package would double the run time.
_MESSAGE_TEMPLATE = """\
From: mailfilter <postmaster@{domain}>
To: {address}
Subject: {english} /
 =?utf-8?b?{chinese}?=
Date: {date}
Message-ID: {id}
Auto-Submitted: auto-generated
X-Auto-Response-Suppress: All
MIME-Version: 1.0
Content-Type: multipart/alternative; boundary="=_digest"

--=_digest
Content-Type: text/plain; charset=utf-8
Content-Transfer-Encoding: base64

{plain}--=_digest
Content-Type: text/html; charset=utf-8
Content-Transfer-Encoding: base64

{html}--=_digest--
"""


class _DigestRow(NamedTuple):
    received_at: float
    name: str
    address: str
    subject: str


def render_digest(digest: Digest, link: str) -> bytes:
    rows = [
        _DigestRow(
            message.received_at,
            _escape_links(message.from_name),
            _format_sender(message.from_address),
            _escape_links(message.subject),
        )
        for message in digest.messages[:MAX_ROW_COUNT]
    ]
    message_count = len(digest.messages)
    subject = _translate_bilingual(
        "{n} message was quarantined as spam|{n} messages were quarantined as spam", n=message_count
    )
    return _render_message(digest.address, subject, link=link, rows=rows, omitted_count=message_count - len(rows))


def render_link_message(address: str, link: str) -> bytes:
    return _render_message(address, _translate_bilingual("The link you requested"), link=link, rows=[], omitted_count=0)


def _render_message(address: str, subject: tuple[str, str], **values: object) -> bytes:
    values |= {"translate_bilingual": _translate_bilingual, "address": address, "title": subject}
    plain, html = (render_template(name, "en", **values).encode() for name in ("digest.txt", "digest.html"))
    return _MESSAGE_TEMPLATE.format(
        domain=get_domain(address),
        address=address,
        english=subject[0],
        chinese=b64encode(subject[1].encode()).decode(),
        date=formatdate(localtime=True),
        id=make_msgid(domain="digest.mailfilter.invalid"),
        plain=encodebytes(plain).decode(),
        html=encodebytes(html).decode(),
    ).encode()


def _translate_bilingual(english: str, **values: object) -> tuple[str, str]:
    return Translator("en")(english, **values), Translator("zh")(english, **values)


def _escape_links(text: str) -> str:
    ellipsis = "…" * (len(text) > _MAX_FIELD_LENGTH)
    return _AUTOLINK_PATTERN.sub(r"[\g<0>]", sanitize_mail_text(text[:_MAX_FIELD_LENGTH])) + ellipsis


def _format_sender(address: str) -> str:
    """Escape `address` only if it resembles a URL. A mail client turns a plain address into at most a mailto link."""
    return (
        _escape_links(address)
        if _SCHEME_OR_PATH_PATTERN.search(address)
        else escape_unprintable(address[:_MAX_FIELD_LENGTH])
    )
