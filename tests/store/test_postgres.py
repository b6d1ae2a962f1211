"""PostgreSQL when it is down, hung or misconfigured."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from mailfilter.config.loading import load_settings
from mailfilter.errors import TemporaryError
from tests.store.sample_schema import NOTES_TABLE, make_note_row, open_notes_database, read_all_notes
from tests.support.commands import wait_until
from tests.support.postgres import PASSWORD


@contextmanager
def suspend_backend(database):
    """Suspend this connection's backend, to simulate a firewall that dropped the connection's state."""
    [(pid,)] = database.query("SELECT pg_backend_pid()")
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("outage", ["simulate_outage", "simulate_hang"])
def test_outage_raises_temporary_error_and_database_reconnects(postgres, postgres_url, outage):
    with open_notes_database(load_settings(), timeout=1) as database:
        with getattr(postgres, outage)():
            for operation in (
                lambda: database.query("SELECT 1"),
                lambda: open_notes_database(load_settings(), timeout=1),
            ):
                with pytest.raises(TemporaryError, match=r"^the notes in postgresql://filter:\*\*\*@.*unavailable.*$"):
                    operation()
        database.execute(NOTES_TABLE.insert_sql, make_note_row(1))
    assert read_all_notes(load_settings()) == [make_note_row(1)]


@pytest.mark.parametrize(
    "operation",
    [
        lambda database: None,
        lambda database: database.execute(NOTES_TABLE.insert_sql, make_note_row(2, bytes(30 << 20))),
        lambda database: database.execute_many(
            NOTES_TABLE.insert_sql, (make_note_row(number, bytes(9000)) for number in range(2, 3000))
        ),
        lambda database: list(database.stream("SELECT * FROM notes_rows")),
    ],
    ids=["commit", "large value", "many rows", "stream"],
)
def test_unresponsive_backend_times_out_transaction(postgres_url, operation, capfd):
    with open_notes_database(load_settings(), timeout=1) as database, ExitStack() as exit_stack:
        with pytest.raises(TemporaryError, match="no answer for 1 s"), database.begin_write():
            database.execute(NOTES_TABLE.insert_sql, make_note_row(1))
            exit_stack.enter_context(suspend_backend(database))
            operation(database)
        assert database.query("SELECT id FROM notes_rows") == []
    assert capfd.readouterr().err == ""


def test_lost_connection_does_not_commit_partial_transaction(postgres, postgres_url):
    with open_notes_database(load_settings()) as database, pytest.raises(TemporaryError), database.begin_write():
        database.execute(NOTES_TABLE.insert_sql, make_note_row(1))
        [(pid,)] = database.query("SELECT pg_backend_pid()")
        postgres.execute_sql(f"SELECT pg_terminate_backend({pid}, 10000)")
        with pytest.raises(TemporaryError):
            database.execute(NOTES_TABLE.insert_sql, make_note_row(2))
        database.execute(NOTES_TABLE.insert_sql, make_note_row(3))
    assert read_all_notes(load_settings()) == []


def has_lock_waiter(postgres):
    return postgres.execute_sql("SELECT 1 FROM pg_locks WHERE NOT granted")


def test_lock_wait_does_not_trigger_response_timeout(postgres, postgres_url, monkeypatch):
    monkeypatch.setattr("mailfilter.store.db.postgres.SHORT_TIMEOUT", 0.5)
    with (
        open_notes_database(load_settings()) as holder,
        open_notes_database(load_settings(), timeout=600) as waiter,
        ThreadPoolExecutor() as pool,
    ):
        with holder.begin_write():
            insert_future = pool.submit(waiter.execute, NOTES_TABLE.insert_sql, make_note_row(1))
            wait_until(lambda: has_lock_waiter(postgres))
            time.sleep(3)  # longer than LOCK_ATTEMPT_TIMEOUT plus SHORT_TIMEOUT
        assert insert_future.result() == 1


def test_server_hang_aborts_lock_wait_despite_long_timeout(postgres, postgres_url, monkeypatch):
    monkeypatch.setattr("mailfilter.store.db.postgres.SHORT_TIMEOUT", 0.5)
    with (
        open_notes_database(load_settings()) as holder,
        open_notes_database(load_settings(), timeout=600) as waiter,
        ThreadPoolExecutor() as pool,
        holder.begin_write(),
    ):
        insert_future = pool.submit(waiter.execute, NOTES_TABLE.insert_sql, make_note_row(1))
        wait_until(lambda: has_lock_waiter(postgres))
        with postgres.simulate_hang(), pytest.raises(TemporaryError, match="no answer"):
            insert_future.result(30)


def test_slow_statement_times_out_only_for_reader_with_short_timeout(postgres_url):
    slow_sql = "SELECT 1 FROM pg_sleep(2.5)"
    with open_notes_database(load_settings(), timeout=1) as writer, writer.begin_write():
        assert writer.query(slow_sql) == [(1,)]
    with open_notes_database(load_settings(), timeout=1) as reader, pytest.raises(TemporaryError, match="no answer"):
        reader.query(slow_sql)


def test_idle_writer_loses_lock_and_rolls_back(postgres_url):
    with (
        open_notes_database(load_settings()) as stalled,
        open_notes_database(load_settings()) as other,
        pytest.raises(TemporaryError),
        stalled.begin_write(1),
    ):
        stalled.execute(NOTES_TABLE.insert_sql, make_note_row(1))
        other.execute(NOTES_TABLE.insert_sql, make_note_row(2))
    assert read_all_notes(load_settings()) == [make_note_row(2)]


def test_synchronous_commit_overrides_server_default(postgres, postgres_url):
    postgres.execute_sql(f"ALTER DATABASE {postgres_url.rpartition('/')[2]} SET synchronous_commit = off")
    with open_notes_database(load_settings()) as database, database.begin_write():
        assert database.query("SHOW synchronous_commit") == [("on",)]


def test_latin1_database_is_rejected(postgres):
    url = postgres.create_database("ENCODING LATIN1 TEMPLATE template0")
    with pytest.raises(TemporaryError, match="UTF8"):
        open_notes_database(load_settings(flags={"database": url}))


def test_authentication_error_omits_password(postgres_url):
    with pytest.raises(TemporaryError, match="password authentication failed") as exc_info:
        open_notes_database(load_settings(flags={"database": postgres_url.replace(PASSWORD, "hush%2Fhush")}))
    assert "hush" not in str(exc_info.value)


def test_password_query_parameter_is_accepted_and_redacted(postgres_url):
    url = postgres_url.replace(f":{PASSWORD}", "") + f"?sslmode=disable&password={PASSWORD}"
    with open_notes_database(load_settings(flags={"database": url})) as database:
        assert database.name.endswith("?sslmode=disable&***")


def test_missing_driver_error_names_postgres_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "mailfilter.store.db.postgres", raising=False)
    with pytest.raises(TemporaryError, match=r"mailfilter\[postgres\]"):
        open_notes_database(load_settings(flags={"database": "postgresql://127.0.0.1/mail"}))
