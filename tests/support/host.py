"""An isolated mail host: a mount namespace with in-memory overlays, in which tests add users and install files.

The recipes run with their real paths, users and groups, and the machine's /etc is never modified.
Requires root, and a Python that other users can run.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.commands import MAILFILTER, require_program, require_root, skip_missing_dependency
from tests.support.daemon import Daemon
from tests.support.recipes import DEPLOY_DIRECTORY, Recipes

HOME = "/var/lib/mailfilter"
_MOUNT_OVERLAYS_SCRIPT = """
    mount -t tmpfs -o mode=755 tmpfs "$1"
    for directory in /etc /var/lib /var/log /var/spool /usr/local; do
        mkdir -p "$1/upper$directory" "$1/work$directory"
        options="lowerdir=$directory,upperdir=$1/upper$directory,workdir=$1/work$directory"
        mount -t overlay -o "$options" overlay $directory
    done
    mount -t tmpfs -o mode=755 tmpfs /run
    # Hide any mailfilter installation of the real machine.
    rm -rf /var/lib/mailfilter /etc/systemd/system/mailfilter* /etc/dovecot/conf.d/*
    ln -sf "$2" /usr/local/bin/mailfilter
    echo ready
    exec cat
"""


class Host:
    """A context manager that links `command` on entry and, if `install` is set, runs deploy/systemd/install.sh.

    `nsenter_command` runs a command on the host. `checkout` contains a copy of deploy/ that uses `recipes.ports`.
    `homes` is also visible outside the namespace.
    """

    def __init__(self, *, install=True, command=MAILFILTER):
        require_root()
        self._should_install, self._command = install, command
        self._unshare, self._nsenter, self._setpriv = (
            require_program("unshare"),
            require_program("nsenter"),
            require_program("setpriv"),
        )
        require_program("systemd-sysusers")
        self.recipes = Recipes()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.checkout = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="host-")))
            self.homes = self.checkout / "homes"
            for directory in (self.checkout, self.homes, self.checkout / "layers"):
                directory.mkdir(exist_ok=True)
                directory.chmod(0o755)
            shutil.copytree(DEPLOY_DIRECTORY, self.checkout / "deploy")
            for file in filter(Path.is_file, (self.checkout / "deploy").rglob("*")):
                file.write_text(self.recipes.replace_ports(file.read_text()))
            command = [
                self._unshare,
                "--mount",
                "sh",
                "-ec",
                _MOUNT_OVERLAYS_SCRIPT,
                "-",
                self.checkout / "layers",
                self._command,
            ]
            namespace_process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, umask=0o022)
            if stack.enter_context(namespace_process).stdout.readline() != b"ready\n":
                skip_missing_dependency("a mount namespace with overlays")
            self._root = Path(f"/proc/{namespace_process.pid}/root")
            self.nsenter_command = [self._nsenter, f"--target={namespace_process.pid}", "--mount", "--root", "--wd"]
            if self.run("mailfilter --version", user="nobody", status=None).returncode:
                skip_missing_dependency("a Python and a checkout that other Unix users can run")
            if self._should_install:
                self.run("deploy/systemd/install.sh")
            self.exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        return self.exit_stack.__exit__(*exc_info)

    def resolve_path(self, path):
        """Return the path at which the host's `path` is accessible from outside the namespace."""
        return self._root / path.lstrip("/")

    def build_login_command(self, user, *privileges):
        """Return a command prefix that runs a program on the host as `user`, with a login environment."""
        group = self.run(f"id -g {user}").stdout.decode().strip() if user != "root" else "0"
        path = "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        login = [shutil.which("env"), "-i", "-C", self.checkout, path, f"HOME={self.homes / user}", f"LOGNAME={user}"]
        return [
            *self.nsenter_command,
            self._setpriv,
            f"--reuid={user}",
            f"--regid={group}",
            "--init-groups",
            *privileges,
            *login,
        ]

    def run(self, script, user="root", stdin=b"", status=0):
        command = [*self.build_login_command(user), "sh", "-ec", script]
        result = subprocess.run(command, input=stdin, capture_output=True, timeout=120, umask=0o022)
        assert status in (None, result.returncode), f"{script}: status {result.returncode}\n{result.stderr.decode()}"
        assert status is None or b"Traceback" not in result.stderr, result.stderr.decode()
        return result

    def add_user(self, user, *groups):
        """Create `user` with a Maildir, and return their home directory."""
        home = self.homes / user
        self.run(f"useradd --user-group --groups '{','.join(groups)}' --home-dir {home} {user}")
        self.run(f"install -d -m 700 -o {user} -g {user} {home}")
        self.run("umask 077; mkdir -p ~/Maildir/cur ~/Maildir/new ~/Maildir/tmp", user)
        return home

    def configure(self, lines):
        with self.resolve_path(f"{HOME}/config.toml").open("a") as config:
            config.write(lines + "\n")

    def build_unit_commands(self, name, key, **overrides):
        """Return the `key` commands of the unit `name`, with the user, variables and capabilities that systemd sets."""
        directory = self.resolve_path("/etc/systemd/system")
        files = [directory / name, *directory.glob(f"{name}.d/*")]
        lines = [line.partition("=") for file in files for line in file.read_text().splitlines()]

        def get_values(directive):
            return [value for line_key, _, value in lines if line_key == directive]

        [user] = get_values("User")
        for runtime_directory in get_values("RuntimeDirectory"):
            self.run(f"install -d -o {user} -g {user} /run/{runtime_directory}")
        capabilities = [value.removeprefix("CAP_").lower() for value in get_values("AmbientCapabilities")]
        privileges = [
            f"--{capability_set}-caps=+{capability}"
            for capability in capabilities
            for capability_set in ("inh", "ambient")
        ]
        variables = [assignment for value in get_values("Environment") for assignment in shlex.split(value)]
        prefix = [
            *self.build_login_command(user, "--no-new-privs", *privileges),
            *variables,
            *map("=".join, overrides.items()),
        ]
        return [[*prefix, *shlex.split(command.replace("$$", "$"))] for command in get_values(key)]

    def start_daemon(self):
        """Run the command of mailfilter.service until the Host exits."""
        [[*command, serve]] = self.build_unit_commands("mailfilter.service", "ExecStart")
        assert serve == "serve"
        return self.exit_stack.enter_context(Daemon(protocols="", command=command))

    def run_nightly(self, mailboxes):
        """Run the commands of mailfilter-nightly.service, and return their output."""
        commands = self.build_unit_commands("mailfilter-nightly.service", "ExecStart", MAILBOXES=mailboxes)
        return "".join(subprocess.check_output(command, text=True, timeout=120, umask=0o077) for command in commands)

    def install_model(self, home):
        """Copy the files of the trained `home` into the host's home."""
        for file in filter(Path.is_file, home.iterdir()):
            self.run(f"install -o mailfilter -g mailfilter -m 600 {shlex.quote(os.fspath(file))} {HOME}")
