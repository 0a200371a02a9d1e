"""Way 6 for a whole payload: `unsendable="proxy"` and `"drop"`."""

from __future__ import annotations

import types
from collections.abc import Mapping

from torchferry._diagnosis import causes, scan
from torchferry._diagnosis.paths import Path
from torchferry._diagnosis.report import shown_path
from torchferry._diagnosis.walk import SEQUENCES
from torchferry._pickling import packing
from torchferry._pickling.pack_context import Reduced, identity
from torchferry._pickling.remote import RemoteRef
from torchferry._transport.dropping import Dropped
from torchferry._transport.proxy import proxy

_NAMED = 5


def leave_behind(obj: object, roots: Mapping[str, object], plan: packing.Attempt, error: Exception, how: str) -> str:
    """Gives `plan` a substitute for each culprit that can have one. Returns a sentence on what was done."""
    stand_ins: dict[int, object] = {}
    left: dict[str, list[Path]] = {"proxied": [], "dropped": []}
    with scan.walking(obj, roots, plan) as walk:
        for culprit in scan.culprits(obj, plan, walk, error):
            unit, code = culprit.unit, culprit.code
            # The pickler asks no one about builtin containers.
            if code == "too-deep" or (unit is not None and type(unit.value) in (dict, *SEQUENCES)):
                continue
            if unit is None:
                # A handle that a model holds itself. The model must cross, and a proxy of an address is of no use.
                if code == "native-handle" and not culprit.path.must_cross():
                    stand_ins[id(culprit.path.value)] = _dropped(culprit.path, how)
                    left["dropped"].append(culprit.path)
            elif id(unit.value) in stand_ins:
                continue
            elif how == "drop":
                stand_ins[id(unit.value)] = _dropped(unit, how)
                left["dropped"].append(unit)
            elif code not in causes.NEVER_PROXIED:
                stand_ins[id(unit.value)] = proxy(unit.value)
                left["proxied"].append(unit)
        methods = [
            found for found in walk.objects if type(found) is types.MethodType and id(found.__self__) in stand_ins
        ]

    substitutes: dict[int, Reduced] = {key: (identity, (stand_in,)) for key, stand_in in stand_ins.items()}
    # Left to itself, a bound method would run its code in the worker, with the stand-in as `self`.
    for method in methods:
        stand_in = stand_ins[id(method.__self__)]
        substitutes[id(method)] = _method_of, (stand_in, method.__name__, _Keep(method))
    plan.substitutes = substitutes
    return "; ".join(f"{verb} {_listed(paths)}" for verb, paths in left.items() if paths)


class _Keep:
    """Holds an object that may be temporary, whose id must stay its own. It arrives as nothing."""

    def __init__(self, obj: object) -> None:
        self.obj = obj

    def __reduce__(self) -> Reduced:
        return tuple, ()


def _method_of(stand_in: object, name: str, kept: object) -> object:
    return stand_in if type(stand_in) is Dropped else _Method(stand_in, name)


class _Method:
    """A method of a proxy. It is looked up when called, since the way home may not be open while unpacking."""

    def __init__(self, stand_in: object, name: str) -> None:
        self.__self__, self.__name__ = stand_in, name

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return getattr(self.__self__, self.__name__)(*args, **kwargs)


def _dropped(path: Path, how: str) -> Dropped:
    if how == "drop":
        why = 'it cannot cross, and unsendable="drop" left it out.'
    else:
        why = "it is a raw handle, which cannot be proxied. Keep it in a small class whose methods use it."
    return Dropped(shown_path(str(path)), f"{why} torchferry.explain tells how to send it.", RemoteRef(path.value))


def _listed(paths: list[Path]) -> str:
    more = f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else ""
    return ", ".join(shown_path(str(path)) for path in paths[:_NAMED]) + more
