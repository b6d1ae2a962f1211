"""`classify`, `explain`, `words` and `status`."""

import json
import os

import pytest
from wcwidth import wcswidth

from mailfilter import Filter
from mailfilter.store.quarantine.queries import Quarantine
from tests.support.commands import run_mailfilter
from tests.support.daemon import Daemon
from tests.support.mail import HAM_WORDS, SPAM_WORDS, make_message, make_sample
from tests.training.helpers import (
    execute_on_ledger,
    make_samples,
    query_ledger,
    run_json,
    run_json_lines,
    run_train,
    write_messages,
)


def read_output(*arguments, **options):
    return run_mailfilter(*arguments, **options).stdout.decode()


def test_classify_prints_unrounded_api_scores_in_input_order(trained_filter, tmp_path):
    raws = [make_sample(number, spam=number % 3 == 0) for number in range(1000, 2100)]
    directory = write_messages(tmp_path / "mail", raws)
    (directory / "000500.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0")
    result = run_mailfilter("classify", "--json", directory)
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"source": f"{directory}/{number:06}.eml", "score": score, "verdict": verdict, "reason": reason}
        for number, (score, verdict, reason, _) in enumerate(trained_filter.check_many(raws))
    ]
    [warning] = result.stderr.splitlines()
    assert b"000500.png" in warning


def test_explain_lists_folded_words_when_untrained(home):
    raw = (
        "Subject: 優惠 OFFER\nContent-Type: multipart/mixed; boundary=b\n\n--b\n\nＣｈｅａｐ 發票 cheap\n--b\n"
        'Content-Type: application/pdf; name="Invoice.pdf"\n\n%PDF\n--b--\n'
    ).encode()
    explanation = run_json("explain", stdin=raw)
    assert explanation["words"] == ["优惠", "offer", "cheap", "发票", "invoice", "pdf"]
    assert (explanation["score"], explanation["verdict"], explanation["clues"]) == (0, "unsure", [])
    assert "too little is learned" in read_output("explain", stdin=raw)
    assert not home.exists()


def test_explain_aligns_chinese_table_columns(trained_filter):
    verdict, _, word_table = read_output(
        "explain", stdin=make_message("cheap 发票 casino 增值税 lottery bonus meeting pills")
    ).split("\n\n")
    assert verdict.startswith("spam, by the default scorer\nScore ")
    assert "增值税" in word_table and "P(word|spam)" in word_table
    assert len(set(map(wcswidth, word_table.splitlines()))) == 1


def test_explain_requires_single_message(trained_filter, tmp_path):
    directory = write_messages(tmp_path / "mail", make_samples(range(2), spam=True))
    assert (
        run_json("explain", directory / "000001.eml")["score"] == trained_filter.check(make_sample(1, spam=True)).score
    )
    assert b"takes one message" in run_mailfilter("explain", directory, status=1).stderr


def test_words_reports_document_frequencies(trained_filter):
    def count_messages_with(word, spam):
        return sum(word in raw.decode().split() for raw in make_samples(range(60), spam=spam))

    entries = run_json_lines("words", "PILLS", "發票", "the meeting", "zyx")
    assert [(entry["word"], entry["ham_count"], entry["spam_count"]) for entry in entries] == [
        (word, count_messages_with(word, False), count_messages_with(word, True))
        for word in ("pills", "发票", "the", "meeting", "zyx")
    ]
    metadata = trained_filter.get_model().metadata
    assert entries[0]["spam"] == pytest.approx(
        (count_messages_with("pills", True) + 1) / (metadata.spam_word_count + metadata.vocabulary_size)
    )
    assert read_output("words", "zyx").rstrip().endswith("never seen")


def test_top_words_are_ranked_per_class(trained_filter):
    entries = run_json_lines("words", "--top", 8)
    for class_entries, label, class_words in ((entries[:8], "spam", SPAM_WORDS), (entries[8:], "ham", HAM_WORDS)):
        assert len({entry["word"] for entry in class_entries} & set(class_words)) == 8
        counts = [entry[f"{label}_count"] for entry in class_entries]
        assert counts == sorted(counts, reverse=True)


def test_top_words_omit_forgotten_message(trained_filter):
    secret = make_message("zyxomatosis")
    trained_filter.learn(secret, spam=False)
    assert "zyxomatosis" in read_output("words", "--top", 1000)
    trained_filter.forget(secret)
    assert "zyxomatosis" not in read_output("words", "--top", 1000)


def test_words_reports_untrained_model_and_invalid_arguments():
    assert b"nothing is learned" in run_mailfilter("words", "hello", status=1).stderr
    Filter().learn(make_message(), spam=False)
    assert b"no word in it" in run_mailfilter("words", "?!", status=1).stderr
    assert b"neither UTF-8" in run_mailfilter("words", os.fsdecode("发票".encode("gbk")), status=1).stderr


def test_status_advice_follows_training_progress(home, tmp_path):
    def train_and_get_status(count, spam):
        run_train(
            "--spam" if spam else "--ham",
            write_messages(tmp_path / f"{count}{spam}", make_samples(range(count), spam=spam)),
        )
        return run_json("status")

    status = run_json("status")
    assert (status["ham"], status["spam"], status["model_age"], status["healthy"]) == (0, 0, None, False)
    assert "mailfilter train" in read_output("status")
    assert not home.exists()
    assert "until 5 of each class are learned. Train on 50 more spam:" in train_and_get_status(60, False)["advice"][0]
    assert "until one of each class" in run_json("status", "--scorer", "bayes")["advice"][0]
    assert "much spam passes as unsure. Train on 40 more spam:" in train_and_get_status(10, True)["advice"][0]
    status = train_and_get_status(60, True)
    assert (status["ham"], status["spam"], status["advice"]) == (60, 60, [])
    assert 0 < status["ham_lost"] < 0.05 and 0 < status["spam_missed"] < 0.2 and status["model_age"] < 60
    assert "far more spam than ham" in train_and_get_status(400, True)["advice"][0]


def test_status_reports_stale_model(trained_filter):
    [(metadata,)] = query_ledger("SELECT facts FROM ledger_revisions")
    metadata = json.loads(metadata)
    metadata["fitted"] -= 90 * 86400
    execute_on_ledger("UPDATE ledger_revisions SET token = 'older', facts = ?", (json.dumps(metadata),))
    output = read_output("status")
    assert "90 days ago" in output and "Retrain" in output


def test_status_reports_quarantine_and_daemon(trained_filter):
    Quarantine(trained_filter.settings).add(b"x" * 2048, b"a@example.org", [b"b@example.net"], score=9.0, subject="x")
    status = run_json("status")
    assert (status["quarantine"]["count"], status["daemon"], status["advice"]) == (1, False, [])
    assert "quarantine is full" in read_output("status", "--quarantine-limit", "1KB")
    with Daemon():
        assert run_json("status")["daemon"]
