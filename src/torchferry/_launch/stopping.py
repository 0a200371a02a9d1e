"""Ends a rank's call and leaves the rank alive, with its weights as a whole optimizer step left them.

Ranks that train one model must stop at the same step. So after Ctrl-C the caller first has each one *hold* before its
next step and say how many it has begun. It then has all *stop* before the step that follows the highest of those.
"""

import _thread
import contextlib
import math
import os
import signal
import struct
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchferry import _context
from torchferry._compat import distributed
from torchferry._launch import events, groups
from torchferry._workers import ipc, link

#: The number of the request, the last step to take or one of the two values below, and the seconds to get there.
ORDER = struct.Struct("<qqd")
HOLD, NOW = -2, -1
#: Not SIGINT, which the user's code may handle or ignore.
_SIGNAL = signal.Signals["SIGBREAK" if sys.platform == "win32" else "SIGVTALRM"]
_LONGEST_GRACE = 30.0
#: An optimizer that is still in `step` after this long is running a closure, and not changing the weights.
_LONGEST_UPDATE = 2.0
_OPTIMIZERS = os.path.join(os.path.dirname(torch.optim.__file__), "")


class Stopper:
    """A rank's one instance. Its `with` block surrounds the user's code, which alone is interrupted."""

    def __init__(self) -> None:
        self._report: Callable[[object], None] | None = None
        self._lock, self._may_go_on = threading.Lock(), threading.Event()
        self._is_running = False
        self.begin(-1)

    def listen(self, orders: int, report: Callable[[object], None]) -> None:
        self._report = report
        signal.signal(_SIGNAL, self._interrupt)
        _context.start_hidden_thread(self._follow, orders)

    def begin(self, request: int) -> None:
        #: How many steps have been begun.
        self.steps, self._limit = 0, math.inf
        #: Whether an order has come.
        self.is_stopping = False
        self._has_raised = self._has_ended = self._is_in_step = False
        self._deferred: BaseException | None = None
        self._stepped: dict[int, weakref.ref[Any]] = {}
        self._last_step = self._step_time = self._overdue = 0.0
        self._first_collective = self._collectives = 0
        self._request = request

    def end(self) -> None:
        self._is_running = False
        with self._lock:
            has_ended, self._has_ended = self._has_ended, True
        if self.is_stopping and self._report and not has_ended:
            self._report(events.LeftFunction())

    def __enter__(self) -> None:
        before, after = self._before_step, self._after_step
        self._hooks = register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after)
        self._first_collective = distributed.collectives_entered()
        self._last_step, self._is_running = time.monotonic(), True

    def __exit__(self, *_: object) -> None:
        self.end()
        self._collectives = distributed.collectives_entered() - self._first_collective
        for hook in self._hooks:
            hook.remove()

    def standing(self) -> events.Standing:
        steps = self.steps - self._is_in_step
        return events.Standing(steps, self._is_in_step, groups.is_sound(), self._collectives >= max(steps, 2))

    def raise_between_steps(self, error: BaseException, frame: types.FrameType | None) -> None:
        """For a signal's handler: raises now, or once the running optimizer has finished. A second signal ends that."""
        if self._deferred is not None or not (self._is_in_step and _is_updating(frame)):
            raise error
        self._deferred = error

    def _after_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if not torch.compiler.is_compiling():
            self._is_in_step = False
            if (error := self._deferred) is not None:
                self._deferred = None
                raise error

    def _before_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        if id(optimizer) in self._stepped or not self._stepped:  # several optimizers may make up one step
            with self._lock:
                self.steps += (is_allowed := self.steps < self._limit)
            if not is_allowed:
                self._stop_before_step()
            now = time.monotonic()
            self._stepped, self._step_time, self._last_step = {}, now - self._last_step, now
        self._stepped[id(optimizer)], self._is_in_step = weakref.ref(optimizer), True

    def _stop_before_step(self) -> None:
        self._may_go_on.wait()
        if self.steps < self._limit or self._has_raised:
            self.steps += 1
            return
        for optimizer in filter(None, (each() for each in self._stepped.values())):
            optimizer.zero_grad()  # or a loop that clears them after its step would add them to the next
        self._has_raised = True
        raise KeyboardInterrupt

    def _follow(self, orders: int) -> None:
        with contextlib.suppress(OSError):
            while order := os.read(orders, ORDER.size):
                request, step, grace = ORDER.unpack(order)
                while self._request < request:
                    time.sleep(0.005)
                if self._request == request:
                    self._hold() if step == HOLD else self._stop(request, step, grace)

    def _hold(self) -> None:
        assert self._report is not None
        with self._lock:
            self._may_go_on.clear()
            self._limit = self.steps
        self._report(events.Holding(self.steps, min(2 * self._step_time + 0.5, _LONGEST_GRACE) if self.steps else 0))

    def _stop(self, request: int, step: int, grace: float) -> None:
        self._limit, self.is_stopping = max(step, self.steps), True
        self._may_go_on.set()
        deadline, has_aborted = time.monotonic() + grace, False
        self._overdue = deadline + _LONGEST_UPDATE
        while True:
            with self._lock:
                if self._has_ended or self._request != request:
                    return
                if self._is_running and time.monotonic() >= deadline:
                    _signal_main_thread()
                    if not has_aborted:
                        groups.disconnect()
                        has_aborted = True
                        groups.abort_in_background()
            time.sleep(0.02)

    def _interrupt(self, number: int, frame: types.FrameType | None) -> None:
        """Does nothing at a bad moment, since the signal is sent again."""
        files = {each.f_code.co_filename for each, _ in traceback.walk_stack(frame)}
        is_updating = time.monotonic() < self._overdue and _is_updating(frame)
        is_busy = is_updating or not files.isdisjoint((link.__file__, ipc.__file__, __file__))
        if self._is_running and self.is_stopping and not (self._has_raised or is_busy):
            self._has_raised = True
            raise KeyboardInterrupt


def _is_updating(frame: types.FrameType | None) -> bool:
    return any(each.f_code.co_filename.startswith(_OPTIMIZERS) for each, _ in traceback.walk_stack(frame))


def _signal_main_thread() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main(_SIGNAL)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)


def stopper() -> Stopper:
    return _context.process.state(Stopper)
