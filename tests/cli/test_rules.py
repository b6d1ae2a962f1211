"""Rules in `config check`, `config show`, `rules test`, `classify`, `explain` and `filter`."""

import json
import re

import pytest

from mailfilter import Filter
from mailfilter.config.loading import load_settings
from mailfilter.errors import ConfigError
from mailfilter.server.process.validation import validate_daemon_settings
from tests.support.commands import run_mailfilter
from tests.support.mail import make_message

RULES = r"""
[[rules]]
name = "salary"
subject = ['/pay(roll)? \d+/', "工资"]
verdict = "spam"

[[rules]]
name = "for_b"
recipient = "b@example.net"
body = "lunch"
points = 1

[[rules]]
name = "sent"
direction = "outgoing"
sender = "a@example.org"
outbound_limit = 9
"""


@pytest.fixture
def config(home):
    home.mkdir()
    (home / "config.toml").write_text(RULES)
    return home / "config.toml"


@pytest.fixture
def mail_directory(tmp_path):
    (directory := tmp_path / "mail").mkdir()
    for name, raw in ("1", make_message(subject="工資\x1b[2J")), ("2", make_message("lunch")), ("3", make_message()):
        (directory / f"{name}.eml").write_bytes(raw)
    return directory


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ('subjekt = "x"; points = 1', "rule a: unknown key 'subjekt'; did you mean subject?"),
        ('subject = "x"; points = 1; local_domains = []', "rule a: local_domains is a setting, not a key of a rule"),
        ('subject = "x"', "rule a: an effect is missing"),
        ('verdict = "spam"', "rule a: a condition is missing"),
        ('subject = " "; points = 1', "rule a: subject must be"),
        ("subject = []; points = 1", "rule a: subject is empty"),
        ('sender = ""; points = 1', "rule a: sender is empty"),
        ('subject = "\\u200b"; points = 1', "rule a: subject: '\\u200b' is invalid"),
        ('subject = "/\\bx/"; points = 1', "in single quotes"),
        ('subject = "/\\d/"; points = 1', "put text with a backslash in 'single quotes'"),
        ('body = "/(x/"; points = 1', "rule a: body: '/(x/' is invalid: missing )"),
        ("body = '/(x)\\1/'; points = 1", "the syntax is RE2's"),
        ('header = "List-Id"; points = 1', 'rule a: header must be "Name: text"'),
        ('header = "X-Spam-Flag: YES"; points = 1', "removes that field"),
        ('signal = "programm"; points = 1', "rule a: signal: unknown signal 'programm'; did you mean program?"),
        ('link = "https://x.example/"; points = 1', "rule a: link must be user@example.org, example.org or"),
        ('client = "mx.example"; points = 1', "rule a: client must be an IP address"),
        ('subject = "x"; points = nan', "rule a: points must be a number from -1000 to 1000"),
        ('subject = "x"; verdict = "junk"', "rule a: verdict must be one of ham, unsure, spam"),
        ('subject = "x"; verdict = "ham"; action = "reject"', "rule a: action applies only to spam"),
        ('subject = "x"; action = "reject"', "rule a: action = reject after the queue"),
        ('subject = "x"; action = "redirect"', "rule a: action = redirect needs an address"),
        ('direction = "incoming"; outbound_limit = 5', "rule a: outbound_limit needs"),
        ('body = "x"; points = 1; [[rules]]; name = "A"; body = "y"; points = 1', "rule A: name is already used"),
        ('body = "x"; points = 1; [[rules]]; body = "y"; points = 1', "rule number 2: name is missing"),
        ('body = "x"; points = 1; [[rules]]; name = "b,c"', "rule b,c: name must be"),
    ],
)
def test_error_names_rule_and_key(config, lines, expected):
    config.write_text('[[rules]]\nname = "a"\n' + lines.replace("; ", "\n"))
    with pytest.raises(ConfigError, match=re.escape(expected)):
        validate_daemon_settings(load_settings())


@pytest.mark.parametrize(
    ("text", "expected"), [('[rules]\nname = "a"', "its own line [[rules]]"), ("[[rule]]", "did you mean rules?")]
)
def test_wrong_table_header_is_explained(config, text, expected):
    config.write_text(text)
    with pytest.raises(ConfigError, match=re.escape(expected)):
        load_settings()


def test_invalid_pattern_fails_before_any_mail(config):
    config.write_text(RULES.replace("(roll)", "(roll"))
    with pytest.raises(ConfigError, match="rule salary: subject"):
        Filter()
    assert run_mailfilter("config", "check", status=1).stderr.count(b"\n") == 1


def test_favor_that_cannot_be_authenticated_gives_warning(config):
    config.write_text(
        'rules = [{name = "a", sender = "x.example", points = -1}, {name = "b", from_name = "Li", verdict = "ham"},'
        '{name = "c", sender = "x.example", points = 1}]'
    )
    assert [warning[:7] for warning in validate_daemon_settings(load_settings())] == ["rule a:", "rule b:"]


def test_values_typed_with_an_input_method_are_normalized(config):
    config.write_text('[[rules]]\nname = "Ｎo  pages"\nfrom-name = "Li"\nverdict = "ｓｐａｍ"')
    [rule] = load_settings().rules
    assert rule.to_table() == {"name": "No_pages", "from_name": ["Li"], "verdict": "spam"}


def test_config_show_prints_equivalent_rules(config):
    expected = load_settings().rules
    config.write_bytes(run_mailfilter("config", "show").stdout)
    assert load_settings().rules == expected


def test_rules_test_lists_matches_and_totals(config, mail_directory):
    output = run_mailfilter("rules", "test", mail_directory).stdout.decode()
    assert [line.split()[:4] for line in output.splitlines() if line][:2] == [
        ["unsure", "->", "spam", "salary"],
        ["unsure", "->", "unsure", "for_b"],
    ]
    assert output.split()[-9:] == "salary 1 1 for_b 1 0 sent 0 0".split()
    assert "工資" in output and "\x1b" not in output


@pytest.mark.parametrize(
    ("flags", "expected"), [(["--for", "c@example.net"], [["salary"]]), (["--outgoing"], [["sent"]] * 3)]
)
def test_rules_test_tries_a_draft(tmp_path, mail_directory, flags, expected):
    (draft := tmp_path / "draft.toml").write_text(RULES)
    lines = run_mailfilter("rules", "test", "--json", "--rules", draft, *flags, mail_directory).stdout.splitlines()
    assert [json.loads(line)["rules"] for line in lines] == expected


def test_rules_test_needs_rules(mail_directory):
    assert b"config.toml has no [[rules]]" in run_mailfilter("rules", "test", mail_directory, status=1).stderr


def test_commands_name_the_rule(config, mail_directory):
    path = mail_directory / "1.eml"
    assert re.match(rb"spam .*\(salary\)\n", run_mailfilter("classify", mail_directory).stdout)
    assert re.search(rb'(?s)^spam, by a rule.*salary +verdict = "spam"', run_mailfilter("explain", path).stdout)
    assert b",SALARY" in run_mailfilter("filter", stdin=path.read_bytes()).stdout
