"""Runs `sort` in the test's process."""

from contextlib import closing

import pytest

from mailfilter import Filter
from mailfilter.app.sort import create_sorters
from mailfilter.app.sort_run import SortCallbacks, SortOptions
from mailfilter.app.sort_schedule import run_tasks

SEEN = "\\Seen"


def get_example_counts():
    """Return the number of ham and of spam examples in the model."""
    return Filter().model_state()[:2]


def create_sorter(path, warn=pytest.fail, on_progress=lambda _: None, **options):
    callbacks = SortCallbacks(lambda _: None, warn, on_progress)
    return create_sorters(Filter(), [str(path)], SortOptions(**options), callbacks)[0]


def iter_summaries(task):
    """Yield the summaries of one task, and raise the error that ends it."""
    with closing(run_tasks([task])) as results:
        for _, result in results:
            if isinstance(result, Exception):
                raise result
            yield result


def run_sort(mail_client, **options):
    [summary] = iter_summaries(create_sorter(mail_client.path, **options).run_once())
    return summary
