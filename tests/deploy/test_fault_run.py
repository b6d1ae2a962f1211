"""A short fault-injection run, and a check that its delivery audit detects errors."""

import pytest

from benchmarks.fault_run import KILL_TARGETS, check_deliveries, make_numbered_message, run_with_faults
from tests.support.postfix import SETUPS


@pytest.mark.parametrize("setup", SETUPS)
def test_no_mail_is_lost_while_processes_are_killed(setup):
    outcome = run_with_faults(setup, 500, kill_every=25)
    assert outcome.is_successful, outcome
    assert outcome.quarantined >= 50 and outcome.delivered >= 450
    assert set(outcome.kills) == set(KILL_TARGETS)


def test_audit_detects_lost_altered_unfiltered_and_duplicate_mail():
    added_fields = b"Received: by a\r\n\tfor b\r\nX-Mailfilter: ham; reason=score\r\n"
    delivered = [
        added_fields + make_numbered_message(1),
        added_fields + make_numbered_message(1),
        added_fields + make_numbered_message(2)[:-2],
        make_numbered_message(3),
        added_fields + b"To: b\r\n" + make_numbered_message(4),
    ]
    outcome = check_deliveries(7, delivered, [make_numbered_message(0)], 0, {})
    assert (outcome.lost, outcome.altered, outcome.unfiltered, outcome.duplicates) == (2, 2, 1, 1)
    assert not outcome.is_successful
