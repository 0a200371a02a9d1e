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
        #: When the last payload came.
        self.time: float | None = None
        #: The functions and classes that each global of an edited module has held.
        self.earlier: dict[tuple[str, str], weakref.WeakSet[Any]] = collections.defaultdict(weakref.WeakSet)


def has_autoreload() -> bool:
    return _AUTORELOAD in sys.modules


def follow(found: edited_modules.ChangedSources, updates_objects: bool) -> None:
    """With `updates_objects`, existing functions and instances get the new code, as under IPython's autoreload."""
    loaded, before = _context.process.state(_Loaded), _context.process.state(edited_modules.SourceRecords).served
    edited_modules.serve(found)
    for name, module in (ownership.user_modules() if loaded.time else {}).items():
        is_sent = name.partition(".")[0] in found.by_value
        if name in found.versions and name in before.versions:
            is_outdated = found.versions[name] != before.versions[name] or name.partition(".")[0] in before.by_value
        else:  # This worker has imported it before its parent did, if that ever has.
            is_outdated = _modified(module) > (loaded.time or 0)
        if is_sent or is_outdated:
            for key, value in vars(module).items() if updates_objects else ():
                if isinstance(value, (type, types.FunctionType)) and module_of(value) == name:
                    loaded.earlier[name, key].add(value)
            delivery.keep_module(name) if is_sent else _reload(module)
            unpack_context.current().afterwards.append(functools.partial(_update_objects, name, module))
    loaded.time = time.time()


def _modified(module: types.ModuleType) -> float:
    with contextlib.suppress(OSError):
        return os.path.getmtime(ownership.source_file(module) or "")
    return 0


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
