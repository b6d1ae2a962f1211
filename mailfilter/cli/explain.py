"""The `explain` command: prints one message's verdict and the contributions to its score."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mailfilter.cli.options import (
    CLASSIFICATION_SETTINGS,
    DNS_FLAG_SETTINGS,
    add_user_argument,
    configure_command,
    load_command_settings,
)
from mailfilter.cli.terminal import escape_unprintable, format_verdict, print_json, print_table, warn
from mailfilter.cli.words import serialize_word

if TYPE_CHECKING:
    from mailfilter.app.explain import ExplainedDecision
    from mailfilter.classifier.explanation import FiredSignal
    from mailfilter.config.rules import Rule

_REASON_DESCRIPTIONS = {
    "model": "by the default scorer",
    "bayes": "by naive Bayes",
    "signals": "because several signals agree, although too little is learned yet",
    "untrained": "because too little is learned yet; see `mailfilter status`",
    "corrected": "because someone corrected this exact message",
    "released": "because it was released from the quarantine",
    "preference": "by the recipient's preference for this sender or for similar mail; see `mailfilter preferences`",
    "established": "because it resembles reported spam, but its sender is established",
    "reply": "because it replies to a message that was sent to this sender",
    "protected_name": "because it has one of protected_names, but is not from that person",
    "rule": "by a rule",
    "gtube": "because it contains the GTUBE test string",
}
_SCORE_PART_DESCRIPTIONS = {
    "start": "baseline",
    "prior": "share of spam in the training set",
    "markup": "markup and MIME types",
    "links": "link targets",
    "text": "spelling of the text",
    "subject": "spelling of the subject",
    "opening": "penalty for scoring only the start of the text",
    "unfamiliar": "discount for unfamiliar mail",
}


def define_explain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", default="-", metavar="FILE", help="a message or a quarantine ID; standard input by default"
    )
    add_user_argument(parser, "the recipient whose preferences apply")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every word that was read")
    examples = "mailfilter explain message.eml", "mailfilter explain 3f9a1c07b2e4"
    configure_command(parser, _run_explain, *examples, settings=CLASSIFICATION_SETTINGS + DNS_FLAG_SETTINGS)


def _run_explain(args: argparse.Namespace) -> None:
    from mailfilter.app.classify import create_synced_filter
    from mailfilter.app.explain import explain_source

    engine = create_synced_filter(load_command_settings(args), warn)
    decision, explanation, _, origins_by_domain = explained = explain_source(engine, args.file, args.user)
    if decision.warning:
        warn(decision.warning)
    if not args.json:
        _print_explanation(explained, engine.settings.rules)
        return
    print_json(
        {"score": decision.score, "verdict": decision.verdict, "reason": decision.reason}
        | ({"list": decision.matched_list} if decision.matched_list else {})
        | ({"rules": decision.rules} if decision.rules else {})
        | {"signals": [_serialize_signal(signal) for signal in explanation.signals], "words": explanation.words}
        | {
            "clues": [serialize_word(entry) | {"points": entry.points} for entry in explanation.clues],
            "parts": explanation.parts,
            "links": list(origins_by_domain),
            "link_origins": [{"domain": domain, "origins": origins} for domain, origins in origins_by_domain.items()],
        }
    )


def _print_explanation(explained: ExplainedDecision, rules: Sequence[Rule]) -> None:
    from mailfilter.config.rules import format_assignments

    decision, explanation, verification_summary, origins_by_domain = explained
    cause = (
        f"it is listed in {decision.matched_list}"
        if decision.matched_list
        else escape_unprintable(explanation.verdict.detail)
    )
    print(f"{format_verdict(decision.verdict)}, {_REASON_DESCRIPTIONS.get(decision.reason, f'because {cause}')}")
    print(f"Score {decision.score:.1f}; spam starts at {decision.tag.threshold:.1f}")
    if verification_summary:
        print(f"Verification: {verification_summary}")
    if decision.rules:
        print()
        effects = [
            (rule.name, ", ".join(format_assignments(rule.get_effects())))
            for rule in rules
            if rule.name in decision.rules
        ]
        print_table(("Rule", "Effect"), effects)
    if explanation.parts:
        print()
        parts = [
            (_SCORE_PART_DESCRIPTIONS.get(name, name), f"{points:+.1f}") for name, points in explanation.parts.items()
        ]
        print_table(("Evidence", "Points"), parts, "<>")
    if explanation.signals:
        print()
        signals = [(name, f"{points:+.1f}", text) for name, points, text in explanation.signals]
        print_table(("Signal", "Points", "Meaning"), signals, "<>")
    if origins_by_domain:
        print()
        links = [(escape_unprintable(domain), ", ".join(origins)) for domain, origins in origins_by_domain.items()]
        print_table(("Link domain", "Found in"), links, "<<")
    if explanation.clues:
        print()
        rows = [
            (word[:40], f"{ham:.3g}", f"{spam:.3g}", str(ham_count), str(spam_count), f"{points:+.2f}")
            for word, ham, spam, ham_count, spam_count, points in explanation.clues
        ]
        print_table(("Word", "P(word|ham)", "P(word|spam)", "In ham", "In spam", "Points"), rows, "<>>>>>")
    else:
        words = explanation.words
        print(f"\nWords read: {escape_unprintable(' '.join(words[:60]))}{' …' * (len(words) > 60)}")


def _serialize_signal(signal: FiredSignal) -> dict[str, object]:
    return {"name": signal.name, "points": signal.points, "text": signal.text}
