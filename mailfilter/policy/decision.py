"""Turns a verdict into a Decision, identically for every protocol. Pure, and never raises."""

from collections.abc import Sequence
from typing import NamedTuple

from mailfilter.classifier.verdict import Verdict
from mailfilter.config.settings import Settings
from mailfilter.message.address import decode_envelope_address
from mailfilter.message.envelope import Envelope
from mailfilter.message.headers.parsing import Header, split_header
from mailfilter.message.headers.tagging import Tag
from mailfilter.message.headers.upstream_filters import parse_upstream_verdict
from mailfilter.policy.direction import are_all_local, detect_direction, get_relay_warning
from mailfilter.policy.rule_effects import NO_EFFECTS, Effects, apply_effects, get_action_threshold
from mailfilter.policy.rule_matching import RuleMatches, match_rules

_VERDICTS_BY_SEVERITY = ("ham", "unsure", "spam")


class Decision(NamedTuple):
    """`action` is `tag`, `quarantine`, `redirect` or `reject`. Relayed mail carries `tag`.

    These apply to one copy shared by all recipients. If the recipients' decisions differ, `each` lists them in
    envelope order, for a front end that can deliver separate copies.

    `outgoing` mail was sent by a local user or program, and is `authenticated` if its sender logged in. In shadow mode,
    `upstream_verdict` is another filter's verdict in the header: `spam`, `ham` or "". `matched_list` is the setting
    that determined the verdict, if any. `warning` is for the log. `outbound_limit` is a rule's replacement for that
    setting.
    """

    action: str
    tag: Tag
    each: tuple[Decision, ...] = ()
    outgoing: bool = False
    authenticated: bool = False
    upstream_verdict: str = ""
    matched_list: str = ""
    warning: str = ""
    outbound_limit: int | None = None

    @property
    def verdict(self) -> str:
        return self.tag.verdict

    @property
    def score(self) -> float:
        return self.tag.score

    @property
    def reason(self) -> str:
        return self.tag.reason

    @property
    def rules(self) -> tuple[str, ...]:
        return self.tag.rules


class _Outcome(NamedTuple):
    """A recipient's verdict after the rules, and the effects that applied to it."""

    verdict: Verdict
    effects: Effects = NO_EFFECTS


def make_decision(
    verdict: Verdict,
    raw: bytes,
    envelope: Envelope,
    settings: Settings,
    recipient_verdicts: Sequence[Verdict] = (),
    signals: tuple[str, ...] = (),
    recipient_signals: Sequence[tuple[str, ...]] = (),
    rules: RuleMatches | None = None,
) -> Decision:
    """Decide on `raw`. `recipient_verdicts` and `recipient_signals` are empty, or have an item for each recipient.

    Without `rules`, only the rules that have no condition on the content are evaluated.
    """
    recipients = envelope.recipients
    candidates = recipient_verdicts or [verdict] * (len(recipients) or 1)
    recipient_signals = recipient_signals or [signals] * len(candidates)
    rules = rules or match_rules(raw, envelope, settings)
    direction = rules.direction if rules else detect_direction(raw, envelope, settings)
    if rules:
        recipient_effects = list(map(rules.get_effects, recipients or [None], recipient_signals, strict=True))
        outcomes = [_apply_rules(*pair, settings) for pair in zip(candidates, recipient_effects, strict=True)]
        warning = rules.get_warning(recipient_effects)
        if direction == "authenticated" and any(outcome.verdict.verdict == "spam" for outcome in outcomes):
            # A colleague's spam is filtered for local recipients, so their incoming rules must be able to exempt it.
            # Those rules never raise its score, since sites block their own domain against forgery.
            local_rules = rules.match_both_directions()
            for index, recipient in enumerate(recipients):
                if outcomes[index].verdict.verdict == "spam" and are_all_local([recipient], settings):
                    effects = local_rules.get_effects(recipient, recipient_signals[index])
                    local_outcome = _apply_rules(candidates[index], effects, settings)
                    outcomes[index] = min(local_outcome, outcomes[index], key=_rank_severity)
    else:
        outcomes, warning = list(map(_Outcome, candidates)), ""
    warning = warning or (get_relay_warning(raw, envelope, settings) if direction == "incoming" else "")
    upstream_verdict = parse_upstream_verdict(_parse_header(raw)) if settings.shadow else ""
    flagged_upstream = _is_unclassified(verdict) and _is_flagged_upstream(_parse_header(raw))
    needs_local_copy = (
        direction == "authenticated"
        and outcomes[0].verdict.verdict == "spam"
        and len({are_all_local([recipient], settings) for recipient in recipients}) > 1
    )
    limits = {outcome.effects.outbound_limit for outcome in outcomes}
    outbound_limit = limits.pop() if len(limits) == 1 else None

    def build_decision(
        outcome: _Outcome, recipients: Sequence[bytes], signals: tuple[str, ...] = signals, *, divert: bool = True
    ) -> Decision:
        verdict, effects = outcome
        outgoing, authenticated = direction != "incoming", direction == "authenticated"
        if authenticated and verdict.verdict == "spam" and are_all_local(recipients, settings):
            outgoing = False  # a colleague's spam is incoming mail for its local recipients
        tag = _build_tag(outcome, settings, signals)
        action = "tag"
        is_diversion_requested = (
            (authenticated and settings.divert_authenticated) or verdict.reason == "rule" or effects.action
        )
        if outgoing and not (is_diversion_requested and verdict.verdict == "spam"):
            tag = tag._replace(write_mode="none", subject_prefix="")
        elif settings.shadow:
            tag = tag._replace(write_mode="shadow", subject_prefix="")
        elif flagged_upstream and _is_unclassified(verdict):
            tag = tag._replace(flagged_upstream=True)
        elif divert and envelope.can_divert:
            action = _select_action(outcome, recipients, settings)
        if action == "redirect":
            tag = tag._replace(notes=(*tag.notes, ("for", b",".join(recipients).decode(errors="replace"))))
        return Decision(
            action, tag, (), outgoing, authenticated, upstream_verdict, effects.matched_list, warning, outbound_limit
        )

    if len(outcomes) == 1 or (len(set(outcomes)) == 1 and not needs_local_copy):
        return build_decision(outcomes[0], recipients)
    recipient_decisions = tuple(
        build_decision(outcome, [recipient], own_signals)
        for outcome, recipient, own_signals in zip(outcomes, recipients, recipient_signals, strict=True)
    )
    # A copy tagged as spam is filed in Junk, so a shared copy gets the least severe verdict.
    if len({candidate.verdict for candidate in recipient_decisions}) == 1:
        has_one_action = len({candidate.action for candidate in recipient_decisions}) == 1
        shared = build_decision(min(outcomes, key=_rank_severity), recipients, divert=has_one_action)
        return shared._replace(each=recipient_decisions)
    # Rules for particular recipients do not affect the shared tag, or adding abuse@ as a recipient would bypass
    # the filter for all.
    shared_effects = rules.get_effects(None, signals) if rules else NO_EFFECTS
    shared_outcomes = [_apply_rules(candidate, shared_effects, settings) for candidate in candidates]
    shared_outcome = min(shared_outcomes, key=_rank_severity)
    if shared_outcome.verdict.verdict == "spam" and all(outcome.verdict.verdict != "spam" for outcome in outcomes):
        shared_outcome = max(outcomes, key=_rank_severity)
    return build_decision(shared_outcome, recipients, divert=False)._replace(each=recipient_decisions)


def _rank_severity(outcome: _Outcome) -> tuple[int, float]:
    return _VERDICTS_BY_SEVERITY.index(outcome.verdict.verdict), outcome.verdict.score


def _apply_rules(verdict: Verdict, effects: Effects, settings: Settings) -> _Outcome:
    """A release is exempt from the rules. GTUBE is always spam, so that it can test a rule's action."""
    if effects is NO_EFFECTS or verdict.reason == "released" or (verdict.reason == "gtube" and not effects.action):
        return _Outcome(verdict)
    if verdict.reason == "gtube":
        return _Outcome(verdict, Effects(action=effects.action, rule_names=effects.rule_names))
    return _Outcome(apply_effects(verdict, effects, settings), effects._replace(ignored_rule=""))


def _build_tag(outcome: _Outcome, settings: Settings, signals: tuple[str, ...]) -> Tag:
    verdict, effects = outcome
    notes = (("release" if verdict.reason == "released" else "cause", verdict.detail),) if verdict.detail else ()
    prefix = settings.subject_prefix if verdict.verdict == "spam" else ""
    threshold = effects.threshold or settings.threshold
    return Tag(
        verdict.score, threshold, verdict.verdict, verdict.reason, notes, prefix, signals, rules=effects.rule_names
    )


def _select_action(outcome: _Outcome, recipients: Sequence[bytes], settings: Settings) -> str:
    verdict, effects = outcome
    action = effects.action or settings.spam_action
    if verdict.verdict != "spam" or verdict.score < get_action_threshold(settings, effects.action):
        return "tag"
    # RFC 5321, 4.5.1
    if action == "reject" and any(
        decode_envelope_address(recipient).partition("@")[0] == "postmaster" for recipient in recipients
    ):
        return "tag"
    return action


def _is_unclassified(verdict: Verdict) -> bool:
    return verdict.verdict == "unsure" and verdict.reason in ("untrained", "error")


def _is_flagged_upstream(header: Header) -> bool:
    """Return whether another filter's X-Spam fields in `header` mark the message as spam."""
    values = header.get_all(b"x-spam-flag") + header.get_all(b"x-spam-status")
    return any(value.lstrip()[:3].lower() == b"yes" for value in values)


def _parse_header(raw: bytes) -> Header:
    return Header(split_header(raw)[0])
