"""Runs the README's examples, and checks the links and source paths in the docs."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from mailfilter.demo.sample import load_held_out_mail, load_training_mail
from tests.support.commands import MAILFILTER, find_free_port, require_program
from tests.support.daemon import Daemon, SmtpClient
from tests.support.next_hop import NextHop

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SPAM = next(sample.raw for sample in load_held_out_mail() if sample.spam)


def read_code_blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / page).read_text())


@pytest.fixture
def user_home(tmp_path, monkeypatch):
    """Change to a temporary HOME that contains a Maildir and the spam message `message.eml`."""
    for index, sample in enumerate(load_training_mail()):
        maildir = tmp_path / "Maildir" / (".Junk" if sample.spam else "")
        for subdirectory in ("cur", "new", "tmp"):
            (maildir / subdirectory).mkdir(parents=True, exist_ok=True)
        (maildir / f"cur/{index}.host:2,S").write_bytes(sample.raw)
    (tmp_path / "message.eml").write_bytes(SPAM)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{Path(MAILFILTER).parent}{os.pathsep}{os.environ['PATH']}")


def filter_through_proxy(line):
    """Run the `serve` command `line` on free ports, send SPAM, and return the relayed message.

    The flags of `line` follow those that Daemon adds, so they take precedence.
    """
    port = find_free_port()
    with NextHop() as next_hop:
        flags = shlex.split(
            line.replace("127.0.0.1:10025", f"127.0.0.1:{port}").replace("127.0.0.1:10026", next_hop.address)
        )
        with Daemon(*flags[2:], protocols=""), SmtpClient(port) as client:
            client.send_command("EHLO test")
            assert client.send(SPAM).startswith("250")
        return next_hop.messages[0].raw


def test_readme_commands_succeed_and_tag_spam(user_home):
    filtered_messages = []
    for line in "".join(read_code_blocks("README.md", "sh")).splitlines():
        if line.startswith("mailfilter serve"):
            filtered_messages.append(filter_through_proxy(line))
            continue
        result = subprocess.run(["sh", "-c", line], capture_output=True)
        assert (result.returncode, result.stderr) == (0, b""), line
        assert result.stdout, line
        if line.startswith("mailfilter filter"):
            filtered_messages.append(result.stdout)
    assert filtered_messages
    assert all(raw.startswith(b"X-Spam-Flag: YES") for raw in filtered_messages)


def test_chinese_readme_commands_succeed(user_home):
    (script,) = read_code_blocks("docs/README.zh.md", "sh")
    assert subprocess.run(["sh", "-ec", script], capture_output=True, check=True).stdout


def test_readme_python_example_classifies_spam(user_home):
    subprocess.run([MAILFILTER, "train", "--mailbox", "Maildir"], check=True)
    (example,) = read_code_blocks("README.md", "python")
    assert subprocess.run([sys.executable, "-c", example], capture_output=True, check=True).stdout == b"spam\n"


def test_readme_make_targets_run_demo_and_tests():
    """Uses a dry run, because the targets install from the network. CI runs them in full."""
    targets = re.findall(r"\$ make (\w+)", "".join(read_code_blocks("README.md", "console")))
    dry_runs = [
        subprocess.check_output([require_program("make"), "-sn", target], cwd=ROOT, text=True) for target in targets
    ]
    assert [dry_run.splitlines()[-1].split(" --")[0] for dry_run in dry_runs] == [
        ".venv/bin/mailfilter demo",
        ".venv/bin/pytest",
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_architecture_source_paths_exist():
    source_paths = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert source_paths
    assert [name for name in source_paths if not (ROOT / "mailfilter" / name).exists()] == []
