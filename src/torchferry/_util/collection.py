"""Keeps the garbage collector out of the way, and asks it which objects exist.

A fork of the caller freezes the objects that it inherits. Otherwise its first collection would run the finalizers of
the caller's garbage, and copy every page that holds an object. A user's program may call `gc.freeze` too. But the
collector does not list frozen objects, so code that looks for an object by its class or its holder has to ask here.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """For work that makes many objects and drops none. Collections would find nothing, and take longer than it does."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Frozen:
    def __init__(self) -> None:
        self.are_hidden = False
        #: The frozen objects that `living` lists all the same.
        self.listed: list[weakref.ref[Any]] = []
        #: All of them, by id, once they are no longer frozen. Holding them keeps their finalizers from running.
        self.held: dict[int, object] = {}


_inherited = _Frozen()


def freeze_inherited() -> None:
    """Is called in a new fork, which must not collect the garbage of its parent."""
    gc.freeze()
    _inherited.are_hidden = True


def keep_listed(inherited: Iterable[object]) -> None:
    _inherited.listed += map(weakref.ref, inherited)


def living() -> list[Any]:
    """Returns the objects that this process has made, and the inherited ones that were given to `keep_listed`."""
    found = gc.get_objects()  # A list that existed before this call would be in it, and so would keep everything alive.
    if _inherited.are_hidden:
        found += (obj for each in _inherited.listed if (obj := each()) is not None)
    return found


def everything() -> list[Any]:
    """Returns all objects that the collector tracks, frozen or not. That takes tens of milliseconds."""
    _unfreeze()
    return gc.get_objects()


def referrers(*targets: object) -> list[Any]:
    _unfreeze()
    return gc.get_referrers(*targets)


def _unfreeze() -> None:
    """Nothing is frozen again afterwards. That would take in all newer objects too, whose cycles would then leak."""
    if not _inherited.are_hidden:
        return gc.unfreeze()
    with gc_paused():
        own = gc.get_objects()
        gc.unfreeze()
        known = {id(own), *map(id, own)}
        _inherited.held.update({id(each): each for each in gc.get_objects() if id(each) not in known})
    _inherited.are_hidden = False


def is_inherited(obj: object) -> bool:
    """Whether an object that the collector lists is the caller's."""
    return id(obj) in _inherited.held


def is_inherited_class(cls: type) -> bool:
    return is_inherited(cls) or (_inherited.are_hidden and not any(each is cls for each in gc.get_objects()))
