"""The `evaluate` command: prints held-out error rates as tables or JSON, and optionally writes an HTML report."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from mailfilter.cli.options import configure_command, load_command_settings, reject_state_file
from mailfilter.cli.terminal import escape_unprintable, print_json, print_table, warn
from mailfilter.cli.train import add_labeled_path_arguments, reject_repeated_stdin
from mailfilter.errors import MailfilterError

if TYPE_CHECKING:
    from mailfilter.app.evaluate import ErrorRates, Evaluation, SuspectLabel
    from mailfilter.cli.evaluation_report import Table
    from mailfilter.config.settings import Settings


def define_evaluate(parser: argparse.ArgumentParser) -> None:
    add_labeled_path_arguments(parser)
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write an HTML report with charts")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    configure_command(
        parser,
        _run_evaluate,
        "mailfilter evaluate --html report.html",
        "mailfilter evaluate --ham ~/mail/archive --spam ~/mail/junk",
        settings="scorer threshold database segmenter dictionary subject_prefix imap_password_file imap_ca_file",
    )


def _run_evaluate(args: argparse.Namespace) -> None:
    if bool(args.ham) != bool(args.spam):
        args.usage_error("give both --ham and --spam, or neither to use the ledger")
    reject_repeated_stdin(args, args.ham + args.spam)
    if args.html and (args.html.is_dir() or not args.html.parent.is_dir()):
        raise MailfilterError(f"{args.html}: --html needs a file name in an existing directory")
    settings = load_command_settings(args)
    if args.html:
        reject_state_file(settings, args.html)

    from mailfilter.app.evaluate import evaluate_folders, evaluate_ledger
    from mailfilter.engine import Filter

    engine = Filter(settings=settings)
    evaluation = evaluate_folders(engine, args.ham, args.spam, warn) if args.ham else evaluate_ledger(engine)
    ham, spam = scores = evaluation.scores[settings.scorer]
    thresholds = scores.compute_threshold_table(settings.threshold)
    summary = f"{len(ham)} ham and {len(spam)} spam, each scored by a model that was trained without it."
    tables = _build_tables(evaluation, thresholds, settings)
    if args.html:
        from mailfilter.cli.evaluation_report import render_evaluation_report

        introduction = " ".join([summary, *evaluation.warnings])
        report = render_evaluation_report(introduction, tables, evaluation.scores, settings.threshold)
        _write_private_file(args.html, report)
    if args.json:
        scorers = {
            name: _serialize_rates(distribution.compute_error_rates(settings.threshold))
            | {"misranked": distribution.compute_ranking_error()}
            for name, distribution in evaluation.scores.items()
        }
        print_json(
            {
                "ham": len(ham),
                "spam": len(spam),
                "scorers": scorers,
                "thresholds": [_serialize_rates(rates) for rates in thresholds],
                "suspects": [_serialize_suspect(suspect) for suspect in evaluation.suspects],
                "warnings": evaluation.warnings,
            }
        )
        return
    print(summary)
    for warning in evaluation.warnings:
        print(f"\n* {escape_unprintable(warning)}")
    for title, headings, rows, align in tables:
        print(f"\n{title}")
        print_table(headings, rows, align)
    if args.html:
        print(f"\nThe charts are in {escape_unprintable(str(args.html))}")


def _build_tables(evaluation: Evaluation, thresholds: list[ErrorRates], settings: Settings) -> list[Table]:
    scorer_rows = [
        (
            name,
            *_format_rate_cells(scores.compute_error_rates(settings.threshold), evaluation),
            f"{scores.compute_ranking_error():.4%}",
        )
        for name, scores in evaluation.scores.items()
    ]
    threshold_rows = [(f"{rates.threshold:g}", *_format_rate_cells(rates, evaluation)) for rates in thresholds]
    suspect_rows = [
        (label, f"{score:.1f}", subject[:60], source) for label, score, subject, source in evaluation.suspects
    ]
    rate_headings = "False positives", "False negatives"
    tables: list[Table] = [
        (f"Errors at a score of {settings.threshold:g}", ("Scorer", *rate_headings, "1-AUC"), scorer_rows, "<>>>"),
        (f"Thresholds for the {settings.scorer} scorer", ("Threshold", *rate_headings), threshold_rows, ">>>"),
        ("Most likely to be mislabeled", ("Label", "Score", "Subject", "Source"), suspect_rows, "<><<"),
    ]
    return tables if suspect_rows else tables[:-1]


def _format_rate_cells(rates: ErrorRates, evaluation: Evaluation) -> tuple[str, str]:
    qualifier = "at least " if evaluation.has_biased_spam else ""
    return (
        f"{rates.false_positive_rate:.2%} ({rates.false_positive_count})",
        f"{qualifier}{rates.false_negative_rate:.2%} ({rates.false_negative_count})",
    )


def _write_private_file(path: Path, text: str) -> None:
    """Write `text` to `path`. A new file gets mode 0600, because the report quotes subjects."""
    import os

    with open(path, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)


def _serialize_rates(rates: ErrorRates) -> dict[str, object]:
    return {
        "threshold": rates.threshold,
        "ham_lost": rates.false_positive_rate,
        "spam_missed": rates.false_negative_rate,
        "ham_lost_count": rates.false_positive_count,
        "spam_missed_count": rates.false_negative_count,
    }


def _serialize_suspect(suspect: SuspectLabel) -> dict[str, object]:
    return {"label": suspect.label, "score": suspect.score, "subject": suspect.subject, "source": suspect.source}
