"""Chooses the objects that a worker inherits by being a fork of the caller, when they cannot be sent.

Only the culprits are inherited, with all that they hold. The rest of the payload crosses as it always does.
"""

import contextlib
import gc
import io
import multiprocessing.process
import os
import stat
import subprocess
import sys
import types
from collections.abc import Iterable
from typing import Any

from torchferry._compat import multiprocessing_sync
from torchferry._diagnosis.causes import CURED_BY_A_FORK, Culprit
from torchferry._diagnosis.report import shown_path
from torchferry._graph import variables
from torchferry._pickling.pack_context import Route
from torchferry._util import objects
from torchferry._util.walk import Walk


class NotSafe(Exception):
    """Its text says why, and ends the sentence "The workers were not forked, because ..."."""


def choose(culprits: Iterable[Culprit], route: Route) -> dict[int, object]:
    """Returns the objects to inherit, by id. Raises `NotSafe` if forks would fight over one."""
    roots: dict[str, object] = {}
    for number, culprit in enumerate(culprits):
        name = shown_path(str(culprit.path))
        if culprit.code not in CURED_BY_A_FORK:
            raise NotSafe(f"the workers could not share `{name}`")
        unit = culprit.unit or culprit.path
        roots |= {f"{number} {name}": culprit.obj, f"{number}+ {name}": unit.value}
    walk = Walk(roots, _held_by)
    for number, obj in enumerate(walk):
        if what := _cannot_be_shared(obj, route):
            raise NotSafe(f"`{walk.roots[walk.chain(number)[0]].partition(' ')[2]}` holds {what}")
    # A class must be pickled as a class, and the variables that go with it are still to be sent.
    return {id(obj): obj for obj in walk.objects if not issubclass(type(obj), (type, types.ModuleType))}


def _held_by(obj: Any) -> list[object]:
    """Returns what an object holds, apart from a function's globals, which belong to its module."""
    if issubclass(type(obj), (type, types.ModuleType, types.CodeType)):
        return []
    held = [*gc.get_referents(obj), *objects.attributes(obj).values()]
    return [each for each in held if not (type(each) is dict and "__name__" in each and _are_globals(each))]


def _are_globals(values: dict[str, Any]) -> bool:
    return "__builtins__" in values or "__spec__" in values


def _cannot_be_shared(obj: Any, route: Route) -> str | None:
    cls = type(obj)
    if issubclass(cls, subprocess.Popen) and obj.returncode is None:
        return "a running subprocess"
    if issubclass(cls, multiprocessing.process.BaseProcess) and multiprocessing_sync.has_started(obj):
        return "a worker of the caller's, which answers only to the caller"
    if route is Route.LAUNCH and issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ())):
        from torchferry._pickling import storages

        is_shared = storages.is_shared_by_a_drop_in(obj)
        return "a tensor that an earlier worker shares, which would not be private to each rank" if is_shared else None
    if not hasattr(cls, "fileno") or issubclass(cls, variables.CODE) or objects.package_of(cls) == "multiprocessing":
        return None
    with contextlib.suppress(Exception):  # it is closed, or has no descriptor
        mode = os.fstat(fd := obj.fileno()).st_mode
        if fd > 2 and stat.S_ISSOCK(mode):
            return "a connection, which only one process can use"
        if stat.S_ISFIFO(mode) and (not issubclass(cls, io.IOBase) or obj.readable()) and fd not in (1, 2):
            return "a pipe, so what one process read would be lost to the others"
    return None
