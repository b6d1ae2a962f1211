"""A spamd protocol client for the daemon's Unix sockets. A truncated response counts as a connection failure.

This module is on the fast path of `filter`, so it imports only `_socket` and modules that Python loads at startup.
"""

import _socket
import os
import time

from mailfilter.config.sockets import FILTER_SETTINGS, TIMEOUT_EXTENSION_PREFIX, ShortSocketPath

FILTER_BASE_TIMEOUT = 2.0
FILTER_MIN_BYTES_PER_SECOND = 20e6
CLASSIFY_TIMEOUT = 5.0
TRAINING_TIMEOUT = 120.0


def send_filter_request(socket_path: str, raw: bytes, user: str, flags: dict[str, str]) -> bytes | None:
    """Return the tagged message, or None if the daemon is unreachable, times out or rejects the settings."""
    timeout = FILTER_BASE_TIMEOUT + len(raw) / FILTER_MIN_BYTES_PER_SECOND
    try:
        error_status, _, message = _send_request(
            socket_path, "FILTER", _format_options_field(flags) + _format_user_field(user), raw, timeout
        )
    except OSError:
        return None
    return None if error_status else message or None


def send_classify_request(
    socket_path: str, raws: list[bytes], user: str, flags: dict[str, str], settings_digest: str
) -> bytes:
    """Return the daemon's JSON results for `raws`. Raises OSError, also if the daemon declines."""
    sizes = " ".join([str(len(raw)) for raw in raws])
    fields = (
        f"{_format_options_field(flags)}{_format_user_field(user)}Settings: {settings_digest}\r\nSizes: {sizes}\r\n"
    )
    error_status, _, body = _send_request(socket_path, "CLASSIFY", fields, b"".join(raws), CLASSIFY_TIMEOUT)
    if error_status:
        raise ConnectionError(error_status)
    return body


def send_tell_request(
    socket_path: str | os.PathLike[str], raw: bytes, spam: bool, user: str = "", variables: dict[str, str] | None = None
) -> str:
    """Train on `raw`, read from stdin, and return `new`, `known` or `relabelled`. Raises MailfilterError.

    On its private socket, the daemon declines unless its settings match the environment `variables`.
    """
    from mailfilter.errors import MailfilterError, TemporaryError

    fields = f"Message-class: {'spam' if spam else 'ham'}\r\nSet: local\r\nOrigin: -\r\n{_format_user_field(user)}"
    if variables:
        fields += _format_pairs_field("Variables", variables)
    try:
        error_status, response_fields, _ = _send_request(socket_path, "TELL", fields, raw, TRAINING_TIMEOUT)
    except PermissionError:
        raise MailfilterError(f"{socket_path}: permission denied; training requires teach_group membership") from None
    except OSError as error:
        raise TemporaryError(f"no response from {socket_path}: {error.strerror or error}") from None
    if error_status:
        code, _, cause = error_status.partition(" ")
        raise (TemporaryError if code == str(os.EX_TEMPFAIL) else MailfilterError)(f"{socket_path}: {cause}")
    return response_fields.get("outcome") or ("new" if "didset" in response_fields else "known")


def _format_options_field(flags: dict[str, str]) -> str:
    """Format `flags` and, with lower precedence, the MAILFILTER_* environment variables of FILTER_SETTINGS."""
    values = {name: value for name in FILTER_SETTINGS if (value := os.environ.get(f"MAILFILTER_{name.upper()}"))}
    return _format_pairs_field("Options", values | flags)


def _format_pairs_field(field_name: str, values: dict[str, str]) -> str:
    pairs = os.fsencode("\0".join(f"{name}={value}" for name, value in values.items()))
    return f"{field_name}: {pairs.hex()}\r\n"


def _format_user_field(user: str) -> str:
    return f"User: {''.join(user.split())}\r\n" if user else ""


def _send_request(
    path: str | os.PathLike[str], verb: str, fields: str, raw: bytes, timeout: float
) -> tuple[str, dict[str, str], bytes]:
    """Return (error status, response fields, body). The error status is "CODE TEXT", or "" on success."""
    deadline = time.monotonic() + timeout
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
    try:
        connection.settimeout(timeout)
        with ShortSocketPath(path) as short_path:
            connection.connect(short_path)
        connection.sendall(
            f"{verb} SPAMC/1.5\r\n{fields}Content-length: {len(raw)}\r\n\r\n".encode(errors="replace") + raw
        )
        chunks = []
        while True:
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            chunks.append(connection.recv(1 << 18))
            if not chunks[-1]:
                break
            if len(chunks) == 1 and chunks[0].startswith(TIMEOUT_EXTENSION_PREFIX):
                seconds, _, chunks[0] = chunks[0].removeprefix(TIMEOUT_EXTENSION_PREFIX).partition(b"\r\n")
                deadline += float(seconds)
    finally:
        connection.close()
    header, separator, body = b"".join(chunks).partition(b"\r\n\r\n")
    status_line, *lines = header.decode(errors="replace").split("\r\n")
    protocol, _, status = status_line.partition(" ")
    response_fields = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    error_status = "" if status.startswith("0 ") else status
    is_complete = (separator or error_status) and response_fields.get("content-length", "0") == str(len(body))
    if not (protocol.startswith("SPAMD/") and status and is_complete):
        raise ConnectionError("the response is truncated")
    return error_status, response_fields, body
