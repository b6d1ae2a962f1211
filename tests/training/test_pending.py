"""The queue of pending examples drains at any size, and despite examples that cannot be learned."""

import io
import random
from urllib.request import urlopen

import pytest

from mailfilter import Filter
from mailfilter.app.backup import backup_to_stream, restore_from_file
from mailfilter.app.release import release_messages
from mailfilter.app.status import get_status
from mailfilter.app.train import train
from mailfilter.classifier.features import MAX_BATCH_SIZE, extract_features
from mailfilter.config.loading import load_settings
from mailfilter.errors import DamagedError, MailfilterError
from mailfilter.message.excerpt import Excerpt
from mailfilter.store.feedback.database import open_or_create_feedback_store
from mailfilter.store.ledger.queries import open_or_create_ledger
from mailfilter.store.quarantine.queries import Quarantine
from mailfilter.training import pending
from mailfilter.training.forget import forget_identities
from tests.support.commands import run_mailfilter, wait_until
from tests.support.daemon import Daemon
from tests.support.mail import make_sample
from tests.training.helpers import execute_on_ledger, get_class_counts, get_model_counts, run_json, write_messages


def build_examples(engine, numbers, *, spam=False, user=""):
    return [engine.build_example(make_sample(number, spam=spam), spam=spam, user=user) for number in numbers]


def count_pending():
    with open_or_create_feedback_store(load_settings(), 10) as store:
        return len(store.list_pending_examples(10_000))


@pytest.mark.parametrize("count", [0, MAX_BATCH_SIZE, MAX_BATCH_SIZE + 1, 2 * MAX_BATCH_SIZE + 1])
def test_features_of_any_batch_size_equal_those_of_single_messages(count):
    tokenizer = Filter().get_model().tokenizer
    excerpts = [Excerpt(subject=f"note {index}", text="word " * (index % 7)) for index in range(count)]
    features, singles = extract_features(excerpts, tokenizer), [extract_features([e], tokenizer) for e in excerpts]
    assert features.indices.tolist() == [index for single in singles for index in single.indices.tolist()]
    assert features.sizes.tolist() == [single.sizes[0].tolist() for single in singles]


def test_home_and_backup_with_long_queue_recover(trained_filter, tmp_path):
    trained_filter.submit_many(build_examples(trained_filter, range(100, 357), user="li@example.net"))
    run_mailfilter("backup", tmp_path / "backup")
    status = run_json("status")
    assert (status["ham"], status["healthy"], count_pending()) == (317, True, 0)
    run_mailfilter("restore", "--force", tmp_path / "backup")
    assert (get_class_counts(), count_pending()) == ((317, 60), 0)


@pytest.mark.parametrize("excerpt", [b"", b"\x02corrupt", None])
def test_corrupt_example_is_discarded_and_blocks_no_other(trained_filter, caplog, excerpt):
    examples = build_examples(trained_filter, range(100, 105))
    trained_filter.submit_many(examples)
    with open_or_create_feedback_store(trained_filter.settings, 10) as store:
        store.database.execute("UPDATE people_lessons SET excerpt = ? WHERE number IN (1, 4)", (excerpt,))
    trained_filter.submit_many([examples[1]._replace(spam=True)])
    assert get_status(trained_filter).is_healthy
    assert (get_class_counts(), count_pending()) == ((62, 61), 0)
    assert caplog.text.count("discarded a pending training example") == 2


def test_example_that_triggers_internal_error_blocks_no_other(trained_filter, monkeypatch):
    examples, learn_examples = build_examples(trained_filter, range(100, 104)), pending.learn_examples

    def learn_or_fail(transaction, settings, batches, run_size):
        learn_examples(transaction, settings, batches, run_size)
        if examples[2].identity in [example.identity for example in batches[0].examples]:
            raise ZeroDivisionError

    monkeypatch.setattr(pending, "learn_examples", learn_or_fail)
    trained_filter.submit_many(examples)
    assert trained_filter.sync()
    assert (get_class_counts(), count_pending()) == ((63, 60), 0)


def test_error_for_every_example_discards_nothing_and_is_unhealthy(trained_filter, monkeypatch):
    trained_filter.submit_many(build_examples(trained_filter, range(100, 103)))
    with monkeypatch.context() as patch:
        patch.setattr(pending, "learn_examples", lambda *_: 1 / 0)
        status = get_status(trained_filter)
        assert not status.is_healthy and "pending training examples cannot be learned" in status.advice[0].text
        with pytest.raises(MailfilterError, match="mailfilter rebuild"):
            trained_filter.learn(make_sample(200, spam=True), spam=True)
        with trained_filter.begin_training(rebuild=True):
            pass
    assert count_pending() == 3
    assert get_status(trained_filter).ham_count == 63


def test_damaged_ledger_discards_no_example(trained_filter):
    trained_filter.submit_many(build_examples(trained_filter, range(100, 103)))
    execute_on_ledger("UPDATE ledger_messages SET excerpt = ?", (b"corrupt",))
    with pytest.raises(DamagedError):
        trained_filter.sync()
    assert count_pending() == 3


def test_health_warns_until_queue_drains(trained_filter):
    with Daemon(protocols="spamd metrics") as daemon:

        def read_health():
            with urlopen(f"http://127.0.0.1:{daemon.ports['metrics']}/health") as response:
                return response.read().decode()

        with open_or_create_ledger(trained_filter.settings, 10) as ledger, ledger.database.begin_write():
            trained_filter.submit_many(build_examples(trained_filter, range(100, 400)))
            assert not run_json("status")["healthy"]
            wait_until(lambda: read_health().startswith("ok\nwarning: pending training examples"))
        wait_until(lambda: read_health() == "ok\n", 120)
    assert (get_class_counts(), count_pending()) == ((360, 60), 0)


class StatefulRun:
    """Applies operations to a home, and to `labels`, which is the expected label of each (number, class) sample."""

    def __init__(self, directory, seed):
        self.directory, self.rng = directory, random.Random(seed)
        self.engine = Filter(settings=load_settings(flags={"relay": f"maildir:{directory}/Maildir"}))
        self.labels = {(number, spam): spam for number in range(60) for spam in (False, True)}
        self.next_number = 100
        self.backup()

    def select_samples(self, count, spam=None):
        """Return `count` samples, of which a few are already labeled."""
        known = self.rng.sample(sorted(self.labels), min(count // 10, 20, len(self.labels))) if spam is None else []
        numbers = range(self.next_number, self.next_number + count - len(known))
        self.next_number += len(numbers)
        return known + [(number, self.rng.random() < 0.5 if spam is None else spam) for number in numbers]

    def build_example(self, sample, label):
        return self.engine.build_example(make_sample(sample[0], spam=sample[1]), spam=label)

    def submit(self, count):
        labels = {sample: sample[1] != (self.rng.random() < 0.02) for sample in self.select_samples(count)}
        self.engine.submit_many([self.build_example(*item) for item in labels.items()])
        self.labels |= labels

    def train(self, count):
        samples = self.select_samples(count, spam := self.rng.random() < 0.5)
        raws = [make_sample(number, spam=spam) for number, _ in samples]
        path = write_messages(self.directory / f"run{self.next_number}", raws)
        train(self.engine, pytest.fail, **{"spam" if spam else "ham": [str(path)]})
        self.labels |= dict.fromkeys(samples, spam)

    def release(self, count):
        samples, quarantine = self.select_samples(count, False), Quarantine(self.engine.settings)
        ids = [
            quarantine.add(make_sample(number, spam=False), b"", [b"li@example.net"], score=9, subject="note")
            for number, _ in samples
        ]
        assert not any(result.error or result.warning for result in release_messages(self.engine, ids))
        self.labels |= dict.fromkeys(samples, False)

    def forget(self, count):
        samples = self.rng.sample(sorted(self.labels), min(count, len(self.labels)))
        identities = [self.build_example(sample, self.labels.pop(sample)).identity for sample in samples]
        with self.engine.begin_training() as transaction:
            assert forget_identities(transaction, identities) == len(samples)

    def backup(self, _count=0):
        self.saved_labels, self.saved_backup = dict(self.labels), io.BytesIO()
        backup_to_stream(self.engine.settings, self.saved_backup)

    def restore(self, _count=0):
        self.saved_backup.seek(0)
        restore_from_file(self.engine.settings, self.saved_backup, "backup", force=True, on_file_moved=pytest.fail)
        self.labels = dict(self.saved_labels)
        self.sync()

    def sync(self, _count=0):
        self.engine.sync()
        spam_count = sum(self.labels.values())
        assert (get_class_counts(self.engine), count_pending()) == ((len(self.labels) - spam_count, spam_count), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "limits"),
    # A manual run and a feature batch; an SQL IN clause; one transaction of the queue.
    [(1, (20, MAX_BATCH_SIZE)), (2, (MAX_BATCH_SIZE, 500)), (3, (pending._MAX_BATCH_SIZE,))],
)
def test_mixed_operations_around_batch_limits_lose_no_example(trained_filter, tmp_path, caplog, seed, limits):
    run = StatefulRun(tmp_path, seed)
    sizes = [limit + offset for limit in limits for offset in (-1, 0, 1)]
    operations = [run.train, run.release, run.forget, run.sync, run.backup, run.restore]
    run.rng.shuffle(operations)
    run.rng.shuffle(sizes)
    for index, operation in enumerate(operations):
        if index < len(sizes):
            run.submit(sizes[index])
        operation(min(run.rng.choice(sizes), 21 if operation == run.release else 501))
    run.sync()
    incremental_counts = get_model_counts(run.engine)
    with run.engine.begin_training(rebuild=True):
        pass
    assert get_model_counts(run.engine) == incremental_counts
    assert not caplog.text
