"""Runs the top level of the script, or of one of the user's modules, in a rank that is not a fork of the caller.

The rank needs what the top level defines. But the caller has run it already, so it must not act on files a second time
(`file_effects`), nor undo the settings that the caller has changed since (`settings_guard`). And the rank must learn
which of its values come from the rank (`inference.per_rank`).
"""

import contextlib
import inspect
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchferry import _context
from torchferry._compat import import_hooks
from torchferry._graph import ownership
from torchferry._state import file_effects, settings_guard
from torchferry._state.inference import per_rank
from torchferry._util import intercepting


class _Repeated:
    def __init__(self) -> None:
        #: The user's modules that the caller has imported. Any other runs here for the first time, and may do anything.
        self.modules: set[str] = set()
        #: The thread in which a top level is running, and the threads that the top level has started.
        self.thread: int | None = None
        self.started: list[threading.Thread] = []
        #: Gives a block that puts back the libraries' settings.
        self.library_guard: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        import_hooks.surround(self.modules, repeating())


def expect(modules: Iterable[str]) -> None:
    """Has these modules imported inside `repeating`, whenever that happens."""
    _context.process.state(_Repeated).modules.update(modules)


def guard_libraries(guard: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    _context.process.state(_Repeated).library_guard = guard


@contextlib.contextmanager
def repeating() -> Iterator[None]:
    if (repeated := _context.process.state(_Repeated)).thread is not None:
        yield
        return
    with repeated.library_guard(), contextlib.ExitStack() as undo:
        repeated.thread = threading.get_ident()
        undo.callback(setattr, repeated, "thread", None)
        undo.callback(repeated.started.clear)
        intercepting.intercept(threading.Thread, "start", _start_thread, undo)
        undo.enter_context(settings_guard.restoring(_frames))
        undo.enter_context(intercepting.environment_watched(_on_lookup))
        intercepting.intercept(_context, "current", _asking, undo)
        for name in ("get_rank", "get_world_size"):
            intercepting.intercept(sys.modules["torch.distributed"], name, _asking, undo)
        file_effects.FileGuard(_frames, undo)
        yield


def _frames(*, with_functions: bool = False) -> list[types.FrameType]:
    """Returns the class bodies and the top level that this thread is in, or nothing while it imports a library.

    A thread that the top level has started, as for a pool, counts as being where the top level is.
    """
    repeated, found = _context.process.state(_Repeated), []
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    is_started = any(each.ident == threading.get_ident() for each in repeated.started if each.is_alive())
    if is_started and (starter := sys._current_frames().get(repeated.thread or 0)):
        frames += (frame for frame, _ in traceback.walk_stack(starter))
    for frame in frames:
        is_users = ownership.is_users(name := str(frame.f_globals.get("__name__")))
        if is_users and (with_functions or not frame.f_code.co_flags & inspect.CO_OPTIMIZED):
            found.append(frame)
        if frame.f_code.co_name == "<module>" and frame.f_code.co_filename == frame.f_globals.get("__file__"):
            if name in ownership.MAIN_NAMES or name in repeated.modules:
                return found
            # A file of settings that the top level loads by its path is a part of that top level.
            if name in sys.modules or ownership.is_installed(frame.f_code.co_filename):
                break
    return []


def _start_thread(function: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    if _frames():
        _context.process.state(_Repeated).started.append(thread)
    function(thread)


def _on_lookup(name: str, value: str | None) -> None:
    if name in per_rank.VARIABLES:
        per_rank.note_question(_frames(with_functions=True))


def _asking(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    per_rank.note_question(_frames(with_functions=True))
    return function(*args, **kwargs)
