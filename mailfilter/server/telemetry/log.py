"""The daemon's log, on stderr. Each line is a single write, so workers' lines never interleave. Never raises."""

import os
import time
import traceback
from functools import lru_cache

MAX_LINE_LENGTH = 4000  # below PIPE_BUF (4096 bytes), so a write to a pipe is atomic
MAX_VALUE_LENGTH = 1000

# The systemd journal adds its own timestamps.
_TIMESTAMP_FORMAT = "" if "JOURNAL_STREAM" in os.environ else "%Y-%m-%dT%H:%M:%SZ "


def write_line(text: str) -> None:
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:MAX_LINE_LENGTH])
    line = f"{_format_timestamp(int(time.time()))}mailfilter[{os.getpid()}]: {text}\n".encode()
    if len(line) > MAX_LINE_LENGTH:
        line = line[:MAX_LINE_LENGTH].decode(errors="ignore").rstrip("\n").encode() + b"\n"
    try:  # noqa: SIM105 (hot path)
        os.write(2, line)
    except OSError:
        pass


def write_fields(fields: dict[str, str | bytes]) -> None:
    """Log the non-empty `fields` as `key=value` pairs. Values are quoted so that mail content cannot inject a key."""
    pairs = []
    for key, value in fields.items():
        if value:
            text = value[:MAX_VALUE_LENGTH]
            if isinstance(text, bytes):
                text = text.decode(errors="backslashreplace")
            if " " in text or '"' in text or "=" in text or "\\" in text:
                text = '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
            pairs.append(f"{key}={text}")
    write_line(" ".join(pairs))


def describe_exception(error: BaseException) -> str:
    """Format the type and location of `error` on one line. Its text may quote mail, so only an OSError's is shown."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    locations = ", ".join(f"{os.path.basename(frame.filename)}:{frame.lineno}" for frame in reversed(frames))
    return f"unexpected {type(error).__name__} at {locations}" + (f": {error}" if isinstance(error, OSError) else "")


@lru_cache(maxsize=1)
def _format_timestamp(second: int) -> str:
    return time.strftime(_TIMESTAMP_FORMAT, time.gmtime(second))
