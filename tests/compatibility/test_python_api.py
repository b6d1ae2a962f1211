"""The names, parameters and fields that docs/python-api.md documents, as strings that no rename changes."""

import inspect
from importlib import import_module
from operator import attrgetter

import pytest

from tests.support.mail import make_sample

FILTER_PARAMETERS = {
    "check": "raw",
    "check_many": "raws",
    "process": "raw sender recipients client authenticated",
    "process_async": "raw sender recipients client authenticated",
    "explain": "raw",
    "learn": "raw spam origin person",
    "submit": "raw spam origin person",
    "forget": "raw person",
    "mark_released": "raws",
    "sync": "patience",
    "model_state": "",
    "warm_up": "",
}


def import_name(module, name):
    return attrgetter(name)(import_module(module))


def list_parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def assert_has_fields(value, names):
    assert [name for name in names.split() if not hasattr(value, name)] == []


def test_package_exports():
    names = ["Decision", "Filter", "MailfilterError", "Verdict"]
    assert import_name("mailfilter", "__all__") == names
    assert [import_name("mailfilter", name).__name__ for name in names] == names


@pytest.mark.parametrize("name", ["ConfigError", "TemporaryError", "DamagedError", "MailfilterError"])
def test_error_classes(name):
    assert issubclass(import_name("mailfilter.errors", name), import_name("mailfilter", "MailfilterError"))


@pytest.mark.parametrize(("method", "parameters"), FILTER_PARAMETERS.items())
def test_filter_method_parameters(method, parameters):
    """Undocumented parameters may follow the documented ones."""
    expected = parameters.split()
    assert list_parameters(import_name("mailfilter", f"Filter.{method}"))[: len(expected)] == expected


def test_constructor_parameters():
    assert list_parameters(import_name("mailfilter", "Filter"))[0] == "home"
    assert len(list_parameters(import_name("mailfilter.handler", "FilteringHandler"))) == 2


def test_result_fields(trained_filter):
    raw = b"Reply-To: other@elsewhere.example\n" + make_sample(900, spam=True)
    assert_has_fields(trained_filter.check(raw), "score verdict reason detail")
    assert_has_fields(trained_filter.model_state(), "ham spam revision fitted problem")
    decision, _ = processed = trained_filter.process(raw, "a@example.org", ["b@example.net"])
    assert_has_fields(processed, "decision message")
    assert_has_fields(decision, "action verdict score reason each")
    explanation = trained_filter.explain(raw)
    assert_has_fields(explanation, "verdict words clues parts signals")
    assert_has_fields(explanation.clues[0], "word ham spam ham_count spam_count points")
    assert_has_fields(explanation.signals[0], "name points text")


def test_learn_return_values(trained_filter):
    raw = make_sample(900, spam=True)
    assert [trained_filter.learn(raw, spam=spam) for spam in (True, True, False)] == ["new", "known", "relabelled"]
