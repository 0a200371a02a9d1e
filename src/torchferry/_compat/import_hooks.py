"""Acts on a module once the user has imported it. Importing a framework that the user does not use costs seconds."""

from __future__ import annotations

import dataclasses
import functools
import importlib.abc
import sys
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any

Execute = Callable[[ModuleType], None]


def watch(names: Collection[str], action: Callable[[str], object]) -> Callable[[], None]:
    """Calls `action(name)` for each of these modules: now if it is imported, else when it is. Returns how to stop."""
    imported = [name for name in names if name in sys.modules]
    hook = _Hook(names, action)
    sys.meta_path.insert(0, hook)
    try:
        for name in imported:
            _once_run(name, functools.partial(hook.act, name))
    except BaseException:
        hook.remove()
        raise
    return hook.remove


def surround(names: Collection[str], decorator: Callable[[Execute], Execute], *, is_innermost: bool = False) -> None:
    """From now on, runs the top level of each of these modules through `decorator(exec_module)`.

    `names` may change later. A decorator that does not call `exec_module` must be the innermost, or it would skip the
    other hooks on the same module.
    """
    after_hooks = max((at + 1 for at, finder in enumerate(sys.meta_path) if isinstance(finder, _Hook)), default=0)
    sys.meta_path.insert(after_hooks if is_innermost else 0, _Hook(names, bool, decorator))


def _once_run(name: str, action: Callable[[], None]) -> None:
    """Calls `action` once the module's code has run to its end.

    A module is in `sys.modules` before that, and its code may be what has led here.
    """
    spec = getattr(sys.modules[name], "__spec__", None)
    if not getattr(spec, "_initializing", False):
        return action()
    usual: Any = type(spec)

    class Watched(usual):  # type: ignore[misc]
        def __setattr__(self, attribute: str, value: object) -> None:
            if has_run := attribute == "_initializing" and not value:  # the last thing that an import does
                object.__setattr__(self, "__class__", usual)
            usual.__setattr__(self, attribute, value)
            if has_run and name in sys.modules:
                action()

    object.__setattr__(spec, "__class__", Watched)


class Finder(importlib.abc.MetaPathFinder):
    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


@dataclasses.dataclass(eq=False)
class _Hook(Finder):
    """Lets the other finders find a watched module, and wraps the `exec_module` of the loader that they return."""

    names: Collection[str]
    action: Callable[[str], object]
    decorator: Callable[[Execute], Execute] | None = None

    def act(self, name: str) -> None:
        if self in sys.meta_path:
            self.action(name)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        if name not in self.names or self not in sys.meta_path:
            return None
        # Only later finders are asked, or two hooks on one module would ask each other without end.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = self.decorator(loader.exec_module) if self.decorator else loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)  # the module keeps its loader, and must not keep this with it
                execute(module)
                if module.__name__ == name:
                    self.act(name)

            loader.exec_module = exec_module
        return spec
