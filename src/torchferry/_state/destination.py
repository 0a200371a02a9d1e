"""Receivers that outlive a payload, and so are not as a fresh import leaves them when the next one comes."""

import contextlib
import contextvars
from typing import Any, TypeVar

from torchferry._util.temporarily import setting

T = TypeVar("T")


class Destination:
    """What the sender remembers of them. Each layer declares its part as a class, and asks `state` for it."""

    def __init__(self) -> None:
        #: Whether any of the receivers are yet to start, and whether any have had a payload.
        self.has_new, self.has_running = True, False
        #: Whether any of them is a fork of this process, and so had its state at that moment.
        self.has_forks = False
        self._states: dict[type, Any] = {}

    def state(self, kind: type[T]) -> T:
        state: T = self._states[kind] if kind in self._states else self._states.setdefault(kind, kind())
        return state

    def addressed(self) -> contextlib.AbstractContextManager[None]:
        return setting(_CURRENT, self)


_CURRENT: contextvars.ContextVar[Destination | None] = contextvars.ContextVar("destination", default=None)
#: Whom this thread is packing for. None for receivers that get one payload.
current = _CURRENT.get


def after_fork() -> None:
    """A worker that is forked inside `addressed` never leaves that block."""
    _CURRENT.set(None)
