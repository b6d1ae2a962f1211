"""`sort` against the limits and replies of hosted providers, on the stand-in server."""

import json
import math
import time
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mailfilter import Filter
from mailfilter.app import sort_run
from mailfilter.app.sort import create_sorters
from mailfilter.app.sort_run import SortCallbacks, SortOptions
from mailfilter.app.sort_schedule import compute_retry_delay, run_tasks
from mailfilter.errors import CredentialsError, MailfilterError, ServerRefusalError, TemporaryError
from mailfilter.message.headers.parsing import parse_subject
from mailfilter.message.parsing import MessageParser
from mailfilter.sources.imap import account as imap_account
from mailfilter.sources.imap import open_folder
from mailfilter.sources.imap.truncation import MAX_TRAINING_BODY_LENGTH, TRAINING_FETCH_LENGTH, truncate_for_training
from mailfilter.training.ingest import account_scan
from tests.sources.folders import read_account_folders, write_file
from tests.sources.mail_clients import make_named_sample
from tests.sources.sorting import SEEN, create_sorter, get_example_counts, iter_summaries, run_sort
from tests.support.commands import run_mailfilter, wait_until
from tests.support.imap_provider import ALL_MAIL, GMAIL, MICROSOFT_365, PROFILES, YAHOO, Refusal
from tests.support.mail import make_sample

THROTTLED = MICROSOFT_365.limit_reply
NOT_CONNECTED = "BAD User is authenticated but not connected."
UNAVAILABLE = "NO Server Unavailable. 15"
PADDING_LINE = b"see the attached notes " * 3 + b"\n"


@pytest.fixture
def small_steps(monkeypatch):
    """Scale the batch sizes down to accounts of a few hundred messages."""
    monkeypatch.setattr(imap_account, "MAX_BATCH_ENTRY_COUNT", 20)
    monkeypatch.setattr(open_folder, "MAX_BATCH_BYTES", 5000)
    monkeypatch.setattr(account_scan, "MAX_STEP_BYTES", 35_000)


def add_samples(provider, folder, count, *, spam=False):
    for number in range(count):
        provider.add_message(folder, make_named_sample(f"{folder} {number}", spam=spam), [SEEN], age_days=20)


def count_downloads(provider):
    return Counter(subject for subject, _ in provider.downloads)


@pytest.mark.parametrize("name", PROFILES)
def test_spam_is_moved_once_and_wrong_password_ends_watch(trained_filter, start_provider, name):
    provider = start_provider(PROFILES[name])
    provider.add_message("INBOX", make_named_sample("pills", spam=True))
    provider.add_message("INBOX", make_named_sample("agenda", spam=False))
    run_sort(provider)
    assert (provider.list_messages("INBOX"), provider.list_messages(provider.junk)) == (["agenda"], ["pills"])
    provider.move("pills", provider.junk, "INBOX")
    assert run_sort(provider).moved_count == 0
    provider.password = "changed"
    with pytest.raises(CredentialsError, match="the login failed"):
        next(iter_summaries(create_sorter(provider.path).watch()))


def test_first_run_beyond_daily_quota_sorts_and_resumes(start_provider, small_steps):
    gmail = start_provider(GMAIL)
    add_samples(gmail, gmail.junk, 150, spam=True)
    add_samples(gmail, ALL_MAIL, 150)
    gmail.add_message("INBOX", make_named_sample("pills", spam=True))
    gmail.add_message("INBOX", make_named_sample("agenda", spam=False))
    gmail.remaining_bytes, progress_lines = 140_000, []
    with pytest.raises(ServerRefusalError, match="bandwidth limits"):
        run_sort(gmail, on_progress=progress_lines.append)
    assert gmail.list_messages("INBOX") == ["agenda"]
    assert progress_lines[-1].endswith("learned and 1 spam found so far")
    assert 200 < len(gmail.downloads) < 300

    gmail.remaining_bytes = 140_000
    run_sort(gmail)
    assert len(count_downloads(gmail)) == 302
    # Repeated: the interrupted FETCH, the moved spam, and the message without a final verdict.
    assert len(gmail.downloads) <= 302 + 12
    assert min(get_example_counts()) >= 150


def test_borderline_spam_waits_for_complete_model(trained_filter, start_provider, small_steps, monkeypatch):
    provider, inbox_listings = start_provider(YAHOO), []
    add_samples(provider, "Archive", 70)
    provider.add_message("INBOX", spam := make_named_sample("pills", spam=True))
    monkeypatch.setattr(sort_run, "_EARLY_SCORE_MARGIN", 10 * trained_filter.check(spam).score)
    summary = run_sort(provider, on_progress=lambda _: inbox_listings.append(provider.list_messages("INBOX")))
    assert (inbox_listings, summary.classified_count, summary.moved_count) == ([["pills"]], 1, 1)


def test_killed_run_keeps_completed_steps(start_provider, small_steps):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    provider = start_provider(YAHOO)
    add_samples(provider, provider.junk, 50, spam=True)
    add_samples(provider, "Archive", 50)
    with pytest.raises(KeyboardInterrupt):
        run_sort(provider, on_progress=raise_interrupt)
    assert min(get_example_counts()) >= 20
    run_sort(provider)
    assert (get_example_counts(), len(provider.downloads)) == ((50, 50), 100)


def test_resumed_first_run_learns_unfamiliar_ham(start_provider, small_steps, monkeypatch):
    monkeypatch.setattr(sort_run, "MAX_RUN_BYTES", 75_000)
    provider = start_provider(YAHOO)
    for number in range(10):
        provider.add_message("INBOX", make_sample(number, spam=False, purity=0), [SEEN], age_days=30)
    add_samples(provider, "INBOX", 80)
    add_samples(provider, provider.junk, 80, spam=True)
    run_sort(provider)
    assert 50 <= get_example_counts()[0] <= 80
    run_sort(provider)
    assert get_example_counts() == (90, 80)


def test_run_limit_defers_training_but_not_new_mail(trained_filter, start_provider, small_steps, monkeypatch):
    monkeypatch.setattr(sort_run, "MAX_RUN_BYTES", 20_000)
    provider, progress_lines = start_provider(YAHOO), []
    provider.add_message("INBOX", make_named_sample("pills", spam=True))
    add_samples(provider, "INBOX", 70)
    assert run_sort(provider, on_progress=progress_lines.append).moved_count == 1
    assert 20_000 <= sum(size for _, size in provider.downloads) < 27_000
    assert progress_lines[-1].endswith("the download limit is reached; later runs continue")
    run_sort(provider)
    run_sort(provider)
    assert count_downloads(provider) == {"pills": 2} | {f"INBOX {number}": 1 for number in range(70)}


def test_gmail_daily_limit_spans_runs(trained_filter, start_provider, small_steps, monkeypatch):
    monkeypatch.setattr(imap_account, "GMAIL_DAILY_DOWNLOAD_LIMIT", 15_000)
    gmail, now = start_provider(GMAIL), time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    add_samples(gmail, ALL_MAIL, 45)
    run_sort(gmail)
    download_count = len(gmail.downloads)
    gmail.add_message("INBOX", make_named_sample("pills", spam=True))
    assert (run_sort(gmail).moved_count, len(gmail.downloads)) == (1, download_count + 1)
    assert download_count < 45
    now += 86_400
    run_sort(gmail)
    assert len(count_downloads(gmail)) == 46


def test_large_messages_are_fetched_in_part(trained_filter, start_provider, monkeypatch, tmp_path):
    monkeypatch.setattr(imap_account, "MAX_CLASSIFIED_LENGTH", 600_000)
    verified_subjects, original_verify = [], Filter.verify

    def record_verification(engine, messages):
        verified_subjects.extend(parse_subject(raw) for raw, envelope in messages if envelope.is_from_hosted_account)
        return original_verify(engine, messages)

    monkeypatch.setattr(Filter, "verify", record_verification)
    provider = start_provider(YAHOO)
    report = make_named_sample("report", spam=False) + PADDING_LINE * 20_000
    provider.add_message("Archive", report, [SEEN])
    provider.add_message("INBOX", make_named_sample("pills", spam=True) + b"cheap pills casino bonus\n" * 50_000)
    provider.add_message("INBOX", make_named_sample("agenda", spam=False))
    assert run_sort(provider).moved_count == 1
    assert {("report", TRAINING_FETCH_LENGTH), ("pills", 600_000)} < set(provider.downloads)
    assert verified_subjects == ["agenda"]

    run_sort(provider)
    provider.move("pills", provider.junk, "INBOX")
    restored = provider.find_message("pills", "INBOX")
    restored.raw = b"X-TUID: added-by-mbsync\r\n" + restored.raw
    assert run_sort(provider).moved_count == 0
    assert get_example_counts() == (62, 60)
    run_mailfilter("forget", write_file(tmp_path / "report.eml", report))
    assert get_example_counts() == (61, 60)


@given(st.integers(-200, 200), st.integers(0, 2000), st.sampled_from([b"\n", b"\r\n"]))
def test_truncated_identity_ignores_header_length_and_line_endings(excess_length, field_length, line_ending):
    raw = b"Subject: a\n\n" + (PADDING_LINE * 9000)[: MAX_TRAINING_BODY_LENGTH + excess_length]
    moved_copy = (b"X-Added: " + b"x" * field_length + b"\n" + raw).replace(b"\n", line_ending)
    prefixes = map(truncate_for_training, (raw, moved_copy[:TRAINING_FETCH_LENGTH]))
    assert len({MessageParser(prefix).compute_identity() for prefix in prefixes}) == 1


@pytest.mark.parametrize(
    "pattern", [r"BODY\.PEEK", "FLAGS", "RFC822.SIZE", "SEARCH", 'EXAMINE "Archive"', 'STATUS "Archive"', "MOVE"]
)
def test_throttled_run_waits_and_resumes(trained_filter, start_provider, small_steps, delays, pattern):
    provider, warnings = start_provider(MICROSOFT_365), []
    add_samples(provider, "Archive", 30)
    provider.add_message("INBOX", make_named_sample("pills", spam=True))
    provider.refusals.append(Refusal(pattern, THROTTLED, 2, skip_count=2 if pattern == r"BODY\.PEEK" else 0))
    summary = run_sort(provider, warn=warnings.append)
    assert (summary.learned_count, summary.moved_count, provider.list_messages("INBOX")) == (30, 1, [])
    assert delays == pytest.approx([299.91, 299.91])
    assert provider.refused_count == len(warnings) == 2


def test_persistent_throttling_ends_single_run(start_provider, delays):
    provider = start_provider(MICROSOFT_365)
    add_samples(provider, "Archive", 3)
    provider.remaining_bytes = 0
    with pytest.raises(ServerRefusalError, match="throttled"):
        run_sort(provider, warn=lambda _: None)
    assert (len(delays), provider.refused_count) == (3, 4)


@pytest.mark.parametrize("command", [["sort"], ["train", "--mailbox"]])
@pytest.mark.parametrize(
    "reply", [UNAVAILABLE, NOT_CONNECTED, "NO System Error (Failure)", "BYE Connection closed. 14"]
)
def test_refused_mail_is_learned_by_next_run(start_provider, command, reply):
    provider = start_provider(MICROSOFT_365)
    add_samples(provider, "Archive", 40)
    provider.refusals.append(Refusal(r"BODY\.PEEK", reply))
    assert b"damaged" not in run_mailfilter(*command, provider.path, status=75).stderr
    assert provider.refused_count <= 7
    provider.refusals.clear()
    run_mailfilter(*command, provider.path)
    assert get_example_counts() == (40, 0)


@pytest.mark.parametrize("reply", [UNAVAILABLE, "NO Some messages could not be FETCHed (Failure)"])
def test_unreadable_messages_block_no_others_and_are_retried(start_provider, small_steps, reply):
    provider, warnings = start_provider(MICROSOFT_365), []
    add_samples(provider, "Archive", 50)
    provider.refusals.append(Refusal(r"FETCH (\d+,)*[3-8](,\d+)* \(BODY", reply))
    assert [run_sort(provider, warn=warnings.append).learned_count for _ in range(2)] == [44, 0]
    assert len(warnings) == 2 * 6
    provider.refusals.clear()
    assert run_sort(provider).learned_count == 6


def test_folder_that_cannot_be_opened_is_retried(start_provider):
    provider = start_provider(YAHOO)
    add_samples(provider, "Archive", 3)
    provider.refusals.append(Refusal('EXAMINE "Archive"', "NO [NOPERM] Permission denied", 1))
    assert [run_sort(provider).learned_count for _ in range(2)] == [0, 3]


@pytest.mark.parametrize(
    ("pattern", "reply"),
    [
        ("^LIST", NOT_CONNECTED),
        ("^EXAMINE", UNAVAILABLE),
        ("MOVE", "NO [NOPERM] Permission denied"),
        ("^LOGIN", NOT_CONNECTED),
        ("^LOGIN", UNAVAILABLE),
        ("^LOGIN", "NO [ALERT] Too many simultaneous connections. (Failure)"),
        ("^LOGIN", "NO [UNAVAILABLE] Temporary authentication failure."),
        ("^LOGIN", "NO Login fail. Account is abnormal, password is incorrect, or system is busy."),
        ("^LOGIN", "NO System error"),
        ("^LOGIN", "BYE Connection closed. 14"),
    ],
)
def test_watch_backs_off_after_any_other_refusal(trained_filter, start_provider, delays, pattern, reply):
    provider = start_provider(MICROSOFT_365)
    provider.add_message("INBOX", make_named_sample("pills", spam=True))
    provider.refusals.append(Refusal(pattern, reply, 3))
    summaries = iter_summaries(create_sorter(provider.path, lambda _: None).watch())
    assert next(summaries).moved_count == 1
    summaries.close()
    assert delays == [1, 2, 4]


def test_watch_survives_refused_idle(trained_filter, start_provider, delays):
    provider = start_provider(MICROSOFT_365)
    provider.refusals.append(Refusal("^IDLE", THROTTLED, 1))
    summaries = iter_summaries(create_sorter(provider.path, lambda _: None).watch())
    assert len(list(islice(summaries, 2))) == 2
    summaries.close()
    assert delays == [299.91]


def test_watch_ends_on_configuration_error_before_first_login(start_provider, monkeypatch):
    provider = start_provider(GMAIL)
    monkeypatch.delenv("MAILFILTER_IMAP_CA_FILE")
    with pytest.raises(MailfilterError, match="not trusted"):
        next(iter_summaries(create_sorter(provider.path).watch()))


def test_retry_delay_is_bounded():
    refusal = ServerRefusalError()
    assert [compute_retry_delay(error, 10_000) for error in (TemporaryError(), refusal)] == [120, 900]
    refusal.suggested_delay = math.inf
    assert compute_retry_delay(refusal, 1) == 3600


def test_gmail_archive_is_learned_without_other_labels(start_provider):
    gmail = start_provider(GMAIL)
    for folder in ("[Gmail]/Important", "[Gmail]/Sent Mail", "[Gmail]/Drafts", "Excluded", "Work", ALL_MAIL):
        add_samples(gmail, folder, 1)
    gmail.add_message("INBOX", make_named_sample("unread", spam=False))
    run_sort(gmail, exclude=["Excluded"])
    assert get_example_counts() == (3, 0)
    assert "Excluded 0" not in count_downloads(gmail) and max(count_downloads(gmail).values()) == 1
    label, raws = read_account_folders(gmail.path)[ALL_MAIL]
    assert (label, list(map(parse_subject, raws))) == ("ham", ["[Gmail]/Important 0", f"{ALL_MAIL} 0"])
    gmail.move("unread", "INBOX", ALL_MAIL)
    assert run_sort(gmail, exclude=["Excluded"]).learned_count == 1


def test_advice_names_missing_class(start_provider):
    gmail = start_provider(GMAIL)
    add_samples(gmail, gmail.junk, 6, spam=True)
    assert b"Read or archive good mail" in run_mailfilter("sort", gmail.path).stdout


def test_credentials_are_isolated_per_account(trained_filter, start_provider, home, tmp_path):
    yahoo, gmail = providers = start_provider(YAHOO), start_provider(GMAIL)
    yahoo.password, gmail.password = "first secret", "second-secret"
    for provider in providers:
        provider.add_message("INBOX", make_named_sample("pills", spam=True))
    file_stems = [home / f"imap/me@example.org@127.0.0.1:{provider.server_address[1]}" for provider in providers]
    write_file(home / f"{file_stems[0]}.password", "\ufefffirst secret \r\n".encode())
    stderr = run_mailfilter("sort", yahoo.path, gmail.path, status=1).stderr.decode()
    assert f"{file_stems[1]}.password" in stderr
    assert yahoo.commands == gmail.commands == []

    write_file(home / f"{file_stems[1]}.token-command", b"echo second-secret\n")
    lines = run_mailfilter("sort", yahoo.path, gmail.path, yahoo.path + "/", "--json").stdout.splitlines()
    summaries = [record for record in map(json.loads, lines) if "account" in record]
    assert [(summary["account"], summary["moved"]) for summary in summaries] == [(yahoo.path, 1), (gmail.path, 1)]
    assert (yahoo.secrets, gmail.secrets) == (["first secret"], ["second-secret"])

    yahoo.password = "changed"
    process = run_mailfilter("sort", yahoo.path, gmail.path, status=1)
    assert process.stdout.decode().startswith(f"{gmail.path}: ") and yahoo.path in process.stderr.decode()


@pytest.mark.parametrize(
    "command",
    [
        "train --ham {0} --spam {1}",
        "train --ham {0} --mailbox {1}",
        "train --mailbox {0} {1}",
        "evaluate --ham {0} --spam {1}",
        "classify {0} {1}",
        "forget {0} {1}",
    ],
)
def test_shared_password_is_not_sent_to_several_servers(trained_filter, start_provider, home, command):
    yahoo, gmail = start_provider(YAHOO), start_provider(GMAIL)
    yahoo.password = "own"
    write_file(home / f"imap/me@example.org@127.0.0.1:{yahoo.server_address[1]}.password", b"own")
    stderr = run_mailfilter(*command.format(yahoo.path, gmail.path).split(), status=1).stderr.decode()
    assert f"{gmail.path}: no password; with several servers" in stderr
    assert (yahoo.secrets, gmail.commands) == (["own"], [])


def test_shared_password_is_sent_to_single_server(start_provider):
    gmail = start_provider(GMAIL)
    run_mailfilter("train", "--dry-run", "--ham", f"{gmail.path}/INBOX", "--mailbox", gmail.path)
    assert set(gmail.secrets) == {gmail.password}


def test_waiting_account_does_not_block_other_accounts(trained_filter, start_provider, home):
    throttled, gmail = providers = start_provider(MICROSOFT_365), start_provider(GMAIL)
    for provider in providers:
        write_file(home / f"imap/me@example.org@127.0.0.1:{provider.server_address[1]}.password", b"own")
        provider.password = "own"
    throttled.refusals.append(Refusal("^LIST", THROTTLED))
    callbacks = SortCallbacks(lambda _: None, lambda _: None, pytest.fail)
    sorters = create_sorters(Filter(), [throttled.path, gmail.path], SortOptions(), callbacks)
    results = run_tasks([sorter.watch() for sorter in sorters])
    assert next(results)[0] == 1
    gmail.add_message("INBOX", make_named_sample("pills", spam=True))
    wait_until(lambda: next(results)[1].moved_count)
    results.close()
    assert (gmail.list_messages(gmail.junk), throttled.refused_count) == (["pills"], 1)
