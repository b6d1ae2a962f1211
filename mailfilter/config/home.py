"""Locates the home (state) directory. Imports only `os`, because the fast path of `filter` uses it."""

import os


def get_default_home() -> str:
    data_directory = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return os.path.expanduser(os.environ.get("MAILFILTER_HOME") or os.path.join(data_directory, "mailfilter"))
