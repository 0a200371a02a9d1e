"""Reasons and fixes that need no torchferry."""

from __future__ import annotations

import dataclasses
import sys
import traceback
import types

from torchferry._diagnosis import causes, owners, places
from torchferry._diagnosis.causes import Culprit
from torchferry._diagnosis.paths import Path
from torchferry._diagnosis.report import Entry
from torchferry._pickling.pack_context import Refusal, Route
from torchferry._pickling.registry import type_name

_LOCK = "unsupported", "It is a lock among the threads of this process.", "make a new one"
_FILE = "unsupported", "It is an open file.", "open it from its path"
_THREAD = "running-thread", "It belongs to a thread of this process.", "make a new one"
#: What torchferry has adapters for: the code, the reason, and what the worker should do instead.
_FAMILIAR = {
    "_thread.lock": _LOCK,
    "_thread.RLock": _LOCK,
    "_thread._local": _THREAD,
    "_thread._ThreadHandle": _THREAD,
    "_queue.SimpleQueue": _THREAD,
    "_io._IOBase": _FILE,
    "mmap.mmap": _FILE,
    "h5py._hl.base.HLObject": ("unsupported", "It is part of an open HDF5 file.", "open the file from its path"),
    "sqlite3.Connection": ("connection", "It is an open database.", "connect to it"),
    "builtins.module": ("unsupported", "It is a module.", "import it"),
    "weakref.ReferenceType": ("unsupported", "It is a weak reference.", "make a new one"),
    "builtins.weakref": ("unsupported", "It is a weak reference.", "make a new one"),
}


def describe(culprit: Culprit) -> Entry:
    entry = causes.describe(culprit, Route.MESSAGE)  # a route with no proxies to offer
    obj = culprit.obj
    if isinstance(culprit.error, Refusal):
        return entry
    if familiar := next(filter(None, map(_FAMILIAR.get, map(type_name, type(obj).__mro__))), None):
        code, reason, instead = familiar
        return dataclasses.replace(entry, code=code, reason=reason, fix=_lazily(culprit.path, instead), where="")
    if type(obj) is types.GeneratorType or "torchferry" not in entry.fix:
        return entry
    return dataclasses.replace(entry, fix=_lazily(culprit.path, "make a new one"))


def _lazily(path: Path, instead: str) -> str:
    """Points at the nearest attribute on the way that belongs to a class of the user's."""
    for link in path.upwards():
        if link.parent is not None and link.step.after.startswith(".") and not link.step.variable:
            cls = type(link.parent.value)
            if not owners.is_installed(cls):
                where = places.of_code(cls)
                instead = instead if link is path else "make a new one"
                return (
                    f"have `{cls.__name__}.__getstate__`{where and f' ({where})'} leave out `{link.step.key}`, "
                    f"and {instead} on first use in the worker"
                )
    return f"leave it out, and {instead} in the worker"


def no_main_guard() -> Entry:
    main = vars(sys.modules["__main__"])
    lines = [line for frame, line in traceback.walk_stack(sys._getframe()) if frame.f_globals is main]
    return Entry(
        "__main__",
        "no-main-guard",
        "script",
        "The worker runs the script again, and would start a process of its own.",
        'move the code that starts processes under `if __name__ == "__main__":`',
        where=places.place(main["__file__"], lines[-1]) if lines else "",
    )
