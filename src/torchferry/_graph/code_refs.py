"""Reads off code which globals and which other code it can reach."""

import contextlib
import functools
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torchferry._compat import bytecode
from torchferry._graph import ownership
from torchferry._util import objects
from torchferry._util.refusal import Refusal

_DYNAMIC = frozenset({"eval", "exec", "globals"})
_SHELL = frozenset({"In", "Out", "exit", "quit", "get_ipython", "open"})  # what IPython puts among the user's names
_IN_TORCHSCRIPT = ("Tensor", "torch", "List", "Dict", "Tuple", "Optional", "Any", "Union")
_MAGICS = {"run_line_magic": "%", "run_cell_magic": "%%", "system": "!", "getoutput": "!"}


@functools.lru_cache(1 << 16)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    if not bytecode.is_readable():
        reason = f"torchferry cannot read the bytecode of Python {sys.version.split()[0]}, to find the globals it uses."
        raise Refusal("unsupported", reason, "upgrade torchferry, or define it in a module that workers can import")
    return bytecode.globals_read(code)


def notebook_magic(function: types.FunctionType) -> str | None:
    """The first `%magic` or `!command` in a function, which IPython has turned into a call of its shell."""
    if "get_ipython" not in global_names(function.__code__):
        return None
    calls = bytecode.first_arguments(function.__code__, _MAGICS)
    return next((_MAGICS[method] + str(text).partition(" ")[0] for method, text in calls), None)


def public_names(values: Mapping[str, object]) -> list[str]:
    return [name for name in list(values) if not name.startswith("_") and name not in _SHELL]


def computed_names(function: types.FunctionType) -> list[str]:
    """Returns the globals that `function` may reach through `eval`, `exec` or `globals`."""
    values = function.__globals__
    return public_names(values) if _DYNAMIC.intersection(global_names(function.__code__)) - values.keys() else []


def indirect_names(function: types.FunctionType) -> list[str]:
    """The globals that `function` may reach by their text: through `eval`, or in annotations."""
    values = function.__globals__
    if found := computed_names(function):
        return found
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


@functools.lru_cache(1 << 16)
def words(code: types.CodeType) -> frozenset[str]:
    """The names of the globals, attributes and modules that `code` mentions, and its short strings."""
    inner = list(bytecode.nested_code(code))
    texts = (each for part in inner for each in part.co_consts if type(each) is str and len(each) < 200)
    return frozenset({*(name for part in inner for name in part.co_names), *texts})


def computes_module_names(code: types.CodeType) -> bool:
    """Whether it looks up a module by a name that is not written out."""
    mentioned = words(code)
    if "import_module" in mentioned:
        written = [name for _, name in bytecode.first_arguments(code, ["import_module"])]
        return not (written and all(name in sys.modules for name in written))
    return "__import__" in mentioned or {"sys", "modules"} <= mentioned


def modules_used(function: types.FunctionType) -> Iterator[tuple[types.ModuleType, list[str]]]:
    """Yields the user's modules that `function` holds, imports or names, each with the attributes that it mentions."""
    mentioned, package = words(function.__code__), function.__globals__.get("__package__")
    found = _modules_held(function) + sorted(word for word in mentioned if word in sys.modules)
    while package:  # for a relative import
        found += sorted(name for word in mentioned if (name := f"{package}.{word}") in sys.modules)
        package = package.rpartition(".")[0]
    seen = set(ownership.MAIN_NAMES)
    for name in found:
        if name not in seen and ownership.is_users(name):
            seen.add(name)
            attributes = sorted(mentioned & vars(module := sys.modules[name]).keys())
            found += _module_names(map(vars(module).get, attributes))
            yield module, attributes


def submodules(function: types.FunctionType) -> list[str]:
    """The submodules that `function` reaches as attributes, which importing their package may not load."""
    mentioned = {name for code in bytecode.nested_code(function.__code__) for name in code.co_names}
    found = _modules_held(function)
    for package in found:
        found += [name for attribute in mentioned if (name := f"{package}.{attribute}") in sys.modules]
    return [name for name in found if "." in name]


def _modules_held(function: types.FunctionType) -> list[str]:
    used = map(function.__globals__.get, global_names(function.__code__))
    return _module_names([*used, *cell_values(function).values()])


def _module_names(values: Iterable[object]) -> list[str]:
    return [str(objects.namespace(each).get("__name__")) for each in values if issubclass(type(each), types.ModuleType)]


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
        yield from objects.contents(value)
    else:
        yield cls
        with contextlib.suppress(AttributeError):
            yield object.__getattribute__(value, "__dict__")
