"""The template's watch over the files that it has imported."""

import importlib
import os
import sys

import pytest

from torchferry._workers.template.source_watch import SourceWatch


def replace(file):
    file.with_name("new").write_text("VALUE = 22")
    os.replace(file.with_name("new"), file)


CHANGES = {
    "written": lambda file: file.write_text("VALUE = 22"),
    "replaced": replace,
    "removed": lambda file: file.unlink(),
    "folder moved": lambda file: file.parent.rename(file.parent.with_name("away")),
    "written through a link": lambda file: file.with_name("linked.py").resolve().write_text("VALUE = 22"),
}


@pytest.fixture
def module_file(tmp_path, monkeypatch):
    """A file of a namespace package, so that no top-level module gives the change away."""
    (folder := tmp_path / "watched").mkdir()
    for file in (folder / "inner.py", tmp_path / "elsewhere.py"):
        file.write_text("VALUE = 1")
    (folder / "linked.py").symlink_to(tmp_path / "elsewhere.py")
    monkeypatch.syspath_prepend(tmp_path)
    for name in (names := ("watched", "watched.inner", "watched.linked")):
        importlib.import_module(name)
    yield folder / "inner.py"
    for name in names:
        del sys.modules[name]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("has_inotify", [True, False])
def test_a_change_is_seen_at_once_and_from_then_on(module_file, change, has_inotify):
    watch = SourceWatch()
    watch.add_imported()
    if not has_inotify:
        watch._events.close()  # as in a fork
    module_file.with_name("other.txt").write_text("nobody has imported this")
    assert watch.changed_file() is None
    CHANGES[change](module_file)
    assert [os.path.dirname(watch.changed_file()) for _ in range(2)] == [str(module_file.parent)] * 2
