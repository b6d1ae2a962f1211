"""Builds small messages, and extracts their words as `explain` lists them."""

from base64 import b64encode, encodebytes

from mailfilter.classifier.features import join_text_fields
from mailfilter.message.excerpt import Excerpt
from mailfilter.message.parsing import MessageParser
from mailfilter.text.tokenizer import Tokenizer, TokenizerConfig

_TOKENIZER = Tokenizer(TokenizerConfig())
BASE_HEADER = b"From: Mei <mei@example.com>\nTo: lee@example.net\nDate: Mon, 2 Mar 2026 09:00:00 +0800\n"


def _to_bytes(content):
    return content.encode() if isinstance(content, str) else content


def make_part(body, content_type="text/plain; charset=utf-8", *fields):
    return b"\n".join([b"Content-Type: " + _to_bytes(content_type), *map(_to_bytes, fields), b"", _to_bytes(body)])


def make_base64_part(body, content_type="text/plain; charset=utf-8", *fields):
    return make_part(encodebytes(_to_bytes(body)), content_type, "Content-Transfer-Encoding: base64", *fields)


def make_html_part(html):
    return make_part(html, "text/html; charset=utf-8")


def make_multipart(*parts, subtype="mixed", boundary="edge"):
    delimiter = f"--{boundary}".encode()
    body = b"".join(delimiter + b"\n" + part + b"\n" for part in parts) + delimiter + b"--\n"
    return make_part(body, f'multipart/{subtype}; boundary="{boundary}"')


def make_message(content=b"\n", subject=""):
    return BASE_HEADER + b"Subject: " + _to_bytes(subject) + b"\n" + content


def make_encoded_word(data, label="utf-8"):
    return b"=?%s?b?%s?=" % (label.encode(), b64encode(_to_bytes(data)))


def make_distinct_words(count, stem="pad"):
    return " ".join(f"{stem}{number}" for number in range(count))


def tokenize_excerpt(parsed):
    return _TOKENIZER.tokenize(join_text_fields(Excerpt.from_parsed(parsed)))


def extract_words(raw):
    return tokenize_excerpt(MessageParser(raw).parse_content())


def extract_part_text(content):
    return MessageParser(make_message(content)).parse_content().text
