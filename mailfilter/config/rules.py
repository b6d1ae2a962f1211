"""Parses the `[[rules]]` tables of config.toml. Raises a one-line ConfigError that names the rule and the key.

Regular expressions and signal names are validated later, by `policy.rule_index`.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from mailfilter.config.input_method import normalize_typed_address
from mailfilter.config.values import (
    ACTION,
    LIST_ENTRY,
    NETWORK,
    SCORE,
    ValueType,
    describe_unknown_name,
    make_choice_type,
    make_float_type,
    make_integer_type,
    make_list_type,
    make_pattern_type,
)
from mailfilter.errors import ConfigError

MAX_RULE_COUNT = 10_000


class Rule(NamedTuple):
    """`conditions` maps each key to its alternatives. An effect that the rule lacks is None.

    `is_list` marks the rule that an allowlist or blocklist stands for. Its `name` is that of the setting.
    """

    name: str
    conditions: Mapping[str, tuple[Any, ...]]
    points: float | None = None
    verdict: str | None = None
    threshold: float | None = None
    action: str | None = None
    outbound_limit: int | None = None
    is_list: bool = False

    def get_effects(self) -> dict[str, object]:
        return {key: value for key in _EFFECT_TYPES if (value := getattr(self, key)) is not None}

    def to_table(self) -> dict[str, object]:
        """Return a table of JSON values that `parse_rules` parses to this rule."""
        conditions = {key: list(map(str, values)) for key, values in self.conditions.items()}
        return {"name": self.name, **conditions, **self.get_effects()}


def _make_text_type(description: str, pattern: str) -> ValueType:
    """Return the type of one text or a list of them. Unlike with `make_list_type`, a comma separates nothing."""
    validate_item = make_pattern_type("TEXT", description, pattern).parse

    def parse_item(item: object) -> object:
        validate_item(item)
        return item  # with its outer spaces, which can be significant

    return ValueType(
        "TEXT", description, lambda value: tuple(map(parse_item, value if isinstance(value, list) else [value]))
    )


def _make_alternatives_type(item_type: ValueType) -> ValueType:
    return make_list_type(item_type)._replace(description=item_type.description)


def _parse_name(value: object) -> str:
    """Replace spaces by `_`, since the name becomes a symbol in X-Spam-Status."""
    if not isinstance(value, str) or not re.fullmatch(
        r"[\w.-]{1,64}", name := "_".join(normalize_typed_address(value).split())
    ):
        raise ValueError
    return name


_NAME = ValueType("NAME", "up to 64 letters, digits, spaces, dots, _ and -", _parse_name)
_ADDRESSES = _make_alternatives_type(LIST_ENTRY)
_TEXTS = _make_text_type("up to 1000 characters of text, or a '/regular expression/' in single quotes", ".{1,1000}")
_CONDITION_TYPES = {
    "sender": _ADDRESSES,
    "recipient": _ADDRESSES,
    "link": _ADDRESSES,
    "subject": _TEXTS,
    "body": _TEXTS,
    "from_name": _TEXTS,
    "header": _make_text_type('"Name: text"', r"[!-9;-~]{1,200} ?[:：].{0,1000}"),
    "attachment": _make_text_type("a glob for a file name, such as *.html", ".{1,200}"),
    "client": _make_alternatives_type(NETWORK),
    "signal": _make_alternatives_type(make_pattern_type("NAME", "a signal's name", r"[\w-]+")),
    "direction": _make_alternatives_type(make_choice_type("incoming", "outgoing")),
}
_EFFECT_TYPES = {
    "points": make_float_type(-1000, 1000),
    "verdict": make_choice_type("ham", "unsure", "spam"),
    "threshold": SCORE,
    "action": ACTION,
    "outbound_limit": make_integer_type(0, 1_000_000_000),
}
_KEY_TYPES = {"name": _NAME, **_CONDITION_TYPES, **_EFFECT_TYPES}


def parse_rules(tables: object, source: str, setting_names: Collection[str] = ()) -> tuple[Rule, ...]:
    """Parse `tables`, which come from `source`. `setting_names` are recognized as misplaced top-level keys."""
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ConfigError(f"{source}: rules must be tables, each below its own line [[rules]]")
    if len(tables) > MAX_RULE_COUNT:
        raise ConfigError(f"{source}: there are {len(tables)} rules, and the limit is {MAX_RULE_COUNT}")
    rules_by_name: dict[str, Rule] = {}
    for number, table in enumerate(tables, 1):
        name = table.get("name")
        try:
            rule = _parse_rule(table, setting_names)
            if rules_by_name.setdefault(rule.name.upper().replace("-", "_"), rule) is not rule:
                raise ConfigError("name is already used by an earlier rule")
        except ConfigError as error:
            label = name if isinstance(name, str) and name.strip() and name.isprintable() else f"number {number}"
            raise ConfigError(f"{source}: rule {label}: {error}") from None
    return tuple(rules_by_name.values())


def _parse_rule(table: Mapping[str, object], setting_names: Collection[str]) -> Rule:
    values: dict[str, Any] = {}
    for typed_key, value in table.items():
        key = typed_key.replace("-", "_")
        if key not in _KEY_TYPES:
            raise ConfigError(_describe_unknown_key(key, setting_names))
        if key in values:
            raise ConfigError(f"{key} is set twice; keep one")
        try:
            values[key] = _KEY_TYPES[key].parse(value)
        except ValueError, OverflowError:
            raise ConfigError(f"{key} must be {_KEY_TYPES[key].description}, not {value!r}") from None
        if values[key] == ():
            raise ConfigError(f"{key} is empty, so the rule would match nothing")
    conditions = {key: value for key, value in values.items() if key in _CONDITION_TYPES}
    effects = {key: value for key, value in values.items() if key in _EFFECT_TYPES}
    if "name" not in values:
        raise ConfigError("name is missing")
    if not conditions:
        raise ConfigError(f"a condition is missing: one of {', '.join(_CONDITION_TYPES)}")
    if not effects:
        raise ConfigError(f"an effect is missing: one of {', '.join(_EFFECT_TYPES)}")
    if "action" in effects and effects.get("verdict", "spam") != "spam":
        raise ConfigError(f"action applies only to spam, but verdict is {effects['verdict']}")
    if "outbound_limit" in effects and "outgoing" not in conditions.setdefault("direction", ("outgoing",)):
        raise ConfigError('outbound_limit needs direction = "outgoing"')
    return Rule(values["name"], conditions, **effects)


def _describe_unknown_key(key: str, setting_names: Collection[str]) -> str:
    if key in setting_names:
        return f"{key} is a setting, not a key of a rule; move it above the first [[rules]]"
    return describe_unknown_name("key", key, _KEY_TYPES)


def format_assignments(table: Mapping[str, object]) -> list[str]:
    """Return a line of TOML for each key of `table`, which is all or part of a `Rule.to_table`."""
    return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in table.items()]


def split_header_condition(condition: str) -> tuple[str, str]:
    """Return the lower-case field name and the text of a `header` condition."""
    name, text = re.split("[:：]", condition, maxsplit=1)
    return name.strip().lower(), text.strip()
