"""Error rates beside bogofilter and rspamd's Bayes:  python -m benchmarks.accuracy DIRECTORY

nightly  Each block of 500 messages is scored and then learned.
cold     The first 50 of each class are learned, and the rest is scored.
padded   The first half is learned. The second half is scored, with ham text appended to each spam.
unmet    Three-fold cross-validation, with the folds split by the sender's domain.
after    The corpus of --after is learned, or nothing without it, and this one is scored. Not run by default.
"""

import email
import email.policy
import random
import tempfile
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.mail import (
    LabeledMessage,
    build_argument_parser,
    load_labeled_directory,
    print_results,
    split_first_per_class,
    write_by_class,
    write_unlabeled,
)
from benchmarks.peers import Bogofilter, Mailfilter, Rspamd
from mailfilter.app.evaluate import ScoreDistribution
from mailfilter.classifier.signals.sender import parse_sender
from mailfilter.message.parsing import MessageParser

BLOCK_SIZE = 500
COLD_START_COUNT = 50
PADDING_SIZE = 3000
GROUP_COUNT = 3
PEERS = {peer_class.name: peer_class for peer_class in (Mailfilter, Bogofilter, Rspamd)}


def split_nightly(mails, _scratch):
    blocks = [mails[start : start + BLOCK_SIZE] for start in range(0, len(mails), BLOCK_SIZE)]
    return list(pairwise(blocks))


def split_cold_start(mails, _scratch):
    return [split_first_per_class(mails, COLD_START_COUNT)]


def split_by_sender_domain(mails, _scratch):
    senders = [parse_sender(MessageParser(mail.path.read_bytes()).parse_content().sender, ()).domain for mail in mails]
    grouped = [(zlib.crc32(sender.encode()) % GROUP_COUNT, mail) for sender, mail in zip(senders, mails, strict=True)]
    return [
        ([mail for group, mail in grouped if group != fold], [mail for group, mail in grouped if group == fold])
        for fold in range(GROUP_COUNT)
    ]


def split_with_padded_spam(mails, scratch):
    training_set, test_set = mails[: len(mails) // 2], mails[len(mails) // 2 :]
    ham = [mail for mail in test_set if not mail.spam]
    texts = [MessageParser(mail.path.read_bytes()).parse_content().text for mail in ham]
    rng = random.Random(0)
    spam = []
    for index, mail in enumerate(mail for mail in test_set if mail.spam):
        padding = ""
        while len(padding.encode()) < PADDING_SIZE:
            padding += rng.choice(texts)[: PADDING_SIZE // 3] + "\n"
        spam.append(LabeledMessage(scratch / f"padded-{index}", True))
        spam[-1].path.write_bytes(append_padding(mail.path.read_bytes(), padding))
    return [(training_set, ham + spam)]


def append_padding(raw, padding):
    """Return `raw` with `padding` appended to each of its text parts."""
    message = email.message_from_bytes(raw)
    for part in message.walk():
        if part.get_content_maintype() == "text":
            charset = "gb18030" if (part.get_content_charset() or "").startswith("gb") else "utf-8"
            body = (part.get_payload(decode=True) or b"") + b"\n" + padding.encode(charset)
            del part["Content-Transfer-Encoding"]
            part.set_payload(body.decode("ascii", "surrogateescape"))
    try:
        return message.as_bytes(policy=email.policy.compat32.clone(max_line_length=0))
    except ValueError, TypeError, email.errors.MessageError:  # too malformed to serialize
        return raw + b"\n" + padding.encode()


def replay_steps(peer_class, steps, scratch):
    """Yield (label, score, is spam) from a new filter. `steps` are pairs of mail to learn and mail to score next."""
    with peer_class() as peer:
        for training_set, scored in steps:
            if training_set:
                peer.train(*write_by_class(scratch, training_set))
            answers = peer.classify(write_unlabeled(scratch / "test", scored))
            yield from ((mail.spam, *answer) for mail, answer in zip(scored, answers, strict=True))


def measure_error_rates(peer_class, replays, scratch):
    rows = [row for steps in replays for row in replay_steps(peer_class, steps, scratch)]
    spam, scores, predicted = (np.array(column) for column in zip(*rows, strict=True))
    misranked = ScoreDistribution(np.sort(scores[~spam]), np.sort(scores[spam])).compute_ranking_error()
    return f"{misranked:.4%}", f"{predicted[~spam].mean():.3%}", f"{1 - predicted[spam].mean():.1%}"


def main():
    parser = build_argument_parser(__doc__)
    parser.add_argument("--filters", nargs="+", choices=PEERS, default=list(PEERS))
    plans = {
        "nightly": split_nightly,
        "cold": split_cold_start,
        "padded": split_with_padded_spam,
        "unmet": split_by_sender_domain,
    }
    parser.add_argument(
        "--after", type=load_labeled_directory, default=[], metavar="DIRECTORY", help="training corpus for `after`"
    )
    parser.add_argument("--runs", nargs="+", choices=[*plans, "after"], default=list(plans))
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for run in args.runs:
            steps = [(args.after, args.corpus)] if run == "after" else plans[run](args.corpus, Path(scratch))
            replays = [[step] for step in steps] if run == "unmet" else [steps]
            rows += [(run, name, *measure_error_rates(PEERS[name], replays, Path(scratch))) for name in args.filters]
    print_results(("Run", "Filter", "1-AUC", "False positives", "False negatives"), rows, left_column_count=2)


if __name__ == "__main__":
    main()
