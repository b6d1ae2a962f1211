"""The password is never displayed, even for a malformed URL. These tests open no connection."""

from contextlib import suppress

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mailfilter.config.loading import load_settings
from mailfilter.errors import TemporaryError
from mailfilter.store.db.database_url import is_unambiguous, redact_url
from tests.store.sample_schema import open_notes_database
from tests.support.commands import find_free_port

psycopg = pytest.importorskip("psycopg")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("", ""),
        ("postgresql://", "postgresql://"),
        ("postgres://filter@db.example/mail", "postgres://filter@db.example/mail"),
        ("postgresql://filter:a%40b@db.example:5433/mail", "postgresql://filter:***@db.example:5433/mail"),
        ("postgresql://filter:a#b?c:d@[::1]:1,db2/mail", "postgresql://filter:***@[::1]:1,db2/mail"),
        ("postgresql://filter:YWJj==@db/mail", "postgresql://filter:***@db/mail"),
        ("postgresql://filter:a?b=c@db/mail", "postgresql://***"),
        ("postgresql:///mail?host=/run/postgresql", "postgresql:///mail?host=/run/postgresql"),
        ("postgresql://db/mail?user=me&password=a@b&port=1", "postgresql://db/mail?user=me&***"),
        ("postgresql://db/mail?pass%77ord=secret", "postgresql://db/mail?***"),
        ("postgresql://db/mail?sslpassword=secret", "postgresql://db/mail?***"),
        ("postgresql://filter%3Asecret@db/mail", "postgresql://***"),
        ("postgresql://filter:secret/mail", "postgresql://***"),
    ],
)
def test_redact_url_hides_password(url, expected):
    assert redact_url(url) == expected


URL_TEMPLATES = [
    "postgresql://filter:{}@db/mail",
    "postgresql://filter:{}@db",
    "postgresql://filter:{}@db:5432/mail?sslmode=require",
    "postgresql://me@corp:{}@db/mail",
    "postgresql://db/mail?password={}",
    "postgresql://db:5432?password={}",
    "postgresql://filter@db?password={}&sslmode=require",
    "postgresql://db/mail&password={}",
    "postgresql://db/mail password={}",
    "postgresql://db/mail?sslmode=require;password={}",
    "postgresql://db/mail?sslmode=require password={}",
]


@pytest.mark.parametrize("url_template", URL_TEMPLATES)
@given(st.lists(st.sampled_from(["hush", "77", *"@/:?#&=%[], ;", "%40", "%zz", "%00", "%ff"]), max_size=6).map("".join))
@example("77/hush")
@example("hush@hush/hush")
@example("hush@hush?hush")
def test_password_is_neither_displayed_nor_parsed_as_another_parameter(url_template, password):
    url = url_template.format(password)
    displayed_text = redact_url(url)
    if is_unambiguous(url):
        with suppress(psycopg.Error, UnicodeError):  # rejected with a constant message, as the next test shows
            displayed_text += str(psycopg.conninfo.conninfo_to_dict(url) | {"password": ""})
    assert "hush" not in displayed_text
    assert "77" not in displayed_text


@pytest.mark.parametrize("user_info", ["filter:hush@hush", "filter:hush/hush", "filter:hush%zz", "filter:hush hush"])
def test_malformed_url_error_explains_percent_encoding(user_info):
    with pytest.raises(TemporaryError, match="@ as %40") as exc_info:
        open_notes_database(
            load_settings(flags={"database": f"postgresql://{user_info}@127.0.0.1:{find_free_port()}/mail"})
        )
    assert "hush" not in str(exc_info.value)
    assert exc_info.value.__context__ is None
