"""The `demo` command: runs the demo and prints its results. It ignores the caller's settings and home."""

import argparse
import signal
from typing import TYPE_CHECKING

from mailfilter.cli.terminal import escape_unprintable, print_table

if TYPE_CHECKING:
    from mailfilter.demo.runner import DemoResult

_MAX_WORD_COUNT = 4
_MIN_SIGNAL_POINTS = 10


def define_demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--web", action="store_true", help="serve the web pages on sample mail, until Ctrl-C")
    parser.set_defaults(run=_run_demo)
    parser.epilog = "example:\n  mailfilter demo\n  mailfilter demo --web"


def _run_demo(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the daemon is stopped and its directory removed
    if args.web:
        _run_web_demo()
    else:
        _run_terminal_demo()


def _run_web_demo() -> None:
    from mailfilter.demo.runner import WebDemoInfo, open_demo
    from mailfilter.demo.sample import RECIPIENT, load_training_mail

    is_serving = False

    def print_links(info: WebDemoInfo) -> None:
        nonlocal is_serving
        is_serving = True
        print(f"\nThe admin's pages:\n  {info.admin_link}\n\nThe page of {RECIPIENT}:\n  {info.user_link}\n")
        print(f"The digest is in {info.inbox}/new, and what you release goes there too.")
        print("Press Ctrl-C to stop, which removes everything.", flush=True)

    signal.signal(signal.SIGHUP, signal.default_int_handler)  # the terminal was closed
    print("Generating a week of mail in Chinese and English, in a temporary home.\n")
    try:
        with open_demo(show_command=_show_command) as runner:
            runner.train(load_training_mail())
            runner.serve_pages(print_links)
    except KeyboardInterrupt:
        if not is_serving:
            raise


def _show_command(line: str) -> None:
    print(f"$ {line}", flush=True)


def _run_terminal_demo() -> None:
    from mailfilter.demo.runner import open_demo
    from mailfilter.demo.sample import build_phishing_pair, load_held_out_mail, load_training_mail
    from mailfilter.message.headers.parsing import get_field_values

    phishing, legitimate = build_phishing_pair()
    training_mail, held_out_mail = load_training_mail(), [*load_held_out_mail(), phishing, legitimate]
    with open_demo(show_command=_show_command) as runner:
        print(f"1. Train on {len(training_mail)} synthetic messages in Chinese and English, in a temporary home.\n")
        print(runner.train(training_mail))
        print(f"\n2. Start the proxy, and send it {len(held_out_mail)} other messages over SMTP.\n")
        runner.send_samples(held_out_mail)
        delivered, quarantined = runner.list_delivered(), runner.list_quarantined()

    print(f"\n3. Delivered to the inbox: {len(delivered)}\n")
    _print_results(delivered)
    print(f"\n4. Quarantined: {len(quarantined)}\n")
    _print_results(quarantined)
    for result in quarantined:
        if result.subject == phishing.subject:
            print(f"\n5. The two payroll notices have the same words. The one from {phishing.sender} is phishing:\n")
            rows = [
                (f"{fired['points']:+.1f}", fired["name"], fired["text"]) for fired in result.explanation["signals"]
            ]
            print_table(("Points", "Signal", "Why"), rows, ">")
    if delivered:
        print("\nMail is spam from a score of 5. Delivered mail has header fields like these:\n")
        for name in ("X-Spam-Status", "X-Mailfilter"):
            unfolded = " ".join(get_field_values(delivered[0].raw, name.encode())[0].decode().split())
            print(escape_unprintable(f"  {name}: {unfolded}"))

    quarantined_subjects = {result.subject for result in quarantined}
    correct_count = sum((sample.subject in quarantined_subjects) == sample.spam for sample in held_out_mail)
    print(
        f"\n{correct_count} of {len(held_out_mail)} were classified correctly, "
        "though real mail is harder than this sample."
    )
    print("To try yours: mailfilter train --mailbox ~/Maildir && mailfilter evaluate")


def _print_results(results: list[DemoResult]) -> None:
    rows = []
    for result in results:
        score, verdict = result.explanation["score"], result.explanation["verdict"]
        words = [entry["word"] for entry in result.explanation["clues"] if (entry["points"] > 0) == (verdict == "spam")]
        signals = [fired["name"] for fired in result.explanation["signals"] if fired["points"] >= _MIN_SIGNAL_POINTS]
        rows.append((f"{score:.1f}", verdict, result.subject, ", ".join(signals or words[:_MAX_WORD_COUNT])))
    print_table(("Score", "Verdict", "Subject", "Why: the strongest words or signals"), rows, ">")
