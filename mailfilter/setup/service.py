"""Installs, starts, reloads and stops the site's daemon. Raises MailfilterError.

Where systemd is not running, as in a container, the daemon is started as a detached process.
"""

import glob
import grp
import os
import pwd
import shutil
import signal
import socket
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path

from mailfilter.config.loading import FILE_NAME
from mailfilter.config.sockets import ShortSocketPath, get_private_socket_path
from mailfilter.config.values import Address
from mailfilter.errors import MailfilterError
from mailfilter.setup.journal import StepData
from mailfilter.setup.plan import Component, Plan, Step
from mailfilter.setup.programs import get_own_command, get_recipe_path, poll_until, run_program, run_recipe
from mailfilter.store.daemon_lock import is_daemon_running

# These values are fixed by the files in deploy/systemd.
SITE_HOME = Path("/var/lib/mailfilter")
SITE_COMMAND = Path("/usr/local/bin/mailfilter")
SCORE_GROUP = "mailfilter-score"
DEFAULT_MAILBOXES = "/home/*/Maildir"
_USER = "mailfilter"
_RUNTIME_DIRECTORY = Path("/run/mailfilter")
_UNIT_DIRECTORY = Path("/etc/systemd/system")

_MAILBOXES_DROP_IN = _UNIT_DIRECTORY / "mailfilter-nightly.service.d/20-mailboxes.conf"
_LOG_PATH = Path("/var/log/mailfilter.log")
_START_TIMEOUT, _STOP_TIMEOUT, _CONNECT_TIMEOUT = 60, 120, 5


def is_systemd_running() -> bool:
    return Path("/run/systemd/system").is_dir()  # the test of sd_booted(3)


def get_log_hint() -> str:
    return "`journalctl -u mailfilter`" if is_systemd_running() else str(_LOG_PATH)


def list_disabled_units() -> list[str]:
    units = "mailfilter.service", "mailfilter-nightly.timer"
    return [unit for unit in units if run_program("systemctl", "is-enabled", unit, check=False).returncode]


def add_installation_steps(plan: Plan, mailbox_patterns: Sequence[str]) -> None:
    """Add the steps that install the units. The nightly job will train on the globs `mailbox_patterns`."""
    command = get_own_command()
    if is_systemd_running() and any(command.is_relative_to(directory) for directory in ("/home", "/root")):
        raise MailfilterError(f"the service cannot access {command}; install it with deploy/install-program.sh")
    if SITE_COMMAND.resolve() != command and (SITE_COMMAND.is_symlink() or not SITE_COMMAND.exists()):
        description = f"Link {SITE_COMMAND} to {command}"
        plan.steps.append(Step(UNITS, description, lambda: _create_command_link(command), [str(SITE_COMMAND)], {}))
    if not _is_installed():
        root_home = glob.escape(str(Path.home() / ".local/share/mailfilter"))
        patterns = [f"{_UNIT_DIRECTORY}/mailfilter*", f"{_UNIT_DIRECTORY}/mailfilter*/*", root_home]
        patterns.append("/etc/sysusers.d/mailfilter.conf")
        description = f"Install the user {_USER}, its home {SITE_HOME} and the systemd units"
        plan.steps.append(Step(UNITS, description, lambda: run_recipe("systemd/install.sh").stderr, patterns, {}))
    mailboxes = " ".join(mailbox_patterns)
    if mailboxes not in ("", DEFAULT_MAILBOXES) and not _MAILBOXES_DROP_IN.exists():
        description = f"Train nightly on {mailboxes}"
        plan.steps.append(Step(UNITS, description, lambda: _set_mailboxes(mailboxes), [str(_MAILBOXES_DROP_IN)], {}))


def add_start_step(plan: Plan) -> None:
    """Add the step that starts the daemon and enables the units, unless both are done."""
    must_start, units = not is_daemon_running(SITE_HOME), []
    if is_systemd_running():
        units = list_disabled_units()
    else:
        plan.notes.append(
            f"systemd is not running. Arrange to run `mailfilter serve` as the user {_USER} at boot, "
            "and `mailfilter train --mailbox PATH` nightly."
        )
    actions = ["start the daemon"] * must_start + [f"enable {' and '.join(units)}"] * bool(units)
    if actions:
        data = {"must_start": must_start, "units": units}
        plan.steps.append(Step(DAEMON, ", and ".join(actions).capitalize(), lambda: _start_service(data), [], data))


def add_group_member_step(plan: Plan, user: str) -> None:
    """Add the step that lets the Unix user `user` score, unless it can already."""
    if not any(group.gr_name == SCORE_GROUP and user in group.gr_mem for group in grp.getgrall()):
        command = "gpasswd", "--add", user, SCORE_GROUP
        description = f"Add {user} to the group {SCORE_GROUP}"
        plan.steps.append(Step(GROUP_MEMBER, description, lambda: run_program(*command).stderr, [], {"user": user}))


def reload_daemon(home: Path) -> None:
    _send_signal(home, signal.SIGHUP)


def find_daemon_pid(home: Path) -> int:
    """Return the PID of the main process. The private socket's peer is that process, or a worker that it forked."""
    with _connect(Address(path=get_private_socket_path(home))) as connection:
        pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if not pid:
        raise MailfilterError(f"cannot signal the daemon of {home}, which runs in another PID namespace")
    parent_pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    is_worker = (
        parent_pid and Path(f"/proc/{parent_pid}/cmdline").read_bytes() == Path(f"/proc/{pid}/cmdline").read_bytes()
    )
    return parent_pid if is_worker else int(pid)


def is_listening(address: Address) -> bool:
    try:
        _connect(address).close()
    except OSError:
        return False
    return True


def wait_for_listener(address: Address) -> None:
    if not poll_until(lambda: is_listening(address), _START_TIMEOUT):
        raise MailfilterError(f"the daemon does not listen on {address}; see {get_log_hint()}")


def _connect(address: Address) -> socket.socket:
    if not address.path:
        return socket.create_connection((address.host, address.port), _CONNECT_TIMEOUT)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_CONNECT_TIMEOUT)
    try:
        with ShortSocketPath(address.path) as path:
            connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def _send_signal(home: Path, signal_number: int) -> None:
    """Signal the daemon of `home`, if it is running. While it starts or stops, it has the lock but no socket."""
    private_socket = Address(path=get_private_socket_path(home))
    if not poll_until(lambda: not is_daemon_running(home) or is_listening(private_socket), _STOP_TIMEOUT):
        raise MailfilterError(f"the daemon does not respond on {private_socket}; restart it")
    if is_daemon_running(home):
        os.kill(find_daemon_pid(home), signal_number)


def _is_installed() -> bool:
    """Return whether the home exists and the installed units are those of this release."""
    recipes = {_UNIT_DIRECTORY / path.name: path for path in get_recipe_path("systemd").glob("mailfilter*")}
    recipes[_UNIT_DIRECTORY / "mailfilter.service.d/10-sandbox.conf"] = get_recipe_path("systemd/sandbox.conf")
    return (SITE_HOME / FILE_NAME).exists() and all(
        path.exists() and path.read_bytes() == recipe.read_bytes() for path, recipe in recipes.items()
    )


def _create_command_link(command: Path) -> None:
    SITE_COMMAND.unlink(missing_ok=True)
    SITE_COMMAND.symlink_to(command)


def _set_mailboxes(mailboxes: str) -> None:
    _MAILBOXES_DROP_IN.write_text(f'[Service]\nEnvironment="MAILBOXES={mailboxes}"\n')
    _MAILBOXES_DROP_IN.chmod(0o644)


def _reload_units(_: StepData) -> None:
    if is_systemd_running():
        run_program("systemctl", "daemon-reload")


def _start_service(data: StepData) -> None:
    if data["units"]:
        run_program("systemctl", "enable", *data["units"])
    if is_systemd_running():
        units = ["mailfilter.service"] * data["must_start"] + [unit for unit in data["units"] if unit.endswith("timer")]
        if units:
            run_program("systemctl", "start", *units)
    elif data["must_start"]:
        _start_detached_daemon()


def _start_detached_daemon() -> None:
    user = pwd.getpwnam(_USER)
    _RUNTIME_DIRECTORY.mkdir(exist_ok=True)
    _RUNTIME_DIRECTORY.chmod(0o755)
    shutil.chown(_RUNTIME_DIRECTORY, user.pw_uid, user.pw_gid)
    _LOG_PATH.touch(0o600)
    with _LOG_PATH.open("ab") as log_file:
        process = subprocess.Popen(
            [SITE_COMMAND, "serve"],
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            cwd="/",
            env={"MAILFILTER_HOME": str(SITE_HOME), "HOME": str(SITE_HOME), "PATH": os.defpath},
            user=user.pw_uid,
            group=user.pw_gid,
            extra_groups=os.getgrouplist(_USER, user.pw_gid),
            umask=0o077,
            start_new_session=True,
        )
    private_socket = Address(path=get_private_socket_path(SITE_HOME))
    if not poll_until(lambda: process.poll() is not None or is_listening(private_socket), _START_TIMEOUT):
        process.kill()
        process.wait()
    if process.poll() is not None:
        raise MailfilterError(f"the daemon did not start; see {_LOG_PATH}")


def _stop_service(data: StepData) -> None:
    if is_systemd_running():
        # `disable` fails on a unit that has no file, which needs no disabling.
        for unit in filter(lambda unit: (_UNIT_DIRECTORY / unit).exists(), data["units"]):
            run_program("systemctl", "disable", *["--now"] * unit.endswith("timer"), unit)
        if data["must_start"] and (_UNIT_DIRECTORY / "mailfilter.service").exists():
            run_program("systemctl", "stop", "mailfilter.service")
    elif data["must_start"]:
        _send_signal(SITE_HOME, signal.SIGTERM)
        if not poll_until(lambda: not is_daemon_running(SITE_HOME), _STOP_TIMEOUT):
            raise MailfilterError(f"the daemon did not stop in {_STOP_TIMEOUT} s; see {_LOG_PATH}")


def _remove_group_member(data: StepData) -> None:
    run_program("gpasswd", "--delete", data["user"], SCORE_GROUP, check=False)  # fails if already removed


UNITS = Component("units", _reload_units)
DAEMON = Component("daemon", revert=_stop_service)
GROUP_MEMBER = Component("group member", revert=_remove_group_member)
