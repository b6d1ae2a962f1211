import os
import random
import re
import subprocess
from html import unescape

import numpy as np
import pytest

from mailfilter.app.evaluate import ScoreDistribution
from tests.support.commands import require_program, run_mailfilter
from tests.support.mail import SPAM_WORDS, make_message
from tests.training.helpers import (
    make_samples,
    query_ledger,
    read_home_files,
    run_json,
    run_train,
    start_with_small_rounds,
    write_messages,
)

SUBJECTS = ["代开发票，欢迎咨询", "<script>document.title='run'</script>", '</td><img src=x onerror="alert(1)"> &lt;']


@pytest.fixture
def flags(tmp_path):
    """Return `--ham` and `--spam` flags for sample mail in which three spam messages are mislabeled as ham."""
    mislabeled = [make_message(" ".join(SPAM_WORDS[start::2] * 3), subject) for start, subject in enumerate(SUBJECTS)]
    ham = write_messages(tmp_path / "ham", make_samples(range(80), spam=False) + mislabeled)
    return "--ham", ham, "--spam", write_messages(tmp_path / "spam", make_samples(range(60), spam=True))


def test_error_rates_and_ranking_error_match_known_values():
    scores = ScoreDistribution(np.array([-3.0, 1, 5, 7]), np.array([1.0, 5, 9, 9]))
    assert scores.compute_error_rates(5) == (5, 0.5, 0.25, 2, 1)
    assert scores.compute_ranking_error() == (2.5 + 1.5) / 16


def test_evaluate_directories_needs_no_home_and_lists_mislabeled_mail(flags, home):
    report = run_json("evaluate", *flags)
    assert (report["ham"], report["spam"], list(report["scorers"])) == (83, 60, ["default", "bayes"])
    assert report["scorers"]["bayes"]["ham_lost_count"] == 3
    assert {(suspect["label"], suspect["subject"], suspect["source"]) for suspect in report["suspects"][:3]} == {
        ("ham", subject, f"{flags[1]}/{index:06}.eml") for index, subject in enumerate(SUBJECTS, 80)
    }
    fp_rates, fn_rates = ([rates[name] for rates in report["thresholds"]] for name in ("ham_lost", "spam_missed"))
    assert fp_rates == sorted(fp_rates, reverse=True) and fn_rates == sorted(fn_rates) and fn_rates[0] < fn_rates[-1]
    assert not home.exists()


def test_evaluate_ledger_matches_directories_and_is_read_only(database_setting, flags, home):
    def read_state():
        return (
            read_home_files(home),
            query_ledger("SELECT * FROM ledger_messages"),
            query_ledger("SELECT * FROM ledger_revisions"),
        )

    run_train(*flags)
    before = read_state()
    assert run_json("evaluate")["scorers"] == run_json("evaluate", *flags)["scorers"]
    assert b"Most likely to be mislabeled" in run_mailfilter("evaluate", "--segmenter", "jieba").stdout
    assert read_state() == before


def test_random_labels_score_at_chance_despite_duplicates(tmp_path):
    """A model that was trained on a test message would recognize it by its unique words."""
    rng = random.Random(0)
    noise = [make_message(" ".join(rng.randbytes(4).hex() for _ in range(40))) for _ in range(600)]
    flags = (
        "--ham",
        write_messages(tmp_path / "ham", noise[:300] * 2),
        "--spam",
        write_messages(tmp_path / "spam", noise[300:] * 2),
    )
    report = run_json("evaluate", *flags)
    assert (report["ham"], report["spam"]) == (300, 300)
    assert all(0.4 < scorer["misranked"] < 0.6 for scorer in report["scorers"].values())
    multi_round_output = start_with_small_rounds("evaluate", *flags).communicate()[0].decode()
    assert multi_round_output.startswith("300 ham and 300 spam")
    assert 40 < float(re.search(r"\ndefault .* ([\d.]+)%\n", multi_round_output)[1]) < 60


def test_evaluate_reports_insufficient_mail_and_invalid_html_path(flags, tmp_path):
    assert b"nothing is learned" in run_mailfilter("evaluate", status=1).stderr
    small_directory = write_messages(tmp_path / "few", make_samples(range(4), spam=True))
    assert b"there are 83 and 4" in run_mailfilter("evaluate", *flags[:3], small_directory, status=1).stderr
    assert (
        b"there are 0 and 0"
        in run_mailfilter("evaluate", "--ham", small_directory, "--spam", small_directory, status=1).stderr
    )
    assert b"existing directory" in run_mailfilter("evaluate", "--html", tmp_path / "no" / "page.html", status=1).stderr


def test_html_report_never_overwrites_state_files(trained_filter, home, tmp_path):
    (tmp_path / "link.html").symlink_to(home / "ledger.sqlite")
    before = read_home_files(home)
    for report_path in (home / "ledger.sqlite", home / "model.bin", tmp_path / "link.html"):
        assert b"own files" in run_mailfilter("evaluate", "--html", report_path, status=1).stderr
    assert read_home_files(home) == before


def test_html_report_escapes_subjects_in_browser(flags, tmp_path):
    report_path = tmp_path / "page.html"
    run_mailfilter("evaluate", *flags, "--html", report_path)
    assert report_path.stat().st_mode & 0o777 == 0o600
    command = [require_program("chromium"), "--headless", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)  # required when running as root
    dom = subprocess.run(
        [*command, "--dump-dom", report_path.as_uri()], capture_output=True, timeout=90
    ).stdout.decode()
    assert "<title>mailfilter evaluation</title>" in dom
    assert set(SUBJECTS) <= {unescape(cell) for cell in re.findall(r"<td[^>]*>([^<]*)</td>", dom)}
    assert not re.search(r"<(script|img|link|iframe)|<[^>]* (src|href)=|url\(|\bnan\b", dom)
    assert (dom.count("<svg"), dom.count("<polyline")) == (3, 2)
    assert '<rect class="ham"' in dom and '<rect class="spam"' in dom


def test_false_negative_rate_is_lower_bound_if_spam_labels_come_from_folders(tmp_path):
    for folder, spam in (("cur", False), (".Junk/cur", True)):
        directory = tmp_path / "Maildir" / folder
        directory.with_name("new").mkdir(parents=True)
        directory.mkdir()
        for index, raw in enumerate(make_samples(range(40), spam=spam)):
            (directory / f"{index}:2,S").write_bytes(raw)
    run_train("--mailbox", tmp_path / "Maildir")
    assert b"at least " in run_mailfilter("evaluate").stdout
    run_train("--spam", tmp_path / "Maildir/.Junk")
    assert b"at least " not in run_mailfilter("evaluate").stdout
