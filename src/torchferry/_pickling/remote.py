"""Objects that stay in the process that owns them, and the calls that workers make to them."""

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

from torchferry import _context

_AWAY = object()


class _LiveRefs:
    def __init__(self) -> None:
        self.by_key: weakref.WeakValueDictionary[tuple[int, int], RemoteRef] = weakref.WeakValueDictionary()
        self.numbers = itertools.count()
        #: Held so that no finalizer runs on them.
        self.copies: list[object] = []


class RemoteRef:
    """A handle on `value`. It can cross any number of times; the value lives while the first handle does."""

    def __init__(self, value: object, key: tuple[int, int] | None = None) -> None:
        live = _context.process.state(_LiveRefs)
        self.value: Any = value
        self.key = key or (os.getpid(), next(live.numbers))
        live.by_key[self.key] = self

    @property
    def is_here(self) -> bool:
        return self.value is not _AWAY

    def call(self, function: Callable[..., Any], *args: object) -> Any:
        """Returns `function(value, *args)`, run where the value is, or raises what that raised."""
        if self.is_here:
            return function(self.value, *args)
        return self._link().ask(self.key[0], _run, (self, function, args))

    def post(self, function: Callable[..., object], *args: object) -> None:
        """Like `call`, without waiting. Posts run in order, and all have run by the time the worker is joined."""
        if self.is_here:
            function(self.value, *args)
        else:
            self._link().tell(self.key[0], _run, (self, function, args))

    def _link(self) -> _context.ParentLink:
        link = _context.process.parent
        if link is None or self.key[0] not in _context.process.ancestors:
            raise ReferenceError(
                f"This object was left in process {self.key[0]}, and only the workers of that process can use it."
            )
        return link

    def __reduce__(self) -> tuple[object, ...]:
        return _find, (self.key,)


def _find(key: tuple[int, int]) -> RemoteRef:
    return _context.process.state(_LiveRefs).by_key.get(key) or RemoteRef(_AWAY, key)


def _run(ref: RemoteRef, function: Callable[..., Any], args: tuple[object, ...]) -> Any:
    if not ref.is_here:
        raise ReferenceError("The object that was left at home no longer exists.")
    return function(ref.value, *args)


def after_fork() -> None:
    """In a worker that is a fork: its copies of the objects that stay in the caller must not take their calls."""
    refs = list(_context.process.state(_LiveRefs).by_key.values())
    _context.process.state(_LiveRefs).copies += [ref.value for ref in refs]
    for ref in refs:
        ref.value = _AWAY
