"""HTML parsing time, beside turbohtml building the trees:  python -m benchmarks.html_parsing DIRECTORY

Each part is parsed once, so the style cache helps only as much as it would on a real mail stream.
"""

import email
import sys
import time
from pathlib import Path

import turbohtml

from mailfilter.message.body.extraction import MAX_HTML_TAG_COUNT
from mailfilter.message.html.page import parse_page
from mailfilter.message.mime.charsets import decode_html

LONG_PART_LENGTH = 40_000


def iter_html_parts(directory):
    for path in sorted(filter(Path.is_file, Path(directory).rglob("*"))):
        for part in email.message_from_bytes(path.read_bytes()).walk():
            if part.get_content_type() == "text/html":
                yield decode_html(part.get_payload(decode=True), (part.get_content_charset() or "").encode())


def measure_parse_times(parse, pages):
    times = []
    for page in pages:
        start = time.thread_time()
        parse(page)
        times.append(time.thread_time() - start)
    return times


def main(directory):
    pages = list(iter_html_parts(directory))
    peer, ours = [], []
    # Interleaved, so that load on the machine affects both equally.
    for start in range(0, len(pages), 100):
        peer += measure_parse_times(turbohtml.parse, pages[start : start + 100])
        ours += measure_parse_times(lambda page: parse_page(page, MAX_HTML_TAG_COUNT), pages[start : start + 100])
    for name, min_length in ("All parts", 0), ("Parts of 40 KB or more", LONG_PART_LENGTH):
        if indexes := [index for index, page in enumerate(pages) if len(page) >= min_length]:
            reading, parsing = (sum(times[index] for index in indexes) / len(indexes) * 1e6 for times in (ours, peer))
            print(f"{name} ({len(indexes)}): ours {reading:.0f} µs, parse {parsing:.0f} µs, {reading / parsing:.1f}x")


if __name__ == "__main__":
    main(sys.argv[1])
