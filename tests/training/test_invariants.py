"""The model's counts match the ledger after any sequence of learning, relabeling, forgetting and expiry."""

import shutil

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from mailfilter import Filter
from mailfilter.config.loading import load_settings
from mailfilter.training.transaction import begin_transaction
from tests.support.mail import make_sample
from tests.training.helpers import get_class_counts, get_model_counts, query_ledger

MESSAGES = [make_sample(number, spam=number % 2 == 1) for number in range(18)]
LEDGER_LIMIT = 12
# An index into MESSAGES and a label. The label None forgets the message.
STEP_STRATEGY = st.tuples(st.integers(0, len(MESSAGES) - 1), st.sampled_from([False, True, None]))


@pytest.mark.slow
@given(steps=st.lists(STEP_STRATEGY, min_size=8, max_size=16))
@settings(max_examples=6, phases=[Phase.generate])
def test_incremental_counts_match_rebuild_after_any_operation_sequence(home, steps):
    shutil.rmtree(home, ignore_errors=True)
    engine = Filter(settings=load_settings(flags={"ledger_limit": LEDGER_LIMIT}))
    labels = {}
    for index, spam in [*((index, index % 2 == 1) for index in range(LEDGER_LIMIT + 1)), *steps]:
        if spam is None:
            assert engine.forget(MESSAGES[index]) == (labels.pop(index, None) is not None)
        else:
            expected = {None: "new", spam: "known", not spam: "relabelled"}[labels.get(index)]
            assert engine.learn(MESSAGES[index], spam=spam) == expected
            labels[index] = spam
        assert query_ledger("SELECT COUNT(excerpt) FROM ledger_messages") == [(sum(get_class_counts(engine)),)]
        assert sum(get_class_counts(engine)) <= LEDGER_LIMIT
    incremental_counts, table = get_model_counts(engine), engine.get_model().table
    (home / "model.bin").unlink()
    assert engine.sync()
    assert (engine.get_model().table == table).all()
    with begin_transaction(engine.settings, rebuild=True):
        pass
    assert get_model_counts(engine) == incremental_counts
