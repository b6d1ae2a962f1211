"""The commented config, the systemd units and the container file."""

import json
import re
import shlex
import subprocess
import sys
import tomllib

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.config.settings import SETTING_FIELDS, Settings
from tests.deploy.messages import make_ham
from tests.support.commands import require_program
from tests.support.daemon import Daemon
from tests.support.host import HOME
from tests.support.next_hop import NextHop
from tests.support.recipes import DEFAULT_PORTS, DEPLOY_DIRECTORY

CONFIG = re.sub(r"(?m)^#(?=\w+ = )", "", (DEPLOY_DIRECTORY / "config.toml").read_text())


def test_example_config_lists_every_setting_with_its_default(home):
    assert tomllib.loads(CONFIG).keys() == SETTING_FIELDS.keys()
    home.mkdir()
    (home / "config.toml").write_text(CONFIG)
    documented, defaults = load_settings(home), Settings(home)
    for name in SETTING_FIELDS:
        assert getattr(defaults, name) in (getattr(documented, name), None, "", ()), name
    assert {name: getattr(documented, name).port for name in DEFAULT_PORTS} == DEFAULT_PORTS


def test_reinstall_keeps_config(host):
    host.configure("threshold = 7")
    assert not host.run("deploy/systemd/install.sh; mailfilter config check").stderr
    assert host.resolve_path(f"{HOME}/config.toml").read_text().endswith("threshold = 7\n")


def test_systemd_accepts_units(host):
    verify_command = (
        f"{require_program('systemd-analyze')} verify --recursive-errors=no /etc/systemd/system/mailfilter*[er]"
    )
    assert not host.run(verify_command).stderr
    host.run("echo ProtectSytem=full >> /etc/systemd/system/mailfilter.service.d/10-sandbox.conf")
    assert b"ProtectSytem" in host.run(verify_command, status=1).stderr


@pytest.mark.parametrize("unit", ["mailfilter", "mailfilter-nightly", "mailfilter-digest"])
def test_services_are_sandboxed(host, unit):
    """systemd's exposure score ranges from 0 to 100, and is 96 for a service with no sandbox."""
    host.run(
        f"{require_program('systemd-analyze')} security --offline=yes --threshold=25 /etc/systemd/system/{unit}.service"
    )


def test_nightly_job_expires_only_old_mail(trained_host):
    host = trained_host
    host.add_user("li")
    quarantine_script = f"""
import time
from mailfilter.config.loading import load_settings
from mailfilter.store.quarantine.queries import Quarantine
quarantine = Quarantine(load_settings("{HOME}"))
now = time.time()
for days in 29, 31:
    time.time = lambda: now - days * 86400
    quarantine.add(b"Subject: x", b"a@example.org", [b"b@example.net"], score=9, subject=str(days))
"""
    host.run(f"{sys.executable} -", stdin=quarantine_script.encode())
    host.run_nightly(f"{host.homes}/*/Maildir")
    assert json.loads(host.run("mailfilter quarantine list --json").stdout)["subject"] == "29"


def test_container_command_and_health_check_run_as_container_user(host):
    """This needs no container engine. `.ci/run` builds the wheel from only the files that the Containerfile copies."""
    last_stage = (DEPLOY_DIRECTORY / "Containerfile").read_text().rpartition("\nFROM ")[2]
    instructions = dict(line.split(" ", 1) for line in last_stage.splitlines()[1:])
    user, group = instructions["USER"].split(":")
    host.run(f"rm -r {HOME}; {instructions['RUN'].partition('&&')[0]}")
    command_prefix = [
        *host.nsenter_command,
        "setpriv",
        f"--reuid={user}",
        f"--regid={group}",
        "--clear-groups",
        "env",
        "-i",
        "HOME=/",
    ]
    command_prefix += ["PATH=/usr/local/bin:/usr/bin:/bin", *shlex.split(instructions["ENV"])]

    def is_healthy():
        return not subprocess.run(
            [*command_prefix, "sh", "-c", instructions["HEALTHCHECK"].removeprefix("CMD ")]
        ).returncode

    assert not is_healthy() and json.loads(instructions["CMD"]) == ["serve"]
    with (
        NextHop() as hop,
        Daemon("--relay", hop.address, command=command_prefix + json.loads(instructions["ENTRYPOINT"])) as daemon,
    ):
        assert is_healthy()
        assert daemon.send(make_ham()).startswith("250") and hop.messages
        assert daemon.stop() == 0
