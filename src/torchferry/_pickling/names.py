"""Decides whether the receiver can import that very module, class or function."""

import importlib
import os
import sys
import types
from collections.abc import Iterable
from importlib.machinery import BuiltinImporter, FrozenImporter, PathFinder
from typing import Any

from torchferry import _context
from torchferry._compat import python_pickling
from torchferry._graph.ownership import MAIN_NAMES, is_library, is_user_code, source_file
from torchferry._pickling.pack_context import PackContext, Reduced, Route
from torchferry._util import objects


class _ImportableLibraries(dict[str, types.ModuleType]):
    """Remembers the libraries that were found to be importable."""


def _can_be_found(name: str, module: types.ModuleType) -> bool:
    """Whether `import name` in a new process would give this module, provided that its package is importable."""
    package, _, _ = name.rpartition(".")
    if package and is_library(module) and is_library(sys.modules.get(package)):
        return True  # a library may make its own submodules as it is imported, as `os.path` and `torch._C._nn` are
    spec = getattr(module, "__spec__", None)
    if spec is None:
        return (source_file(module) is not None and is_library(module)) or _was_made_by(package, name)
    if python_pickling.is_being_imported(spec) and not is_library(module):
        return False  # its top level is what makes this call, and would make it again
    path = getattr(sys.modules.get(package), "__path__", None)
    # Finders that a test runner or a library has added to this process will not be in the receiver.
    for finder in (BuiltinImporter, FrozenImporter, PathFinder):
        if found := finder.find_spec(name, path):
            one, other = found.origin, spec.origin
            return one == other or bool(one and other and os.path.realpath(one) == os.path.realpath(other))
    return (source_file(module) is not None and is_library(module)) or any(
        "editable" in getattr(finder, "__module__", "").lower() and finder.find_spec(name, path) is not None
        for finder in sys.meta_path
    )


def _was_made_by(package: str, name: str) -> bool:
    """Whether importing `package` made this submodule. A module moves to the end of `sys.modules` once it has run."""
    order = list(sys.modules)
    return package in sys.modules and order.index(name) < order.index(package)


def resolve(module: object, qualname: str) -> Any:
    """What `qualname` names in `module`, as it was defined: a method's function, not the bound method."""
    found = module
    for part in qualname.split("."):
        member = vars(found).get(part) if isinstance(found, type) else None
        found = member.__func__ if type(member) in (classmethod, staticmethod) else getattr(found, part)  # type: ignore[union-attr]
    return found


def load(module: str, qualname: str) -> Any:
    return resolve(importlib.import_module(module), qualname)


def holds(module: object, qualname: str, obj: object) -> bool:
    try:
        return resolve(module, qualname) is obj
    except Exception:
        return False


def _is_patch(obj: object, module: str) -> bool:
    """Whether it is a function that has taken the name and the place of another module's, with `functools.wraps`."""
    home = obj.__globals__.get("__name__") if type(obj) is types.FunctionType else module
    if home == module or module in MAIN_NAMES:
        return False
    return home in MAIN_NAMES or (is_user_code(obj) and is_library(sys.modules.get(module)))


class Names:
    """The answers for one crossing, during which the modules and `sys.path` are taken to stand still."""

    def __init__(self, ctx: PackContext) -> None:
        self._ctx = ctx
        self._importable: dict[str, bool] = {}
        self._libraries = _context.process.state(_ImportableLibraries)
        self._globals: dict[type, dict[int, list[tuple[str, str]]]] = {}
        #: The ids of functions whose names stand for something else in the receiver.
        self.by_value: set[int] = set()
        #: The names that the receiver binds to the same code, by running the main script's top level.
        self.in_main: frozenset[str] = frozenset()
        #: The packages whose files have been edited since this process imported them.
        self.edited: frozenset[str] = frozenset()

    def send_by_value(self, modules: Iterable[str]) -> None:
        """Has the code of these modules cross by value, with its globals, although the receiver could import it."""
        self._importable.update(dict.fromkeys(modules, False))

    def importable(self, name: str) -> bool:
        if name not in self._importable:
            self._importable[name] = self._check(name)
            if self._importable[name]:
                self._ctx.modules.add(name)
        return self._importable[name]

    def _check(self, name: str) -> bool:
        module = sys.modules.get(name)
        if module is None or name in MAIN_NAMES:
            return False
        if self._libraries.get(name) is module:
            return True
        package = name.rpartition(".")[0]
        if name.partition(".")[0] in self.edited and self._ctx.route is not Route.BYTES:
            return False
        if (package and not self.importable(package)) or not _can_be_found(name, module):
            return False
        if is_library(module):
            self._libraries[name] = module
        return True

    def by_name(self, obj: object, module: object, qualname: str) -> Reduced | None:
        """How to look `obj` up in the receiver, or None if it must go by value."""
        if not isinstance(module, str) or not holds(sys.modules.get(module), qualname, obj):
            return None
        if id(obj) in self.by_value or _is_patch(obj, module):
            return None
        if module in MAIN_NAMES:
            if qualname.partition(".")[0] not in self.in_main:
                return None
            return load, ("__main__", qualname)
        if not self.importable(module):
            return None
        # pickle's own lookup is the one that ends the recursion: `load` is itself sent by name.
        return (load, (module, qualname)) if "." in qualname and isinstance(obj, types.FunctionType) else NotImplemented

    def as_global(self, obj: object, *modules: str) -> tuple[str, str] | None:
        """The module and the name under which the receiver has `obj`. It looks in `modules`, or else in all."""
        cls = type(obj)
        if cls not in self._globals:
            found = self._globals[cls] = {}
            for module_name in modules or list(sys.modules):
                if source_file(module := sys.modules.get(module_name)) is not None:
                    for name, value in list(objects.namespace(module).items()):
                        if type(value) is cls:
                            found.setdefault(id(value), []).append((module_name, name))
        return next((at for at in self._globals[cls].get(id(obj), ()) if self.by_name(obj, *at) is not None), None)
