"""The `filter` command: copies a message from stdin to stdout, with the filter's header fields prepended.

The exit status is 0 only after the whole message is written. Otherwise it is 75 (EX_TEMPFAIL), on which delivery
agents keep the original. Unless the request to the daemon fails, only `os`, `sys` and `_socket` are imported.
"""

import os
import sys

from mailfilter.client.spamc import send_filter_request
from mailfilter.config.home import get_default_home
from mailfilter.config.sockets import FILTER_SETTINGS, get_private_socket_path


def filter_message(home: str | None, user: str, flags: dict[str, str]) -> int:
    try:
        os.set_blocking(0, True)
        os.set_blocking(1, True)
        with open(0, "rb", closefd=False) as stdin:
            raw = stdin.read()
        home_directory = os.path.expanduser(home or get_default_home())
        output = memoryview(
            _filter_without_config(raw, home_directory, user, flags)
            or _filter_with_config(raw, home_directory, user, flags)
        )
        while output:
            output = output[os.write(1, output) :]
    except BaseException as error:
        warn(str(error) or type(error).__name__)
        return os.EX_TEMPFAIL
    return 0


def _filter_without_config(raw: bytes, home: str, user: str, flags: dict[str, str]) -> bytes | None:
    """Return the daemon's output, or None if the request fails or this process must parse config.toml first.

    The daemon on the private socket of `home` reads config.toml on the client's behalf.
    """
    socket_path = flags.get("socket") or os.environ.get("MAILFILTER_SOCKET")
    if not socket_path:
        return send_filter_request(get_private_socket_path(home), raw, user, flags)
    if has_config(home):
        return None
    return _filter_via_socket(os.path.expanduser(socket_path.removeprefix("unix:")), raw, user, flags)


def _filter_with_config(raw: bytes, home: str, user: str, flags: dict[str, str]) -> bytes:
    from mailfilter.config.loading import load_settings

    settings = load_settings(home, flags)
    if settings.socket and has_config(home):
        from pathlib import Path

        from mailfilter.config.loading import collect_setting_values

        values = {
            name: entry.value
            for name, entry in collect_setting_values(Path(home).absolute(), flags, os.environ).items()
        }
        formatted_values = {
            name: ",".join(map(str, value)) if type(value) is tuple else str(value) for name, value in values.items()
        }
        options = {name: formatted_values[name] for name in formatted_values.keys() & FILTER_SETTINGS}
        if settings.rules:
            import json

            options["rules"] = json.dumps([rule.to_table() for rule in settings.rules])
        if tagged_message := _filter_via_socket(str(settings.socket), raw, user, options):
            return tagged_message

    from mailfilter.engine import Filter
    from mailfilter.message.envelope import parse_recorded_envelope
    from mailfilter.message.headers.tagging import add_tag

    tag = Filter(settings=settings).decide_isolated(raw, parse_recorded_envelope(raw, user)).tag
    if tag.reason == "error":
        warn(dict(tag.notes)["cause"])
    return add_tag(raw, tag)


def _filter_via_socket(socket_path: str, raw: bytes, user: str, flags: dict[str, str]) -> bytes | None:
    tagged_message = send_filter_request(socket_path, raw, user, flags)
    if tagged_message is None:
        warn(f"no response from {socket_path}; scoring without the daemon")
    return tagged_message


def has_config(home: str) -> bool:
    return os.path.lexists(os.path.join(home, "config.toml"))


def warn(text: str) -> None:
    from contextlib import suppress

    from mailfilter.text.printable import escape_unprintable

    with suppress(OSError):
        os.write(2, f"mailfilter: {escape_unprintable(text)}\n".encode(sys.getfilesystemencoding(), "backslashreplace"))
