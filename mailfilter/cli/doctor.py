"""The `doctor` command. Exits 1 if a check finds an error, and 0 if there are only warnings."""

import argparse
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mailfilter.cli.options import configure_command, load_command_settings
from mailfilter.cli.terminal import escape_unprintable, print_json
from mailfilter.errors import ConfigError

if TYPE_CHECKING:
    from mailfilter.setup.findings import Finding


def define_doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--send", metavar="ADDRESS", type=_parse_recipient, help="send a test message to ADDRESS, and trace it"
    )
    configure_command(parser, _run_doctor, "mailfilter doctor", "mailfilter doctor --send li@example.org")


def _parse_recipient(text: str) -> str:
    if not (match := re.fullmatch(r"\s*<?(\w[\w.+='-]{0,63}@[\w.-]{1,253})>?\s*", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a mail address such as li@example.org")
    return match[1]


def _run_doctor(args: argparse.Namespace) -> int:
    findings = []
    for finding in _iter_findings(args):
        findings.append(finding)
        if not args.json:
            print(f"{finding.status:8} {finding.check:11} {escape_unprintable(finding.description)}", flush=True)
            if finding.remedy:
                print(f"{'':20} {escape_unprintable(finding.remedy)}")
    is_healthy = all(finding.status != "error" for finding in findings)
    if args.json:
        print_json({"healthy": is_healthy, "checks": [finding._asdict() for finding in findings]})
    return 0 if is_healthy else 1


def _iter_findings(args: argparse.Namespace) -> Iterator[Finding]:
    from mailfilter.setup.doctor import run_checks
    from mailfilter.setup.findings import Finding
    from mailfilter.setup.service import SITE_HOME

    # `init` uses the site's home even if root has a default home of its own.
    if os.geteuid() == 0 and not (args.home or os.environ.get("MAILFILTER_HOME")) and SITE_HOME.is_dir():
        args.home = str(SITE_HOME)
    try:
        settings = load_command_settings(args)
    except ConfigError as error:
        yield Finding("settings", "error", f"{error}.", "Correct that, and run doctor again.")
    else:
        yield from run_checks(settings, args.send)
