"""Reads CPython's bytecode, which changes with each version. Trust what it says only if `is_readable()`."""

import dis
import functools
import importlib.util
import itertools
import marshal
import os
import pathlib
from collections.abc import Iterator
from types import CodeType

_READS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"})
_STORES = frozenset({"STORE_NAME", "STORE_GLOBAL"})
_SAMPLE = "a = 1\nb = 'text'\ndel a\ndef f():\n global b, c\n del c\n class K:\n  x = d\n return e"


@functools.cache
def is_readable() -> bool:
    """Whether the functions below give the right answers for a sample that this interpreter compiles."""
    code = compile(_SAMPLE, "<sample>", "exec")
    return (
        {"c", "d", "e"} <= set(globals_read(code))
        and {("a", 1), ("b", 2), ("a", 3), ("f", 4)} <= set(names_bound(code))
        and constants_bound(code) == {"a": 1, "b": "text"}
    )


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def globals_read(code: CodeType) -> tuple[str, ...]:
    instructions = (instruction for inner in nested_code(code) for instruction in dis.get_instructions(inner))
    return tuple(dict.fromkeys(i.argval for i in instructions if i.opname in _READS))


def names_bound(code: CodeType) -> Iterator[tuple[str, int]]:
    """The names that a module's top level assigns or deletes, each with its line."""
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = lines.get(instruction.offset) or line
        if instruction.opname in _STORES or instruction.opname == "DELETE_NAME":
            yield instruction.argval, line


def constants_bound(code: CodeType) -> dict[str, object]:
    """The literal values that a module's top level assigns, by name."""
    return {
        store.argval: load.argval
        for load, store in itertools.pairwise(dis.get_instructions(code))
        if load.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and store.opname in _STORES
    }


def outdated_cache(file: str, status: os.stat_result) -> CodeType | None:
    """The code in a source file's `.pyc`, if this interpreter wrote that for an earlier version of the file."""
    try:
        data = pathlib.Path(importlib.util.cache_from_source(file)).read_bytes()
    except OSError:
        return None
    flags, mtime, size = (int.from_bytes(data[start : start + 4], "little") for start in (4, 8, 12))
    is_current = (mtime, size) == (int(status.st_mtime) & 0xFFFFFFFF, status.st_size & 0xFFFFFFFF)
    return None if is_current or flags or data[:4] != importlib.util.MAGIC_NUMBER else marshal.loads(data[16:])
