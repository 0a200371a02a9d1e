"""`torchferry check`: stops a program where it would start its first process, and reports on what it would send.

What a program sends cannot be read from its source, and running all of it would train the model. So the program runs as
usual, with a hook on each way to start a process. The first hook that is reached makes the report, and raises
`SystemExit`.
"""

import _thread
import argparse
import json
import multiprocessing.managers
import multiprocessing.process
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TextIO, cast

from torchferry import _context
from torchferry._cli import run
from torchferry._compat import processes
from torchferry._diagnosis import Report, places, plain_pickle
from torchferry._diagnosis.report import printable
from torchferry._dropins.install import install
from torchferry._graph import ownership
from torchferry._pickling.pack_context import Route
from torchferry._sending import checked, fallbacks

_HOW = {
    "fork": "It forks, which sends nothing. This is what spawn or forkserver would make of it.",
    "script": "It starts its ranks as new programs, and sends them nothing.",
}


class FirstStart(NamedTuple):
    """The first start of a process that the program has tried, and the report on it."""

    #: The line of the user's program that led to it.
    where: str
    #: "launch", "script" where the program runs itself again, or a start method of `multiprocessing`.
    method: str
    report: Report


class StartInterceptor:
    """Installs the hooks that end the program at its first start, and records that start. They are never removed."""

    def __init__(self, *, without_torchferry: bool, unsendable: checked.Unsendable) -> None:
        self.start: FirstStart | None = None
        #: Whether the main thread has left the program or is leaving it, and so must not be interrupted.
        self.program_ended = False
        self._without_torchferry, self._letting_through = without_torchferry, False
        os.environ["TORCHFERRY_START"] = "fresh"  # or a launch would start its template before it packs
        if not without_torchferry:
            install(unsendable=unsendable)
        # Under the old default, each `multiprocessing.Lock()` would be one that only a fork can inherit.
        processes.default_to_forkserver()
        _context.process.state(checked.StartHook).before_start = self._on_pack
        base: Any = multiprocessing.process.BaseProcess
        base.start = self._intercepting(base.start)
        sys.addaudithook(self._on_audit)
        if sys.platform != "win32":
            signal.signal(signal.SIGURG, self._on_signal)

    def _on_pack(self, obj: object, route: Route, roots: checked.Roots, unsendable: checked.Unsendable) -> None:
        if not self._letting_through:
            method = "launch" if route is Route.LAUNCH else "spawn"
            self._stop(method, lambda: self._explain(obj, route, roots(), unsendable))

    def _intercepting(self, start: Callable[[Any], None]) -> Callable[[Any], None]:
        def intercepted_start(child: Any) -> None:
            target, args, kwargs = processes.call_of(child)
            owner = getattr(target, "__self__", None)
            if not (isinstance(owner, type) and issubclass(owner, multiprocessing.managers.BaseManager)):
                method = processes.start_method_of(child)
                roots = {**(_roots(target, args, kwargs) if target else {}), "process": child}
                self._stop(method, lambda: self._explain(child, Route.PROCESS, roots, _context.process.unsendable))
            # A manager is given nothing of the user's, and the workers that follow need it.
            self._letting_through = True
            try:
                start(child)
            finally:
                self._letting_through = False

        return intercepted_start

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Stops at a subprocess that is given a rank, as Lightning's "ddp" and torchrun start.

        It would go on to train.
        """
        if event == "subprocess.Popen":
            rank = (arguments[3] or {}).get("LOCAL_RANK")
            if rank not in (None, os.environ.get("LOCAL_RANK")):
                self._stop("script", Report)

    def _explain(self, obj: object, route: Route, roots: Mapping[str, object], unsendable: str) -> Report:
        if self._without_torchferry:
            return plain_pickle.explain(obj, roots)
        return fallbacks.explain(obj, route, roots, unsendable)

    def _stop(self, method: str, explain: Callable[[], Report]) -> NoReturn:
        if self.start is None:
            self.start = FirstStart(_users_line(), method, explain())
            if threading.current_thread() is not threading.main_thread():
                self._end_main_thread()  # which may be waiting for the worker
        # Not `os._exit`: the program's `finally` blocks remove its temporary files.
        raise SystemExit

    def _end_main_thread(self) -> None:
        """Makes the main thread raise `SystemExit`.

        Only a real signal ends a wait for a lock. It is SIGURG, since a program may ignore SIGINT, or save a checkpoint
        when it gets one.
        """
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


def main(options: argparse.Namespace) -> int:
    # The script may replace or close sys.stdout, and its native code writes to descriptor 1.
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as output:
        if options.json:
            os.dup2(2, 1)
        interceptor = StartInterceptor(without_torchferry=options.stock, unsendable=options.unsendable)
        status: object = 1
        try:
            status = run.execute(options)
        except SystemExit as ending:
            status = ending.code
        except KeyboardInterrupt:
            if interceptor.start is None:
                raise
        interceptor.program_ended = True
        if not sys.stdout.closed:
            sys.stdout.flush()
        if interceptor.start is None and isinstance(status, str):
            print(status, file=sys.stderr)
        start = interceptor.start
        ok = start.report.ok if start else not status
        if options.json:
            record = (start.report if start else Report()).to_dict()
            record.update(ok=ok, start=start and {"where": start.where, "method": start.method})
            print(json.dumps(record, indent=2), file=output)
        else:
            _write_text(start, ok, output)
    return 0 if ok else 1


def _write_text(start: FirstStart | None, ok: bool, output: TextIO) -> None:
    if start is None:
        print(f"The script {'ended without starting' if ok else 'failed before it started'} a process.", file=output)
        return
    print(f"Stopped at the first process start, {printable(start.where)}.", file=output)
    if start.method in _HOW:
        print(_HOW[start.method], file=output)
    if start.method == "script":
        return
    print(file=output)
    if output.isatty():
        from rich.console import Console

        Console(file=output).print(start.report)
    else:  # unwrapped, so that a search of a log finds a path whole
        print(start.report, file=output)


def _roots(target: Any, args: tuple[object, ...], kwargs: Mapping[str, object], skip: int = 0) -> dict[str, object]:
    """Returns the arguments of a process's target by name, for the paths in the report.

    If the target is a wrapper of torch's or Lightning's, the names are those of the user's function inside it.
    """
    roots = checked.argument_roots(target, args, kwargs, skip)
    inner, inner_args = roots.get("fn", roots.get("function")), roots.get("args")
    if ownership.is_users(getattr(target, "__module__", None) or "__main__"):
        return roots
    if inner is target or not callable(inner) or not isinstance(inner_args, (tuple, list)):
        return roots
    inner_kwargs: Any = roots.get("kwargs") or {}
    # torch passes the process's index, `i`, before the arguments.
    unwrapped = _roots(inner, tuple(inner_args), inner_kwargs, skip=int("i" in roots))
    rest = {name: value for name, value in roots.items() if name not in ("fn", "function", "args", "kwargs", "self")}
    if "self" in unwrapped and any(value is unwrapped["self"] for value in rest.values()):
        del unwrapped["self"]  # the same object has a more telling name, such as `trainer`
    return unwrapped | {name: value for name, value in rest.items() if name not in unwrapped}


def _users_line() -> str:
    for frame, line in traceback.walk_stack(sys._getframe()):
        name = frame.f_globals.get("__name__", "")
        if name == "__main__" or not ownership.is_library(sys.modules.get(name)):
            return places.place(frame.f_code.co_filename, line)
    return ""
