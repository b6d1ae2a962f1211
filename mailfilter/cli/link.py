"""The `link` command: prints a sign-in link to the web pages, with no other output, or revokes all links."""

import argparse

from mailfilter.cli.options import configure_command, load_command_settings


def define_link(parser: argparse.ArgumentParser) -> None:
    exclusive_group = parser.add_mutually_exclusive_group()
    # The default is None, so that an empty address, as from a script's unset variable, never gives the admin's link.
    exclusive_group.add_argument(
        "--for", dest="user", metavar="ADDRESS", help="print this user's link instead of the admin's"
    )
    exclusive_group.add_argument(
        "--revoke-all", action="store_true", help="revoke every existing link, and sign everyone out"
    )
    examples = "mailfilter link", "mailfilter link --for li@example.org", "mailfilter link --revoke-all"
    configure_command(parser, _run_link, *examples, settings="web web_url local_domains database")


def _run_link(args: argparse.Namespace) -> None:
    from mailfilter.app.link import create_sign_in_link, revoke_links

    if args.revoke_all:
        revoke_links(load_command_settings(args))
        print("Every link is revoked, and everyone is signed out.")
    else:
        print(create_sign_in_link(load_command_settings(args), args.user))
