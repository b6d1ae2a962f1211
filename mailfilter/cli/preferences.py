"""The `preferences list`, `add` and `remove` commands."""

import argparse
import time
from typing import TYPE_CHECKING

from mailfilter.cli.options import add_user_argument, configure_command, load_command_settings
from mailfilter.cli.terminal import escape_unprintable, print_json, print_table
from mailfilter.errors import MailfilterError

if TYPE_CHECKING:
    from mailfilter.app.preferences import SenderPreference


def define_preferences(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", default="list", choices=("list", "add", "remove"))
    parser.add_argument("senders", nargs="*", metavar="SENDER", help="an address to add or remove")
    add_user_argument(parser, "only this user's preferences")
    label_group = parser.add_mutually_exclusive_group()
    label_group.add_argument("--ham", action="store_true", help="with add: allow the sender (default)")
    label_group.add_argument("--spam", action="store_true", help="with add: block the sender")
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    configure_command(
        parser,
        _run_preferences,
        "mailfilter preferences list --for li@example.org",
        "mailfilter preferences add news@example.com --for li@example.org",
        "mailfilter preferences remove news@example.com --for li@example.org",
        settings="database local_domains",
    )


def _run_preferences(args: argparse.Namespace) -> None:
    from mailfilter.app.preferences import add_preferences, list_preferences, remove_preferences

    is_removal = args.action == "remove"
    if (args.action != "list") != bool(args.senders):
        args.usage_error("`add` and `remove` must be followed directly by sender addresses, and `list` takes none")
    if (args.ham or args.spam) and args.action != "add":
        args.usage_error("--ham and --spam apply only to `add`")
    settings = load_command_settings(args)
    if args.action == "add":
        preferences = add_preferences(settings, args.user, args.senders, spam=args.spam)
    elif is_removal:
        preferences = remove_preferences(settings, args.user, args.senders)
    else:
        preferences = list_preferences(settings, args.user)
    if is_removal and not preferences:
        raise MailfilterError("there is no such preference; see `mailfilter preferences list`")
    if args.json:
        for preference in preferences:
            print_json(_serialize_preference(preference))
    elif is_removal:
        for preference in preferences:
            print(escape_unprintable(f"Removed {preference.user}'s preference for {preference.sender}."))
    elif args.action == "add":
        for preference in preferences:
            print(
                escape_unprintable(
                    f"{'Blocked' if args.spam else 'Allowed'} {preference.sender} for {preference.user}."
                )
            )
    elif preferences:
        rows = [
            (
                preference.user,
                f"{preference.sender} ({preference.originator})" if preference.originator else preference.sender,
                preference.label,
                time.strftime("%Y-%m-%d", time.localtime(preference.created_at)),
            )
            for preference in preferences
        ]
        print_table(("User", "Sender", "Treated as", "Since"), rows)
    else:
        print("No preferences. `preferences add` and training with --for create them.")


def _serialize_preference(preference: SenderPreference) -> dict[str, object]:
    return {
        "person": preference.user,
        "sender": preference.sender,
        "originator": preference.originator,
        "label": preference.label,
        "authenticated": preference.authenticated,
        "made": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(preference.created_at)),
    }
