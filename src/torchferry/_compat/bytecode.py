"""Reads CPython's bytecode, which changes with each version. Trust what it says only if `is_readable()`."""

import dis
import functools
import importlib.util
import itertools
import marshal
import os
import pathlib
from collections.abc import Container, Iterator
from types import CodeType, FrameType

_READS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"})
_STORES = frozenset({"STORE_NAME", "STORE_GLOBAL"})
_SAMPLE = "a = 1\nb = 'text'\ndel a\ndef f():\n global b, c\n del c\n b = e.g = 2\n class K:\n  x = d\n return e"


@functools.cache
def is_readable() -> bool:
    """Whether the functions below give the right answers for a sample that this interpreter compiles."""
    code = compile(_SAMPLE, "<sample>", "exec")
    inner = next(each for each in nested_code(code) if each.co_name == "f")
    return (
        {"c", "d", "e"} <= set(globals_read.__wrapped__(code))
        and {("a", 1), ("b", 2), ("a", 3), ("f", 4)} <= set(names_bound(code))
        and globals_written.__wrapped__(inner) == {"b"}
        and attributes_written(code) == {"g"}
        and only_stores(compile("global a; a = 1", "<sample>", "exec"))
        and not only_stores(inner)
    )


def is_importing(frame: FrameType) -> bool:
    """Whether a running frame is in the middle of an import statement."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("IMPORT_")


def attributes_read(code: CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in _all_instructions(code) if each.opname == "LOAD_ATTR")


def attributes_added_to(code: CodeType) -> frozenset[str]:
    """Returns each name `x` for which the code has `self.x += 1`, `self.x[key] += 1` or `self.x = self.x + 1`."""
    found, first = set(), None
    steps = [each for each in dis.get_instructions(code) if not each.opname.startswith(("SWAP", "ROT_", "EXTENDED"))]
    for at, (step, after) in enumerate(itertools.pairwise(steps)):
        if step.opname.startswith(("STORE_", "POP_")):  # which ends a statement or a condition
            first = None
        elif step.opname == "LOAD_ATTR":
            first = first or step.argval
            if _is_added_and_stored(step.argval, steps[at + 1 :]):
                found.add(step.argval)
        elif (step.opname == "INPLACE_ADD" or step.argrepr == "+=") and after.opname in ("STORE_ATTR", "STORE_SUBSCR"):
            found.add(after.argval if after.opname == "STORE_ATTR" else first)
    return frozenset(filter(None, found))


def _is_added_and_stored(name: str, steps: list[dis.Instruction]) -> bool:
    """Whether `steps` only add to the value on top of the stack, and then store it in the attribute `name`."""
    depth = 0
    for at, step in enumerate(steps):
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if depth <= 0:
            if not (step.opname == "BINARY_ADD" or (step.opname, step.argrepr) == ("BINARY_OP", "+")):
                return False
            if [(each.opname, each.argval) for each in steps[at + 2 : at + 3]] == [("STORE_ATTR", name)]:
                return True
    return False


def uses_besides_zero(code: CodeType, names: Container[str]) -> bool:
    """Whether the code reads one of these attributes for anything but to compare it with 0."""
    return any(
        load.opname == "LOAD_ATTR"
        and load.argval in names
        and not (after.opname.startswith("LOAD_") and after.argval == 0)
        for load, after in itertools.pairwise(_all_instructions(code))
    )


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _all_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    return (each for inner in nested_code(code) for each in dis.get_instructions(inner))


@functools.lru_cache(1 << 16)
def globals_read(code: CodeType) -> tuple[str, ...]:
    """Returns the global names that the code, or any code nested in it, reads or deletes."""
    return tuple(dict.fromkeys(i.argval for i in _all_instructions(code) if i.opname in _READS))


def names_bound(code: CodeType) -> Iterator[tuple[str, int]]:
    """Yields the names that a module's top level assigns or deletes, each with its line."""
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = lines.get(instruction.offset) or line
        if instruction.opname in _STORES or instruction.opname == "DELETE_NAME":
            yield instruction.argval, line


@functools.lru_cache(1 << 16)
def globals_written(code: CodeType) -> frozenset[str]:
    return frozenset(i.argval for i in dis.get_instructions(code) if i.opname in _STORES)


@functools.lru_cache(4096)
def attributes_written(code: CodeType) -> frozenset[str]:
    return frozenset(i.argval for i in _all_instructions(code) if i.opname == "STORE_ATTR")


def writes_closure(code: CodeType) -> bool:
    """Whether a function assigns a `nonlocal` variable."""
    return any(i.opname == "STORE_DEREF" and i.argval in code.co_freevars for i in dis.get_instructions(code))


def attribute_chains(code: CodeType) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Yields each dotted name that starts with a global, as a tuple, and whether the code assigns it."""
    chain: tuple[str, ...] = ()
    for instruction in _all_instructions(code):
        if chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            chain += (instruction.argval,)
            yield chain, instruction.opname == "STORE_ATTR"
        elif instruction.opname != "EXTENDED_ARG":
            chain = (instruction.argval,) if instruction.opname in _READS else ()
            if chain:
                yield chain, False


def first_arguments(code: CodeType, methods: Container[str]) -> Iterator[tuple[str, object]]:
    """Yields a method's name and a constant, for each call of one of `methods` whose arguments start with one."""
    for load, argument in itertools.pairwise(_all_instructions(code)):
        if load.opname in ("LOAD_METHOD", "LOAD_ATTR") and load.argval in methods and argument.opname == "LOAD_CONST":
            yield load.argval, argument.argval


def only_stores(code: CodeType) -> bool:
    """Whether a function sets a global without asking what it held, and returns nothing. Lazy set-up asks first."""
    # Most functions assign no global, and looking for the opcode is many times quicker than disassembling.
    if dis.opmap["STORE_GLOBAL"] not in code.co_code[::2] or globals_written(code).issubset(globals_read(code)):
        return False
    given = (
        this.argval if this.opname == "RETURN_CONST" else before.argval if before.opname == "LOAD_CONST" else ...
        for before, this in itertools.pairwise(dis.get_instructions(code))
        if this.opname in ("RETURN_VALUE", "RETURN_CONST")
    )
    return all(value is None for value in given)


def outdated_cache(file: str, status: os.stat_result) -> CodeType | None:
    """Returns the code in a source file's `.pyc`, if this interpreter wrote that for an earlier version of the file."""
    try:
        data = pathlib.Path(importlib.util.cache_from_source(file)).read_bytes()
    except OSError:
        return None
    flags, mtime, size = (int.from_bytes(data[start : start + 4], "little") for start in (4, 8, 12))
    is_current = (mtime, size) == (int(status.st_mtime) & 0xFFFFFFFF, status.st_size & 0xFFFFFFFF)
    return None if is_current or flags or data[:4] != importlib.util.MAGIC_NUMBER else marshal.loads(data[16:])
