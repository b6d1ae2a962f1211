"""A pytest plugin that adds the `integration` marker to each test that starts a server or another program.

It follows the global names that a test and its fixtures refer to, through the functions and classes in `tests` and
`benchmarks`. It cannot see `request.getfixturevalue`, so a test that gets a server that way needs an explicit marker.
"""

import inspect
import subprocess
from functools import cache

import pytest

from tests.support.commands import require_program
from tests.support.daemon import Daemon
from tests.web.site import serve_site

# Every third-party server and the browser are located with `require_program`.
_INTEGRATION_HELPERS = frozenset({require_program, Daemon, inspect.unwrap(serve_site)})


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        fixtures = [definitions[-1] for definitions in item._fixtureinfo.name2fixturedefs.values()]
        roots = [item.function, *(fixture.func for fixture in fixtures)]
        # Any other subprocess also counts, except in a session fixture, which runs once for all tests.
        per_test_roots = [item.function, *(fixture.func for fixture in fixtures if fixture.scope != "session")]
        if any(_INTEGRATION_HELPERS & _find_reachable(root) for root in roots) or any(
            subprocess in _find_reachable(root) for root in per_test_roots
        ):
            item.add_marker(pytest.mark.integration)


@cache
def _find_reachable(root):
    """Return `root` and the modules, helper functions and helper classes that it refers to, transitively."""
    reachable, pending = set(), [root]
    while pending:
        value = pending.pop()
        if inspect.ismodule(value):
            reachable.add(value)
        if not callable(value) or not (getattr(value, "__module__", None) or "").startswith(("tests.", "benchmarks.")):
            continue
        value = inspect.unwrap(value)
        if not (inspect.isclass(value) or inspect.isfunction(value)) or value in reachable:
            continue
        reachable.add(value)
        if inspect.isclass(value):
            pending += [*value.__bases__, *vars(value).values()]
        else:
            pending += map(value.__globals__.get, _list_names(value.__code__))
    return reachable


def _list_names(code):
    nested = [name for constant in code.co_consts if inspect.iscode(constant) for name in _list_names(constant)]
    return [*code.co_names, *nested]
