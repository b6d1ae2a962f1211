"""Error rates when the only labels are users' incidental actions:  python -m benchmarks.office DIRECTORY

The first day's mail is filed correctly. On each later day the filter files the mail in a Maildir, the user acts on
some of it, and the nightly job runs. For mailfilter that is `train --mailbox`. A peer gets the usual cron job, which
trains on Junk as spam and on all other read mail as ham.

careful  Nearly all false negatives are moved to Junk, and nearly all false positives are restored.
usual    A third of the false negatives are moved. The rest are deleted, ignored, or opened and left.
hosted   The same, but the stored copies have no header fields from the filter.
"""

import random
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy import PEERS
from benchmarks.mail import LabeledMessage, build_argument_parser, print_results, write_by_class, write_unlabeled
from benchmarks.peers import Mailfilter
from mailfilter.message.headers.tagging import Tag, add_tag


class UserBehavior(NamedTuple):
    """The probabilities that a user corrects each kind of error, and opens a false negative without moving it."""

    move_spam_probability: float
    restore_ham_probability: float
    open_spam_probability: float
    has_filter_fields: bool = True


SCENARIOS = {
    "careful": UserBehavior(0.9, 0.85, 0.1),
    "usual": UserBehavior(0.33, 0.5, 0.6),
    "hosted": UserBehavior(0.33, 0.5, 0.6, has_filter_fields=False),
}
INBOX, JUNK, ARCHIVE, TRASH = ".", ".Junk", ".Archive", ".Trash"


def simulate_user_action(mail, junked, behavior, rng):
    """Return the folder that `mail` is in at the end of the day, and its Maildir flags."""
    if junked:
        rescued = not mail.spam and rng.random() < behavior.restore_ham_probability
        return (INBOX, "S") if rescued else (JUNK, "")
    if not mail.spam:
        return rng.choices([(INBOX, "S"), (INBOX, "RS"), (ARCHIVE, "S"), (INBOX, "")], [12, 2, 2, 4])[0]
    if rng.random() < behavior.move_spam_probability:
        return JUNK, "S"
    return rng.choice([INBOX, INBOX, TRASH]), "S" if rng.random() < behavior.open_spam_probability else ""


def measure_error_rates(peer_class, mails, behavior, day_size, seed):
    rng, rows = random.Random(seed), []
    with peer_class() as peer, tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        maildir = scratch / "Maildir"
        for folder in (INBOX, JUNK, ARCHIVE, TRASH):
            for part in ("cur", "new", "tmp"):
                (maildir / folder / part).mkdir(parents=True)
        for start in range(0, len(mails), day_size):
            day, cron_examples = mails[start : start + day_size], []
            answers = peer.classify(write_unlabeled(scratch / "test", day)) if start else [None] * len(day)
            for number, (mail, answer) in enumerate(zip(day, answers, strict=True), start):
                raw, (folder, flags) = mail.path.read_bytes(), (JUNK if mail.spam else INBOX, "S")
                if answer:
                    score, junked = answer
                    rows.append((mail.spam, junked))
                    folder, flags = simulate_user_action(mail, junked, behavior, rng)
                    if behavior.has_filter_fields:
                        raw = add_tag(raw, Tag(score, 5.0, "spam" if junked else "ham", "model"))
                (maildir / folder / "cur" / f"{number}:2,{flags}").write_bytes(raw)
                if folder == JUNK or (flags and folder != TRASH):
                    cron_examples.append(LabeledMessage(mail.path, folder == JUNK))
            if peer_class is Mailfilter:
                peer.run("train", "--mailbox", maildir)
            else:
                peer.train(*write_by_class(scratch, cron_examples))
    spam, junked = np.array(rows).T
    later = spam & (np.arange(len(spam)) >= len(spam) // 2)
    return f"{junked[~spam].mean():.3%}", f"{1 - junked[spam].mean():.1%}", f"{1 - junked[later].mean():.1%}"


def main():
    parser = build_argument_parser(__doc__)
    parser.add_argument("--filters", nargs="+", choices=PEERS, default=["mailfilter", "bogofilter"])
    parser.add_argument("--offices", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--day", type=int, default=250, metavar="N", help="messages a day (250)")
    parser.add_argument("--seed", type=int, default=0, help="for the simulated user (0)")
    args = parser.parse_args()
    rows = [
        (office, name, *measure_error_rates(PEERS[name], args.corpus, SCENARIOS[office], args.day, args.seed))
        for office in args.offices
        for name in args.filters
    ]
    headers = "Office", "Filter", "False positives", "False negatives", "In the second half"
    print_results(headers, rows, left_column_count=2)


if __name__ == "__main__":
    main()
