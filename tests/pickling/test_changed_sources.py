"""A worker runs the code that its parent has, whatever the files say by now."""

import importlib
import importlib.machinery
import importlib.util
import sys

import pytest

from tests.support import cross, cross_twice

pytestmark = pytest.mark.usefixtures("without_forks")


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "edited"
    folder.mkdir()
    (folder / "__init__.py").write_text("from edited.layers import depth\n")
    (folder / "layers.py").write_text("WIDTH = 1\ndef depth():\n    return WIDTH * 2\n")
    (tmp_path / "caller.py").write_text("import edited\ndef run(_):\n    return edited.layers.depth()\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield folder
    for name in ("caller", "edited", "edited.layers"):
        del sys.modules[name]


@pytest.mark.parametrize("evidence", ["an earlier launch", "the bytecode cache", "none"])
@pytest.mark.parametrize("edit", [("WIDTH = 1", "WIDTH = 10"), ("* 2", "* 20")])
def test_an_edit_takes_effect_in_workers_when_it_has_in_the_parent(package, edit, evidence, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", evidence != "the bytecode cache")
    caller = importlib.import_module("caller")
    if evidence == "an earlier launch":
        assert cross(None, caller.run) == 2
    layers = package / "layers.py"
    layers.write_text(layers.read_text().replace(*edit))
    assert cross(None, caller.run) == cross_twice(None, caller.run) == 2
    imported_afresh = cross(None, lambda _: importlib.import_module("edited").__spec__ is not None)
    assert imported_afresh == (evidence != "none" or "WIDTH" in edit[0])  # a value is sent, whatever the file says
    importlib.reload(sys.modules["edited.layers"])
    assert cross(None, caller.run) == 20


def test_a_module_that_was_loaded_from_a_path_can_be_imported_in_the_worker(tmp_path, monkeypatch):
    (tmp_path / "plug.py").write_text("GAIN = 5\nclass Plugin:\n    def run(self):\n        return GAIN\n")
    spec = importlib.util.spec_from_file_location("user_plugin", tmp_path / "plug.py")
    monkeypatch.setitem(sys.modules, "user_plugin", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)

    def probe(plugin):
        import pickle

        return pickle.loads(pickle.dumps(plugin)).run()

    assert cross(module.Plugin(), probe) == 5


def test_a_new_file_that_an_import_hook_has_rewritten_is_not_taken_for_edited(tmp_path, monkeypatch):
    (tmp_path / "rewritten.py").write_text("def check(value):\n    assert value == 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    pytest.register_assert_rewrite("rewritten")
    module = importlib.import_module("rewritten")
    try:
        assert cross(module, lambda arrived: arrived.__spec__ is not None)
    finally:
        del sys.modules["rewritten"]


def test_a_package_that_a_test_runner_made_up_goes_by_value(monkeypatch):
    package = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("made_up", None, is_package=True))
    exec("def answer():\n    return 42", vars(package))
    monkeypatch.setitem(sys.modules, "made_up", package)
    assert cross(package.answer, lambda answer: answer()) == 42
