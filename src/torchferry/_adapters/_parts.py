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
    """Returns an instance on which no constructor has run, and no `__new__` that is written in Python."""
    native = cls
    while hasattr(native.__new__, "__code__"):
        native = native.__base__
    return native.__new__(cls)


def state_of(obj: object, without: Collection[str] = (), **replaced: object) -> State:
    """Returns the object's attributes, except for those named in `without`, and with those in `replaced` set."""
    return {name: value for name, value in objects.attributes(obj).items() if name not in without} | replaced


def restore(obj: object, state: State) -> None:
    for name, value in state.items():
        objects.put(obj, name, value)


def with_state(obj: object, state: State, make: Callable[..., object] = uninitialized, *args: object) -> Reduced:
    """Reduces `obj` to `make(type(obj), *args)`, which then gets the attributes in `state`.

    An instance of a subclass thus keeps its class, and the attributes that it has added.
    """
    return filled(make, (type(obj), *args), restore, state)


def finished_by(obj: object, state: State, finish: Callable[..., object], *args: object) -> Reduced:
    """Reduces `obj` to an empty instance, which gets `state` and is then passed to `finish(instance, *args)`."""
    return filled(uninitialized, (type(obj),), _restore_and_finish, (state, finish, args))


def _restore_and_finish(obj: object, contents: tuple[State, Callable[..., object], tuple[object, ...]]) -> None:
    state, finish, args = contents
    restore(obj, state)
    finish(obj, *args)


def initialized(cls: type, base: Any, *args: object) -> object:
    """Returns an instance of `cls` on which only the constructor of `base` has run."""
    obj = uninitialized(cls)
    base.__init__(obj, *args)
    return obj


def do_nothing(*args: object, **kwargs: object) -> None:
    """Takes the place of a method, such as one that would end or delete what another process owns."""


def noted_parts(ctx: PackContext) -> set[int]:
    """Makes the set, for `ctx.state`, of the ids of objects that get no note because their holder has one."""
    return set()


def note(
    ctx: PackContext, obj: object, code: str, reason: str, fix: str = "", *, parts: Collection[object] = ()
) -> None:
    """Notes how `obj` changes on the way, unless its holder has a note. Its own `parts` then get no notes."""
    quiet = ctx.state(noted_parts)
    if id(obj) not in quiet:
        ctx.note(obj, code, reason, fix)
    quiet.update(map(id, parts))


def check_inner(part: object, ctx: PackContext) -> None:
    """Raises any refusal of `part`, the file below another, so that the report blames the file that the user knows."""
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
