"""The segmenter and the site dictionary."""

import numpy as np
import pytest

from mailfilter import Filter
from mailfilter.classifier.features import extract_features
from mailfilter.classifier.model import Model
from mailfilter.message.excerpt import Excerpt
from mailfilter.text.tokenizer import TokenizerConfig
from mailfilter.training import tokenizer_settings, transaction
from tests.support.commands import run_mailfilter
from tests.support.mail import make_message
from tests.training.helpers import (
    execute_on_ledger,
    get_model_counts,
    query_ledger,
    rebuild_and_get_model_counts,
    run_json,
    score_held_out_samples,
)

WORD = "蓝鲸易购"
OFFER = make_message(f"欢迎光临{WORD}商城")


def configure_dictionary(home, words=WORD, extra_settings=""):
    (home / "site.txt").write_text(f"{words}\n")
    (home / "config.toml").write_text(f'dictionary = "site.txt"\n{extra_settings}')


def is_word_one_token(engine=None):
    return WORD in (engine or Filter()).explain(OFFER).words


@pytest.mark.parametrize("segmenter", ["rjieba", "jieba"])
def test_dictionary_change_triggers_refit(trained_filter, home, segmenter):
    trained_filter.learn(OFFER, spam=True)
    before = get_model_counts()
    assert not is_word_one_token()
    configure_dictionary(home, extra_settings=f'segmenter = "{segmenter}"')
    assert Filter().sync()
    assert run_json("words", WORD)["spam_count"] == 1
    assert WORD in run_json("explain", stdin=OFFER)["words"]
    (home / "config.toml").unlink()
    assert Filter().sync()
    assert get_model_counts() == before


def test_segmenter_change_refits_once_and_preserves_scores(trained_filter, home):
    run_mailfilter("rebuild")
    before, revision = score_held_out_samples(), trained_filter.model_state().revision
    (home / "config.toml").write_text('segmenter = "jieba"')
    assert [(Filter().sync(), trained_filter.model_state().revision) for _ in range(2)] == [
        (True, revision + 1),
        (False, revision + 1),
    ]
    assert trained_filter.get_model().tokenizer_config.segmenter == "jieba"
    assert score_held_out_samples() == before


def test_read_only_command_uses_given_dictionary_without_storing_it(trained_filter, home, tmp_path):
    trained_filter.learn(OFFER, spam=True)
    (tmp_path / "site.txt").write_text(WORD)
    before = trained_filter.model_state(), query_ledger("SELECT * FROM ledger_messages")
    flag = "--dictionary", tmp_path / "site.txt"
    assert run_json("words", WORD, *flag)["spam_count"] == 1
    assert WORD in run_json("explain", *flag, stdin=OFFER)["words"]
    run_mailfilter("classify", "-", "--segmenter", "jieba", stdin=OFFER)
    assert (trained_filter.model_state(), query_ledger("SELECT * FROM ledger_messages")) == before
    run_mailfilter("rebuild", *flag)
    assert WORD in run_json("explain", stdin=OFFER)["words"]
    assert is_word_one_token()


def test_library_version_change_refits_once(trained_filter, monkeypatch):
    assert (
        "opencc-" in tokenizer_settings.get_library_versions()
        and "rjieba-" in tokenizer_settings.get_library_versions()
    )
    for module in (tokenizer_settings, transaction):
        monkeypatch.setattr(module, "get_library_versions", lambda: "opencc-9")
    assert [trained_filter.sync(), trained_filter.sync()] == [True, False]


def test_removing_uncounted_words_clamps_counts_at_zero(trained_filter):
    model = Model.create_empty(TokenizerConfig())
    counted, other = (extract_features([Excerpt(text=text)], model.tokenizer) for text in ("shop sale", "store sale"))
    model.update_word_counts(counted, np.array([True]))
    model.update_word_counts(other, np.array([True]), delta=-1)
    assert model.word_counts.sum() == 1


def test_long_running_filter_detects_dictionary_edit(trained_filter, home):
    configure_dictionary(home, "别的词语")
    engine = Filter()
    assert [engine.sync(), engine.sync()] == [True, False]
    configure_dictionary(home)
    assert engine.sync()
    assert is_word_one_token(engine)


def test_training_after_dictionary_change_retokenizes_existing_examples(trained_filter, home):
    trained_filter.learn(OFFER, spam=True)
    configure_dictionary(home)
    run_mailfilter("train", "--spam", "-", stdin=make_message(f"{WORD}大促销"))
    assert run_json("words", WORD)["spam_count"] == 2
    assert get_model_counts() == rebuild_and_get_model_counts()


def test_new_host_adopts_and_keeps_model_dictionary(postgres_url, home, tmp_path):
    home.mkdir()
    configure_dictionary(home)
    Filter().learn(OFFER, spam=True)
    other = Filter(tmp_path / "other")
    other.learn(make_message("hello"), spam=False)
    run_mailfilter("rebuild", "--home", tmp_path / "other")
    assert is_word_one_token(other)


def test_dictionary_survives_corrupt_revisions(trained_filter, home):
    configure_dictionary(home)
    Filter().sync()
    execute_on_ledger("UPDATE ledger_revisions SET cells = ?", (b"rubbish",))
    (home / "model.bin").unlink()
    Filter().sync()
    assert is_word_one_token()


def test_restored_model_keeps_its_dictionary_until_rebuild(trained_filter, home, tmp_path):
    run_mailfilter("backup", tmp_path / "backup")
    configure_dictionary(home)
    Filter().sync()
    run_mailfilter("restore", "--force", tmp_path / "backup")
    assert not is_word_one_token()
    run_mailfilter("rebuild")
    assert is_word_one_token()


@pytest.mark.parametrize(
    "content",
    [f"\ufeff{WORD}\r\n".encode(), f"# ours\n\n {WORD}\t900 nz \n".encode(), "藍鯨易購".encode("utf-16")],
    ids=["notepad", "columns", "traditional"],
)
def test_dictionary_accepts_common_encodings_and_formats(home, content):
    home.mkdir()
    configure_dictionary(home)
    (home / "site.txt").write_bytes(content)
    assert is_word_one_token()


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [(None, "No such file"), (f"ok\n{WORD}".encode("gbk"), "line 2 is not UTF-8"), (b"a,b,c", "line 1 must be")],
)
def test_invalid_dictionary_is_reported_and_mail_is_still_scored(trained_filter, home, content, expected_error):
    configure_dictionary(home)
    (home / "site.txt").unlink()
    if content:
        (home / "site.txt").write_bytes(content)
    for arguments in (("config", "check"), ("rebuild",)):
        assert f"site.txt: {expected_error}" in run_mailfilter(*arguments, status=1).stderr.decode()
    assert expected_error in run_json("status")["advice"][0]
    assert score_held_out_samples(Filter()) == score_held_out_samples(trained_filter) != [0] * 40
