"""All copies of a message have the same identity and excerpt, and so the same score. Different messages do not."""

import quopri
from unicodedata import normalize
from urllib.parse import quote

import pytest

from mailfilter import Filter
from mailfilter.config.loading import load_settings
from mailfilter.message.headers.subject import parse_recorded_prefix
from mailfilter.message.parsing import MessageParser
from tests.message.builders import (
    BASE_HEADER,
    make_base64_part,
    make_distinct_words,
    make_encoded_word,
    make_html_part,
    make_message,
    make_multipart,
    make_part,
)
from tests.message.copies import TRANSFORMS

QUOTED_PRINTABLE_FIELD = "Content-Transfer-Encoding: quoted-printable"
MESSAGES = {
    "plain": make_message(make_part("From here on\n>From there\nlamps"), "lamps"),
    "long": make_message(
        make_part(("From " + make_distinct_words(9) + "\n") * 90 + make_distinct_words(3000)), make_distinct_words(900)
    ),
    "html": make_message(make_html_part("<a title='\nFrom x'>lamps</a>"), "Re: lamps"),
    "soft break": make_message(make_part("there=\nFrom now", "text/plain", QUOTED_PRINTABLE_FIELD)),
    "parts": make_message(
        make_multipart(make_base64_part("a\r\nb"), make_part("From x", "a/b; name=c")), make_encoded_word("会议")
    ),
    "raw subject": make_message(make_part("会议".encode("gbk"), "text/plain"), "通知".encode("gbk")),
    "mislabelled subject": make_message(subject=make_encoded_word("通知".encode("gbk"))),
    "indented subject": make_message(subject=make_encoded_word(" 通知")),
    "no subject": BASE_HEADER + b"\nlamps\n",
    "no gap": BASE_HEADER + b"Subject: a\n<p>\nlamps\n\nmore\n",
    "no blank line": BASE_HEADER + b"<p>\n--b\nContent-Type: text/plain\nlamps\n",
    "no body": make_message(subject="lamps"),
}


def compute_hashes(parser):
    return parser.compute_identity(), parser.compute_fingerprint(), parser.compute_header_key()


@pytest.mark.parametrize("transform_name", TRANSFORMS)
@pytest.mark.parametrize("name", MESSAGES)
def test_delivery_preserves_hashes_and_content(name, transform_name):
    raw = TRANSFORMS[transform_name](MESSAGES[name])
    original, copy = MessageParser(MESSAGES[name]), MessageParser(raw)
    assert compute_hashes(copy) == compute_hashes(original)
    assert MessageParser(raw, parse_recorded_prefix(copy.header)).parse_content() == original.parse_content()


def test_forged_recorded_prefix_does_not_hide_subject_text():
    forged = b"X-Mailfilter: spam; reason=score; prefix=cheap%20lamps\n" + make_message(subject="cheap lamps here")
    assert MessageParser(forged).parse_content().subject == "cheap lamps here"


@pytest.mark.slow
def test_copies_have_same_score_and_are_learned_once(home):
    mail_filter = Filter(home)
    for number in range(12):
        mail_filter.learn(make_message(make_part(f"lamps offer {number}")), spam=True)
        mail_filter.learn(make_message(make_part(f"here are minutes {number}")), spam=False)
    raw = MESSAGES["plain"]
    copies = [transform(raw) for transform in TRANSFORMS.values()]
    score = mail_filter.check(raw).score
    assert score != mail_filter.check(MESSAGES["no subject"]).score
    for prefix in ("(unwanted)", "【疑似广告】", "广告:"):
        matching_copies = [copy for copy in copies if b"prefix=" not in copy or quote(prefix).encode() in copy]
        assert {
            Filter(settings=load_settings(home, {"subject_prefix": prefix})).check(copy).score
            for copy in matching_copies
        } == {score}
    assert [mail_filter.learn(copy, spam=True) for copy in copies] == ["new"] + ["known"] * (len(copies) - 1)


@pytest.mark.parametrize("prefix", ["[SPAM] ", "***SPAM*** ", "{Spam?} [junk 7.1] ", "[垃圾邮件]", "UCE: [SPAM] UCE: "])
def test_spam_prefix_is_stripped_from_subject(prefix):
    assert MessageParser(make_message(subject=prefix + "lamps"), "UCE:").subject == "lamps"


def test_trailing_spaces_nfd_and_bom_preserve_content():
    raw = make_message(make_part("café\n"), "déjà")
    for copy in (raw.replace(b"\n", b" \n", 5), normalize("NFD", raw.decode()).encode(), b"\xef\xbb\xbf" + raw):
        assert MessageParser(copy).parse_content() == MessageParser(raw).parse_content()


def test_relay_reencoding_preserves_hashes():
    text = "café = 3\n".encode() * 40
    encoded_parts = [
        make_part(text),
        make_base64_part(text),
        make_part(quopri.encodestring(text), "text/plain; charset=utf-8", QUOTED_PRINTABLE_FIELD),
    ]
    copies = [
        b"Received: from a\n\tby b\n" * hop_count + make_message(part) for hop_count, part in enumerate(encoded_parts)
    ]
    assert len({compute_hashes(MessageParser(copy)) for copy in copies}) == 1


@pytest.mark.parametrize("field", [b"", b"Message-ID: <same@example.com>\n"])
def test_different_messages_have_different_identities(field):
    padding = "x " * 5_000_000
    contents = [make_part("a"), make_part("b"), make_part(padding + "a" + padding), make_part(padding + "b" + padding)]
    contents += [
        make_multipart(make_part("a"), make_base64_part(data, f"a/b; name={name}")) for data in "12" for name in "xy"
    ]
    raws = [
        *map(make_message, contents),
        make_message(make_part("a"), "re"),
        make_message(make_part("a")).replace(b"09:00", b"09:01"),
    ]
    assert len({MessageParser(field + raw).compute_identity() for raw in raws}) == len(raws)


_ORIGINAL = make_message(
    make_multipart(
        make_html_part("<!-- x --><a href=a>pass word</a>"),
        make_part("<b>café</b> \nfrom", "text/plain; charset=utf-8; format=flowed", "Content-Disposition: inline"),
        make_part("+AGE-", "text/plain; charset=us-ascii"),
        make_part(make_message(make_part("inner"), "forwarded").replace(b"Mei", b"Lee"), "message/rfc822"),
        make_base64_part("data", "image/png; name=a.png", "Content-ID: <one>"),
    ),
    "the offer",
)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<!-- x", "<!--> x"),
        ("href=a>", "href=a"),
        ("pass word", "password"),
        ("</b> \n", "</b>\n"),
        ("plain; charset=utf-8", "html; charset=utf-8"),
        ("utf-8; format", "gbk; format"),
        ("us-ascii", "utf-7"),
        ("flowed", "flowed; delsp=yes"),
        ("inline", "attachment"),
        ("mixed", "alternative"),
        ("<one>", "<two>"),
        ("image/png", "text/html"),
        ("a.png", "a.png .exe"),
        ("Lee <", "Boss <"),
        ("--edge--\n", "--edge\n--edge--\n"),
        ("--edge--\n", "--edge--\nmore\n"),
        ("the offer", "theoffer"),
        ("the offer", "the \u202eoffer"),
        ("the offer\n", "the offer\nSubject: more\n"),
        ("the offer\n", "the offer\nReply-To: a@example.org\n"),
        ("the offer\n", "the offer\nFrom: a@example.org\n"),
        ("the offer\n", "the offer\n" + "Cc:\n" * 300),
    ],
)
def test_near_duplicate_has_different_fingerprint(old, new):
    assert (
        MessageParser(_ORIGINAL.replace(old.encode(), new.encode(), 1)).compute_fingerprint()
        != MessageParser(_ORIGINAL).compute_fingerprint()
    )


def test_fingerprint_includes_field_after_bare_cr():
    original = MessageParser(b"X-A: b\n" + _ORIGINAL).compute_fingerprint()
    assert MessageParser(b"X-A: b\rX-B: c\n" + _ORIGINAL).compute_fingerprint() == original
    assert MessageParser(b"X-A: b\rReply-To: a@example.org\n" + _ORIGINAL).compute_fingerprint() != original


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"edge", b"another"),
        (b"Subject: the offer", b"Subject: [SPAM]\n " + make_encoded_word("the offer")),
        (b"; charset=us-ascii", b""),
        (b"; charset=utf-8", b';\n\tcharset="UTF-8"'),
        (b"base64\nContent-ID: <one>\n\nZGF0YQ==\n", b"7bit\nContent-ID: <one>\nX-MIME-Autoconverted: yes\n\ndata"),
        (b"</a>\n", b"</a>  \n\n"),
    ],
)
def test_equivalent_copy_has_same_fingerprint(old, new):
    assert old in _ORIGINAL
    assert (
        MessageParser(_ORIGINAL.replace(old, new)).compute_fingerprint()
        == MessageParser(_ORIGINAL).compute_fingerprint()
    )


def test_relay_line_wrapping_preserves_fingerprint():
    line = "x" * 2500
    wrapped = "\n ".join([line[:998], line[998:1995], line[1995:]])
    assert (
        MessageParser(make_message(make_part(wrapped))).compute_fingerprint()
        == MessageParser(make_message(make_part(line))).compute_fingerprint()
    )


def test_stored_hashes_never_change():
    """The expected identities were computed by release 1.0.0."""
    assert MessageParser(_ORIGINAL).compute_identity().hex() == "fa7c109991974a2f12baed917e674e24"
    assert (
        MessageParser(make_message(make_multipart(*[make_part("a")] * 3000))).compute_identity().hex()
        == "24b415db2768fce02c8f372af7a99e32"
    )
    assert (MessageParser(_ORIGINAL).compute_fingerprint().hex(), MessageParser(_ORIGINAL).compute_header_key()) == (
        "1679b15b1b13adcdda0aecf9f11c26f2",
        3478480655,
    )
