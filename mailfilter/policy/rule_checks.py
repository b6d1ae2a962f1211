"""Finds rules that are valid, but do not work as their author probably expects. An invalid rule raises ConfigError."""

from mailfilter.config.settings import Settings
from mailfilter.policy.rule_effects import NO_EFFECTS, remove_favorable_effects
from mailfilter.policy.rule_index import get_rule_index


def check_rules(settings: Settings) -> list[str]:
    """Return at most one warning for each rule."""
    index, warnings = get_rule_index(settings), []
    can_authenticate = settings.allow_networks or settings.authserv_id or settings.dns_resolver
    for bit, rule in index.list_rules(index.masks_by_direction["incoming"] & ~index.masks_by_key["client"]):
        if rule.is_list or remove_favorable_effects(rule, NO_EFFECTS, settings) == rule:
            continue
        if "sender" in rule.conditions and not can_authenticate:
            warnings.append(
                f"rule {rule.name}: sender favors no mail without allow_networks, authserv_id or dns_resolver"
            )
        elif "sender" not in rule.conditions and bit & index.claim_mask:
            warnings.append(f"rule {rule.name}: any sender can use that name or header field; add sender")
    return warnings
