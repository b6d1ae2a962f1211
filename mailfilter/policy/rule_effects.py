"""Combines the effects of the rules that match, and applies them to a verdict. Pure, and never raises."""

from collections.abc import Sequence
from typing import NamedTuple

from mailfilter.classifier.verdict import Label, Verdict
from mailfilter.config.rules import Rule
from mailfilter.config.settings import Settings

LISTED_SCORE = 100.0

_ACTIONS_BY_SEVERITY = ("tag", "redirect", "quarantine", "reject")
# Spam with these reasons stays spam under any threshold.
_FIXED_SPAM_REASONS = ("corrected", "preference", "protected_name")


class Effects(NamedTuple):
    """The combined effects for one recipient. An effect that no rule has is None.

    `matched_list` is the list that set `verdict`, or "". `rule_names` are the other rules that applied, with the one
    that set `verdict` first. `ignored_rule` names a rule that lost an effect because the sender is unauthenticated.
    """

    points: float = 0.0
    verdict: str | None = None
    threshold: float | None = None
    action: str | None = None
    outbound_limit: int | None = None
    matched_list: str = ""
    rule_names: tuple[str, ...] = ()
    ignored_rule: str = ""


NO_EFFECTS = Effects()


def combine_effects(matches: Sequence[tuple[Rule, bool]], settings: Settings) -> Effects:
    """Combine `matches`, in order of precedence. Each has a rule, and whether it may favor the message."""
    effects, deciding_name = NO_EFFECTS, ""
    names: list[str] = []
    for rule, may_favor in reversed(matches):  # so that the first rule overwrites the others
        applied = rule if may_favor else remove_favorable_effects(rule, effects, settings)
        if applied != rule:
            effects = effects._replace(ignored_rule=rule.name)
        if not (values := applied.get_effects()):
            continue
        if applied.verdict:
            values["matched_list"], deciding_name = (rule.name, "") if rule.is_list else ("", rule.name)
        effects = effects._replace(**values | {"points": effects.points + (applied.points or 0)})
        if not rule.is_list:
            names.insert(0, rule.name)
    return effects._replace(rule_names=tuple(sorted(names, key=lambda name: name != deciding_name)))


def remove_favorable_effects(rule: Rule, fallback: Effects, settings: Settings) -> Rule:
    """Remove the effects of `rule` that are milder than `fallback`, which the later rules give."""
    points = rule.points if (rule.points or 0) >= 0 else None
    verdict = rule.verdict if rule.verdict == "spam" else None
    threshold = rule.threshold if (rule.threshold or 0) <= (fallback.threshold or settings.threshold) else None
    severity, fallback_severity = map(
        _ACTIONS_BY_SEVERITY.index, (rule.action or "tag", fallback.action or settings.spam_action)
    )
    # Without its own action, a rule that makes mail spam could get it rejected.
    action = rule.action if severity >= fallback_severity or verdict or points else None
    return rule._replace(points=points, verdict=verdict, threshold=threshold, action=action, outbound_limit=None)


def apply_effects(verdict: Verdict, effects: Effects, settings: Settings) -> Verdict:
    """Return `verdict` after `effects`. Its reason becomes `rule` if a rule fixes or changes the label."""
    threshold = effects.threshold or settings.threshold
    if effects.points or effects.threshold:
        verdict = adjust_score(verdict, effects.points, threshold)
    match effects.verdict:
        case "ham":
            return Verdict(min(verdict.score, -LISTED_SCORE), "ham", "allowed" if effects.matched_list else "rule")
        case "spam":
            score = max(verdict.score, LISTED_SCORE, threshold, get_action_threshold(settings))
            return Verdict(score, "spam", "blocked" if effects.matched_list else "rule")
        case "unsure":
            return Verdict(0.0, "unsure", "rule")
    return verdict


def adjust_score(verdict: Verdict, points: float, threshold: float) -> Verdict:
    """Add `points` to `verdict`, and label it by `threshold`."""
    score = verdict.score
    if verdict.verdict == "spam" and verdict.reason in _FIXED_SPAM_REASONS and score < threshold:
        score = threshold + 1
    score += points
    is_ham = score < 0 or (verdict.verdict == "ham" and points <= 0)  # naive Bayes has ham with a positive score
    label: Label = "spam" if score >= threshold else "ham" if is_ham else "unsure"
    return verdict._replace(score=score) if label == verdict.verdict else Verdict(score, label, "rule")


def get_action_threshold(settings: Settings, rule_action: str | None = None) -> float:
    """Return the score below which spam is only tagged. `rule_action` is a rule's replacement for `spam_action`."""
    if settings.action_threshold:
        return settings.action_threshold
    return 15.0 if (rule_action or settings.spam_action) == "reject" else 0.0 if rule_action else 5.0
