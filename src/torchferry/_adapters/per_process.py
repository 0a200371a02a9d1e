"""`per_process`: an object that each process builds for itself."""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torchferry._adapters.standins import SPECIAL
from torchferry._graph.variables import is_dunder
from torchferry._pickling.pack_context import PackContext, Reduced
from torchferry._pickling.registry import adapter

T = TypeVar("T")


def per_process(factory: Callable[[], T]) -> T:
    """Returns a stand-in for `factory()`, which each process calls for itself on first use.

    ```python
    database = torchferry.per_process(lambda: sqlite3.connect(":memory:"))
    torchferry.launch(lambda: database.execute("select 1").fetchone(), nprocs=2)  # each rank connects at its first use
    ```

    Only the factory is sent, with any attributes that were assigned to the stand-in. A forked process builds its own
    object too. Attributes, calls, indexing, iteration and `with` reach the object, but `isinstance` does not:
    `.__wrapped__` is the object itself.

    Args:
        factory: A function without arguments that builds the object. In a rank it can call `torchferry.device()`.

    Returns:
        The stand-in, which type checkers take for the object.

    Raises:
        TypeError: If `factory` is not callable.
    """
    if not callable(factory):
        raise TypeError(
            f"per_process() takes a function that builds the object, not an instance of {type(factory).__name__}: "
            f"write per_process(lambda: {type(factory).__name__}(...))"
        )
    lazy = PerProcess()
    lazy.__setstate__((factory, {}))
    return cast("T", lazy)


class _ObjectsByProcess:
    """The factory behind a stand-in, the attributes that were assigned to it, and what has been built."""

    def __init__(self, factory: Callable[[], object], assigned: dict[str, object]) -> None:
        self.factory, self.assigned = factory, dict(assigned)
        # The objects are kept by process id. A fork holds on to its parent's object, whose destructor could harm the
        # parent.
        self.built: dict[int, object] = {}
        self._locks: dict[int, threading.RLock] = {}

    def get(self) -> Any:
        pid = os.getpid()
        if pid not in self.built:
            with self._locks.setdefault(pid, threading.RLock()):
                if pid not in self.built:
                    self.built[pid] = self._build()
        return self.built[pid]

    def _build(self) -> object:
        try:
            obj = self.factory()
        except AttributeError as error:  # `hasattr`, or a module's `__getattr__`, would take it for a missing name
            raise RuntimeError(f"The factory given to per_process() failed: {error}") from error
        for name, value in self.assigned.items():
            setattr(obj, name, value)
        return obj


class PerProcess:
    """The stand-in that `per_process` returns. It passes all that is done to it on to this process's object."""

    __slots__ = ("__weakref__", "_ferry_objects")
    _ferry_objects: _ObjectsByProcess

    def __getattr__(self, name: str) -> Any:
        if name == "__wrapped__":
            return self._ferry_objects.get()
        # Pickle and `copy` probe for dunders, which must not reach the object.
        if is_dunder(name) or name == "_ferry_objects":
            raise AttributeError(name)
        return getattr(self._ferry_objects.get(), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._ferry_objects.get(), name, value)
        self._ferry_objects.assigned[name] = value

    def __delattr__(self, name: str) -> None:
        delattr(self._ferry_objects.get(), name)
        self._ferry_objects.assigned.pop(name, None)

    def __repr__(self) -> str:
        return f"per_process({self._ferry_objects.factory!r})"

    def __reduce__(self) -> Reduced:
        objects = self._ferry_objects
        return PerProcess, (), (objects.factory, objects.assigned)

    def __setstate__(self, state: Any) -> None:
        object.__setattr__(self, "_ferry_objects", _ObjectsByProcess(*state))


def _passed_on(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: operation(self._ferry_objects.get(), *args, **kwargs)


for _name, _operation in SPECIAL.items():
    # These are not passed on, or merely printing or comparing a model's attributes would build the object.
    if _name not in ("__eq__", "__index__", "__int__", "__float__", "__str__"):
        setattr(PerProcess, _name, _passed_on(_operation))


@adapter(f"{__name__}.PerProcess", in_forks=None)
def reduce_per_process(lazy: PerProcess, ctx: PackContext) -> Reduced:
    ctx.note(lazy, "rebuilt", "Each process builds its own on first use.")
    return lazy.__reduce__()
