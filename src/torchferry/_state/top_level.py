"""Runs the top level of the script, or of one of the user's modules, in a rank that is not a fork of the caller.

The rank needs what the top level defines. But the caller has run it already, so it must not act on files a second time
(`file_effects`), and the rank must learn which of its values come from the rank (`inference.per_rank`).
"""

import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchferry import _context
from torchferry._compat import import_hooks
from torchferry._graph import ownership
from torchferry._state import file_effects
from torchferry._state.inference import per_rank
from torchferry._util import intercepting


class _Repeated:
    def __init__(self) -> None:
        #: The user's modules that the caller has imported. Any other runs here for the first time, and may do anything.
        self.modules: set[str] = set()
        self.is_running = False
        import_hooks.surround(self.modules, repeating())


def expect(modules: Iterable[str]) -> None:
    """Has these modules imported inside `repeating`, whenever that happens."""
    _context.process.state(_Repeated).modules.update(modules)


@contextlib.contextmanager
def repeating() -> Iterator[None]:
    if (repeated := _context.process.state(_Repeated)).is_running:
        yield
        return
    with contextlib.ExitStack() as undo:
        repeated.is_running = True
        undo.callback(setattr, repeated, "is_running", False)
        undo.enter_context(intercepting.environment_watched(_on_lookup))
        intercepting.intercept(_context, "current", _asking, undo)
        for name in ("get_rank", "get_world_size"):
            intercepting.intercept(sys.modules["torch.distributed"], name, _asking, undo)
        file_effects.FileGuard(_frames, undo)
        yield


def _frames(*, with_functions: bool = False) -> list[types.FrameType]:
    """Returns the class bodies and the top level that this thread is in, or nothing while it imports a library."""
    found, frame = [], inspect.currentframe()
    while frame is not None:
        is_users = ownership.is_users(name := str(frame.f_globals.get("__name__")))
        if is_users and (with_functions or not frame.f_code.co_flags & inspect.CO_OPTIMIZED):
            found.append(frame)
        if frame.f_code.co_name == "<module>" and frame.f_code.co_filename == frame.f_globals.get("__file__"):
            return found if name in ownership.MAIN_NAMES or name in _context.process.state(_Repeated).modules else []
        frame = frame.f_back
    return []


def _on_lookup(name: str, value: str | None) -> None:
    if name in per_rank.VARIABLES:
        per_rank.note_question(_frames(with_functions=True))


def _asking(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    per_rank.note_question(_frames(with_functions=True))
    return function(*args, **kwargs)
