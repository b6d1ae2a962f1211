"""Loads and lays out a benchmark's labeled corpus, and prints results."""

import argparse
import re
import shutil
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from mailfilter.cli.terminal import print_table

LONG_MESSAGE_SIZE = 40_000


class LabeledMessage(NamedTuple):
    path: Path
    spam: bool


def load_labeled_directory(name: str) -> list[LabeledMessage]:
    """Load a directory of *.ham and *.spam files, whose names sort in order of arrival."""
    paths = sorted(Path(name).glob("*"))
    messages = [LabeledMessage(path, path.suffix == ".spam") for path in paths if path.suffix in (".ham", ".spam")]
    if min(sum(mail.spam == spam for mail in messages) for spam in (False, True)) < 100:
        raise argparse.ArgumentTypeError(f"{name} must hold 100 or more each of *.ham and *.spam files")
    return messages


def build_argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "corpus", type=load_labeled_directory, help="messages named *.ham and *.spam, in order of arrival"
    )
    return parser


def write_unlabeled(directory: Path, mails: list[LabeledMessage]) -> Path:
    """Replace `directory` with copies of `mails`, in order, under names that do not reveal the label."""
    if directory.exists():
        shutil.rmtree(directory)
    directory.mkdir(parents=True)
    for index, mail in enumerate(mails):
        shutil.copyfile(mail.path, directory / f"{index:07}.eml")
    return directory


def write_by_class(directory: Path, mails: list[LabeledMessage]) -> tuple[Path, Path]:
    ham = write_unlabeled(directory / "ham", [mail for mail in mails if not mail.spam])
    return ham, write_unlabeled(directory / "spam", [mail for mail in mails if mail.spam])


def split_first_per_class(mails: list[LabeledMessage], count: int) -> tuple[list[LabeledMessage], list[LabeledMessage]]:
    """Return the first `count` messages of each class, and the rest."""
    seen = [0, 0]
    early, late = [], []
    for mail in mails:
        seen[mail.spam] += 1
        (early if seen[mail.spam] <= count else late).append(mail)
    return early, late


def generate_long_newsletters(directory: Path, mails: list[LabeledMessage], count: int) -> list[LabeledMessage]:
    """Generate `count` variants of the long HTML messages in `mails`, or none unless both classes have some.

    Each has a unique Message-ID and line of text. Like the issues of a real newsletter, the variants of one message
    share their style sheet.
    """
    originals = [(raw, mail.spam) for mail in mails if len(raw := mail.path.read_bytes()) >= LONG_MESSAGE_SIZE]
    # A line can be added to a page only where that is not in base64.
    originals = [(raw, spam) for raw, spam in originals if re.search(rb"(?i)</body>", raw)]
    if len({spam for _, spam in originals}) < 2:
        return []
    directory.mkdir(exist_ok=True)
    generated = []
    for number, (raw, spam) in enumerate(islice(cycle(originals), count)):
        raw = re.sub(rb"(?i)(?=</body>)", b"<p>Issue %d</p>" % number, raw)
        raw = re.sub(rb"(?im)^(?=From:)", b"Message-ID: <%d@example.org>\n" % number, raw, count=1)
        generated.append(LabeledMessage(directory / f"{number:07}", spam))
        generated[-1].path.write_bytes(raw)
    return generated


def print_results(headers: tuple[str, ...], rows: list[tuple[str, ...]], left_column_count: int = 1) -> None:
    print_table(headers, rows, "<" * left_column_count + ">" * (len(headers) - left_column_count))
