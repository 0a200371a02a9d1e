"""The caller's side of a kept value: `Handle`, and how a handle is pickled for the ranks that keep its value."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from torchferry import _context
from torchferry._graph import ownership
from torchferry._launch.failures import rank_error
from torchferry._launch.keep import kept
from torchferry._pickling import classes, names
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, Route, Use, filled, ignore
from torchferry._pickling.registry import adapter
from torchferry._state import destination, reloading
from torchferry._util.user_warnings import warn

T = TypeVar("T")


class Handle(Generic[T]):
    """Stands for a value that each rank keeps. `Ranks.keep` returns one, and the values are freed with it.

    Anywhere in a later call's arguments, closure or globals, it arrives as that rank's own value.
    """

    __module__ = "torchferry"
    # A handle's record is in `_Records`, so that a search for models does not go through it.
    __slots__ = ("__weakref__",)

    def fetch(self, rank: int = 0) -> T:
        """Returns a copy of one rank's value. Sharded tensors and optimizers arrive whole.

        Raises:
            RankError: That rank has died or was killed since the value was kept.
            CrossingError: The value cannot be sent.
        """
        value: T = _context.process.state(_Records)[self][1](rank)
        return value

    def __repr__(self) -> str:
        record = record_of(self)
        return f"<torchferry.Handle {record.number}: {record.type_name}{', lost' if record.losses() else ''}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"A Handle has no attribute {name!r}. Its value is in the ranks: pass the handle to `ranks.run`, or call "
            "its `fetch()` for a copy."
        )

    def __copy__(self) -> Handle[T]:
        return self

    def __deepcopy__(self, memo: object) -> Handle[T]:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Handle cannot be pickled, because its value is in the ranks. Pickle `handle.fetch()`.")


@dataclasses.dataclass(eq=False)
class KeptRecord:
    """What the caller knows of a kept value."""

    number: int
    destination: destination.Destination
    #: The `RankProcess` in which each local rank keeps the value.
    homes: dict[int, Any] = dataclasses.field(default_factory=dict)
    #: The caller's objects that the value may depend on, such as a temporary file or the target of a proxy.
    held: object = None
    type_name: str = "value"
    #: Each of the user's classes in the value, as it was when a rank first named it.
    classes: dict[tuple[str, str, classes.Token | None], type] = dataclasses.field(default_factory=dict)
    globals: set[tuple[str, str]] = dataclasses.field(default_factory=set)
    warned: set[type] = dataclasses.field(default_factory=set)

    def update(self, description: kept.Description) -> None:
        self.type_name = description.type_name
        self.globals |= description.globals
        for key in description.classes - self.classes.keys():
            if cls := classes.with_token(key[2]) if key[2] else _class_named(*key[:2]):
                self.classes[key] = cls

    def losses(self) -> dict[int, str]:
        """Returns why each rank that no longer has the value has lost it."""
        return {rank: child.fate for rank, child in self.homes.items() if child.fate}

    def check(self, rank: int | None = None) -> None:
        """Raises `RankError` if `rank`, or by default any rank, has lost the value."""
        for number, fate in self.losses().items():
            if rank in (None, number):
                raise rank_error(number, f"The kept {self.type_name} is lost, because {fate}")

    def warn_of_earlier_classes(self) -> None:
        """Warns once of each class in the value that the user has defined again with other methods."""
        for (module, name, token), cls in self.classes.items():
            now = _class_named(module, name)
            is_followed = token is None and reloading.has_autoreload()
            if now and now is not cls and now not in self.warned and not is_followed and _code(now) != _code(cls):
                self.warned.add(now)
                warn(
                    f"`{name}` has been defined again since this {self.type_name} was kept. As in one process, "
                    "existing objects go on with the earlier methods. Keep the value again to use the new ones."
                )


def _module_named(name: str) -> types.ModuleType | None:
    return sys.modules.get("__main__" if name in ownership.MAIN_NAMES else name)


def _class_named(module: str, name: str) -> type | None:
    with contextlib.suppress(AttributeError):
        return found if isinstance(found := names.resolve(_module_named(module), name), type) else None
    return None


def _code(cls: type) -> dict[str, object]:
    return {name: getattr(getattr(value, "__func__", value), "__code__", None) for name, value in vars(cls).items()}


class _Records(weakref.WeakKeyDictionary[Handle[Any], tuple[KeptRecord, Callable[[int], Any]]]):
    """The record of each handle, and the function that fetches its value from a rank."""


def make(record: KeptRecord, fetch: Callable[[int], Any]) -> Handle[Any]:
    handle: Handle[Any] = Handle()
    _context.process.state(_Records)[handle] = record, fetch
    return handle


def record_of(handle: Handle[Any]) -> KeptRecord:
    return _context.process.state(_Records)[handle][0]


def _used(ctx: PackContext) -> list[KeptRecord]:
    """Makes the list of the records whose handles are in one payload."""
    return []


def check_used(ctx: PackContext) -> None:
    """Raises if a payload that is about to be sent needs a value that is lost."""
    for record in ctx.state(_used):
        record.check()
        record.warn_of_earlier_classes()


@adapter("torchferry.Handle", always=True)
def reduce_handle(handle: Handle[Any], ctx: PackContext) -> Reduced:
    """Pickles a handle as a look-up in the rank, along with the present state of the code that its value uses."""
    record = record_of(handle)
    if ctx.route is not Route.LAUNCH or destination.current() is not record.destination:
        reason = "It is a handle, which stands for its value only in the calls of the Ranks that keeps it."
        raise Refusal("unsupported", reason, "call that Ranks, or pass `handle.fetch()`")
    if ctx.is_optional and record.losses():
        raise Refusal("unsupported", "It is a handle whose value is lost.", "keep the value again")
    ctx.state(_used).append(record)
    code: list[object] = [
        cls if token else _class_named(module, name) for (module, name, token), cls in record.classes.items()
    ]
    for module, name in sorted(record.globals):
        if found := _module_named(module):
            code += ctx.program.needed(vars(found), [name], Use.LIKELY)
    return filled(kept.find, (record.number,), ignore, code or None)
