"""What several families of adapters need: objects that are built in steps, notes, and optional libraries."""

import importlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torchferry._pickling.pack_context import PackContext, Reduced, filled
from torchferry._util import objects

#: Attributes by name, slots included.
State = dict[str, Any]
#: A function and its further arguments. The receiver runs `(function, a, b)` as `function(new_object, a, b)`.
Step = tuple[Any, ...]


class LazyModule:
    """A module that is imported on first use, so that a worker does not pay for libraries that it never meets."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that inspect a module's globals probe for such names
            raise AttributeError(name)
        return getattr(importlib.import_module(self._name), name)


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


def built(make: Callable[..., object], args: tuple[object, ...], *steps: Step) -> Reduced:
    """Reduces to `make(*args)`, on which the receiver then runs the steps in order.

    Unlike `args`, the arguments of a step may lead back to the object.
    """
    return filled(make, args, run_steps, steps)


def run_steps(obj: object, steps: Iterable[Step]) -> None:
    for function, *args in steps:
        function(obj, *args)


def assignments(values: State) -> list[Step]:
    """Returns the steps that set these attributes by `setattr`. `restore` would bypass a native class's properties."""
    return [(setattr, name, value) for name, value in values.items()]


def with_state(
    obj: object, state: State, make: Callable[..., object] = uninitialized, *args: object, then: Collection[Step] = ()
) -> Reduced:
    """Reduces `obj` to `make(type(obj), *args)`, which gets the attributes in `state`, and `then` any further steps.

    An instance of a subclass thus keeps its class, and the attributes that it has added.
    """
    if not then:  # a report names an object by the pickler's shortest way, which steps would make longer for attributes
        return filled(make, (type(obj), *args), restore, state)
    return built(make, (type(obj), *args), (restore, state), *then)


def initialized(cls: type, base: Any, /, *args: object, **kwargs: object) -> Any:
    """Returns an instance of `cls` on which only the constructor of `base` has run."""
    obj = uninitialized(cls)
    base.__init__(obj, *args, **kwargs)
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
