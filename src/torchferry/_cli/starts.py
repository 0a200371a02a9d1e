"""Catches a program at the point where it would start its first process."""

from __future__ import annotations

import _thread
import dataclasses
import multiprocessing
import multiprocessing.context
import multiprocessing.managers
import multiprocessing.process
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, cast

from torchferry import _context
from torchferry._diagnosis import Report, places, plain_pickle
from torchferry._install import install
from torchferry._pickling import names
from torchferry._pickling.pack_context import Route
from torchferry._transport import checked, failures
from torchferry._workers import process


@dataclasses.dataclass(frozen=True)
class Start:
    #: The line of the user's program that led to it.
    where: str
    #: "launch", "script" where the program runs itself again, or a start method of `multiprocessing`.
    method: str
    report: Report


class Watch:
    """Once armed, it ends the program at its first start, which it keeps. It is never disarmed."""

    def __init__(self, *, as_stock: bool, unsendable: checked.Unsendable) -> None:
        self.start: Start | None = None
        #: Whether the main thread has left the program or is leaving it, and so must not be interrupted.
        self.program_ended = False
        self._as_stock, self._unsendable = as_stock, unsendable
        self._letting_through = False

    def arm(self) -> None:
        os.environ["TORCHFERRY_START"] = "fresh"  # or a launch would start its template before it packs
        if not self._as_stock:
            install(unsendable=self._unsendable)
        _default_as_in_python_3_14()
        _context.process.state(checked.StartHook).before_start = self._on_pack
        base: Any = multiprocessing.process.BaseProcess
        base.start = self._in_place_of(base.start)
        sys.addaudithook(self._on_audit)
        if sys.platform != "win32":
            signal.signal(signal.SIGURG, self._on_signal)

    def _on_pack(self, obj: object, route: Route, roots: checked.Roots, unsendable: checked.Unsendable) -> None:
        if not self._letting_through:
            method = "launch" if route is Route.LAUNCH else "spawn"
            self._stop(method, lambda: self._explain(obj, route, roots(), unsendable))

    def _in_place_of(self, start: Callable[[Any], None]) -> Callable[[Any], None]:
        def watched_start(child: Any) -> None:
            target, args, kwargs = process.call_of(child)
            if not _serves_a_manager(target):
                method = child._start_method or multiprocessing.get_start_method()
                roots = {**(_roots(target, args, kwargs) if target else {}), "process": child}
                self._stop(method, lambda: self._explain(child, Route.PROCESS, roots, _context.process.unsendable))
            # A manager is given nothing of the user's, and the workers that follow need it.
            self._letting_through = True
            try:
                start(child)
            finally:
                self._letting_through = False

        return watched_start

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Lightning's "ddp" and torchrun start their ranks as new programs, which would go on to train."""
        if event == "subprocess.Popen":
            rank = (arguments[3] or {}).get("LOCAL_RANK")
            if rank not in (None, os.environ.get("LOCAL_RANK")):
                self._stop("script", Report)

    def _explain(self, obj: object, route: Route, roots: Mapping[str, object], unsendable: str) -> Report:
        return plain_pickle.explain(obj, roots) if self._as_stock else failures.explain(obj, route, roots, unsendable)

    def _stop(self, method: str, explain: Callable[[], Report]) -> NoReturn:
        if self.start is None:
            self.start = Start(_users_line(), method, explain())
            if threading.current_thread() is not threading.main_thread():
                self._end_main_thread()  # which may be waiting for the worker
        # Not `os._exit`: the program's `finally` blocks remove its temporary files.
        raise SystemExit

    def _end_main_thread(self) -> None:
        """Only a real signal ends a wait for a lock. Ctrl-C's may be ignored, or make the program save a checkpoint."""
        if sys.platform == "win32":
            _thread.interrupt_main()
        else:
            while not self.program_ended:  # a signal that comes just before the wait does not end it
                signal.pthread_kill(cast(int, threading.main_thread().ident), signal.SIGURG)
                time.sleep(0.01)

    def _on_signal(self, *_: object) -> None:
        if self.start is not None and not self.program_ended:
            self.program_ended = True
            raise SystemExit


def _default_as_in_python_3_14() -> None:
    """Under the old default, each `multiprocessing.Lock()` would be one that only a fork can inherit."""
    if multiprocessing.get_all_start_methods()[0] == "fork":
        default: Any = multiprocessing.context._default_context
        default._default_context = multiprocessing.get_context("forkserver")


def _serves_a_manager(target: object) -> bool:
    owner = getattr(target, "__self__", None)
    return isinstance(owner, type) and issubclass(owner, multiprocessing.managers.BaseManager)


def _roots(target: Any, args: tuple[object, ...], kwargs: Mapping[str, object], skip: int = 0) -> dict[str, object]:
    """Looks through the wrappers of torch and Lightning, which take the user's function and its `args`."""
    roots = checked.argument_roots(target, args, kwargs, skip)
    inner, inner_args = roots.get("fn", roots.get("function")), roots.get("args")
    if names.is_users(getattr(target, "__module__", None) or "__main__"):
        return roots
    if inner is target or not callable(inner) or not isinstance(inner_args, (tuple, list)):
        return roots
    inner_kwargs: Any = roots.get("kwargs") or {}
    # torch passes the process's index, `i`, before the arguments.
    unwrapped = _roots(inner, tuple(inner_args), inner_kwargs, skip=int("i" in roots))
    rest = {name: value for name, value in roots.items() if name not in ("fn", "function", "args", "kwargs", "self")}
    if "self" in unwrapped and any(value is unwrapped["self"] for value in rest.values()):
        del unwrapped["self"]  # `trainer` says more
    return unwrapped | {name: value for name, value in rest.items() if name not in unwrapped}


def _users_line() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        name = frame.f_globals.get("__name__", "")
        if name == "__main__" or not names.is_library(sys.modules.get(name)):
            return places.place(frame.f_code.co_filename, line)
    return ""
