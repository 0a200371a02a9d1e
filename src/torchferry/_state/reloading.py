"""In a worker that stays up: gives the user's modules the code that they now have in its parent."""

import collections
import contextlib
import functools
import importlib
import os
import sys
import time
import types
import weakref
from typing import Any

from torchferry import _context
from torchferry._graph import ownership
from torchferry._pickling import unpack_context
from torchferry._state import delivery, edited_modules
from torchferry._util.objects import module_of

_AUTORELOAD = "IPython.extensions.autoreload"


class _Loaded:
    def __init__(self) -> None:
        #: What the parent had found at the last payload, and when that came.
        self.found = edited_modules.ChangedSources()
        self.time: float | None = None
        #: The functions and classes that each global of an edited module has held.
        self.earlier: dict[tuple[str, str], weakref.WeakSet[Any]] = collections.defaultdict(weakref.WeakSet)


def has_autoreload() -> bool:
    return _AUTORELOAD in sys.modules


def follow(found: edited_modules.ChangedSources, updates_objects: bool) -> None:
    """With `updates_objects`, existing functions and instances get the new code, as under IPython's autoreload."""
    edited_modules.serve(found)
    loaded = _context.process.state(_Loaded)
    for name, module in (ownership.user_modules() if loaded.time else {}).items():
        is_sent = name.partition(".")[0] in found.by_value
        if is_sent or _is_outdated(name, module, found):
            for key, value in vars(module).items() if updates_objects else ():
                if isinstance(value, (type, types.FunctionType)) and module_of(value) == name:
                    loaded.earlier[name, key].add(value)
            delivery.keep_module(name) if is_sent else _reload(module)
            unpack_context.current().afterwards.append(functools.partial(_update_objects, name, module))
    loaded.found, loaded.time = found, time.time()


def _is_outdated(name: str, module: types.ModuleType, found: edited_modules.ChangedSources) -> bool:
    loaded = _context.process.state(_Loaded)
    if name in found.versions and name in loaded.found.versions:
        return found.versions[name] != loaded.found.versions[name] or name.partition(".")[0] in loaded.found.by_value
    with contextlib.suppress(OSError):  # this worker has imported it before its parent did, if that ever has
        return os.stat(ownership.source_file(module) or "").st_mtime > (loaded.time or 0)
    return False


def _reload(module: types.ModuleType) -> None:
    with contextlib.suppress(OSError):  # bytecode is trusted if the file's size and second are the same
        os.remove(vars(module).get("__cached__") or "")
    importlib.invalidate_caches()
    importlib.reload(module)


def _update_objects(name: str, module: types.ModuleType) -> None:
    for key, new in list(vars(module).items()):
        for old in list(_context.process.state(_Loaded).earlier.get((name, key), ())):
            if old is not new:
                importlib.import_module(_AUTORELOAD).update_generic(old, new)
