"""Behavior common to all commands: help, completion, color, pipes, locales and progress bars."""

import os
import pty
import re
import select
import shlex
import signal
import subprocess
import termios
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from mailfilter import __version__
from mailfilter.cli.main import COMMANDS, build_parser
from tests.support.commands import MAILFILTER, require_program, run_mailfilter, wait_until
from tests.support.mail import make_message, make_sample
from tests.training.helpers import get_class_counts, make_samples, run_json, run_json_lines, write_messages

CHINESE_SPAM = make_message("发票，优惠，中奖，促销", "免费 \x1b[2J贷款")


def iter_parsers(parser):
    yield parser
    for action in parser._actions:
        for subparser in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from iter_parsers(subparser)


@pytest.mark.parametrize("parser", list(iter_parsers(build_parser(COMMANDS))), ids=lambda parser: parser.prog)
def test_help_examples_parse(parser):
    examples = re.findall(r"\bmailfilter ([^<>|\n]+)", parser.format_help().partition("\nexample")[2])
    assert examples
    for arguments in map(shlex.split, examples):
        assert callable(build_parser(arguments[:1]).parse_args(arguments).run)


def test_version_flag_prints_version_and_no_arguments_print_help():
    assert run_mailfilter("--version").stdout.decode() == f"mailfilter {__version__}\n"
    assert all(name.encode() in run_mailfilter().stdout for name in COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("trian", "invalid choice: 'trian'"),
        ("--home here status", "the command comes first"),
        ("train", "give --ham, --spam or --mailbox"),
        ("train --ham - --spam -", "only once"),
        ("classify - -", "only once"),
        ("evaluate --ham - --spam -", "only once"),
        ("evaluate --ham .", "give both"),
        ("words --top 0", "above 0"),
        ("status --jsno", "unrecognized arguments: --jsno"),
    ],
)
def test_usage_error_prints_one_line_and_exits_75(arguments, expected):
    [line] = run_mailfilter(*arguments.split(), status=75).stderr.decode().splitlines()
    assert expected in line


def test_bash_completes_commands_flags_and_their_values(tmp_path):
    (tmp_path / "script").write_bytes(run_mailfilter("completion", "bash").stdout)

    def get_completions(*arguments):
        script = f"""source {tmp_path}/script; COMP_WORDS=(mailfilter "$@"); COMP_CWORD=$#
            $(complete -p mailfilter | sed 's/.*-F \\([^ ]*\\).*/\\1/'); echo "${{COMPREPLY[@]}}" """
        return subprocess.check_output(
            [require_program("bash"), "-c", script, "-", *arguments], cwd=tmp_path, text=True
        ).split()

    assert get_completions("cl") == ["classify"]
    assert get_completions("train", "--mail") == ["--mailbox"]
    assert get_completions("train", "--ham", "scr") == ["script"]
    assert get_completions("classify", "--scorer", "b") == ["bayes"]


@pytest.mark.parametrize("shell", ["zsh", "tcsh"])
def test_completion_supports_other_shells(shell):
    assert b"quarantine" in run_mailfilter("completion", shell).stdout


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", ["--help", "classify -", "explain --json", "words --top", "config show"])
def test_broken_pipe_exits_silently(trained_filter, arguments, unbuffered):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with open(write_fd, "wb") as broken_pipe:
        options = {
            "stdout": broken_pipe,
            "stderr": subprocess.PIPE,
            "env": os.environ | {"PYTHONUNBUFFERED": unbuffered},
        }
        result = subprocess.run([MAILFILTER, *arguments.split()], input=CHINESE_SPAM, **options)
    assert result.stderr == b""
    assert result.returncode in (141, 0 if arguments == "--help" else 141)


def run_in_shell(line, stdin=CHINESE_SPAM):
    return subprocess.run(["sh", "-c", f'"$0" {line}', MAILFILTER], input=stdin, capture_output=True)


def test_closed_streams_allow_training_and_defer_filter():
    assert run_in_shell("train --spam - >&- 2>&-").returncode == 0
    assert get_class_counts() == (0, 1)
    assert run_in_shell("explain <&-").stderr == b""
    for flags in ("", "--scorer=bayes", "--unknown"):
        assert run_in_shell(f"filter {flags} >&-").returncode == 75


def test_output_to_full_disk_fails():
    result = run_in_shell("status >/dev/full")
    assert (result.returncode, result.stderr) == (1, b"mailfilter: No space left on device\n")


@contextmanager
def run_on_terminal(*arguments, stream="stdout", size=(24, 80), env=None):
    """Run mailfilter with `stream` on a pseudoterminal. Yield the process and a function that returns its output."""
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(slave_fd, size)
    output = bytearray()

    def read_screen():
        with suppress(OSError):
            while select.select([master_fd], [], [], 0)[0] and (chunk := os.read(master_fd, 65536)):
                output.extend(chunk)
        return output.decode(errors="replace")

    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, stream: slave_fd}
    variables = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | (env or {})
    with (
        open(master_fd),
        open(slave_fd),
        subprocess.Popen([MAILFILTER, *arguments], env=variables, **streams) as process,
    ):
        yield process, read_screen


@pytest.mark.parametrize(("env", "color_count"), [({}, 1), ({"NO_COLOR": "1"}, 0), ({"TERM": "dumb"}, 0)], ids=str)
@pytest.mark.parametrize("command", ["classify", "explain"])
def test_terminal_color_respects_environment_and_mail_is_escaped(trained_filter, command, env, color_count):
    with run_on_terminal(command, "-", env=env) as (process, read_screen):
        process.communicate(CHINESE_SPAM)
        output = wait_until(read_screen)
    assert output.count("\x1b[31mspam") == color_count
    assert output.count("\x1b") == 2 * color_count
    assert "贷款" in output


@pytest.mark.parametrize("size", [(24, 80), (0, 0)], ids=["sized", "unsized"])
def test_long_training_shows_progress_bar_and_summary(size):
    sent_count = 0

    def send_batch():
        nonlocal sent_count
        for raw in make_samples(range(sent_count, sent_count + 100), spam=True):
            process.stdin.write(b"From a@example.org Mon Jan  5 10:00:00 2026\n" + raw + b"\n")
        sent_count += 100
        return re.search(r"reading +\d+% .* messages", read_screen()) or sent_count > 15_000

    with run_on_terminal("train", "--spam", "-", stream="stderr", size=size) as (process, read_screen):
        wait_until(send_batch)
        assert "reading" in read_screen()
        assert process.communicate()[0].decode() == f"{sent_count} new, 0 already known, 0 relabelled, 0 skipped\n"


def test_sigint_prints_one_line():
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    # A shell's background jobs ignore SIGINT, and so would their children.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([MAILFILTER, "explain"], preexec_fn=restore_sigint, **pipes) as process:
        process.stdin.write(b"x" * 1_000_000)  # exceeds the pipe buffer, so the command has started reading
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1] == b"mailfilter: interrupted\n"
    assert process.returncode == 130


@pytest.mark.parametrize("locale_variables", [{}, {"PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}], ids=["usual", "ascii"])
def test_chinese_works_in_c_locale(trained_filter, locale_variables):
    env = {"LANG": "C", "LC_ALL": "C"} | locale_variables
    assert "发票" in run_json("explain", stdin=CHINESE_SPAM, env=env)["words"]
    assert run_json("words", "发票", env=env)["spam_count"] > 0
    for arguments in (("classify", "-"), ("explain",), ("words", "--top"), ("train", "--help")):
        assert run_mailfilter(*arguments, stdin=CHINESE_SPAM, env=env).stdout


def test_non_utf8_paths_work_in_all_commands(database_setting, tmp_path):
    gbk_name = os.fsdecode("垃圾".encode("gbk"))
    env = {"MAILFILTER_HOME": tmp_path / f"home {gbk_name}"}
    ham = write_messages(tmp_path / "ham", make_samples(range(12), spam=False))
    spam = write_messages(tmp_path / gbk_name, [*make_samples(range(12), spam=True), make_sample(99, spam=False)])
    (spam / "000000.eml").rename(spam / f"{gbk_name}\n.eml")
    run_mailfilter("train", "--ham", ham, "--spam", spam, env=env)
    assert {line["source"] for line in run_json_lines("classify", spam, env=env)} == set(map(str, spam.iterdir()))
    assert len(run_mailfilter("classify", spam, env=env).stdout.decode().splitlines()) == 13
    assert run_json("status", env=env)["home"] == str(env["MAILFILTER_HOME"])
    for arguments in (("status",), ("config", "show"), ("evaluate", "--html", tmp_path / f"{gbk_name}.html")):
        run_mailfilter(*arguments, env=env).stdout.decode()
    assert run_mailfilter("forget", "--source", spam, env=env).stdout == b"13 forgotten\n"
