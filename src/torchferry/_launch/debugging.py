"""Makes `input`, `breakpoint` and `error.debug()` work in a local rank.

A rank has no terminal, and in a notebook there is none to give it. If all ranks read from one, each would get some of
the lines. So a rank asks the caller for a turn, and then has the caller read each line for it. The debugger itself runs
in the rank, where the frames are.
"""

import builtins
import collections
import contextlib
import dataclasses
import functools
import importlib
import itertools
import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torchferry import _context
from torchferry._launch import protocol, stopper
from torchferry._launch.task import Task
from torchferry._workers import output
from torchferry._workers.link import Link

#: A rank that is being stepped through keeps its turn, unless a step takes more than these seconds. The step may be
#: waiting for another rank, which then needs the terminal.
_LONGEST_STEP = 1.0
FRAME_IS_GONE = (
    "The frame that failed is gone. Only the ranks of a torchferry.Ranks outlive a failure, and they hold its frames "
    "until their next call. Run the function there, or put breakpoint() in it."
)


# In a rank


class _Turn:
    #: The id of the rank's process. A fork of the rank reads without asking for a turn.
    pid = 0
    is_taken = False


def install() -> None:
    _context.process.state(_Turn).pid = os.getpid()
    builtins.input, sys.breakpointhook = _input, _breakpoint


@contextlib.contextmanager
def _turn(is_stepping: Callable[[], bool] = bool) -> Iterator[None]:
    """Waits until the caller gives this rank the terminal, and gives it back when the block ends."""
    turn, link = _context.process.state(_Turn), _context.process.parent
    if turn.is_taken or not isinstance(link, Link) or os.getpid() != turn.pid:
        yield
        return
    link.exchange(protocol.Paused())
    turn.is_taken = True
    try:
        yield
    finally:
        turn.is_taken = False
        link.report(protocol.Resumed(is_stepping()))


def _input(prompt: object = "", /) -> str:
    process = _context.process
    assert process.parent is not None
    with _turn():
        output.flush()
        if stopper.here().is_stopping:
            raise EOFError("The call is ending, so there is no more input.")
        return str(process.parent.ask(process.ancestors[0], _read, (str(prompt),)))


def _read(prompt: str) -> str:
    return input(prompt)


def _debugger() -> Any:
    class RankPdb(importlib.import_module("pdb").Pdb):  # type: ignore[misc]
        def interaction(self, *arguments: Any) -> None:
            with _turn(lambda: sys.gettrace() is not None):
                super().interaction(*arguments)

    debugger = RankPdb(nosigint=True)
    debugger.prompt = f"[rank {_context.rank()}] (Pdb) "
    return debugger


def _breakpoint(*args: Any, **kwargs: Any) -> None:
    if os.environ.get("PYTHONBREAKPOINT", "") not in ("", "pdb.set_trace"):
        sys.__breakpointhook__(*args, **kwargs)
    else:
        _debugger().set_trace(sys._getframe(1))


class RaisedErrors(dict[int, BaseException]):
    """The exceptions of failed requests, by number. Their frames may hold much memory, so the next call drops them."""


@dataclasses.dataclass
class PostMortem(Task):
    """Opens the debugger in the frame that raised. The frames of torchferry's own code above it are hidden."""

    #: The number of the request that has failed.
    request: int

    def run(self) -> None:
        if (error := _context.process.state(RaisedErrors).get(self.request)) is None:
            raise RuntimeError(FRAME_IS_GONE)
        entry: Any = error.__traceback__
        while entry.tb_next and entry.tb_frame.f_globals.get("__name__", "").startswith("torchferry."):
            entry = entry.tb_next
        (debugger := _debugger()).reset()
        debugger.interaction(None, entry)


# In the caller


class Turns:
    """Gives the terminal to one rank at a time, and keeps a clock that stands still meanwhile."""

    def __init__(self, grant: Callable[[int], object]) -> None:
        self._grant = grant
        self._waiting: collections.deque[int] = collections.deque()
        self._holder: int | None = None
        #: When the holder's turn ends by itself.
        self.expiry = math.inf
        self._since, self._held = 0.0, 0.0

    def clock(self) -> float:
        """Returns a time that leaves out all turns, so that a call does not time out while the user is typing."""
        return (time.monotonic() if self._holder is None else self._since) - self._held

    def ask(self, rank: int) -> None:
        if rank == self._holder and self.expiry < math.inf:
            self.expiry = math.inf
            self._grant(rank)
        else:
            self._waiting.append(rank)
            self.pass_on()

    def give_up(self, rank: int, *, is_stepping: bool = False) -> None:
        if rank == self._holder:
            self.expiry = time.monotonic() + (_LONGEST_STEP if is_stepping else 0.0)
            self.pass_on()

    def forget(self, rank: int) -> None:
        self._waiting = collections.deque(each for each in self._waiting if each != rank)
        self.give_up(rank)

    def pass_on(self) -> None:
        if self._holder is not None and time.monotonic() >= self.expiry:
            self._holder, self.expiry, self._held = None, math.inf, self._held + time.monotonic() - self._since
        if self._holder is None and self._waiting:
            self._holder, self._since = self._waiting.popleft(), time.monotonic()
            self._grant(self._holder)


class _OpenFailures(weakref.WeakValueDictionary[tuple[int, int], Callable[[], None]]):
    """The functions that open a failed frame. An error holds only a key into this, so that it can be pickled."""

    numbers = itertools.count()


def attach(error: BaseException, open_frame: Callable[[], None] | None) -> None:
    """Gives `error` its `debug` method, which works while someone holds `open_frame`. The error stays picklable."""
    known = _context.process.state(_OpenFailures)
    key = os.getpid(), next(known.numbers)
    if open_frame is not None:
        known[key] = open_frame
    earlier = vars(error).get("debug")
    # An error from a nested launch has ours already, which is replaced.
    if not hasattr(type(error), "debug") and (earlier is None or getattr(earlier, "func", None) is _debug):
        vars(error)["debug"] = functools.partial(_debug, key)


def _debug(key: tuple[int, int]) -> None:
    if (open_frame := _context.process.state(_OpenFailures).get(key)) is None:
        raise RuntimeError(FRAME_IS_GONE)
    open_frame()
