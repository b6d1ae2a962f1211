"""Helpers that train a test's home through the commands and inspect its state."""

import json
import os
import subprocess
import sys

import numpy as np

from mailfilter import Filter
from mailfilter.config.loading import load_settings
from mailfilter.store.ledger.queries import open_existing_ledger
from tests.support.commands import run_mailfilter
from tests.support.mail import make_sample

# The real program, with round sizes reduced so that a few hundred messages need several rounds.
_SMALL_ROUNDS_SCRIPT = """
import sys
from mailfilter.training import refit
refit.MAX_SINGLE_ROUND_SIZE, refit.ROUND_SIZE = 400, 300
from mailfilter.__main__ import main
sys.exit(main())
"""


def make_samples(numbers, *, spam, purity=0.4):
    return [make_sample(number, spam=spam, purity=purity) for number in numbers]


def write_messages(path, raws):
    """Write `raws` into the directory `path`, keeping its existing messages."""
    path.mkdir(parents=True, exist_ok=True)
    for number, raw in enumerate(raws, len(os.listdir(path))):
        (path / f"{number:06}.eml").write_bytes(raw)
    return path


def write_account(root, **folders):
    """Write a Maildir++ of messages flagged as read. The folder `inbox` is `root` itself."""
    for name, raws in folders.items():
        directory = root if name == "inbox" else root / f".{name}"
        for subdirectory in ("cur", "new", "tmp"):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        for raw in raws:
            (directory / "cur" / f"{os.urandom(8).hex()}:2,S").write_bytes(raw)
    return root


def run_json_lines(*arguments, **options):
    return [json.loads(line) for line in run_mailfilter(*arguments, "--json", **options).stdout.splitlines()]


def run_json(*arguments, **options):
    [record] = run_json_lines(*arguments, **options)
    return record


def run_train(*arguments, **options):
    """Run `train` and return the nonzero counts of its summary."""
    return {name: count for name, count in run_json("train", *arguments, **options).items() if count}


def start_with_small_rounds(*arguments):
    return subprocess.Popen([sys.executable, "-c", _SMALL_ROUNDS_SCRIPT, *map(str, arguments)], stdout=subprocess.PIPE)


def get_class_counts(engine=None):
    return (engine or Filter()).model_state()[:2]


def score_held_out_samples(engine=None):
    """Return the scores of 20 ham and then 20 spam messages that no test trains on."""
    messages = make_samples(range(9000, 9020), spam=False) + make_samples(range(9000, 9020), spam=True)
    return [verdict.score for verdict in (engine or Filter()).check_many(messages)]


def can_classify_held_out_samples(engine=None):
    scores = score_held_out_samples(engine)
    return max(scores[:20]) < 5 <= min(scores[20:])


def query_ledger(sql, params=()):
    with open_existing_ledger(load_settings(), 10) as ledger:
        return ledger.database.query(sql, params) if ledger else None


def execute_on_ledger(sql, params=()):
    with open_existing_ledger(load_settings(), 10) as ledger:
        ledger.database.execute(sql, params)


def get_model_counts(engine=None):
    """Return the parts of the model that do not depend on the training order."""
    model = (engine or Filter()).get_model()
    cells = model.word_counts.ravel()
    nonzero_indices = np.flatnonzero(cells)
    return model.metadata[:5], nonzero_indices.tolist(), cells[nonzero_indices].tolist()


def rebuild_and_get_model_counts():
    run_mailfilter("rebuild")
    return get_model_counts()


def read_home_files(home):
    return {path.name: path.read_bytes() for path in home.iterdir() if path.is_file()}
