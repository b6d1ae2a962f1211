"""The parser of the `filter` command, for `--help` and uncommon flags. client/filter.py implements the command."""

import argparse

from mailfilter.cli.options import add_user_argument, configure_command, get_setting_flags
from mailfilter.client.filter import filter_message
from mailfilter.config.sockets import FILTER_SETTINGS


def define_filter(parser: argparse.ArgumentParser) -> None:
    add_user_argument(parser, "the recipient whose preferences apply")
    configure_command(
        parser,
        lambda args: filter_message(args.home, args.user, get_setting_flags(args)),
        "mailfilter filter < message.eml",
        "mailfilter filter --subject-prefix '[SPAM]' --socket /run/mailfilter/score.sock < message.eml",
        settings=" ".join(FILTER_SETTINGS),
    )
