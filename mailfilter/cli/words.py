"""The `words` command: prints word counts and probabilities. Raises MailfilterError if nothing is learned."""

import argparse
from typing import TYPE_CHECKING

from mailfilter.cli.options import configure_command, load_command_settings
from mailfilter.cli.terminal import print_json, print_table, warn
from mailfilter.errors import MailfilterError

if TYPE_CHECKING:
    from mailfilter.classifier.explanation import WordContribution, WordStatistics
    from mailfilter.engine import Filter


def define_words(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="WORD", help="a word, or a phrase to tokenize")
    parser.add_argument(
        "--top", nargs="?", type=int, const=20, metavar="N", help="the N most indicative words of each class (20)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    examples = "mailfilter words invoice 发票", "mailfilter words --top"
    configure_command(parser, _run_words, *examples, settings="database segmenter dictionary")


def _run_words(args: argparse.Namespace) -> None:
    from mailfilter.app.classify import create_synced_filter
    from mailfilter.app.words import find_top_words

    if bool(args.words) == (args.top is not None) or (args.top is not None and args.top < 1):
        args.usage_error("give either words to look up, or --top with a number above 0")
    engine = create_synced_filter(load_command_settings(args), warn)
    if not engine.model_state().revision:
        raise MailfilterError("nothing is learned yet; see `mailfilter status`")
    entries = find_top_words(engine, args.top) if args.top else _look_up_arguments(engine, args.words)
    if args.json:
        for entry in entries:
            print_json(serialize_word(entry))
        return
    rows = [
        (
            word[:40],
            str(ham_count),
            str(spam_count),
            f"{ham:.3g}",
            f"{spam:.3g}",
            _format_odds(ham, spam, ham_count + spam_count),
        )
        for word, ham, spam, ham_count, spam_count in entries
    ]
    print_table(("Word", "In ham", "In spam", "P(word|ham)", "P(word|spam)", "Leans to"), rows, "<>>>>")


def _look_up_arguments(engine: Filter, arguments: list[str]) -> list[WordStatistics]:
    from mailfilter.app.words import look_up_words

    try:  # bytes that are invalid in the locale's encoding may still be UTF-8
        arguments = [text.encode(errors="surrogateescape").decode() for text in arguments]
    except UnicodeError:
        raise MailfilterError("a word is neither UTF-8 nor in the locale's encoding; check LANG") from None
    results = [look_up_words(engine.get_model(), text) for text in arguments]
    if not all(results):
        raise MailfilterError(f"{arguments[results.index([])]!r} has no word in it; punctuation is not counted")
    return [entry for entries in results for entry in entries]


def _format_odds(ham_probability: float, spam_probability: float, message_count: int) -> str:
    if not message_count:
        return "never seen"
    odds = max(spam_probability / ham_probability, ham_probability / spam_probability)
    return f"{'spam' if spam_probability > ham_probability else 'ham'}, {odds:,.1f} to 1"


def serialize_word(entry: WordStatistics | WordContribution) -> dict[str, object]:
    return {
        "word": entry.word,
        "ham": entry.ham,
        "spam": entry.spam,
        "ham_count": entry.ham_count,
        "spam_count": entry.spam_count,
    }
