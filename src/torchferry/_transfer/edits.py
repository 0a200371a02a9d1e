"""Finds the user's modules whose files have changed since this process imported them.

A worker that imported such a file would run other code than its parent does. Python does not record what it
imported, so this looks for evidence: an earlier look at the file, the bytecode cache, and the code itself.
"""

from __future__ import annotations

import ast
import functools
import importlib.util
import inspect
import os
import pathlib
import types
from collections.abc import Iterator, Mapping

import psutil

#: The answer at the last start of a worker, which holds for the messages to it.
last_found: frozenset[str] = frozenset()

#: For each file: the spec that it was imported under, which a reload renews, its stamp, and whether it was edited.
_seen: dict[str, tuple[object, tuple[int, int], bool]] = {}


def edited_packages(modules: Mapping[str, types.ModuleType]) -> frozenset[str]:
    """The top-level names of the edited ones. A package goes whole, since its modules import one another."""
    global last_found
    last_found = frozenset(name.partition(".")[0] for name, module in modules.items() if _is_edited(module))
    return last_found


@functools.cache
def _started() -> float:
    return float(psutil.Process().create_time())


def _is_edited(module: types.ModuleType) -> bool:
    file, spec = vars(module)["__file__"], vars(module).get("__spec__")
    if spec is None or not file.endswith(".py"):
        return False
    try:
        status = os.stat(file)
    except OSError:
        return False  # it cannot be imported either
    stamp = status.st_mtime_ns, status.st_size
    seen = _seen.get(file)
    if seen is not None and seen[0] is spec:
        return seen[2] or seen[1] != stamp
    edited = status.st_mtime > _started() and (_cache_is_older(file, status) or _differs(module, file))
    _seen[file] = spec, stamp, edited
    return edited


def _cache_is_older(file: str, status: os.stat_result) -> bool:
    try:
        with open(importlib.util.cache_from_source(file), "rb") as cache:
            header = cache.read(16)
    except OSError:
        return False
    flags, mtime, size = (int.from_bytes(header[start : start + 4], "little") for start in (4, 8, 12))
    return flags == 0 and (mtime, size) != (int(status.st_mtime) & 0xFFFFFFFF, status.st_size & 0xFFFFFFFF)


def _differs(module: types.ModuleType, file: str) -> bool:
    try:
        tree = ast.parse(pathlib.Path(file).read_bytes())
    except (SyntaxError, ValueError):
        return True
    in_file = set(nested_code(compile(tree, file, "exec", dont_inherit=True)))
    if any(code not in in_file for code in _live_code(vars(module), module.__name__) if code.co_filename == file):
        return True
    constants = {
        target.id: node.value.value
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    live = vars(module)
    return any(type(live.get(name)) is type(value) and live.get(name) != value for name, value in constants.items())


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def _live_code(members: Mapping[str, object], module: str, within: str = "") -> Iterator[types.CodeType]:
    for name, member in list(members.items()):
        if type(member) in (classmethod, staticmethod, types.FunctionType):
            if code := getattr(inspect.unwrap(member), "__code__", None):  # type: ignore[arg-type]
                yield code
        elif isinstance(member, type) and (member.__module__, member.__qualname__) == (module, within + name):
            yield from _live_code(vars(member), module, f"{within}{name}.")
