"""Tells the user's own modules and code from those of installed libraries."""

import contextlib
import functools
import itertools
import os
import pathlib
import site
import sys
import sysconfig
import types
from typing import Any

from torchferry import _context
from torchferry._devices import accelerator
from torchferry._util import objects

MAIN_NAMES = ("__main__", "__mp_main__")


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    ours = os.path.dirname(os.path.dirname(__file__))  # wherever it is: it may be installed in editable mode
    folders = [paths["stdlib"], paths["platstdlib"], *site.getsitepackages(), site.getusersitepackages(), ours]
    return tuple(os.path.join(folder, "") for folder in folders)


def source_file(module: object) -> str | None:
    """A module's file, found without waking a module that loads itself lazily."""
    file = objects.namespace(module).get("__file__") if issubclass(type(module), types.ModuleType) else None
    return file if isinstance(file, str) else None


def is_library(module: object) -> bool:
    """Whether a module is installed, rather than the user's own."""
    file = source_file(module)
    # An accelerator's runtime belongs to one process, even where its package is a checkout.
    return file is None or is_installed(file) or objects.namespace(module).get("__name__") == accelerator.provider()


@functools.cache
def is_installed(file: str) -> bool:
    is_in_usual_place = file.startswith(_library_folders()) or f"{os.sep}site-packages{os.sep}" in file
    return is_in_usual_place or _is_installed_elsewhere(file)


def _is_installed_elsewhere(file: str) -> bool:
    """Whether an installer has recorded the file in a folder above it, as `pip install --target` does."""
    path = pathlib.PurePath(file)
    return any(path.parts[len(folder.parts)] in _installed_in(str(folder)) for folder in path.parents)


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    lines: list[str] = []
    with contextlib.suppress(OSError):
        for record in pathlib.Path(folder).glob("*.dist-info/RECORD"):
            lines += record.read_text(errors="replace").splitlines()
    return frozenset(line.partition(",")[0].partition("/")[0] for line in lines)


#: For each name that has been asked about: its module, and whether that is the user's.
_KNOWN: dict[str, tuple[object, bool]] = {}


def is_users(name: str) -> bool:
    """Whether the module of that name is the user's own. The main one always is: in a notebook it has no file."""
    if name in MAIN_NAMES:
        return True
    module, (known, answer) = sys.modules.get(name), _KNOWN.get(name, (None, False))
    if module is not known:
        answer = not is_library(module)
        if source_file(module) is not None:
            _KNOWN[name] = module, answer
    return answer


def is_user_code(obj: object) -> bool:
    """Whether it is a function or a class that the user wrote, or an instance of such a class."""
    if type(obj) is types.FunctionType:
        return is_users(str(obj.__globals__.get("__name__")))
    return is_users(str(getattr(obj if issubclass(type(obj), type) else type(obj), "__module__", None)))


class _LastLook:
    #: The number of modules, the newest of them, and those that were the user's.
    found: tuple[int, object, dict[str, types.ModuleType]] = (0, None, {})


def user_modules() -> dict[str, types.ModuleType]:
    """Looks only at what is new. In a fork, touching thousands of modules would copy as many pages of memory."""
    last = _context.process.state(_LastLook)
    count, newest, known = last.found
    total = len(sys.modules)
    new = list(itertools.islice(reversed(sys.modules.items()), max(0, total - count) + 1))
    if new[-1][1] is not newest:  # some were removed, or moved
        new, known = list(reversed(sys.modules.copy().items())), {}
    elif total == count and all(sys.modules.get(name) is module for name, module in known.items()):
        return known.copy()
    candidates = {name: sys.modules.get(name) for name in known} | dict(reversed(new))
    found = {name: m for name, m in candidates.items() if m is not None and not (name in MAIN_NAMES or is_library(m))}
    last.found = total, new[0][1], found
    return found


def all_classes() -> list[type]:
    found: list[type] = [object]
    for base in found:
        subclasses: list[type] = type.__subclasses__(base)
        found += (cls for cls in subclasses if cls.__base__ is base)
    return found


def user_classes() -> list[type]:
    """Every class that the user's modules have made and that still exists."""
    modules = {*MAIN_NAMES, *user_modules()}
    return [cls for cls in all_classes() if isinstance(name := vars(cls).get("__module__"), str) and name in modules]


def named_classes() -> list[type]:
    """Returns the user's classes that are globals of their modules, with those nested in them and their subclasses."""
    holders: list[Any] = [sys.modules["__main__"], *user_modules().values()]
    found: dict[int, type] = {}
    for holder in holders:
        below = type.__subclasses__(holder) if id(holder) in found else []
        for each in (*vars(holder).copy().values(), *below):
            if issubclass(type(each), type) and id(each) not in found and is_user_code(each):
                found[id(each)] = each
                holders.append(each)
    return list(found.values())
