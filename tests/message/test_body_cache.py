"""Cached part content is reused only for a part with the same body, type and encoding."""

from mailfilter.message.parsing import MessageParser


def extract_text(body, content_type="text/plain", encoding="8bit"):
    return (
        MessageParser(f"Content-Type: {content_type}\nContent-Transfer-Encoding: {encoding}\n\n".encode() + body)
        .parse_content()
        .text
    )


def test_cache_key_includes_content_type_and_encoding():
    for _ in range(2):
        assert extract_text(b"<b>a=3Db</b>") == "<b>a=3Db</b>"
        assert extract_text(b"<b>a=3Db</b>", "text/html") == "a=3Db"
        assert extract_text(b"<b>a=3Db</b>", "text/html", "quoted-printable") == "a=b"


def test_bodies_of_equal_length_do_not_collide():
    for number in [*range(1000, 3000), *range(1000, 3000)]:
        assert extract_text(b"%d" % number) == str(number)
