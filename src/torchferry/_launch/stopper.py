"""Ends the call that a rank is running, and leaves the rank alive with the weights of a whole optimizer step.

The problem
-----------
After Ctrl-C, a timeout or a failure in another rank, the user's function must end. What it has trained so far is worth
keeping: the weights are written back to the caller, or stay in the rank for the next call. But the function does not
know that it is to stop. It may be computing, sleeping, or waiting in a collective for a peer that will never come.

What does not work
------------------
- Killing the rank loses the weights and every kept value.
- Raising an exception from a signal handler, wherever the function happens to be, may land inside `optimizer.step()`.
  Some weights have then taken the step and others have not. It also stops each rank at another step.
- A signal does not end a collective, because Python runs a handler only once native code has returned.
- Raising only before an optimizer step never ends a function that takes no more steps.

The solution
------------
A hook that runs before every optimizer step counts the steps. A thread follows orders, which `protocol` describes:

1. `Hold` makes the hook wait, and the rank says how many steps it has begun. The caller takes the highest number.
2. `Stop` lets the rank go on until it has taken that number of steps. The hook then raises `KeyboardInterrupt`, so all
   ranks that train one model end with the same weights.
3. If the rank has not reached the hook in time, the thread breaks the group's connections, which ends any collective.
   It also signals the main thread every 20 ms, until the handler finds a good moment to raise `KeyboardInterrupt`.

A local rank gets its orders from the caller. A rank of torchrun or `srun` gives itself a `Stop` when it hears that the
launch has failed. Its ranks may then be a step apart, and `rescue` gives all of them the state of the furthest.

Bad moments
-----------
The handler does nothing, and waits for the next signal, while the main thread is

- outside the call. A local rank may be packing the state that is to be saved.
- in an optimizer's `step`.
- sending or receiving a message, as for `print`. Half a message would make the connection useless.
- in this module, where it may hold the lock.
- still handling the last `KeyboardInterrupt`. The user's `finally` blocks get a few seconds to run.

Where it can still fail
-----------------------
- A `step` that goes on for `_LONGEST_UPDATE` is interrupted anyway, since it may be running a closure, as LBFGS does.
  `Standing.is_in_step` records that, and the error then says so.
- The hook sees only `torch.optim.Optimizer`s, and no step that `torch.compile` has traced. An update that the user
  writes by hand can be cut in two.
- Native code that never returns, and code that catches every exception, cannot be stopped. The process is then ended.
- Only the main thread can be signalled. A call in another thread ends at its next optimizer step or collective.
"""

import _thread
import contextlib
import math
import os
import signal
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchferry import _context
from torchferry._compat import distributed
from torchferry._launch import groups, protocol
from torchferry._workers import ipc, link

#: SIGINT would not do, because the user's code may handle or ignore it.
_SIGNAL = signal.Signals["SIGBREAK" if sys.platform == "win32" else "SIGVTALRM"]
#: The most seconds that a rank gets to reach its next optimizer step.
_LONGEST_GRACE = 30.0
#: An optimizer that is still in `step` after this many seconds is taken to be running a closure.
_LONGEST_UPDATE = 2.0
#: The seconds between two exceptions. One is not always enough: Python drops an exception that lands in a finalizer.
_TIME_TO_UNWIND = 5.0
_OPTIMIZERS = os.path.join(os.path.dirname(torch.optim.__file__), "")


class Stopper:
    """Stops the calls of one process. Each call has `begin`, then a `with` block around the user's code."""

    def __init__(self) -> None:
        self._report: Callable[[object], None] = lambda message: None
        self._lock, self._may_go_on = threading.Lock(), threading.Event()
        #: Whether a `Stop` may interrupt the present code, as it may in the `with` block and until `end`, and whether
        #: it can do that by a signal.
        self.is_running = self.can_signal = False
        self.begin(-1)

    @contextlib.contextmanager
    def handling_signals(self, *, with_ctrl_c: bool = False) -> Iterator[None]:
        """Installs the handler for the block, if this is the main thread. Without it, no signal is sent.

        Args:
            with_ctrl_c: Also keeps Ctrl-C out of an optimizer step, unless the script has a handler of its own. This is
                for a rank of torchrun or `srun`. The terminal's Ctrl-C does not reach a local rank.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before, self.can_signal = signal.signal(_SIGNAL, self._on_signal), True
        if with_ctrl_c and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_ctrl_c)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) == self._on_ctrl_c:
                signal.signal(signal.SIGINT, signal.default_int_handler)
            with self._lock:
                self.can_signal = False
            signal.signal(_SIGNAL, before or signal.SIG_DFL)

    def follow(self, orders: Iterable[protocol.Hold | protocol.Stop], report: Callable[[object], None]) -> None:
        """Carries out each order, and answers through `report`. This blocks, so it needs a thread of its own."""
        self._report = report
        for order in orders:
            while self._request < order.request:  # The order has overtaken its request, which takes another pipe.
                time.sleep(0.005)
            if self._request != order.request:
                continue
            if isinstance(order, protocol.Hold):
                self._hold()
            else:
                self._stop(order)

    def begin(self, request: int) -> None:
        """Forgets the last call. Orders for `request` are followed from now on."""
        #: How many optimizer steps have been begun, and how many may be.
        self.steps, self._limit = 0, math.inf
        #: Whether a `Stop` has come, and whether Ctrl-C has.
        self.is_stopping = self.had_ctrl_c = False
        self._has_ended = self._is_in_step = self._is_ctrl_c_deferred = False
        #: The optimizers that have taken part in the latest step, by id.
        self._stepped: dict[int, weakref.ref[Any]] = {}
        self._last_step = self._step_time = 0.0
        #: Until these times, an optimizer's `step` is not interrupted, and no second exception is raised.
        self._updating_until = self._unwinding_until = 0.0
        self._first_collective = self._collectives = 0
        self._request = request  # This comes last, because the other thread acts as soon as it sees it.

    def end(self) -> None:
        """Says that the user's code is over, or will not run. It may be called more than once."""
        self.is_running = False
        with self._lock:
            has_ended, self._has_ended = self._has_ended, True
        if self.is_stopping and not has_ended:
            self._report(protocol.LeftFunction())

    def __enter__(self) -> None:
        before, after = self._before_step, self._after_step
        self._hooks = register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after)
        self._first_collective, self._last_step = distributed.collectives_entered(), time.monotonic()
        # Under torchrun, interrupts are allowed before the block and after it, since nobody could kill a rank there.
        self._ends_with_block = not self.is_running
        self.is_running = True

    def __exit__(self, *_: object) -> None:
        if self._ends_with_block:
            self.end()
        self._collectives = distributed.collectives_entered() - self._first_collective
        for hook in self._hooks:
            hook.remove()

    def standing(self) -> protocol.Standing:
        steps = self.steps - 1 if self._is_in_step else self.steps
        return protocol.Standing(steps, self._is_in_step, groups.is_sound(), self._collectives >= max(steps, 2))

    def grace(self) -> float:
        """Returns the seconds that this rank may need to reach its next optimizer step, judging by the last one."""
        return min(2 * self._step_time + 0.5, _LONGEST_GRACE) if self.steps else 0.0

    # In the thread that runs the user's code

    def _before_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        # Several optimizers may make up one step, as in a GAN. The next step begins when one of them comes again.
        if id(optimizer) in self._stepped or not self._stepped:
            self._count_step()
            now = time.monotonic()
            self._stepped, self._step_time, self._last_step = {}, now - self._last_step, now
        self._stepped[id(optimizer)], self._is_in_step = weakref.ref(optimizer), True

    def _count_step(self) -> None:
        """Counts the step that is about to begin, or raises if the rank is to stop before it."""
        with self._lock:
            if self.steps < self._limit:
                self.steps += 1
                return
        self._may_go_on.wait()
        if self.steps >= self._limit and time.monotonic() >= self._unwinding_until:
            # A loop that clears the gradients after its step would add these to the first step of the next call.
            for optimizer in filter(None, (each() for each in self._stepped.values())):
                optimizer.zero_grad()
            self._raise()
        self.steps += 1

    def _after_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if not torch.compiler.is_compiling():
            self._is_in_step = False
            if self._is_ctrl_c_deferred:
                self._is_ctrl_c_deferred = False
                self._raise()

    def _on_ctrl_c(self, number: int, frame: types.FrameType | None) -> None:
        """Raises `KeyboardInterrupt` now, or as the running optimizer step ends. A second Ctrl-C does not wait."""
        self.had_ctrl_c = True
        if self._is_ctrl_c_deferred or not (self._is_in_step and _is_updating(frame)):
            self._raise()
        self._is_ctrl_c_deferred = True

    def _on_signal(self, number: int, frame: types.FrameType | None) -> None:
        if self.is_running and self.is_stopping and not self._is_bad_moment(frame):
            self._raise()

    def _is_bad_moment(self, frame: types.FrameType | None) -> bool:
        now = time.monotonic()
        if now < self._unwinding_until or (now < self._updating_until and _is_updating(frame)):
            return True
        files = {each.f_code.co_filename for each, _ in traceback.walk_stack(frame)}
        return not files.isdisjoint((link.__file__, ipc.__file__, __file__))

    def _raise(self) -> NoReturn:
        self._unwinding_until = time.monotonic() + _TIME_TO_UNWIND
        raise KeyboardInterrupt

    # In the thread that follows the orders

    def _hold(self) -> None:
        with self._lock:
            self._may_go_on.clear()
            self._limit = self.steps
        self._report(protocol.Holding(self.steps, self.grace()))

    def _stop(self, order: protocol.Stop) -> None:
        """Returns once the user's code is over."""
        self._limit, self.is_stopping = max(order.steps, self.steps), True
        self._may_go_on.set()
        deadline, has_aborted = time.monotonic() + order.grace, False
        self._updating_until = deadline + _LONGEST_UPDATE
        while True:
            with self._lock:  # `end` waits for this lock, so the next call's group is never the one that is broken.
                if self._has_ended or self._request != order.request:
                    return
                if self.is_running and time.monotonic() >= deadline:
                    if self.can_signal:
                        _signal_main_thread()
                    if not has_aborted:
                        has_aborted = True
                        groups.disconnect()
                        groups.abort_in_background()
            time.sleep(0.02)


def _is_updating(frame: types.FrameType | None) -> bool:
    """Returns whether `frame` is inside a `step`. torch wraps that method in every subclass of `Optimizer`."""
    return any(each.f_code.co_filename.startswith(_OPTIMIZERS) for each, _ in traceback.walk_stack(frame))


def _signal_main_thread() -> None:
    if sys.platform == "win32":
        _thread.interrupt_main(_SIGNAL)
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)


def here() -> Stopper:
    """Returns this process's one `Stopper`."""
    return _context.process.state(Stopper)
