"""SMTP wire format: dot-stuffing of DATA (RFC 5321, 4.5.2) and the addresses in MAIL and RCPT. No I/O.

Servers disagree on whether a bare LF or CR ends a line. The decoder accepts only CRLF around the final dot, and the
encoder emits no other sequence that a server could interpret as the end of DATA.
"""

import re

DATA_TERMINATOR = b"\r\n.\r\n"
# Lenient, because the next hop validates addresses. The pattern only has to find the end of the address.
_PATH_PATTERN = re.compile(rb'\s*(?:<((?:"(?:[^"\\]|\\.)*"|[^">])*|[^>]*)>|([^\s<]\S*))')
_BARE_LF_PATTERN = re.compile(rb"\n(?<!\r\n)")
_ORCPT_PATTERN = re.compile(rb"orcpt=rfc822;(.+)", re.I)
_XTEXT_ESCAPE_PATTERN = re.compile(rb"\+([0-9A-F]{2})", re.I)


def decode_smtp_data(data: bytes) -> bytes:
    """Undo dot-stuffing and normalize line endings to CRLF.

    `data` starts with the CRLF of the DATA command and ends with the CRLF before the final dot.
    """
    if b"\n." in data:
        # A client that sends bare LFs dot-stuffs after them too, but a single dot after a bare LF is content.
        data = data.replace(b"\n..", b"\r\n..").replace(b"\r\r\n..", b"\r\n..").replace(b"\r\n.", b"\r\n")
    return _normalize_line_endings(data[2:])


def encode_smtp_data(raw: bytes) -> bytes:
    """Return `raw` with CRLF line endings, dot-stuffed, and followed by the final dot."""
    data = _normalize_line_endings(raw if raw.endswith(b"\n") or not raw else raw + b"\n")
    if b"\r.\r" in data:
        data = data.replace(b"\r.\r", b"\r\n.\r").replace(b"\r.\r", b"\r\n.\r")  # twice, since matches overlap
    return b"".join((b"." if data.startswith(b".") else b"", data.replace(b"\n.", b"\n.."), b".\r\n"))


def _normalize_line_endings(data: bytes) -> bytes:
    if not _BARE_LF_PATTERN.search(data):
        return data
    return data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def parse_smtp_path(argument: bytes) -> tuple[bytes, list[bytes]] | None:
    """Parse the text after `MAIL FROM:` or `RCPT TO:` into (address without brackets, parameters), or return None."""
    match = _PATH_PATTERN.match(argument)
    return (match[1] or match[2] or b"", argument[match.end() :].split()) if match else None


def parse_original_recipient(parameters: list[bytes]) -> bytes:
    """Return the decoded address of RCPT's ORCPT parameter (RFC 3461, 4.2), or b"" if there is none."""
    xtext = next((match[1] for parameter in parameters if (match := _ORCPT_PATTERN.fullmatch(parameter))), b"")
    return _XTEXT_ESCAPE_PATTERN.sub(lambda escape: bytes.fromhex(escape[1].decode()), xtext)
