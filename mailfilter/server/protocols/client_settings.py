"""Resolves the settings with which the daemon scores a request from `mailfilter filter`.

The client's flags and environment variables override the current config.toml, as they would without the daemon, so
the output is identical either way. The daemon's own flags are ignored. A client can set only FILTER_SETTINGS, and no
path among them is opened. Its rules follow the site's. On a ConfigError the client scores the message itself.
"""

import json
import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from mailfilter.config.loading import FILE_NAME, collect_setting_values, load_settings
from mailfilter.config.rules import Rule, parse_rules
from mailfilter.config.settings import Settings
from mailfilter.config.sockets import DNS_SETTINGS, FILTER_SETTINGS, get_private_socket_path
from mailfilter.engine import Filter
from mailfilter.errors import ConfigError
from mailfilter.policy.rule_index import get_rule_index

# Over all conditions of a client's rules, because each pattern takes the worker's time and memory to compile.
MAX_CLIENT_VALUE_COUNT = 200


def get_client_engine(options: str, role: str, daemon_settings: Settings) -> Filter:
    """Return the engine for `options`: hex-encoded, NUL-separated `name=value` pairs. `role` is the listener's role."""
    try:
        config = (daemon_settings.home / FILE_NAME).read_bytes()
    except OSError as error:
        config = os.strerror(error.errno or 0).encode()
    return _build_cached_engine(options, role == "private", daemon_settings, config)


def require_matching_variables(field_value: str, daemon_settings: Settings) -> None:
    """Raise ConfigError unless each variable in `field_value`, encoded like `options`, has the daemon's value.

    The daemon fits examples later, with its own settings, so it cannot apply other values to one training request.
    """
    variables = _decode_pairs(field_value)
    for name, (value, variable) in collect_setting_values(Path(os.devnull), {}, variables).items():
        # A relative path depends on the client's working directory.
        is_relative_path = isinstance(value, Path) and not os.path.isabs(variables[variable])
        if is_relative_path or value != getattr(daemon_settings, name):
            raise ConfigError(f"{variable} differs from the daemon's {name}")


@lru_cache(maxsize=16)
def _build_cached_engine(options: str, is_private: bool, daemon_settings: Settings, config: bytes) -> Filter:
    """Build the engine. `config` is only part of the cache key, so that editing config.toml invalidates the entry."""
    flags = _decode_pairs(options)
    client_rules = _parse_client_rules(flags.pop("rules", "[]"))
    if not flags.keys() <= set(FILTER_SETTINGS):
        raise ConfigError("the options include a setting that `filter` does not accept")
    overrides = {name: entry.value for name, entry in collect_setting_values(Path(os.devnull), flags, {}).items()}
    try:
        base_settings = _load_cached_settings(daemon_settings, config)
        if base_settings.rules and not is_private:
            get_rule_index(base_settings)
    except ConfigError:
        if is_private:
            raise
        base_settings = (
            daemon_settings  # other users have no model to fall back on, so an invalid config.toml must not fail them
        )
    own_sockets = (
        None,
        Path(get_private_socket_path(daemon_settings.home)),
        daemon_settings.score_socket,
        daemon_settings.teach_socket,
    )
    if is_private and base_settings.socket not in own_sockets and "socket" not in flags:
        raise ConfigError("config.toml names another daemon's socket")
    # The model determines the tokenizer, so the client cannot override it.
    overrides |= {"segmenter": daemon_settings.segmenter, "dictionary": daemon_settings.dictionary}
    if not is_private:  # another user must not direct the daemon's queries, or the results that it records
        overrides = {name: value for name, value in overrides.items() if name not in DNS_SETTINGS}
    site_rule_names = {rule.name for rule in base_settings.rules}
    overrides["rules"] = (*base_settings.rules, *[rule for rule in client_rules if rule.name not in site_rule_names])
    return Filter(settings=replace(base_settings, **overrides))


@lru_cache(maxsize=1)
def _load_cached_settings(daemon_settings: Settings, config: bytes) -> Settings:
    """Parse config.toml once for all clients, whose engines then share its lists. `config` only keys the cache."""
    return load_settings(daemon_settings.home, environ={})


def _decode_pairs(field_value: str) -> dict[str, str]:
    try:
        pairs = [pair.partition("=") for pair in os.fsdecode(bytes.fromhex(field_value)).split("\0") if pair]
    except ValueError:
        raise ConfigError("the options are not hexadecimal") from None
    return {name: value for name, _, value in pairs}


def _parse_client_rules(text: str) -> tuple[Rule, ...]:
    try:
        rules = parse_rules(json.loads(text), "the options")
    except ValueError, RecursionError:
        raise ConfigError("the rules in the options are not JSON") from None
    if sum(len(values) for rule in rules for values in rule.conditions.values()) > MAX_CLIENT_VALUE_COUNT:
        raise ConfigError(f"the rules in the options have more than {MAX_CLIENT_VALUE_COUNT} values")
    return rules
