"""The PostgreSQL backend behind PgBouncer in transaction mode."""

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.engine import Filter
from tests.store.sample_schema import NOTES_TABLE, make_note_row, open_notes_database, read_all_notes
from tests.support.mail import make_message
from tests.support.pgbouncer import run_pgbouncer


@pytest.fixture
def pooler_settings(postgres, postgres_url, monkeypatch):
    with run_pgbouncer(postgres, postgres_url) as url:
        monkeypatch.setenv("MAILFILTER_DATABASE", url)
        yield load_settings()


def test_consecutive_learn_calls_succeed(pooler_settings):
    engine = Filter(settings=pooler_settings)
    assert [engine.learn(make_message(f"text {number}"), spam=True) for number in range(3)] == ["new"] * 3


def test_transactions_leave_no_session_state(pooler_settings):
    for start in (0, 10):
        with open_notes_database(pooler_settings) as database:
            database.execute_many(NOTES_TABLE.insert_sql, map(make_note_row, range(start, start + 10)))
            assert database.query("SELECT name FROM pg_prepared_statements") == []
            assert database.query("SHOW idle_in_transaction_session_timeout") == [("0",)]
            assert (
                database.query(
                    "SELECT 1 FROM pg_settings WHERE source = 'session' AND name NOT LIKE 'tcp%' "
                    "AND name NOT IN ('application_name', 'client_encoding')"
                )
                == []
            )
    assert len(read_all_notes(pooler_settings)) == 20


def test_slow_statement_does_not_time_out(pooler_settings):
    with open_notes_database(pooler_settings, timeout=0.5) as database, database.begin_write():
        assert database.query("SELECT 1 FROM pg_sleep(1)") == [(1,)]
