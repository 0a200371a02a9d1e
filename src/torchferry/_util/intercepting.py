"""Sees the calls of a function, or the lookups in `os.environ`, for the length of a block."""

import contextlib
import functools
import os
import pkgutil
import types
from collections.abc import Callable, ItemsView, Iterator, KeysView
from typing import Any

from torchferry._util.objects import module_of


def intercept(owner: object, name: str, handler: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    """Until `undo` is closed, a call of that function becomes `handler(function, *args, **kwargs)`.

    The owner may be a module, a class or an instance.
    """
    function, is_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, stand_in := _Intercepted(function, handler, is_method=hasattr(function, "__get__")))

    @undo.callback
    def restore() -> None:
        stand_in.handler = None
        if getattr(owner, name) is stand_in:  # otherwise a library has replaced it since
            setattr(owner, name, function) if is_own else delattr(owner, name)


class _Intercepted:
    """Takes the place of a function, and compares equal to it, so that `os.open in os.supports_dir_fd` holds.

    A module that is imported during the block may keep this object. From then on it just calls the function.
    """

    def __init__(self, function: Any, handler: Callable[..., Any], *, is_method: bool) -> None:
        functools.update_wrapper(self, function)
        self.function, self._is_method = function, is_method
        self.handler: Callable[..., Any] | None = handler

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.handler(self.function, *args, **kwargs) if self.handler else self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return types.MethodType(self, instance) if self._is_method and instance is not None else self

    def __eq__(self, other: object) -> bool:
        return bool(self.function == other)

    def __hash__(self) -> int:
        return hash(self.function)

    def __reduce__(self) -> tuple[object, ...]:
        if isinstance(self.function, types.MethodType):  # the copy of an instance gets its plain method
            return getattr, (self.function.__self__, self.function.__name__)
        return pkgutil.resolve_name, (f"{module_of(self.function)}:{self.function.__qualname__}",)


@contextlib.contextmanager
def environment_watched(on_lookup: Callable[[str, str | None], object]) -> Iterator[None]:
    """Calls `on_lookup` with the name and the value of each variable that is looked up by its name.

    It changes the class of `os.environ` and not the object, since modules hold that object under their own names.
    """
    plain: Any = type(os.environ)
    listed: dict[int, str] = {}

    class Watched(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> str:
            value = None
            try:
                value = str(super().__getitem__(name))
                return value
            finally:
                if listed.pop(id(name), None) is None:
                    on_lookup(name, value)

        def keys(self) -> KeysView[str]:
            """Remembers these very strings, so that `dict(os.environ)` does not count as a lookup of every variable."""
            found = dict.fromkeys(self)
            listed.update((id(name), name) for name in found)
            return found.keys()

        def items(self) -> ItemsView[str, str]:
            return dict(self).items()

    environment = os.environ
    environment.__class__ = Watched
    try:
        yield
    finally:
        environment.__class__ = plain
