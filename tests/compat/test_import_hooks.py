"""The hook through which the name "ferry" and `install` reach a package that is imported later."""

import importlib
import importlib.util
import sys

import pytest

from torchferry._compat import import_hooks


@pytest.fixture
def late(tmp_path, monkeypatch):
    (tmp_path / "late_comer.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    yield "late_comer"
    sys.modules.pop("late_comer", None)


def test_every_hook_acts_once_the_module_has_run(late):
    seen, finders = [], list(sys.meta_path)
    stops = [import_hooks.watch([late], lambda name, n=n: seen.append((n, sys.modules[name].value))) for n in range(3)]
    stops.pop()()
    assert importlib.util.find_spec(late) and not seen
    module = importlib.import_module(late)
    assert seen == [(0, 1), (1, 1)] and "exec_module" not in vars(module.__loader__)
    stops.append(import_hooks.watch([late], seen.append))
    for stop in stops * 2:
        stop()
    assert seen[2:] == [late] and sys.meta_path == finders


def test_a_module_that_is_being_imported_is_acted_on_once_it_has_run(late, tmp_path):
    watching = "from torchferry._compat import import_hooks\nseen = []\n"
    watching += "stop = import_hooks.watch([__name__], lambda _: seen.append(value))\nvalue = 1"
    (tmp_path / f"{late}.py").write_text(watching)
    (module := importlib.import_module(late)).stop()
    assert module.seen == [1] and type(module.__spec__) is importlib.machinery.ModuleSpec
