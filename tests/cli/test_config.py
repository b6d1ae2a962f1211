"""The sources and precedence of settings, and the error messages for invalid ones."""

from pathlib import Path

import pytest

from mailfilter.cli.main import build_parser
from mailfilter.config.loading import load_settings
from mailfilter.config.settings import SETTING_FIELDS
from mailfilter.errors import ConfigError
from tests.support.commands import find_free_port, run_mailfilter
from tests.training.helpers import make_samples, query_ledger, run_json, write_messages

SETTINGS = '# 设置\nthreshold = 7.5\nsubject_prefix = "[垃圾]"\nallow_senders = ["a@example.org", "example.net"]\n'


@pytest.fixture
def config_path(home):
    home.mkdir()
    return home / "config.toml"


def test_precedence_is_flag_then_variable_then_file(config_path):
    config_path.write_text("threshold = 6\nworkers = 2\nscorer = 'bayes'")
    env = {"MAILFILTER_THRESHOLD": 7, "MAILFILTER_WORKERS": 3}
    settings = run_json("config", "show", "--threshold", 8, env=env)
    assert (settings["threshold"], settings["workers"], settings["scorer"], settings["spam_action"]) == (
        8,
        3,
        "bayes",
        "tag",
    )
    assert b"workers = 3  # from MAILFILTER_WORKERS" in run_mailfilter("config", "show", env=env).stdout


def test_home_resolves_from_flag_variable_or_data_directory(home, monkeypatch):
    assert (load_settings("/srv/filter").home, load_settings().home) == (Path("/srv/filter"), home)
    monkeypatch.delenv("MAILFILTER_HOME")
    monkeypatch.setenv("XDG_DATA_HOME", "/data")
    assert load_settings().home == Path("/data/mailfilter")
    monkeypatch.delenv("XDG_DATA_HOME")
    monkeypatch.setenv("HOME", "/home/al")
    assert (
        load_settings().home
        == load_settings("~/.local/share/mailfilter").home
        == Path("/home/al/.local/share/mailfilter")
    )
    assert load_settings("~no-such-user/x").home == Path("~no-such-user/x").absolute()


def test_config_show_masks_blocklist_access_keys(config_path):
    config_path.write_text(
        'ip_blocklists = ["k3y0123456789.zen.test", "bl.open.test"]\ndomain_blocklists = "k3y0123456789.dbl.test"'
    )
    values = run_json("config", "show")
    assert values["ip_blocklists"] + values["domain_blocklists"] == ["***.zen.test", "bl.open.test", "***.dbl.test"]
    assert b"k3y" not in run_mailfilter("config", "show").stdout


def test_config_show_output_round_trips(config_path):
    config_path.write_text(SETTINGS + 'relay = "lmtp:unix:run/lmtp"\nmax_size = "1.5MB"\nnetworks = "10.0.0.1/8, ::1"')
    before = run_json("config", "show")
    assert before["relay"] == f"lmtp:unix:{config_path.parent}/run/lmtp"
    config_path.write_bytes(run_mailfilter("config", "show").stdout)
    assert run_json("config", "show") == before


@pytest.mark.parametrize(
    "content",
    [
        SETTINGS.replace("\n", "\r\n").encode("utf-8-sig"),
        SETTINGS.encode("utf-16"),
        SETTINGS.replace("\n", "\r").encode(),
        SETTINGS.replace("_", "-").replace("7.5", '" 7.5"').encode(),
    ],
    ids=["notepad", "utf-16", "cr", "as-flags"],
)
def test_config_file_accepts_common_encodings_and_spellings(config_path, content):
    config_path.write_bytes(content)
    settings = load_settings()
    assert (settings.threshold, settings.subject_prefix) == (7.5, "[垃圾]")
    assert settings.allow_senders == ("a@example.org", "@example.net")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("treshold = 5", "unknown key 'treshold'; did you mean threshold?"),
        ("zzz = 5", "unknown key 'zzz'; the keys are scorer, threshold"),
        ("scorer = 'naive'", "scorer must be one of default, bayes, not 'naive'"),
        ("threshold = nan", "threshold must be a number from 0.1 to 1000"),
        ("threshold = true", "threshold must be a number"),
        ("workers = [1]", "workers must be an integer"),
        (f"max_size = {'9' * 400}", "max_size must be a size"),
        (f"workers = {'9' * 5000}", "each line is key = value"),
        (f"networks = {'[' * 5000}", "each line is key = value"),
        ("[server]\nworkers = 2", "[server]: there are no sections"),
        ("\nscorer = bayes", "line 2"),
        ("scorer = “bayes”", "straight quotes"),
        ("spam-action = 'tag'\nspam_action = 'reject'", "spam-action and spam_action are the same key"),
    ],
    ids=lambda text: text[:20],
)
def test_config_error_names_file_key_and_allowed_values(config_path, text, expected):
    config_path.write_text(text)
    with pytest.raises(ConfigError) as raised:
        load_settings()
    [line] = str(raised.value).splitlines()
    assert line.startswith(f"{config_path}: ") and expected in line


def test_config_error_fails_commands_and_defers_filter(config_path):
    config_path.write_bytes("\n# 设置".encode("gbk"))
    for arguments, status in ((("status",), 1), (("config", "check"), 1), (("filter",), 75)):
        result = run_mailfilter(*arguments, stdin=b"Subject: hi\n\n", status=status)
        assert result.stderr.decode() == f"mailfilter: {config_path}: line 2 is not UTF-8; save the file as UTF-8\n"
    for name in ("status", "serve"):
        assert b"the home is the directory" in run_mailfilter(name, "--home", config_path, status=1).stderr


def test_serve_has_flag_for_every_daemon_setting():
    flags = vars(build_parser(["serve"]).parse_args(["serve"]))
    assert {name for name in SETTING_FIELDS if f"setting_{name}" not in flags} == {
        "socket",
        "digest_relay",
        "imap_password_file",
        "imap_ca_file",
        "imap_token_command",
    }


def test_config_error_names_invalid_flag_or_variable():
    assert b"--scorer: scorer must be" in run_mailfilter("explain", "--scorer", "x", status=1).stderr
    assert (
        b"MAILFILTER_WORKERS: workers must"
        in run_mailfilter("status", env={"MAILFILTER_WORKERS": "x"}, status=1).stderr
    )
    assert b"MAILFILTER_TRESHOLD names no" in run_mailfilter("config", "check", env={"MAILFILTER_TRESHOLD": 3}).stderr


@pytest.mark.parametrize("url_template", ["postgresql://u:Kx7hush@{}/db", "postgresql://u@{}/db?password=Kx7hush"])
def test_database_password_is_never_printed(url_template, monkeypatch):
    url = url_template.format(f"127.0.0.1:{find_free_port()}")
    invalid_commands = [
        ("status", url),
        ("status", "--database", f"my{url}"),
        ("config", "show", "--relay", url),
        (url,),
    ]
    results = [run_mailfilter(*arguments, status=None) for arguments in invalid_commands]
    monkeypatch.setenv("MAILFILTER_DATABASE", url)
    valid_commands = (
        "status",
        "status --json",
        "config show",
        "config show --json",
        "explain",
        "train --ham -",
        "evaluate",
    )
    results += [
        run_mailfilter(*arguments.split(), stdin=b"Subject: hi\n\nhi\n", status=None) for arguments in valid_commands
    ]
    for result in results:
        assert (output := result.stdout + result.stderr) and b"Kx7hush" not in output, result.args
    assert "Kx7hush" not in repr(load_settings())


def test_addresses_typed_with_input_method_are_normalized():
    typed_values = {
        "local_domains": "ｅｘａｍｐｌｅ.org、example。net",
        "block_senders": "＜ａ＠Ｂ．example＞",
        "authserv_id": "ｍｘ。example.org",
        "redirect_to": "junk＠example.org",
        "allow_networks": "１９２。０。２。０／２４",
        "relay": "127.0.0.1：２５",
        "web_url": "https：//spam。example.org",
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in typed_values.items()]
    values = run_json("config", "show", *flags)
    assert [values[name] for name in typed_values] == [
        ["example.org", "example.net"],
        ["a@b.example"],
        "mx.example.org",
        "junk@example.org",
        ["192.0.2.0/24"],
        "127.0.0.1:25",
        "https://spam.example.org",
    ]


def test_quiet_run_prints_nothing_and_normalizes_typed_labeler(tmp_path):
    path = write_messages(tmp_path / "ham", make_samples(range(3), spam=False))
    result = run_mailfilter("train", "--quiet", "--ham", path, "--for", "Ｌｉ＠ｅｘａｍｐｌｅ。org")
    assert result.stdout + result.stderr == b""
    assert query_ledger("SELECT teacher FROM ledger_messages") == [("li@example.org",)] * 3
    assert b"missing" in run_mailfilter("train", "--quiet", "--ham", tmp_path / "missing", status=1).stderr
