"""Runs system programs and the recipes in deploy/. A failure raises MailfilterError with the program's message."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

from mailfilter.errors import MailfilterError

_PROGRAM_TIMEOUT = 300
_POLL_INTERVAL = 0.1
_MAX_ERROR_LINE_COUNT = 3
_PACKAGE_DIRECTORY = Path(__file__).parent


def get_recipe_path(name: str) -> Path:
    """Return the path of `name` in deploy/, which a wheel contains and a checkout has beside the package."""
    packaged_directory = _PACKAGE_DIRECTORY / "deploy"
    return (packaged_directory if packaged_directory.is_dir() else _PACKAGE_DIRECTORY.parents[1] / "deploy") / name


def get_own_command() -> Path:
    """Return the real path of the running `mailfilter` command."""
    command = Path(sys.argv[0])
    return (command if command.name == "mailfilter" else Path(sysconfig.get_path("scripts"), "mailfilter")).resolve()


def find_program(name: str) -> str | None:
    return shutil.which(name, path=_get_search_path())


def run_program(
    *command: str | Path, stdin: str = "", check: bool = True, **variables: str
) -> subprocess.CompletedProcess[str]:
    """Run `command` with additional environment `variables`. If `check` is set, raise on a nonzero exit status."""
    name = Path(command[0]).name
    try:
        result = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            env=os.environ | {"PATH": _get_search_path(), "LC_ALL": "C"} | variables,
            timeout=_PROGRAM_TIMEOUT,
            umask=0o022,
        )
    except OSError as error:
        raise MailfilterError(f"cannot run {name}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise MailfilterError(f"{name} did not finish in {_PROGRAM_TIMEOUT} s") from None
    if check and result.returncode:
        cause = "; ".join(result.stderr.strip().splitlines()[-_MAX_ERROR_LINE_COUNT:])
        raise MailfilterError(f"{name}: {cause or f'exit status {result.returncode}'}")
    return result


def run_recipe(name: str, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    return run_program(get_recipe_path(name), *arguments, stdin="", check=True, **variables)


def poll_until[T](get_result: Callable[[], T], timeout: float) -> T:
    """Call `get_result` until it returns a true value or `timeout` seconds have passed, and return the last result."""
    deadline = time.monotonic() + timeout
    while not (result := get_result()) and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
    return result


def _get_search_path() -> str:
    # Mail servers install into sbin, which `su` and ordinary users omit from PATH.
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/local/sbin", "/usr/sbin", "/sbin"])
