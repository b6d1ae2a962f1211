"""`sort`, against real Dovecot and in a Maildir."""

import imaplib
import json
import re
import subprocess
import threading
from dataclasses import astuple
from itertools import count
from pathlib import Path

import pytest
from imapclient import IMAPClient

from mailfilter import Filter
from mailfilter.app import sort_schedule, train
from mailfilter.classifier.scoring import GTUBE_TEXT
from mailfilter.cli.main import build_parser
from mailfilter.config.loading import load_settings
from mailfilter.errors import MailfilterError, TemporaryError
from mailfilter.message.headers.parsing import parse_subject
from mailfilter.sources.imap import account as imap_account
from mailfilter.sources.local import maildir_account
from mailfilter.sources.reading import read_entry
from mailfilter.store.sort_state import lock_account
from mailfilter.training.ingest import account_scan
from tests.sources.folders import create_maildir, take_snapshot, write_file
from tests.sources.mail_clients import ImapMailClient, make_named_sample
from tests.sources.sorting import SEEN, create_sorter, iter_summaries, run_sort
from tests.support.commands import require_program, run_mailfilter
from tests.support.dovecot import Dovecot
from tests.support.mail import make_message, make_sample


class SimulatedKill(BaseException):
    pass


@pytest.fixture
def training_inputs(monkeypatch):
    """Record each run's training input as "folder subject verdict", and skip fitting, which would dominate run time."""
    lines = []

    def record_training_inputs(engine, warn, *, accounts, user, is_lenient):
        for batch in accounts[0]:
            for group in batch.fetch(batch.entries):
                lines.extend(f"{batch.name} {parse_subject(read_entry(entry))} {entry.verdict}" for entry in group)
        return train.TrainingSummary()

    monkeypatch.setattr(train, "train", record_training_inputs)
    return lines


@pytest.fixture
def commands(monkeypatch):
    """Record the IMAP commands that any client in this process sends."""
    sent_commands, original_command = [], imaplib.IMAP4._command

    def record_command(self, *arguments):
        sent_commands.append(
            " ".join(
                argument.decode() if isinstance(argument, bytes) else str(argument) for argument in arguments
            ).upper()
        )
        return original_command(self, *arguments)

    monkeypatch.setattr(imaplib.IMAP4, "_command", record_command)
    return sent_commands


def test_first_run_trains_and_sorts_without_setup(mail_client, home):
    for number in range(60):
        mail_client.add_message(
            "Archive" if number % 2 else "INBOX", make_sample(number, spam=False), [SEEN], age_days=20
        )
        mail_client.add_message("Junk", make_sample(number, spam=True), age_days=20)
    mail_client.add_message("INBOX", make_named_sample("tablets", spam=True))
    mail_client.add_message("INBOX", make_named_sample("greetings", spam=False))
    before = mail_client.list_messages("INBOX"), mail_client.list_messages("Junk")

    output_lines = run_mailfilter("sort", mail_client.path, "--dry-run").stdout.decode().splitlines()
    assert output_lines[0].startswith("would move") and output_lines[0].endswith("  tablets")
    assert output_lines[1:] == ["Dry run: 2 classified, and 1 would move to Junk. Nothing was changed."]
    assert (mail_client.list_messages("INBOX"), mail_client.list_messages("Junk")) == before
    assert not home.exists()

    move_record, summary = map(json.loads, run_mailfilter("sort", mail_client.path, "--json").stdout.splitlines())
    assert (move_record["subject"], move_record["moved"]) == ("tablets", True)
    assert summary == {
        "account": mail_client.account_name,
        "learned": 120,
        "judged": 2,
        "spam": 1,
        "moved": 1,
        "trained": True,
    }
    assert "tablets" in mail_client.list_messages("Junk")

    mail_client.move("tablets", "Junk", "INBOX")
    assert astuple(run_sort(mail_client))[:3] == (1, 0, 0)
    assert {"tablets", "greetings"} < set(mail_client.list_messages("INBOX"))
    recipient = mail_client.path.split("/")[2].rpartition("@")[0] or "li@example.org"
    process = run_mailfilter("classify", "--for", recipient, "-", stdin=make_named_sample("tablets", spam=True))
    assert process.stdout.startswith(b"ham")


def test_mail_moved_by_a_rule_is_learned_only_when_rescued(mail_client, home):
    home.mkdir()
    (home / "config.toml").write_text('[[rules]]\nname = "a"\nsubject = "tablets"\nverdict = "spam"')
    mail_client.add_message("INBOX", make_named_sample("tablets", spam=False))
    assert [run_sort(mail_client).moved_count for _ in range(2)] == [1, 0]
    assert Filter().model_state()[:2] == (0, 0)
    mail_client.move("tablets", "Junk", "INBOX")
    assert run_sort(mail_client).moved_count == 0
    assert Filter().model_state()[:2] == (1, 0)


def test_only_recent_unread_spam_moves_by_default(trained_filter, training_inputs, mail_client):
    states = {"new": ([], 6), "old": ([], 8), "read": ([SEEN], 0), "starred": (["\\Flagged"], 0)}
    for name, (flags, days) in (states | {"deleted": (["\\Deleted"], 0)}).items():
        mail_client.add_message("INBOX", make_named_sample(name, spam=True), flags, days)
    mail_client.add_message("INBOX", make_named_sample("wanted", spam=False))
    run_sort(mail_client)
    assert mail_client.list_messages("Junk") == ["new"]
    run_sort(mail_client, since=0.0)
    assert mail_client.list_messages("Junk") == ["new", "old"]
    run_sort(mail_client, include_read=True)
    assert mail_client.list_messages("Junk") == ["new", "old", "read S"]
    assert mail_client.list_messages("INBOX") == ["deleted T", "starred F", "wanted"]


def test_user_moves_are_distinguished_from_filter_moves(trained_filter, training_inputs, mail_client):
    def collect_training_inputs():
        training_inputs.clear()
        run_sort(mail_client)
        return sorted(training_inputs)

    mail_client.add_message("INBOX", b"X-Mailfilter: spam; score=9\n" + make_named_sample("ours", spam=True))
    mail_client.add_message("INBOX", make_named_sample("missed", spam=False))
    mail_client.add_message("INBOX", make_named_sample("opened", spam=True), [SEEN])
    assert collect_training_inputs() == ["INBOX opened none"]
    mail_client.add_message("Junk", b"X-Mailfilter: ham; score=-9\n" + make_named_sample("providers", spam=True))
    mail_client.move("missed", "INBOX", "Junk")
    mail_client.move("opened", "INBOX", "Junk")
    assert collect_training_inputs() == [
        "Junk missed ham",
        "Junk opened unsure",
        "Junk ours spam",
        "Junk providers spam",
    ]
    assert collect_training_inputs() == []
    for name in ("ours", "providers", "missed"):
        mail_client.move(name, "Junk", "INBOX")
    assert collect_training_inputs() == ["INBOX missed spam", "INBOX ours spam", "INBOX providers spam"]
    assert collect_training_inputs() == []
    mail_client.add_flag("missed", "INBOX", "\\Answered")
    mail_client.move("ours", "INBOX", "Junk")
    mail_client.move("opened", "Junk", "Trash")
    assert collect_training_inputs() == ["INBOX missed spam", "Junk ours ham", "Trash opened none"]
    assert mail_client.list_messages("INBOX") == ["missed R", "providers"]


def test_sort_state_works_on_every_database(database_setting, training_inputs, maildir_client):
    maildir_client.add_message("INBOX", make_message(GTUBE_TEXT, "test"))
    assert run_sort(maildir_client).moved_count == 1
    maildir_client.move("test", "Junk", "INBOX")
    assert [run_sort(maildir_client).moved_count for _ in range(2)] == [0, 0]
    assert training_inputs == ["INBOX test spam"]


def test_duplicate_spam_is_not_treated_as_restored(trained_filter, training_inputs, mail_client):
    mail_client.add_message("INBOX", make_named_sample("twice", spam=True), age_days=1)
    run_sort(mail_client)
    mail_client.add_message("INBOX", make_named_sample("twice", spam=True))
    run_sort(mail_client)
    assert mail_client.list_messages("Junk") == ["twice", "twice"]
    while mail_client.list_messages("Junk"):
        mail_client.move("twice", "Junk", "Trash")
    mail_client.add_message("INBOX", b"Received: by mx.example.org; later\n" + make_named_sample("twice", spam=True))
    run_sort(mail_client)
    assert mail_client.list_messages("INBOX") == []
    assert "INBOX twice spam" not in training_inputs


def test_earlier_mail_is_classified_once_model_exists(training_inputs, maildir_client, request, home):
    maildir_client.add_message("INBOX", make_named_sample("early", spam=True))
    assert [astuple(run_sort(maildir_client))[1:5] for _ in range(2)] == [(1, 0, 0, False), (0, 0, 0, False)]
    for file in request.getfixturevalue("trained_home_template").glob("*.*"):
        write_file(home / file.name, file.read_bytes())
    assert run_sort(maildir_client).moved_count == 1


def test_shadow_mode_moves_nothing(trained_filter, training_inputs, maildir_client, monkeypatch):
    monkeypatch.setenv("MAILFILTER_SHADOW", "true")
    maildir_client.add_message("INBOX", make_named_sample("pills", spam=True))
    assert astuple(run_sort(maildir_client))[1:4] == (1, 1, 0)
    assert maildir_client.list_messages("INBOX") == ["pills"]


def test_later_run_lists_newest_messages_and_fetches_only_new_ones(
    trained_filter, training_inputs, imap_client, commands, monkeypatch
):
    monkeypatch.setattr(imap_account, "MAX_BATCH_ENTRY_COUNT", 4)
    monkeypatch.setattr(account_scan, "MAX_MESSAGES_PER_FOLDER", 12)
    imap_client.add_message("INBOX", make_named_sample("deep", spam=True))
    for number in range(20):
        imap_client.add_message("INBOX", make_named_sample(f"old {number}", spam=False), [SEEN])
    imap_client.add_message("Archive", make_named_sample("kept", spam=False), [SEEN])
    assert run_sort(imap_client).moved_count == 1
    assert len(training_inputs) == 12 + 1
    run_sort(imap_client)
    imap_client.add_message("INBOX", make_named_sample("fresh", spam=False))
    commands.clear()
    run_sort(imap_client)
    assert [command for command in commands if "BODY" in command] == ["UID FETCH 22 (BODY.PEEK[]) NONE"]
    assert not [command for command in commands if command.startswith(("SELECT", 'EXAMINE "ARCHIVE"'))]
    assert sum("FLAGS" in command for command in commands) == 3


def update_uid_validity(dovecot, user):
    """Change the inbox's UIDVALIDITY, as when a server loses its indexes."""
    old_field = (dovecot.root / "homes" / user / "Maildir/dovecot-uidlist").read_text().split()[1]
    uid_validity = str(int(old_field.removeprefix("V")) + 1000)
    arguments = ["mailbox", "update", "-u", user, "--uid-validity", uid_validity, "INBOX"]
    subprocess.run([require_program("doveadm"), "-c", dovecot.config_path, *arguments], check=True)


def test_uidvalidity_change_keeps_restored_message_in_inbox(
    trained_filter, training_inputs, imap_client, dovecot, user
):
    imap_client.add_message("INBOX", make_named_sample("rescued", spam=True))
    run_sort(imap_client)
    imap_client.move("rescued", "Junk", "INBOX")
    run_sort(imap_client)
    imap_client.add_message("INBOX", make_named_sample("fresh", spam=True))
    update_uid_validity(dovecot, user)
    training_inputs.clear()
    run_sort(imap_client)
    assert sorted(training_inputs) == ["INBOX rescued ham"]
    assert (imap_client.list_messages("INBOX"), imap_client.list_messages("Junk")) == (["rescued"], ["fresh"])


def test_stale_uid_is_not_moved(trained_filter, training_inputs, imap_client, dovecot, user, monkeypatch):
    imap_client.add_message("INBOX", make_named_sample("pills", spam=True))
    original_decide_many = Filter.decide_many
    with monkeypatch.context() as patch:
        patch.setattr(
            Filter, "decide_many", lambda *mail: update_uid_validity(dovecot, user) or original_decide_many(*mail)
        )
        with pytest.raises(TemporaryError, match="renumbered"):
            run_sort(imap_client)
    assert imap_client.list_messages("INBOX") == ["pills"]
    assert run_sort(imap_client).moved_count == 1
    assert "INBOX pills spam" not in training_inputs


def abort_at_step(step, mail_client, monkeypatch):
    """Abort a run at `step`, before or after a command that modifies the account. Return False if it completes."""
    step_counter, original_command = count(), imaplib.IMAP4._simple_command

    def run_command_or_abort(self, *arguments):
        is_modifying = arguments[0] == "CREATE" or (
            arguments[0] == "UID" and arguments[1].upper() in ("MOVE", "COPY", "STORE", "EXPUNGE")
        )
        if is_modifying and next(step_counter) == step:
            raise SimulatedKill
        response = original_command(self, *arguments)
        if is_modifying and next(step_counter) == step:
            raise SimulatedKill
        return response

    with monkeypatch.context() as patch:
        patch.setattr(imaplib.IMAP4, "_simple_command", run_command_or_abort)
        try:
            run_sort(mail_client)
        except SimulatedKill:
            return True
    return False


@pytest.mark.parametrize(("capability", "step_count"), [("MOVE", 4), ("UIDPLUS", 8)])
def test_kill_at_any_step_loses_no_message(trained_filter, training_inputs, monkeypatch, capability, step_count):
    with Dovecot(f"imap_capability = IMAP4rev1 {capability}\n") as server:
        for variable, value in server.get_environment().items():
            monkeypatch.setenv(variable, value)
        for step in range(step_count + 1):
            server.add_user(user := f"u{step}")
            with server.open_client(user) as client:
                mail_client = ImapMailClient(client, server.get_url(user))
                mail_client.add_message("INBOX", make_named_sample("pills", spam=True))
                mail_client.add_message("INBOX", make_named_sample("undecided", spam=False), ["\\Deleted"])
                assert abort_at_step(step, mail_client, monkeypatch) == (step < step_count)
                assert "pills" in mail_client.list_messages("INBOX") + mail_client.list_messages("Junk")
                run_sort(mail_client)
                assert (mail_client.list_messages("INBOX"), mail_client.list_messages("Junk")) == (
                    ["undecided T"],
                    ["pills"],
                )
    assert set(training_inputs) == {"Junk pills spam"}


def test_message_restored_after_kill_stays_in_inbox(trained_filter, training_inputs, imap_client, monkeypatch):
    imap_client.add_message("INBOX", make_named_sample("wanted", spam=True))
    assert abort_at_step(3, imap_client, monkeypatch)
    imap_client.move("wanted", "Junk", "INBOX")
    run_sort(imap_client)
    assert (imap_client.list_messages("INBOX"), training_inputs[-1]) == (["wanted"], "INBOX wanted spam")


def test_failed_maildir_move_is_not_treated_as_restored(trained_filter, training_inputs, maildir_client):
    maildir_client.add_message("INBOX", make_named_sample("pills", spam=True))
    blocking_file = write_file(maildir_client.root / ".Junk", b"")
    with pytest.raises(FileExistsError):
        run_sort(maildir_client)
    blocking_file.unlink()
    assert run_sort(maildir_client).moved_count == 1
    assert training_inputs == []


def test_file_error_in_one_account_does_not_stop_others(trained_filter, maildir_client, tmp_path):
    other_account = create_maildir(tmp_path / "other/Maildir", {"new/1": make_named_sample("pills", spam=True)})
    maildir_client.add_message("INBOX", make_named_sample("pills", spam=True))
    blocking_file = write_file(maildir_client.root / ".Junk", b"")
    process = run_mailfilter("sort", maildir_client.path, other_account, status=1)
    assert process.stderr.decode() == f"mailfilter: {blocking_file}: File exists\n"
    assert process.stdout.decode().endswith(f"{other_account}: 0 learned, 1 classified, 1 moved to Junk\n")


def test_exceeded_quota_is_temporary_error_and_loses_no_message(
    trained_filter, training_inputs, imap_client, monkeypatch
):
    def reject_move(*_):
        raise imaplib.IMAP4.error("move failed: [OVERQUOTA] Quota exceeded")

    imap_client.add_message("INBOX", make_named_sample("pills", spam=True))
    with monkeypatch.context() as patch:
        patch.setattr(IMAPClient, "move", reject_move)
        with pytest.raises(TemporaryError, match="Quota exceeded"):
            run_sort(imap_client)
    assert (run_sort(imap_client).moved_count, training_inputs) == (1, [])


def test_server_without_move_or_uidplus_is_rejected(home, monkeypatch):
    with Dovecot("imap_capability = IMAP4rev1 IDLE\n") as server:
        server.add_user("me")
        process = run_mailfilter("sort", server.get_url("me"), env=server.get_environment(), status=1)
    assert b"neither MOVE nor UIDPLUS" in process.stderr
    assert not home.exists()


def test_special_use_junk_folder_receives_spam(trained_filter, training_inputs, imap_client):
    for folder in ("Junk", "Unwanted", "INBOX"):
        imap_client.add_message(folder, make_named_sample(folder, spam=True))
    run_sort(imap_client)
    assert imap_client.list_messages("Unwanted") == ["INBOX", "Unwanted"]


def test_mbsync_move_strips_uid_and_overwrites_nothing(trained_filter, training_inputs, tmp_path):
    spam, other = make_named_sample("pills", spam=True), make_named_sample("other", spam=True)
    create_maildir(tmp_path / "Mail/INBOX", {"cur/1.host,U=7:2,": spam, "new/2.host,U=8": other})
    junk = create_maildir(tmp_path / "Mail/Spam", {"cur/1.host:2,": b"Subject: first\n\n"})
    next(iter_summaries(create_sorter(tmp_path / "Mail").run_once()))
    assert (junk / "new/2.host").read_bytes() == other
    assert {file.read_bytes() for file in junk.glob("cur/*1.host:2,")} == {spam, b"Subject: first\n\n"}


def test_unsortable_path_is_rejected_unmodified(tmp_path):
    for user in ("li", "wang"):
        create_maildir(tmp_path / "example.org" / user, {".Work/cur/1": make_named_sample("a", spam=True)})
    before = take_snapshot(tmp_path)
    for path, cause in {
        "example.org": "several accounts",
        "example.org/li/.Work": "has no inbox",
        "example.org/li/.Work/cur/1": "takes a Maildir",
        "missing": "No such file",
    }.items():
        with pytest.raises(MailfilterError, match=cause):
            create_sorter(tmp_path / path)
    assert take_snapshot(tmp_path) == before
    path = str(tmp_path / "example.org/li")
    with lock_account(load_settings(), path), pytest.raises(TemporaryError, match="another process"):
        next(iter_summaries(create_sorter(path).run_once()))


def test_symbolic_link_shares_lock_and_state(trained_filter, training_inputs, maildir_client, tmp_path):
    (link := tmp_path / "link").symlink_to(maildir_client.root)
    maildir_client.add_message("INBOX", make_named_sample("pills", spam=True))
    summaries = iter_summaries(create_sorter(link).watch())
    assert next(summaries).moved_count == 1
    with pytest.raises(TemporaryError, match="another process"):
        run_sort(maildir_client)
    summaries.close()
    maildir_client.move("pills", "Junk", "INBOX")
    assert (run_sort(maildir_client).moved_count, training_inputs) == (0, ["INBOX pills spam"])


def test_history_and_report_show_moves_with_reasons(trained_filter, mail_client):
    mail_client.add_message("INBOX", make_named_sample("pills", spam=True), age_days=1)
    mail_client.add_message("INBOX", make_named_sample("agenda", spam=False))
    for options in ({"dry_run": True}, {}, {}):
        run_sort(mail_client, **options)
    entries = list(map(json.loads, run_mailfilter("history", "--json").stdout.splitlines()))
    assert [(entry["subject"], entry["verdict"], entry["reason"], entry["action"]) for entry in entries] == [
        ("pills", "spam", "model", "move"),
        ("agenda", "ham", "model", "keep"),
    ]
    mail_client.move("pills", "Junk", "INBOX")
    run_sort(mail_client)
    [domain] = json.loads(run_mailfilter("report", "--json").stdout)["domains"]
    assert [domain[key] for key in ("domain", "delivered", "caught", "corrected")] == ["example.org", 1, 1, 1]


def test_damaged_history_does_not_stop_sorting(trained_filter, maildir_client, home):
    write_file(home / "history.sqlite", b"not a database" * 100)
    maildir_client.add_message("INBOX", make_named_sample("pills", spam=True))
    warnings = []
    assert run_sort(maildir_client, warn=warnings.append).moved_count == 1
    assert "missing from the history" in warnings[0]


def wait_for_move(summaries):
    return next(summary for summary, _ in zip(summaries, range(10), strict=False) if summary.moved_count)


def test_watch_sorts_mail_on_arrival(trained_filter, training_inputs, mail_client, monkeypatch, commands):
    monkeypatch.setattr(maildir_account, "POLL_SECONDS", 0.02)
    summaries = iter_summaries(create_sorter(mail_client.path).watch())
    assert next(summaries).classified_count == 0
    delivery = threading.Timer(0.3, mail_client.add_message, ("INBOX", make_named_sample("pills", spam=True)))
    delivery.start()
    assert next(summaries).moved_count == 1
    delivery.join()
    summaries.close()
    assert mail_client.list_messages("Junk") == ["pills"]
    assert ("IDLE" in commands) == isinstance(mail_client, ImapMailClient)


def test_watch_reconnects_with_new_token(trained_filter, training_inputs, dovecot, user, monkeypatch, tmp_path):
    monkeypatch.setattr(sort_schedule, "INITIAL_BACKOFF_SECONDS", 0.01)
    monkeypatch.delenv("MAILFILTER_IMAP_PASSWORD")
    monkeypatch.setenv("MAILFILTER_IMAP_TOKEN_COMMAND", f"echo asked >> {tmp_path}/asked; echo s3cret-token")
    dovecot.add_user(user := f"o{user}", "s3cret-token")
    warnings = []
    summaries = iter_summaries(create_sorter(dovecot.get_url(user), warnings.append).watch())
    next(summaries)

    def disconnect_and_deliver():
        subprocess.run(
            [require_program("doveadm"), "-c", dovecot.config_path, "kick", user], check=True, stdout=subprocess.DEVNULL
        )
        with dovecot.open_client(user, "s3cret-token") as client:
            ImapMailClient(client, "").add_message("INBOX", make_named_sample("pills", spam=True))

    disconnect_timer = threading.Timer(0.2, disconnect_and_deliver)
    disconnect_timer.start()
    assert wait_for_move(summaries).moved_count == 1
    disconnect_timer.join()
    summaries.close()
    assert "trying again" in warnings[0]
    assert (tmp_path / "asked").read_text().count("asked") == 2
    assert f"user=<{user}>, method=XOAUTH2" in dovecot.read_log()


def test_systemd_accepts_user_unit(tmp_path):
    unit = Path(__file__).parents[2] / "deploy/systemd/user/mailfilter-sort.service"
    command = [require_program("systemd-analyze"), "--user", "verify", "--recursive-errors=no", unit]
    process = subprocess.run(
        command, capture_output=True, env={"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    )
    assert (process.returncode, process.stderr) == (0, b"")
    arguments = re.search("ExecStart=.* mailfilter (.*)", unit.read_text())[1].split()
    assert "EnvironmentFile=-%E/mailfilter-sort.env" in unit.read_text()
    assert build_parser(["sort"]).parse_args(arguments).watch
