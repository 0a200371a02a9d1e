"""What several families of adapters need: objects that cross as their attributes, notes, and optional libraries."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from torchferry._compat.raw_memory import UnknownLayout
from torchferry._pickling import registry
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, filled
from torchferry._util import objects

#: Attributes by name, slots included.
State = dict[str, Any]


class LazyModule:
    """A module that is imported on first use, so that a worker does not pay for libraries that it never meets."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that inspect a module's globals probe for such names
            raise AttributeError(name)
        return getattr(importlib.import_module(self._name), name)


def is_instance(value: object, module: str, *classes: str) -> bool:
    """Whether `value` is of one of these classes of `module`. It cannot be if nobody has imported that."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, name) for name in classes))


def uninitialized(cls: Any) -> Any:
    """An instance on which no constructor has run."""
    native = cls
    while hasattr(native.__new__, "__code__"):
        native = native.__base__
    return native.__new__(cls)


def state_of(obj: object, without: Collection[str] = (), **replaced: object) -> State:
    return {name: value for name, value in objects.attributes(obj).items() if name not in without} | replaced


def restore(obj: object, state: State) -> None:
    for name, value in state.items():
        objects.put(obj, name, value)


def with_state(obj: object, state: State, make: Callable[..., object] = uninitialized, *args: object) -> Reduced:
    """Arrives as `make(type(obj), *args)`, given the attributes in `state`. So subclasses keep what they have added."""
    return filled(make, (type(obj), *args), restore, state)


def finished_by(obj: object, state: State, finish: Callable[..., object], *args: object) -> Reduced:
    """Arrives as an empty instance that is given `state`, and is then passed to `finish(instance, *args)`."""
    return filled(uninitialized, (type(obj),), _restore_and_finish, (state, finish, args))


def _restore_and_finish(obj: object, contents: tuple[State, Callable[..., object], tuple[object, ...]]) -> None:
    state, finish, args = contents
    restore(obj, state)
    finish(obj, *args)


def initialized(cls: type, base: Any, *args: object) -> object:
    """An instance of `cls` on which only the constructor of `base` has run."""
    obj = uninitialized(cls)
    base.__init__(obj, *args)
    return obj


def do_nothing(*args: object, **kwargs: object) -> None:
    """Takes the place of a method, such as one that would end or delete what another process owns."""


def noted_parts(ctx: PackContext) -> set[int]:
    """For `ctx.state`: the ids of the inner parts of objects that have a note, which need none of their own."""
    return set()


def note(
    ctx: PackContext, obj: object, code: str, reason: str, fix: str = "", *, parts: Collection[object] = ()
) -> None:
    quiet = ctx.state(noted_parts)
    if id(obj) not in quiet:
        ctx.note(obj, code, reason, fix)
    quiet.update(map(id, parts))


def check_inner(part: object, ctx: PackContext) -> None:
    """Raises the refusal, if any, of the file below another, so that the blame falls on the one that the user knows."""
    if reduce := registry.find(type(part)):
        with contextlib.closing(PackContext(ctx.route)) as aside:
            reduce(part, aside)


@contextlib.contextmanager
def known_layout() -> Iterator[None]:
    """Refuses the object at hand if `_compat` does not know the C structure that it would have to read."""
    try:
        yield
    except UnknownLayout as error:
        fix = "make it in the worker, for example with `torchferry.per_process(factory)`, or upgrade torchferry"
        raise Refusal("unsupported", f"torchferry does not know how {error} lays it out in memory.", fix) from None
