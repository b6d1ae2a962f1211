"""Compiles the rules, and the allowlists and blocklists as rules, into indexes of their conditions.

A set of rules is a bit mask, in which lower bits take precedence. An invalid rule raises ConfigError.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from mailfilter.classifier.signals.table import SIGNALS_BY_NAME
from mailfilter.config.rules import Rule, split_header_condition
from mailfilter.config.settings import Settings
from mailfilter.config.values import describe_unknown_name
from mailfilter.errors import ConfigError
from mailfilter.policy.rule_addresses import AddressIndex, NetworkIndex

if TYPE_CHECKING:
    from mailfilter.policy.rule_content import ContentIndex

_SENDER_FIELD_NAMES = frozenset({"from", "sender", "reply-to", "return-path"})

_indexes_by_settings: WeakKeyDictionary[Settings, RuleIndex] = WeakKeyDictionary()


def get_rule_index(settings: Settings) -> RuleIndex:
    """Return the index for `settings`, which is built on the first call."""
    if (index := _indexes_by_settings.get(settings)) is None:
        try:
            index = _indexes_by_settings[settings] = RuleIndex(_list_rules(settings), settings.local_domains)
        except ValueError as error:
            raise ConfigError(str(error)) from None
    return index


def _list_rules(settings: Settings) -> list[Rule]:
    """Return all rules in order of precedence: the recipient lists, the tables, and the sender lists."""

    def build_list_rules(key: str) -> Iterator[Rule]:
        for name, verdict in (f"allow_{key}s", "ham"), (f"block_{key}s", "spam"):
            if entries := getattr(settings, name):
                yield Rule(name, {key: entries, "direction": ("incoming", "outgoing")}, verdict=verdict, is_list=True)

    return [*build_list_rules("recipient"), *settings.rules, *build_list_rules("sender")]


class RuleIndex:
    """`masks_by_key` gives the rules that have each condition. `content` stands for all that `ContentIndex` matches.

    `claim_mask` has the rules with a condition on the sender's name or a header field that names the sender.
    `threshold_mask` has the rules with that effect, and `list_bits` the bit of each list that is set.
    """

    def __init__(self, rules: list[Rule], local_domains: tuple[str, ...]) -> None:
        self.rules = rules
        self._local_domains = local_domains
        self.masks_by_key: defaultdict[str, int] = defaultdict(int)
        self.masks_by_signal: dict[str, int] = {}
        self.masks_by_direction = {"incoming": 0, "outgoing": 0}
        self.claim_mask = 0
        self.threshold_mask = sum(1 << index for index, rule in enumerate(rules) if rule.threshold)
        self.list_bits = {rule.name: 1 << index for index, rule in enumerate(rules) if rule.is_list}
        self.senders, self.recipients, self.clients = AddressIndex(), AddressIndex(), NetworkIndex()
        self.content: ContentIndex | None = None
        for index, rule in enumerate(rules):
            for key, values in {"direction": ("incoming",), **rule.conditions}.items():
                try:
                    self._add_condition(key, values, 1 << index)
                except ValueError as error:
                    raise ValueError(f"rule {rule.name}: {key}: {error}") from None
        if self.content:
            self.content.compile()

    def list_rules(self, mask: int) -> list[tuple[int, Rule]]:
        """Return the bit and the rule for each bit of `mask`, in order of precedence."""
        rules = []
        while bit := mask & -mask:
            rules.append((bit, self.rules[bit.bit_length() - 1]))
            mask ^= bit
        return rules

    def _add_condition(self, key: str, values: tuple[Any, ...], bit: int) -> None:
        self.masks_by_key[key] |= bit
        match key:
            case "sender":
                self.senders.add(values, bit)
            case "recipient":
                self.recipients.add(values, bit)
            case "client":
                self.clients.add(values, bit)
            case "direction":
                for direction in values:
                    self.masks_by_direction[direction] |= bit
            case "signal":
                for name in (value.lower().replace("-", "_") for value in values):
                    if name not in SIGNALS_BY_NAME:
                        raise ValueError(describe_unknown_name("signal", name, SIGNALS_BY_NAME))
                    self.masks_by_signal[name] = self.masks_by_signal.get(name, 0) | bit
            case _:
                self._add_content_condition(key, values, bit)

    def _add_content_condition(self, key: str, values: tuple[str, ...], bit: int) -> None:
        from mailfilter.policy.rule_content import ContentIndex

        self.content = self.content or ContentIndex(self._local_domains)
        self.masks_by_key["content"] |= bit
        for value in values:
            try:
                self.content.add(key, value, bit)
            except ValueError as error:
                raise ValueError(f"{value!r} is invalid: {error}") from None
            if key == "from_name" or (key == "header" and split_header_condition(value)[0] in _SENDER_FIELD_NAMES):
                self.claim_mask |= bit
