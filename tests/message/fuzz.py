"""Fuzzes the parser: `python -m tests.message.fuzz DIRECTORY -max_total_time=60`, with atheris installed.

DIRECTORY stores the corpus. Other arguments go to libFuzzer. It fails on an exception, a crash in a library's C code,
an input that takes 10 seconds, or 1 GB of memory.
"""

import sys
from importlib import import_module
from pathlib import Path

_ATTACHMENT_MODULES = ("archives", "calendar", "office", "outlook", "rtf", "smime", "tnef")


def main():
    import atheris

    with atheris.instrument_imports(include=["mailfilter"]):
        # The parser imports these lazily.
        for name in ("html.page", "fingerprint", *[f"attachments.{module}" for module in _ATTACHMENT_MODULES]):
            import_module(f"mailfilter.message.{name}")
        import_module("mailfilter.message.media.decoder")
        from mailfilter.message.media.drawings import iter_drawing_content
        from tests.message.invariants import check_format_invariants, check_parsing_invariants
    from tests.message.attachment_builders import make_message_with_attachment
    from tests.message.invariants import FRAGMENTS
    from tests.message.test_attachments import ARCHIVE_CASES, TEXT_CASES
    from tests.message.test_copies import MESSAGES
    from tests.message.test_media import FILE_FACTORIES, PAGE_FACTORIES, TEXT_FACTORIES
    from tests.message.test_mime import MIME_STRUCTURES

    def check_input(data):
        """Parse `data` as a message and as an attachment: the fuzzer cannot mutate a file usefully through base64."""
        check_parsing_invariants(data)
        check_parsing_invariants(make_message_with_attachment("a.p7m" if data.startswith(b"\x30") else "a", data))
        check_format_invariants(data)
        # The child process would hide an exception in this parser, and its coverage.
        list(iter_drawing_content(data.decode(errors="replace"), is_html=True))

    corpus_directory = Path(sys.argv[1])
    corpus_directory.mkdir(parents=True, exist_ok=True)
    bare_files = [data for data, _ in (TEXT_CASES | ARCHIVE_CASES).values()]
    bare_files += [FILE_FACTORIES[name]() for name in ("PNG", "Word", "Word 97", "PDF shapes")]
    bare_files += [make_drawing().encode() for make_drawing in (PAGE_FACTORIES | TEXT_FACTORIES).values()]
    for number, seed in enumerate([*MESSAGES.values(), *MIME_STRUCTURES.values(), *bare_files, b"".join(FRAGMENTS)]):
        (corpus_directory / f"seed-{number}").write_bytes(seed)
    dictionary_path = corpus_directory.with_suffix(".dict")
    dictionary_path.write_text(
        "".join('"' + "".join(f"\\x{byte:02x}" for byte in token) + '"\n' for token in FRAGMENTS)
    )
    defaults = [
        f"-dict={dictionary_path}",
        f"-artifact_prefix={corpus_directory}-",
        "-timeout=10",
        "-rss_limit_mb=1024",
    ]
    defaults += ["-max_len=10000"]
    atheris.Setup([sys.argv[0], *defaults, *sys.argv[1:]], check_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
