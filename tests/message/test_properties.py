import tracemalloc
from email import message_from_bytes, policy
from email.message import EmailMessage

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mailfilter.message.excerpt import Excerpt, pack_excerpt, unpack_excerpt
from mailfilter.message.headers.parsing import Header
from mailfilter.message.parsing import MessageParser
from tests.message.adversarial import MESSAGE_FACTORIES
from tests.message.builders import BASE_HEADER, extract_words, make_html_part, make_message, make_part
from tests.message.invariants import FRAGMENTS, check_parsing_invariants

VOCABULARY = {
    "utf-8": "lamp Grüße 会议 會議 привет 안녕 😀 a=b -- <x> .",
    "gb18030": "lamp 会议 通知 下午 我们 开会",
    "big5": "lamp 會議 通知 下午 我們 開會",
    "iso-8859-1": "lamp Grüße café déjà ¿qué?",
    "koi8-r": "lamp привет завтра утром",
    "iso-2022-jp": "lamp 会議 です データ",
}


def make_phrase_strategy(charset, max_word_count):
    return st.lists(st.sampled_from(VOCABULARY[charset].split()), min_size=1, max_size=max_word_count).map(" ".join)


@st.composite
def generate_valid_message(draw, depth=0):
    mail = EmailMessage()
    part_type = draw(st.sampled_from(["text", "file", "mixed"] if depth < 2 else ["text", "file"]))
    if part_type == "text":
        charset = draw(st.sampled_from(list(VOCABULARY)))
        text = "\n".join(draw(st.lists(make_phrase_strategy(charset, 20), max_size=3)))
        mail.set_content(text, charset=charset, cte=draw(st.sampled_from(["8bit", "base64", "quoted-printable"])))
    elif part_type == "file":
        mail.set_content(draw(st.binary()), "application", "pdf", filename=draw(make_phrase_strategy("gb18030", 12)))
    else:
        mail.make_mixed()
        mail.set_boundary(f"level {depth}")
        for child in draw(st.lists(generate_valid_message(depth + 1), min_size=1, max_size=3)):
            mail.attach(child)
    return mail


@pytest.mark.slow
@settings(max_examples=600)
@given(st.binary() | st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=3), max_size=60).map(b"".join))
@example(make_part(b"\x1b.J\x1bNa", "text/plain; charset=iso-2022-jp"))
def test_arbitrary_bytes_satisfy_parsing_invariants(raw):
    check_parsing_invariants(raw)


@pytest.mark.slow
@settings(max_examples=200)
@given(
    generate_valid_message(),
    make_phrase_strategy("utf-8", 8),
    st.sampled_from([policy.default, policy.SMTP, policy.SMTPUTF8]),
)
def test_valid_message_parses_as_in_standard_library(mail, subject, output_policy):
    mail["Subject"] = subject
    raw = mail.as_bytes(policy=output_policy)
    expected, actual = message_from_bytes(raw, policy=policy.default), MessageParser(raw).parse_content()
    texts = [" ".join(leaf.get_content().split()) for leaf in expected.walk() if leaf.get_content_maintype() == "text"]
    names = " ".join(leaf.get_filename("") for leaf in expected.walk())
    assert actual.text == " ".join(dict.fromkeys(filter(None, texts)))
    assert actual.subject.split() == expected["Subject"].split()
    assert set(actual.file_names.split()) == set(names.split())


@pytest.mark.slow
@pytest.mark.parametrize("name", MESSAGE_FACTORIES)
def test_adversarial_message_parses_in_bounded_memory(name):
    check_parsing_invariants(BASE_HEADER + MESSAGE_FACTORIES[name](2000))  # warm up lazy imports and caches
    raw = BASE_HEADER + MESSAGE_FACTORIES[name](200_000)
    tracemalloc.start()
    try:
        MessageParser(raw).parse_content()
        assert tracemalloc.get_traced_memory()[1] < 100 * len(raw)
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("field", [b"X-Spam-Flag: YES\n", b"To: a\n", b"a:\n"])
def test_header_with_many_fields_parses_in_bounded_memory(field):
    raw = BASE_HEADER + field * (1_000_000 // len(field)) + b"Subject: lamps\n\nx"
    tracemalloc.start()
    try:
        assert MessageParser(raw).parse_content().subject == "lamps"
        assert tracemalloc.get_traced_memory()[1] < 5 * len(raw)
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "factory",
    [
        lambda: make_message(
            b"".join(
                b"Content-Type: multipart/mixed; boundary=%d\n\n--%d\n" % (depth, depth) for depth in range(20_000)
            )
            + make_html_part("l<b>amp</b>s")
        ),
        lambda: make_message(make_html_part("<b><div>" * 150_000 + "lamps" + "</div></b>" * 150_000)),
        lambda: make_message(make_html_part("l<b>amp</b>s"), "=?utf-8?q?a?= " * 150_000),
        lambda: make_message(make_part("x" * 300_000 + " lamps")),
    ],
    ids=["20,000 levels", "300,000 tags", "2 MB Subject", "300 KB line"],
)
def test_text_is_extracted_from_oversized_structures(factory):
    assert extract_words(factory())[-1] == "lamps"


def test_corrupt_excerpt_raises_value_error():
    packed = pack_excerpt(Excerpt.from_parsed(MessageParser(make_message(make_part("lamps"))).parse_content()))
    with pytest.raises(ValueError):
        unpack_excerpt(packed[:-1] + bytes([packed[-1] ^ 1]))


@given(st.lists(st.sampled_from([b"\n", b"\n ", b" ", b"\t", b"\r", b"\v", b":", b"To", b"to", b"x"]), max_size=14))
def test_field_value_is_independent_of_header_size(fragments):
    fields = b"".join(fragments)
    assert Header(b"a:\n" + fields).get(b"to") == Header(b"a:" + b"b" * 40_000 + b"\n" + fields).get(b"to")
