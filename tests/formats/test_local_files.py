"""The pending examples, lookup files and tokenizer stamp of release 1.2.0 open intact."""

from pathlib import Path

from mailfilter import Filter
from mailfilter.config.loading import load_settings
from mailfilter.store.popular_domains import load_index
from mailfilter.text.tokenizer import TokenizerConfig
from mailfilter.training.tokenizer_settings import has_tokenizer_changed, load_tokenizer_config
from tests.formats.test_released_formats import unpack_home
from tests.support.mail import make_sample

# `Filter.submit` queued `PENDING_SPAM`, and nothing fitted it.
PENDING_FIXTURE, PENDING_SPAM = Path(__file__).with_name("1.2.0-pending"), make_sample(1, spam=True)
# Written with a `popular_domains_file` of two hosts, and a `dictionary` of one word.
INDEX_FIXTURE = Path(__file__).with_name("1.2.0-indexes")


def test_pending_example_is_fitted(home):
    unpack_home(PENDING_FIXTURE, home, "people.sqlite")
    engine = Filter()
    engine.sync()
    assert engine.model_state()[:2] == (0, 1)
    assert engine.learn(PENDING_SPAM, spam=True) == "known"


def test_feedback_lookup_file_opens_intact(home):
    unpack_home(PENDING_FIXTURE, home, "people.bin")
    assert Filter().check(PENDING_SPAM)[1:3] == ("spam", "corrected")


def test_popular_domain_index_opens_intact(home, tmp_path):
    unpack_home(INDEX_FIXTURE, home, "popular_domains.bin")
    index = load_index(load_settings(flags={"popular_domains_file": str(tmp_path / "popular.csv")}))
    assert (len(index), "vendor.example" in index, "paper.example" in index) == (2, True, True)


def test_tokenizer_stamp_opens_intact(home, tmp_path):
    unpack_home(INDEX_FIXTURE, home, "recipe.stamp")
    (tmp_path / "words").write_text("蓝鲸易购\n")
    configured = load_tokenizer_config(load_settings(flags={"dictionary": str(tmp_path / "words")}))
    assert [has_tokenizer_changed(home, config) for config in (configured, TokenizerConfig())] == [False, True]
