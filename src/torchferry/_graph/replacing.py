"""Puts new objects in the places of old ones, in everything that holds them."""

import contextlib
import functools
import gc
import types
from collections.abc import Collection, Mapping
from typing import Any

from torchferry._graph import edges
from torchferry._util import objects

_METHODS = (types.MethodType, types.BuiltinMethodType)
#: These cannot be changed, so one that holds an old object is made anew, and replaced in turn.
_IMMUTABLE = (tuple, frozenset, functools.partial, *_METHODS)


def replace(holders: Collection[Any], new: Mapping[int, object], undo: contextlib.ExitStack | None = None) -> None:
    """`new` has the replacements by the ids of the old objects. Closing `undo` puts the old ones back.

    What only C can change, such as a running generator's variable, keeps the old object. `is_stuck_in` tells that.
    """
    undo, done = undo or contextlib.ExitStack(), dict(new)
    affected: dict[int, Any] = {}
    latest = set(new)
    while latest:
        met = [each for each in holders if id(each) not in affected and not latest.isdisjoint(map(id, _held_by(each)))]
        affected.update(zip(map(id, met), met, strict=True))
        latest = {id(each) for each in met if issubclass(type(each), _IMMUTABLE)}

    def replaced(obj: Any) -> Any:
        if id(obj) in affected and id(obj) not in done and issubclass(type(obj), _IMMUTABLE):
            done[id(obj)] = _made_anew(obj, replaced)
        return done.get(id(obj), obj)

    for holder in affected.values():
        if issubclass(type(holder), (*_IMMUTABLE, *edges.VIEWS)) or id(holder) in new:
            continue
        for link, part in edges.of(holder).items():
            if replaced(part) is not part and link != "__bases__":
                edges.assign(holder, link, replaced(part))
                undo.callback(edges.assign, holder, link, part)
        base = objects.container_of(type(holder))
        keys = list(base.__iter__(holder)) if base is not None and issubclass(base, (dict, set)) else []
        if any(replaced(key) is not key for key in keys):
            values = objects.contents(holder)
            objects.fill(holder, dict.fromkeys(map(replaced, keys)), map(replaced, values))
            undo.callback(objects.fill, holder, dict.fromkeys(keys), values)


def is_immutable(obj: object) -> bool:
    """Whether `obj` has to be made anew if it holds an object that is replaced."""
    return issubclass(type(obj), _IMMUTABLE)


def is_stuck_in(holder: object, old: Collection[int]) -> bool:
    """Whether `holder` has one of the objects with these ids in a place that only C can change."""
    if edges.is_code(type(holder)) or issubclass(type(holder), (*_IMMUTABLE, *edges.VIEWS)):
        return False
    held = {key for key in map(id, gc.get_referents(holder)) if key in old}
    return bool(held and held - set(map(id, edges.of(holder).values())))


def _held_by(obj: Any) -> Collection[object]:
    return edges.of_code(obj).values() if edges.is_code(type(obj)) else gc.get_referents(obj)


def _made_anew(old: Any, replaced: Any) -> object:
    if type(old) is functools.partial:
        keywords = {name: replaced(value) for name, value in old.keywords.items()}
        return functools.partial(replaced(old.func), *replaced(old.args), **keywords)
    if type(old) in _METHODS:
        return getattr(replaced(old.__self__), old.__name__, old)
    return objects.holding(old, list(map(replaced, objects.elements(old))))
