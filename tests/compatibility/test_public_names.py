"""Snapshots of the names that other programs depend on: JSON keys, log keys, metrics, settings, flags and signals.

`public_names.json` has the expected values, which are those of release 1.1.0. Add new names to it. Removing or
changing one breaks compatibility.
"""

import json
import re
from pathlib import Path
from urllib.request import urlopen

from mailfilter.classifier.signals.table import SIGNALS
from tests.support.commands import run_mailfilter, wait_until
from tests.support.daemon import GTUBE, Daemon, send_spamd_request
from tests.support.mail import make_message, make_sample, write_samples

SNAPSHOT = json.loads(Path(__file__).with_name("public_names.json").read_text())
ENUMERATED_KEYS = {
    "action",
    "label",
    "list",
    "old_verdict",
    "outgoing",
    "reason",
    "taught",
    "changed",
    "verdict",
    "way",
}
RECEIVED_FIELD = b"Received: from a.example (a.example [192.0.2.1]) by mx.example.net (Postfix) with ESMTP id 4AB12CD\n"
AUTHENTICATED_RECEIVED_FIELD = RECEIVED_FIELD.replace(b"ESMTP", b"ESMTPSA").replace(
    b" by", b" (Authenticated sender: b) by"
)
USER = "b@example.net"
SPAM_WITH_SIGNALS = b"Reply-To: other@elsewhere.example\n" + make_sample(900, spam=True)
SPAM_WITH_SIGNALS += b"https://elsewhere.example/\n"


def assert_snapshot(section, names):
    assert sorted(set(names)) == SNAPSHOT[section]


def list_key_paths(value, path=""):
    """Yield the path of each leaf of a JSON value, with `=value` appended for the strings of ENUMERATED_KEYS."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield from list_key_paths(child, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value:
        for child in value:
            yield from list_key_paths(child, f"{path}[]")
    elif isinstance(value, str) and path.rpartition(".")[2] in ENUMERATED_KEYS:
        yield f"{path}={value}"
    else:
        yield f"{path}[]" if value == [] else path


def collect_json_keys(*arguments, **options):
    lines = run_mailfilter(*arguments, "--json", **options).stdout.splitlines()
    return [path for line in lines for path in list_key_paths(json.loads(line))]


def read_help(*command):
    return run_mailfilter(*command, "--help").stdout.decode()


def list_subcommands(help_text):
    return re.findall(r"(?m)^    ([a-z]+)\b", help_text)


def create_maildir(path, folders):
    """Create a Maildir at `path`. `folders` maps each directory name to its messages, which are marked as read."""
    for folder, messages in folders.items():
        for subdirectory in ("cur", "new", "tmp"):
            (path / folder / subdirectory).mkdir(parents=True)
        for index, raw in enumerate(messages):
            (path / folder / "cur" / f"{index}{folder}.host:2,S").write_bytes(raw)
    return path


def test_train_json_keys(trained_filter, tmp_path):
    account = create_maildir(
        tmp_path / "Maildir",
        {
            "": [make_sample(100, spam=False)],
            ".Junk": [make_sample(100, spam=True)],
            ".Trash": [make_sample(101, spam=False)],
            ".Offers": [make_sample(number, spam=True) for number in range(200, 240)],
        },
    )
    assert_snapshot("train --dry-run", collect_json_keys("train", "--mailbox", account, "--dry-run"))
    assert_snapshot("train --details", collect_json_keys("train", "--mailbox", account, "--details"))
    assert_snapshot("train", collect_json_keys("train", "--ham", "-", stdin=make_sample(102, spam=False)))


def test_classify_and_explain_json_keys(trained_filter, tmp_path):
    directory = write_samples(tmp_path / "mail", [900], spam=False)
    (directory / "spam.eml").write_bytes(SPAM_WITH_SIGNALS)
    (directory / "gtube.eml").write_bytes(make_message(GTUBE))
    variants = [
        (),
        ("--scorer", "bayes"),
        ("--block-senders", "a@example.org"),
        ("--for", USER, "--allow-recipients", USER),
    ]
    variants.append(("--home", tmp_path / "untrained"))
    for command, path in (("classify", directory), ("explain", directory / "spam.eml")):
        assert_snapshot(command, [key for flags in variants for key in collect_json_keys(command, path, *flags)])


def test_status_and_words_json_keys(trained_filter):
    assert_snapshot("status", collect_json_keys("status"))
    assert_snapshot("words", collect_json_keys("words", "meeting") + collect_json_keys("words", "--top", 1))


def test_evaluate_json_keys(tmp_path):
    ham = write_samples(tmp_path / "ham", range(40), spam=False)
    spam = write_samples(tmp_path / "spam", range(40), spam=True)
    (ham / "mislabeled.eml").write_bytes(make_sample(900, spam=True))
    (spam / "mislabeled.eml").write_bytes(make_sample(900, spam=False))
    assert_snapshot("evaluate", collect_json_keys("evaluate", "--ham", ham, "--spam", spam))


def test_preferences_json_keys(trained_filter):
    run_mailfilter("train", "--spam", "-", "--for", USER, stdin=make_sample(900, spam=False))
    run_mailfilter("train", "--ham", "-", "--for", "c@example.net", stdin=make_sample(901, spam=True))
    assert_snapshot("preferences", collect_json_keys("preferences"))


def test_sort_json_keys(trained_filter, tmp_path):
    account = create_maildir(tmp_path / "Maildir", {"": [], ".Junk": []})
    (account / "new" / "1.host").write_bytes(SPAM_WITH_SIGNALS)
    assert_snapshot("sort", collect_json_keys("sort", account))


def test_daemon_log_keys_metrics_and_history_json_keys(trained_filter, hop):
    flags = "--relay", hop.address, "--local-domains", "example.net"
    with Daemon(*flags, "--spam-action", "quarantine", "--spamd-teach", protocols="smtp lmtp spamd metrics") as daemon:
        daemon.send(SPAM_WITH_SIGNALS, recipients=(USER, "c@example.net"))
        daemon.send(RECEIVED_FIELD + make_sample(900, spam=False))
        daemon.send(AUTHENTICATED_RECEIVED_FIELD + make_sample(904, spam=False), USER, ("a@example.org",))
        for fields in ("Message-class: ham\r\nSet: local\r\n", "Remove: local\r\n"):
            send_spamd_request(daemon.ports["spamd"], "TELL", make_sample(901, spam=False), f"{fields}User: {USER}\r\n")
        base_url = f"http://127.0.0.1:{daemon.ports['metrics']}"
        for path in ("/health", "/healthz"):
            with urlopen(base_url + path, timeout=30) as response:
                assert response.read() == b"ok\n"
        metrics = wait_until(lambda: fetch_complete_metrics(base_url))
        daemon.stop()
    with Daemon(*flags, "--shadow", "--max-size", 100_000, "--allow-senders", "a@example.org") as shadow_daemon:
        shadow_daemon.send(b"X-Spam-Flag: YES\nX-Spam-Status: Yes, score=9\n" + make_sample(902, spam=False))
        shadow_daemon.send(make_message("oversized\n" * 20_000))
        with shadow_daemon.connect() as client:
            client.send_command("XFORWARD ADDR=192.0.2.1")
            client.send(make_sample(903, spam=False))
        shadow_daemon.stop()

    pairs = re.findall(r' (\w+)=("(?:[^"\\]|\\.)*"|\S+)', daemon.log + shadow_daemon.log)
    assert_snapshot("log", [path for key, value in pairs for path in list_key_paths({key: value})])
    assert_snapshot("metric types", re.findall(r"(?m)^# TYPE (.*)", metrics))
    assert_snapshot("metric samples", [name.replace('"', "") for name in re.findall(r"(?m)^\w\S*", metrics)])
    assert_snapshot("history", collect_json_keys("history"))
    assert_snapshot("report", collect_json_keys("report"))
    assert_snapshot("quarantine list", collect_json_keys("quarantine", "list"))


def fetch_complete_metrics(base_url):
    """Return the text of /metrics, or None until the daemon has first read the quarantine's size."""
    with urlopen(f"{base_url}/metrics", timeout=30) as response:
        text = response.read().decode()
    return text if "mailfilter_quarantine_" in text else None


def test_rule_names_in_json_and_log(home, hop):
    home.mkdir()
    (home / "config.toml").write_text('[[rules]]\nname = "notes"\nsubject = "note"\nverdict = "spam"')
    with Daemon("--relay", hop.address, "--spam-action", "quarantine") as daemon:
        daemon.send(make_message())
        daemon.stop()
    assert " reason=rule rules=notes " in daemon.log
    commands = "classify -", "explain", "rules test -", "history", "quarantine list", "config show"
    keys = [f"{name}: {key}" for name in commands for key in collect_json_keys(*name.split(), stdin=make_message())]
    assert_snapshot("rules", [key for key in keys if "rule" in key])


def test_doctor_json_keys(home):
    home.mkdir()
    (home / "config.toml").write_text("unknown = 1")  # so that doctor does not inspect this machine
    assert_snapshot("doctor", collect_json_keys("doctor", status=1))


def test_setting_names():
    assert_snapshot("settings", json.loads(run_mailfilter("config", "show", "--json").stdout))


def test_settings_have_variable_and_flag():
    """A setting that `config show` attributes to a variable or a flag was read under that name."""
    values = SNAPSHOT["setting values"]
    assert sorted([*values, "home"]) == SNAPSHOT["settings"]
    variables = {f"MAILFILTER_{name.upper()}": value for name, value in values.items()}
    flags = {f"--{name.replace('_', '-')}": value for name, value in values.items()}
    for sources, result in (
        (variables, run_mailfilter("config", "show", env=variables)),
        (flags, run_mailfilter("config", "show", *(f"{flag}={value}" for flag, value in flags.items()))),
    ):
        actual = re.findall(r"(?m)^(\w+) = .*  # from (\S+)$", result.stdout.decode())
        assert dict(actual) == dict(zip(values, sources, strict=True))


def test_commands_and_flags():
    commands = list_subcommands(read_help())
    commands += [f"{name} {action}" for name in ("quarantine", "rules") for action in list_subcommands(read_help(name))]
    actual = {}
    for command in ["", *commands]:
        option_lines = re.findall(r"(?m)^  (-\S+(?: \S+)*)", read_help(*command.split()))
        actual[f"mailfilter {command}".strip()] = " ".join(sorted(re.findall(r"--[\w-]+", " ".join(option_lines))))
    assert actual == SNAPSHOT["flags"]


def test_signal_names():
    assert_snapshot("signals", [signal.name for signal in SIGNALS])
