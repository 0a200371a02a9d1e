"""Way 2 for functions: their code, their closure and the globals that they use."""

from __future__ import annotations

import builtins
import importlib
import linecache
import marshal
import sys
import types
from collections.abc import Callable
from typing import Any

from torchferry._pickling import code_refs, names, namespaces
from torchferry._pickling.pack_context import Call, PackContext, Reduced, filled

_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")

#: Reducers for the wrappers that libraries make, by the module that holds their code. One may answer NotImplemented.
wrappers: dict[str, Callable[[Any, PackContext], Reduced]] = {}


def reduce_function(function: types.FunctionType, ctx: PackContext) -> Reduced:
    if (found := by_name(function, function.__module__, function.__qualname__, ctx)) is not None:
        return found
    holder = function.__globals__.get("__name__", "")
    if holder.startswith("torch._dynamo"):
        importlib.import_module("torchferry._pickling.compiled")
    if holder in wrappers and (reduced := wrappers[holder](function, ctx)) is not NotImplemented:
        return reduced

    spaces, known = ctx.state(namespaces.Namespaces), ctx.state(names.Names)
    space = spaces.of(function.__globals__)
    # Functions that share a cell here must share one there. It crosses empty, since its value may be the function.
    stand_ins = ctx.state(_cells)
    cells = tuple(stand_ins.setdefault(id(cell), (cell, types.CellType()))[1] for cell in function.__closure__ or ())
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    attributes["__annotations__"] = code_refs.annotations_of(function)
    imports = [] if space.kind is namespaces.Kind.LIBRARY else code_refs.submodules(function)
    state = (
        [Call(importlib.import_module, name) for name in imports if known.importable(name)],
        published(function, ctx),
        spaces.used_by(function),
        code_refs.cell_values(function),
        attributes,
        vars(function),
    )
    return filled(_make_function, (function.__code__, space, cells), _fill_function, state)


def by_name(obj: object, module: object, qualname: str, ctx: PackContext) -> Reduced | None:
    """Like `Names.by_name`, and sends along what the script's guarded block defined for that code."""
    found = ctx.state(names.Names).by_name(obj, module, qualname)
    if found is not None and module in names.MAIN_NAMES and (needed := ctx.state(namespaces.Namespaces).behind(obj)):
        make, arguments = found
        return filled(make, arguments, _ignore, needed)
    return found


def published(obj: Any, ctx: PackContext) -> list[namespaces.Global]:
    """Puts `obj` under its name on arrival, if it has that name here, so that plain `pickle` can find it there."""
    module = sys.modules.get(obj.__module__) if isinstance(obj.__module__, str) else None
    if module is None or not names.holds(module, obj.__qualname__, obj):
        return []
    spaces = ctx.state(namespaces.Namespaces)
    return spaces.needed(
        spaces.of(vars(module)), [obj.__qualname__.partition(".")[0]], required="." not in obj.__qualname__
    )


def _ignore(obj: object, state: object) -> None:
    pass


def _cells(ctx: PackContext) -> dict[int, tuple[types.CellType, types.CellType]]:
    return {}


def _make_function(code: types.CodeType, module: types.ModuleType, cells: tuple[types.CellType, ...]) -> object:
    vars(module).setdefault("__builtins__", builtins)
    return types.FunctionType(code, vars(module), closure=cells)


def _fill_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    *_, values, attributes, extras = state
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in values:
            cell.cell_contents = values[name]
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(extras)


def reduce_code(code: types.CodeType, ctx: PackContext) -> Reduced:
    """Unlike cloudpickle's reducer, this keeps the file name, and sends the lines of a cell, which has no file."""
    entry = linecache.cache.get(code.co_filename, ())
    if len(entry) == 4 and entry[1] is None:
        ctx.prelude[code.co_filename] = Call(_remember_lines, code.co_filename, entry)
    return marshal.loads, (marshal.dumps(code),)


def _remember_lines(filename: str, entry: Any) -> None:
    linecache.cache[filename] = entry
