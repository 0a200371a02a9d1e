import os
import py_compile
import sys

import pytest

from torchferry._compat import bytecode

SOURCE = """\
import os
LIMIT = 3
NAME = "x"
def outer(argument):
    local = FIRST
    class Inner:
        size = SECOND
    return lambda: (THIRD, local, argument.attribute)
del LIMIT
"""
CODE = compile(SOURCE, "<source>", "exec")


def test_this_python_is_readable():
    assert bytecode.is_readable()


@pytest.mark.parametrize("table", ["_READS", "_STORES"])
def test_the_check_notices_a_renamed_instruction(table, monkeypatch):
    monkeypatch.setattr(bytecode, table, {name for name in getattr(bytecode, table) if "GLOBAL" not in name})
    assert not bytecode.is_readable.__wrapped__()


def test_what_is_read_and_bound():
    assert set(bytecode.globals_read(CODE)) - {"__name__"} == {"FIRST", "SECOND", "THIRD"}
    assert list(bytecode.names_bound(CODE)) == [("os", 1), ("LIMIT", 2), ("NAME", 3), ("outer", 4), ("LIMIT", 9)]


def test_what_a_function_writes_and_returns():
    def setter(value):
        global LEVEL
        LEVEL = os.level = value

    def lazy(value):
        global LEVEL
        LEVEL = LEVEL or value

    def returning(value):
        global LEVEL
        LEVEL = value
        if value:
            return value

    assert bytecode.globals_written(setter.__code__) == {"LEVEL"}
    assert bytecode.attributes_written(setter.__code__) == {"level"}
    assert bytecode.only_stores(setter.__code__)
    assert not any(bytecode.only_stores(each.__code__) for each in (lazy, returning, lambda: None))


def test_assigning_a_nonlocal_variable():
    count = 0

    def advance():
        nonlocal count
        count += 1

    assert bytecode.writes_closure(advance.__code__) and not bytecode.writes_closure((lambda: count).__code__)


def test_dotted_names_and_the_arguments_of_calls():
    code = compile("a.b.c = 1\nshell().system('ls')", "<source>", "exec")
    assert {(("a", "b", "c"), True), (("shell",), False)} <= set(bytecode.attribute_chains(code))
    assert list(bytecode.first_arguments(code, {"system"})) == [("system", "ls")]


def test_a_cache_is_read_once_its_file_has_changed(tmp_path):
    (file := tmp_path / "module.py").write_text("LIMIT = 3")
    assert bytecode.outdated_cache(str(file), os.stat(file)) is None
    py_compile.compile(str(file), invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    assert bytecode.outdated_cache(str(file), os.stat(file)) is None
    file.write_text("LIMIT = 30")
    assert bytecode.outdated_cache(str(file), os.stat(file)) == compile("LIMIT = 3", str(file), "exec")


def test_a_frame_tells_whether_it_is_importing():
    seen = []

    def record(*_):
        seen.append(bytecode.is_importing(sys._getframe(1)))

    exec("import anything; record()", {"__builtins__": {"__import__": record, "record": record}})
    assert seen == [True, False]


def test_additions_and_comparisons_with_zero_are_found():
    def sample(self):
        self.total += self.global_rank == 0
        self.last = self.total + self.world_size

    assert bytecode.attributes_added_to(sample.__code__) == {"total"}
    assert bytecode.attributes_read(sample.__code__) >= {"total", "world_size"}
    assert [bytecode.uses_besides_zero(sample.__code__, [name]) for name in ("global_rank", "world_size")] == [0, 1]


def test_each_way_to_add_to_an_attribute_is_told_from_other_updates():
    def sample(self, loss):
        self.total = self.total + loss.sum().item() * 2 + 1
        self.average = self.average * 0.9 + loss
        self.by_name[self.name] += self.scale
        self.best = max(self.best, loss) + 1
        self.next = self.last + 1
        if self.is_on:
            self.table[0, 1] += 1

    assert bytecode.attributes_added_to(sample.__code__) == {"total", "by_name", "table"}
    assert bytecode.attributes_read(sample.__code__).isdisjoint({"next"})
