import abc
import enum
import importlib
import io
import sys

from torchferry._compat import python_pickling


def test_the_python_pickler_saves_each_object_through_a_method():
    seen = []

    class Watching(python_pickling.PythonPickler):
        def save(self, obj):
            seen.append(obj)
            super().save(obj)

    Watching(io.BytesIO(), 5).dump([1, "a"])
    assert seen == [[1, "a"], 1, "a"]


def test_a_new_object_is_not_initialised():
    assert python_pickling.new_object(list, [1]) == []


def test_the_flags_of_a_class():
    class Mine:
        pass

    both = python_pickling.HEAP_TYPE | python_pickling.IMMUTABLE_TYPE
    assert (Mine.__flags__ & both, int.__flags__ & both) == (python_pickling.HEAP_TYPE, python_pickling.IMMUTABLE_TYPE)


def test_an_abstract_base_and_what_was_registered_with_it():
    base = abc.ABCMeta("Base", (), {})
    base.register(int)
    assert (python_pickling.virtual_subclasses(base), python_pickling.virtual_subclasses(int)) == ([int], [])
    assert vars(base).keys() - python_pickling.INTERNALS == {"__module__", "__doc__", "__abstractmethods__"}


def test_a_module_is_being_imported_while_its_top_level_runs(tmp_path, monkeypatch):
    source = "from torchferry._compat.python_pickling import is_being_imported\nDURING = is_being_imported(__spec__)"
    (tmp_path / "importing.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("importing")
    del sys.modules["importing"]
    assert module.DURING and not python_pickling.is_being_imported(module.__spec__)


def test_the_parts_of_an_enum_member():
    level = enum.IntEnum("Level", {"LOW": 1})
    assert python_pickling.enum_parts(level.LOW) == (int, "LOW", 1)
    python_pickling.name_enum_member(member := int.__new__(level, 2), "HIGH", 2)
    assert (member.name, member.value) == ("HIGH", 2)
