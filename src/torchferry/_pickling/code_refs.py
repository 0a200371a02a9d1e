"""Reads off code which globals and which other code it can reach."""

import contextlib
import functools
import itertools
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torchferry._compat import bytecode
from torchferry._pickling.pack_context import Refusal
from torchferry._util import objects

_DYNAMIC = frozenset({"eval", "exec", "globals"})
_SHELL = frozenset({"In", "Out", "exit", "quit", "get_ipython", "open"})  # what IPython puts among the user's names
_IN_TORCHSCRIPT = ("Tensor", "torch", "List", "Dict", "Tuple", "Optional", "Any", "Union")
_LOOKED_INTO = 1000


@functools.lru_cache(4096)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    if not bytecode.is_readable():
        reason = f"torchferry cannot read the bytecode of Python {sys.version.split()[0]}, to find the globals it uses."
        raise Refusal("unsupported", reason, "upgrade torchferry, or define it in a module that workers can import")
    return bytecode.globals_read(code)


def public_names(values: Mapping[str, object]) -> list[str]:
    return [name for name in list(values) if not name.startswith("_") and name not in _SHELL]


def indirect_names(function: types.FunctionType) -> list[str]:
    """The globals that `function` may reach by their text: through `eval`, or in annotations."""
    values = function.__globals__
    if _DYNAMIC.intersection(global_names(function.__code__)) - values.keys():
        return public_names(values)
    # TorchScript reads the annotations of local variables from the source; they leave no trace in the code.
    return [name for name in _IN_TORCHSCRIPT if name in values] + annotation_names(annotations_of(function))


def annotations_of(obj: Any) -> dict[str, object]:
    """The annotations of a function, or a class's own. Those that cannot be evaluated yet stay text."""
    if sys.version_info >= (3, 14):
        import annotationlib

        try:
            return annotationlib.get_annotations(obj)
        except Exception:
            return dict(annotationlib.get_annotations(obj, format=annotationlib.Format.STRING))
    found = vars(obj).get("__annotations__") if isinstance(obj, type) else obj.__annotations__
    return found if isinstance(found, dict) else {}


def annotation_names(written: Mapping[str, object]) -> list[str]:
    return [name for text in written.values() if isinstance(text, str) for name in re.findall(r"\w+", text)]


def submodules(function: types.FunctionType) -> list[str]:
    """The submodules that `function` reaches as attributes, which importing their package may not load."""
    mentioned = {name for code in bytecode.nested_code(function.__code__) for name in code.co_names}
    values = [*map(function.__globals__.get, global_names(function.__code__)), *cell_values(function).values()]
    found = [value.__name__ for value in values if issubclass(type(value), types.ModuleType)]  # type: ignore[union-attr]
    for package in found:
        found += [name for attribute in mentioned if (name := f"{package}.{attribute}") in sys.modules]
    return [name for name in found if "." in name]


def cell_values(function: types.FunctionType) -> dict[str, object]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def code_inside(value: Any) -> Iterator[object]:
    """The parts of `value` through which calling it, or its methods, can lead to more code."""
    cls = type(value)
    if issubclass(cls, types.ModuleType):
        return
    if cls is types.FunctionType:
        yield from cell_values(value).values()
        yield from value.__defaults__ or ()
    elif issubclass(cls, type):
        yield from (*value.__bases__, cls, *vars(value).values())
    elif cls in (classmethod, staticmethod):
        yield value.__func__
    elif cls is types.MethodType:
        yield from (value.__func__, value.__self__)
    elif cls is property:
        yield from (value.fget, value.fset, value.fdel)
    elif cls is functools.partial:
        yield from (value.func, *value.args, *value.keywords.values())
    elif issubclass(cls, (dict, list, tuple)):
        base: Any = objects.container_of(cls)
        yield from itertools.islice(dict.values(value) if issubclass(cls, dict) else base.__iter__(value), _LOOKED_INTO)
    else:
        yield cls
        with contextlib.suppress(AttributeError):
            yield object.__getattribute__(value, "__dict__")
