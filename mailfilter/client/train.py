"""The fast path of `train --spam -` and `train --ham -`, which a mail server runs synchronously for each moved message.

It sends one uncompressed message to a running daemon. Other input or flags, and their errors, go to the full command.
"""

import os
import sys

from mailfilter.client.filter import has_config, warn
from mailfilter.client.flags import parse_simple_flags
from mailfilter.client.spamc import send_tell_request
from mailfilter.config.home import get_default_home
from mailfilter.config.sockets import get_private_socket_path
from mailfilter.errors import MailfilterError, TemporaryError

COUNTS_TEMPLATE = "{new} new, {known} already known, {relabelled} relabelled, {skipped} skipped"


def train_through_daemon(arguments: list[str]) -> int | None:
    """Return the exit status, or None if the full command must run. In that case stdin can still be read in full."""
    dash_index = arguments.index("-") if "-" in arguments else 0
    label = arguments[dash_index - 1] if dash_index else ""
    flags = parse_simple_flags(arguments[: dash_index - 1] + arguments[dash_index + 1 :], ("socket",))
    if label not in ("--ham", "--spam") or flags is None:
        return None
    home = os.path.expanduser(flags.get("home") or get_default_home())
    configured_socket = flags.get("socket") or os.environ.get("MAILFILTER_SOCKET")
    socket_path = (
        os.path.expanduser(configured_socket.removeprefix("unix:"))
        if configured_socket
        else get_private_socket_path(home)
    )
    if sys.stdin is None or (has_config(home) if configured_socket else not os.path.exists(socket_path)):
        return None
    # The daemon on the private socket has read config.toml, but cannot see this process's environment variables.
    variables = {} if configured_socket else _get_training_variables()
    try:
        raw = sys.stdin.buffer.read()
        if _is_single_message(raw):
            counts = {"new": 0, "known": 0, "relabelled": 0, "skipped": 0}
            counts[send_tell_request(socket_path, raw, label == "--spam", flags.get("for", ""), variables)] = 1
            print(COUNTS_TEMPLATE.format(**counts), flush=True)
            return 0
    except (OSError, KeyboardInterrupt) as error:
        warn(str(error) or "interrupted")
        return 1
    except MailfilterError as error:
        if configured_socket:
            warn(str(error))
            return os.EX_TEMPFAIL if isinstance(error, TemporaryError) else 1
    _restore_stdin(raw)
    return None


def _get_training_variables() -> dict[str, str]:
    """Return the MAILFILTER_* variables, except the home's and those for IMAP, which stdin does not need."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith("MAILFILTER_") and not name.startswith(("MAILFILTER_HOME", "MAILFILTER_IMAP_"))
    }


def _is_single_message(raw: bytes) -> bool:
    """Return whether `raw` starts with a header field (so it is not an mbox or compressed) and has a From field."""
    header = b"\n" + raw[:100_000].replace(b"\r", b"").partition(b"\n\n")[0].lower()
    return header[1:].partition(b":")[0].replace(b"-", b"").isalnum() and b"\nfrom:" in header


def _restore_stdin(raw: bytes) -> None:
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.write(raw)
        file.seek(0)
        os.dup2(file.fileno(), 0)
