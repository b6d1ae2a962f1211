"""The per-login recipient counter."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mailfilter.store.outbound_usage import (
    DIRECTORY_NAME,
    WINDOW_SECONDS,
    list_exceeded_logins,
    release_recipients,
    reserve_recipients,
)

LOGIN = "ann@example.net"


@pytest.fixture
def now():
    return time.time() // 60 * 60


def test_first_message_passes_and_is_reported_if_over_limit(home, now):
    assert reserve_recipients(home, LOGIN, 940, 500, now)
    [usage] = list_exceeded_logins(home, now)
    assert (usage.login, usage.limit, usage.recipient_count, usage.deferral_count) == (LOGIN, 500, 940, 0)
    assert not reserve_recipients(home, LOGIN, 1, 500, now + WINDOW_SECONDS - 1)
    assert reserve_recipients(home, "../另一个", 1, 500, now)
    assert reserve_recipients(home, LOGIN, 940, 500, now + WINDOW_SECONDS)


def test_report_starts_at_first_deferral_and_expires(home, now):
    assert reserve_recipients(home, LOGIN, 2, 3, now) and reserve_recipients(home, LOGIN, 1, 3, now)
    assert list_exceeded_logins(home, now) == []
    assert not reserve_recipients(home, LOGIN, 1, 3, now)
    assert [usage.deferral_count for usage in list_exceeded_logins(home, now)] == [1]
    assert list_exceeded_logins(home, now + WINDOW_SECONDS) == []


def test_counter_matches_reference_model(home, now):
    rng, accepted = random.Random(1), []
    for _ in range(400):
        now += 60 * rng.randrange(10)
        count = rng.randint(1, 30)
        total = sum(count for accepted_at, count in accepted if now - accepted_at < WINDOW_SECONDS)
        is_expected = total == 0 or total + count <= 100
        assert reserve_recipients(home, LOGIN, count, 100, now) == is_expected
        if is_expected:
            released_count = rng.choice([0, 0, 1, count])
            release_recipients(home, LOGIN, released_count, now, now + 30)
            accepted.append((now, count - released_count))


def test_concurrent_reservations_do_not_exceed_limit(home, now):
    with ThreadPoolExecutor(8) as executor:
        assert sum(executor.map(lambda _: reserve_recipients(home, LOGIN, 1, 50, now), range(200))) == 50


def test_clock_set_back_does_not_extend_deferral(home, now):
    assert reserve_recipients(home, LOGIN, 5, 5, now + 86_400)
    assert reserve_recipients(home, LOGIN, 5, 5, now)


@pytest.mark.parametrize("content", [b"", b"\xff\0", b"[]", b'{"login": "a", "limit": 1, "recipient_counts": 2}'])
def test_damaged_file_restarts_count(home, now, content):
    assert reserve_recipients(home, LOGIN, 9, 5, now)
    [path] = (home / DIRECTORY_NAME).iterdir()
    path.write_bytes(content)
    assert list_exceeded_logins(home, now) == []
    assert [reserve_recipients(home, LOGIN, 5, 5, now) for _ in range(2)] == [True, False]
