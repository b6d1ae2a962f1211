"""Parsing invariants that hold for any input, and the mail fragments from which random inputs are built."""

from mailfilter.classifier.signals.links import list_origins_by_domain
from mailfilter.message.attachments.budget import Budget
from mailfilter.message.attachments.rtf import extract_rtf_text, extract_wrapped_html
from mailfilter.message.display import format_message_lines
from mailfilter.message.excerpt import Excerpt, pack_excerpt, unpack_excerpt
from mailfilter.message.headers.upstream_filters import unwrap_spam_report
from mailfilter.message.html.links import Anchor
from mailfilter.message.parsing import MessageParser
from tests.message.builders import tokenize_excerpt

_CHARSET_LABELS = (
    "gbk big5 utf-8 utf-7 utf-16 utf-16be hz iso-2022-jp iso-2022-kr euc-kr shift_jis koi8-r tis-620".split()
)
_JOINED_FRAGMENTS = (
    "\n|\n\n|\r\n| |\0|From |>From |Subject: |X-Mailfilter: spam; prefix=%E4|[SPAM]|Content-Type: text/html\n\n|"
    "Content-Type: text/plain|Content-Type: multipart/alternative; boundary=b\n|Content-Type: message/rfc822\n|"
    "\n--b\n|\n--b--\n|Content-Transfer-Encoding: base64\n|Content-Transfer-Encoding: quoted-printable\n|"
    "Content-Disposition: attachment|; name*0*=|''|?=|=\n|=E4|QQ==|+2AA-|~{|\x1b$B|\x1b.J\x1bN|<meta charset=|"
    "<style>|</style>|@media screen{|.a,p>b{|}|/*|<p class=a |<b style='|'>|</b>|<table>|<td |<font color=|<a href=x>|"
    "<noscript>|<title>|<!--|&#xd800;|display:none;|font:0/0 a;|color:rgba(0,0,0,.0);|background:#fff;|clip:rect(|"
    "http://|www.|begin 644 a\n|-----BEGIN PGP MESSAGE-----\n|\u202e|; format=flowed; delsp=yes|BEGIN:VCALENDAR|"
    "Content-Transfer-Encoding: x-uuencode\n|\nX-ALT-DESC:|代｜开\n|<script>atob|"
    "{\\rtf1|{\\*\\fldinst |\\u-1|\\'b7|\\bin|"
    "!important|中|發 票|，|、|のデータ|ﾃﾞ|é|\u0301|\u200b|pаy|𝐚|ﷺ|İ"
)
FRAGMENTS = [fragment.encode() for fragment in _JOINED_FRAGMENTS.split("|")] + [b"\xff\xfe", b"\xb7\xa2", b"\x81"]
FRAGMENTS += [
    template.format(label).encode() for label in _CHARSET_LABELS for template in ("; charset={}\n", "=?{}?q?")
]


def check_format_invariants(data):
    """Call the parsers that never raise directly, because attachment extraction would suppress their exceptions."""
    assert "\ud800" not in extract_rtf_text(data, Budget(300_000), 1000)
    assert len(extract_wrapped_html(b"\\fromhtml1 " + data, Budget(300_000), 1000)) <= 1000
    rest = data[:300].decode(errors="replace")
    for host in ("www.google.com", "eu.protection.sophos.com", "urldefense.com"):
        assert len(list_origins_by_domain([Anchor(f"https://{host}/{rest}", "")], ())) == 1


def check_parsing_invariants(raw):
    message = MessageParser(raw)
    parsed = message.parse_content()
    excerpt = Excerpt.from_parsed(parsed)
    values = [value for item in parsed.links + parsed.attachments for value in item]
    assert unpack_excerpt(pack_excerpt(excerpt)) == excerpt
    assert sum(map(len, [*excerpt, parsed.reply_to, *values])) + len(values) < 60_000
    assert len(message.compute_identity()) == len(message.compute_fingerprint()) == 16
    assert all(tokenize_excerpt(parsed))
    assert not set("".join(values)) & set("\0\t\n")
    assert not set("".join(format_message_lines(unwrap_spam_report(raw)))) & set("\0\r\n\x1b\x9b\u202e")
    if b"\r" not in raw:
        copy = MessageParser(raw.replace(b"\n", b"\r\n"))
        assert (copy.parse_content(), copy.compute_identity()) == (parsed, message.compute_identity())
        assert (copy.compute_fingerprint(), copy.compute_header_key()) == (
            message.compute_fingerprint(),
            message.compute_header_key(),
        )
