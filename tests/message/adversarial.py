"""Messages that maximize parsing cost. Each factory takes a size in bytes.

`python -m tests.message.adversarial MEGABYTES` prints the CPU time to parse and tokenize each message.
"""

import gzip
import sys
import time
from functools import cache

from mailfilter.message.parsing import MessageParser
from tests.message import attachment_builders as files
from tests.message.builders import BASE_HEADER, make_base64_part, make_html_part, make_part, tokenize_excerpt


def fill_to_size(unit, size):
    unit = unit.encode() if isinstance(unit, str) else unit
    return unit * (size // len(unit))


def fill_numbered(unit, size):
    unit = unit.encode() if isinstance(unit, str) else unit
    block = b"".join(unit.replace(b"@", b"%d%%" % number) for number in range(200))
    return b"".join(block.replace(b"%", b"%d" % number) for number in range(size // len(block) + 1))[:size]


def make_numbered_parts(unit, size):
    return make_part(fill_numbered(f"--b\n{unit}\n", size), "multipart/mixed; boundary=b")


def make_encoded_part(encoding, unit, size):
    return make_part(fill_to_size(unit, size), "text/plain", f"Content-Transfer-Encoding: {encoding}")


def make_nested_forwards(size):
    content = make_part(fill_to_size("=\n", size))
    return b"Content-Type: message/rfc822\nContent-Transfer-Encoding: quoted-printable\n\n" * 50 + content


def _make_body_factories(*units, content_type="text/plain"):
    return {
        f"{content_type} {unit[:30]!r}": lambda size, unit=unit: make_part(fill_to_size(unit, size), content_type)
        for unit in units
    }


def _make_field_factories(name, *units):
    return {
        f"{name} {unit!r}": lambda size, unit=unit: name + b": " + fill_to_size(unit, size) + b"\n\nx" for unit in units
    }


def _make_html_factories(*units):
    return {f"page {unit[:40]!r}": lambda size, unit=unit: make_html_part(fill_numbered(unit, size)) for unit in units}


def _make_repeated_attachment_factory(name, data):
    part = b"--b\n" + files.make_attachment(name, data) + b"\n"
    return lambda size: make_part(part * max(size // len(part), 1), "multipart/mixed; boundary=b")


def _make_attachment_factory(name, make_file):
    """Return a message factory. `make_file` takes the file size before base64 encoding."""
    return lambda size: files.make_attachment(name, make_file(size * 73 // 100))


def _make_zip_bomb_factory(member, unit):
    """Return a message factory that builds its small zip bomb on first use."""
    get_factory = cache(
        lambda: _make_repeated_attachment_factory(
            "a", files.make_zip({"xl/workbook.xml": "", member: fill_to_size(unit, 2_000_000)})
        )
    )
    return lambda size: get_factory()(size)


_CONTAINER_FACTORIES = {
    "many zips": _make_repeated_attachment_factory("a.zip", files.make_zip({"a.zip": files.make_zip({"b": ""})})),
    "many documents": _make_repeated_attachment_factory("a.doc", files.make_doc("a", "b")),
    "many messages": _make_repeated_attachment_factory(
        "a.eml", make_part(fill_to_size("--b\n", 2000), "multipart/mixed; boundary=b")
    ),
    "many pages": _make_repeated_attachment_factory("a.htm", "<p>x"),
    "many 7z": _make_repeated_attachment_factory("a.7z", files.make_7z(*["a"] * 5000)),
    "many gzips": _make_repeated_attachment_factory("a.gz", gzip.compress(files.make_tar(*["a"] * 200))),
    "zip names": _make_attachment_factory(
        "a.zip", lambda size: files.make_zip({f"{index}é": "" for index in range(min(size // 100, 50_000))})
    ),
    "rar names": _make_attachment_factory("a.rar", lambda size: files.make_rar4(*[b"\xe9\xe9\xe9"] * (size // 37))),
    "rar5 names": _make_attachment_factory("a.rar", lambda size: files.make_rar5(*[b"a"] * (size // 21))),
    "signed pieces": _make_attachment_factory("a.p7m", lambda size: files.make_signed_data(bytes(size // 5), 1)),
    "winmail files": _make_attachment_factory(
        "a", lambda size: files.make_tnef(*[(0x9002, b""), (0x8010, b"a.htm")] * (size // 27))
    ),
    "calendar lines": _make_attachment_factory(
        "a.ics", lambda size: files.make_invitation(fill_to_size('\nURL;"', size).decode())
    ),
    "looping sectors": _make_attachment_factory("a", lambda size: files.make_doc("a", "b")[:512] + bytes(size)),
    **{
        f"xml {unit!r}": _make_zip_bomb_factory("word/document.xml", unit)
        for unit in ("<", "<t>a ", "</p>", "<t ", "<t>&#65;中")
    },
}

MESSAGE_FACTORIES = {
    **_CONTAINER_FACTORIES,
    **_make_body_factories(
        "http://a ", "www.", "begin 644 a\n", "-----BEGIN A-----\n", "\u202ea", "a\u200b", "аA ", "a\u064c"
    ),
    **_make_body_factories("a \n", content_type="text/plain; format=flowed; delsp=yes"),
    **_make_field_factories(b"X-Spam-Flag", b"YES\nX-Spam-Flag: ", b"\nsubjec:", b"\nfrom "),
    **_make_field_factories(b"Reply-To", b"=?a?q?=E9=E9=E9?=x"),
    **_make_body_factories("█▀", "■\n"),
    **_make_body_factories(
        "<td></td>" * 8 + "x", "<td colspan=999 bgcolor=0>", ";base64," + "A" * 60, content_type="text/html"
    ),
    "tiny images": lambda size: make_numbered_parts("Content-Type: image/gif\n\nGIF89a@", size),
    "tiny PDFs": lambda size: make_numbered_parts("Content-Type: a/b; name=a.pdf\n\n@", size),
    "tiny parts": lambda size: make_numbered_parts("\n@", size),
    "tiny pages": lambda size: make_numbered_parts("Content-Type: text/html\n\n<b>@", size),
    "tiny foreign parts": lambda size: make_numbered_parts("\n@", size).replace(b"\n\n", b"\n\n\xe9\xf1\xe8\xe2\xe0 "),
    **_make_body_factories(
        "a", "a ", " ", "\n", "\r\n", "\r", "\0", ">", "\n>From ", "\n--", "\u200b", "中", "中 ", "é", "😀", "ﷺ"
    ),
    **_make_body_factories(b"\xff", b"\x81", b"\x1b$B", "\u0301\u0316", "a\u0430", "中x", "x" * 99 + "\n"),
    **_make_body_factories(b"+\xff", b"+!", b"+2AA-", content_type="text/plain; charset=utf-7"),
    **_make_body_factories(b"\x00\xd8", content_type="text/plain; charset=utf-16"),
    **_make_body_factories(b"\xd2", content_type="text/plain; charset=windows-1253"),
    **_make_body_factories(
        "<", "<b>", "<p>x", "</b>", "<a ", "<!--", "&", "&amp;", "<table><td>", "<noscript>", content_type="text/html"
    ),
    **_make_body_factories(
        b"<meta \xff", "<style>a{color:red}</style>", "<font color=red>x", "\0", content_type="text/html"
    ),
    **_make_html_factories(
        "<b style='color:#@;font:@px a;opacity:@'>x", "<b style='" + "top:@;" * 200 + "'>", "<x@ a@=1>", "</x@>"
    ),
    **_make_field_factories(
        b"Subject", b"a", b" ", b"\n ", b"=?a?q?", b"=?a?q?=FF=FE?==?b?q?=E9=E9=E9?=", b"[spam]", b"*", b"\xff"
    ),
    **_make_field_factories(b"Content-Type", b";name=", b" ", b"(", b';name="\\'),
    **_make_field_factories(b"Received", b" \n x", b"\nto: ", b"\nx", b"\n "),
    **_make_field_factories(b"Message-ID", b"x"),
    "attributes": lambda size: make_html_part(b"<a " + fill_numbered("a@=1 ", size) + b">"),
    "rules": lambda size: make_html_part(
        b"<style>" + fill_numbered(",".join("abcdefghij") + ",x .y@{top:@;font:@}", size)
    ),
    "braces": lambda size: make_html_part(b"<style>" + fill_to_size("{", size)),
    "classes": lambda size: make_html_part(
        b"<style>.a,b{" + b"top:1;" * 300 + b"}</style>" + fill_to_size("<b class='a a a a'>", size)
    ),
    "words": lambda size: make_part(fill_numbered("w@ ", size)),
    "long words": lambda size: make_part(fill_numbered("".join(map(str, range(500))) + "@" + "z" * 40 + " ", size)),
    "base64 runs": lambda size: make_encoded_part("base64", "QQ=", size),
    "base64 spaces": lambda size: make_encoded_part("base64", "\na b", size),
    "soft breaks": lambda size: make_encoded_part("quoted-printable", "= \n", size),
    "padded equals": lambda size: make_encoded_part("quoted-printable", "=" + " " * 999, size),
    "attachment": lambda size: make_base64_part(bytes(size * 3 // 4), "image/png"),
    "levels": lambda size: fill_numbered("Content-Type: multipart/mixed; boundary=@\n\n--@\n", size),
    "forwards": lambda size: fill_to_size("Content-Type: message/rfc822\n\nSubject: =?a?q?=E9=E9=E9=E9?=\n", size),
    "forwards with no gap": lambda size: fill_to_size("Content-Type: message/rfc822\nFrom x\n", size),
    "encoded forwards": make_nested_forwards,
    "empty parts": lambda size: make_part(fill_to_size("--b\n", size), "multipart/mixed; boundary=b"),
    "near delimiters": lambda size: make_part(fill_to_size("--bb\n", size), "multipart/mixed; boundary=b"),
    "text parts": lambda size: make_numbered_parts("\n@ " + "word@ " * 500, size),
    "html parts": lambda size: make_numbered_parts("Content-Type: text/html\n\n" + "<b style=top:@>@" * 200, size),
    "base64 parts": lambda size: make_numbered_parts("Content-Transfer-Encoding: base64\n\n@" + "QQ=" * 1000, size),
    "named parts": lambda size: make_numbered_parts(
        "Content-Type: a/b; name=@" + "=?a?q?=E9=E9=E9=E9?=x" * 50 + "\n", size
    ),
    "parameters": lambda size: make_numbered_parts("Content-Type: a/@" + ";name*1*=" * 90 + "\n", size),
    "part fields": lambda size: make_numbered_parts("subject:\n" * 5000, size),
}


if __name__ == "__main__":
    for name, factory in MESSAGE_FACTORIES.items():
        raw = BASE_HEADER + factory(int(float(sys.argv[1]) * 2**20))
        tokenize_excerpt(MessageParser(BASE_HEADER + factory(2000)).parse_content())  # warm up lazy imports and caches
        start = time.process_time()
        tokenize_excerpt(MessageParser(raw).parse_content())
        print(f"{1000 * (time.process_time() - start):8.1f} ms  {name}", flush=True)
