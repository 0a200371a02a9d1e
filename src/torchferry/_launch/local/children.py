"""The supervisor's transport to ranks that are this process's workers: it hears them, stops them and ends them."""

import contextlib
import dataclasses
import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from torchferry._launch import debugging, events, failures, groups, stacks, stopping
from torchferry._launch.local import requests
from torchferry._sending import checked
from torchferry._util import interrupts
from torchferry._workers import handle, ipc
from torchferry._workers.dispatcher import Dispatcher

#: How long SIGTERM gets to work, and how long an idle rank gets to write out its files as it exits.
_TERMINATE, _EXIT = 1.5, 10.0
#: How long a rank gets to leave the user's code once it has been interrupted. It is then killed.
PATIENCE = 5.0


@dataclasses.dataclass(eq=False)
class Child:
    """One process. A rank that is started again is another."""

    worker: handle.Worker
    stack_file: int
    #: The pipe for `stopping.ORDER`s.
    orders: int
    #: The number of its last request, and what that needs to stay alive in the caller.
    request: int = 0
    held: object = None
    is_busy: bool = True
    is_leaving: bool = False
    holding: events.Holding | None = None
    has_stopped: bool = False
    outcome: checked.Received | None = None
    #: Whether it has returned, and when it is to let go of the ranks that have not.
    has_returned: bool = False
    disconnect_at: float = math.inf
    status: events.Status | None = None
    standing: events.Standing | None = None
    #: Why it is gone, as a sentence without its capital.
    fate: str | None = None
    has_ended: bool = False

    def send(self, message: object, descriptors: Sequence[int] = ()) -> int:
        with contextlib.suppress(ConnectionError):  # it has died, which `poll` will report
            return ipc.send(self.worker.connection, message, descriptors)
        return 0

    def order(self, step: int, grace: float = 0.0) -> None:
        with contextlib.suppress(OSError):
            os.write(self.orders, stopping.ORDER.pack(self.request, step, grace))

    def begin(self, request: requests.Request) -> None:
        self.drop_outcome()
        self.request, self.is_busy, self.disconnect_at = request.number, True, math.inf
        self.has_returned = self.has_stopped = False
        self.holding = self.status = self.standing = None

    def drop_outcome(self) -> None:
        if self.outcome is not None:
            self.outcome.close()
            self.outcome = None

    def release(self) -> None:
        self.drop_outcome()
        self.worker.close()
        self.held = None
        os.close(self.stack_file)
        os.close(self.orders)


class Children:
    def __init__(self, on_status: Callable[[events.Status], None]) -> None:
        self.dispatcher = Dispatcher(self._hear)
        self.by_rank: dict[int, Child] = {}
        self.turns = debugging.Turns(lambda rank: self.by_rank[rank].send("your turn"))
        #: Whether the ranks end with the present call, and whether they all take part in it.
        self.ranks_exit = self.is_collective = False
        self.is_group_broken = False
        self.news: list[tuple[int, events.Event]] = []
        self._on_status, self._is_closing = on_status, False

    def alive(self) -> dict[int, Child]:
        return {number: child for number, child in self.by_rank.items() if not child.has_ended}

    def busy(self) -> dict[int, Child]:
        return {number: child for number, child in self.by_rank.items() if child.is_busy}

    def poll(self, timeout: float | None) -> list[tuple[int, events.Event]]:
        self.serve(0 if self.news else timeout)
        news, self.news = self.news, []
        return news

    def serve(self, timeout: float | None) -> None:
        alive = self.alive()
        due = min([self.turns.expiry, *(child.disconnect_at for child in alive.values())])
        if due < math.inf:
            timeout = max(0.0, min(due - time.monotonic(), math.inf if timeout is None else timeout))
        self.dispatcher.serve(timeout, [child.worker for child in alive.values()])
        for number, child in alive.items():
            if child.worker in self.dispatcher.ended:
                self._note_end(number, child)
            elif time.monotonic() >= child.disconnect_at:
                child.disconnect_at, self.is_group_broken = math.inf, True
                child.send(requests.Disconnect())
        self.turns.pass_on()

    def _note_end(self, number: int, child: Child) -> None:
        now = time.monotonic()
        if (code := child.worker.wait(0.1)) is None:
            return
        self.dispatcher.drain(child.worker)
        is_clean = code == 0 and child.has_returned
        ended = events.Ended(now, code, [] if is_clean else stacks.take_dump(child.stack_file))
        when = " without returning a result" if child.is_busy else " between two calls"
        child.fate = child.fate or failures.describe_death(number, ended, when=when)
        child.has_ended, child.is_busy, self.is_group_broken = True, False, True
        self.turns.forget(number)
        self.news.append((number, ended))

    def _hear(self, worker: handle.Worker, event: Any, descriptors: list[int]) -> None:
        number = next((number for number, child in self.by_rank.items() if child.worker is worker), None)
        if number is None or (self._is_closing and descriptors):
            for fd in descriptors:
                os.close(fd)
            return
        child = self.by_rank[number]
        if isinstance(event, events.Paused):
            self.turns.ask(number)
        elif isinstance(event, events.Resumed):
            self.turns.give_up(number, is_stepping=event.is_stepping)
        elif isinstance(event, events.Holding):
            child.holding = event
        elif isinstance(event, events.LeftFunction):
            child.has_stopped = True
        elif isinstance(event, events.Rescued):
            child.is_busy = False
            if event.outcome is not None:
                child.outcome = checked.Received(event.outcome, descriptors)
                child.send("taken")
        else:
            if isinstance(event, (events.Returned, events.Failed)):
                self._note_finish(number, event, descriptors)
            self.news.append((number, event))

    def _note_finish(self, number: int, event: events.Returned | events.Failed, descriptors: list[int]) -> None:
        child = self.by_rank[number]
        child.is_busy, child.status, child.standing = False, event.status, event.standing
        self.turns.forget(number)
        if event.status is not None:
            self.is_group_broken |= not event.status.has_group
            self._on_status(event.status)
        if isinstance(event, events.Failed):
            child.is_leaving, self.is_group_broken = event.is_leaving, True
            return
        child.outcome, child.has_returned = checked.Received(event.outcome, descriptors), True
        if self.ranks_exit:
            child.is_leaving = True
            child.send("taken")
            for other in self.alive().values() if all(each.has_returned for each in self.by_rank.values()) else ():
                other.send("all have returned")
        elif not self.busy():
            for other in self.by_rank.values():
                other.disconnect_at = math.inf
        elif self.is_collective and event.collectives is None:
            child.disconnect_at = time.monotonic() + groups.LINGER

    def unpack(self, number: int) -> Any:
        child = self.by_rank[number]
        assert child.outcome is not None
        try:
            return child.outcome.unpack()
        except Exception as error:
            failures.annotate(error, number, {})
            raise
        finally:
            child.drop_outcome()

    def stacks(self, ranks: list[int]) -> dict[int, events.Stack]:
        """Asks by signal, which also works where native code keeps the interpreter's lock."""
        if stacks.SIGNAL is None:
            return {}
        files = {number: self.by_rank[number].stack_file for number in ranks}
        for number in ranks:
            self.by_rank[number].worker.signal(stacks.SIGNAL)
        sizes, deadline = None, time.monotonic() + 1
        while time.monotonic() < deadline:
            time.sleep(0.05)
            if sizes == (sizes := [os.fstat(fd).st_size for fd in files.values()]) and all(sizes):
                break
        return {number: stacks.take_dump(fd) for number, fd in files.items()}

    def _wait(self, is_over: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_over() and (left := deadline - time.monotonic()) > 0:
            self.serve(min(left, 60))

    def stop(self, *, at_one_step: bool) -> None:
        """Ends the present call in every rank. One that does not stop is killed, as all are at a second Ctrl-C."""
        step, grace, why = stopping.NOW, 0.0, f"it had not stopped {PATIENCE:g} s after it was interrupted"
        if not self.busy():
            return
        self.is_group_broken = True
        try:
            if at_one_step:
                for child in self.busy().values():
                    child.order(stopping.HOLD)
                self._wait(lambda: all(child.holding for child in self.busy().values()), 1)
                held = [child.holding for child in self.by_rank.values() if child.holding]
                failed = [child.standing for child in self.by_rank.values() if child.standing]
                step = max([each.steps for each in held] + [each.steps for each in failed], default=0)
                grace = max((each.grace for each in held), default=0)
            for child in self.busy().values():
                child.order(step, grace)
            self._wait(lambda: all(child.has_stopped for child in self.busy().values()), grace + PATIENCE)
            self._kill({number: child for number, child in self.busy().items() if not child.has_stopped}, why)
            self._wait(lambda: not self.busy(), math.inf)  # one that has returned meanwhile is packing its result
        finally:
            self._kill(self.busy(), "a second interrupt came before it had stopped")

    def standings(self) -> dict[int, events.Standing]:
        """After a failed call: those of the ranks that have sent their state, or can be asked for it."""
        can_answer = {n: c for n, c in self.by_rank.items() if c.outcome or not (c.has_ended or c.has_returned)}
        return {number: child.standing for number, child in can_answer.items() if child.standing}

    def fetch_states(self, source: int) -> None:
        """Each rank that has failed and is sound gets an outcome too."""
        try:
            for number, standing in self.standings().items():
                if standing.is_sound and not (child := self.by_rank[number]).has_returned:
                    child.is_busy = True
                    child.send(requests.Rescue(number == source))
            self._wait(lambda: not self.busy(), math.inf)
        finally:
            self._kill(self.busy(), "an interrupt came before it had sent its state")

    def _kill(self, children: dict[int, Child], why: str) -> None:
        handle.kill_descendants(child.worker.pid for child in children.values() if child.worker.exitcode is None)
        for number, child in children.items():
            child.fate = child.fate or f"rank {number} was killed: {why}."
            child.worker.kill()
            handle.kill_group(child.worker.pid)
        for number, child in children.items():
            code = child.worker.wait(2)
            if child.is_busy:
                self.news.append((number, events.Ended(time.monotonic(), code or handle.UNKNOWN, [])))
            child.has_ended, child.is_busy = True, False
            self.turns.forget(number)

    def remove_ended(self) -> None:
        """Also ends what such a rank has started, such as its loader's workers."""
        self._wait(lambda: not any(child.is_leaving for child in self.alive().values()), _TERMINATE)
        if gone := {number: child for number, child in self.by_rank.items() if child.has_ended or child.is_leaving}:
            with interrupts.Postponed():
                self._kill(gone, "it could not start")
                for number, child in gone.items():
                    self.dispatcher.disconnect(child.worker)
                    self.by_rank.pop(number).release()
                self.is_group_broken = True
                self.news.clear()

    def close(self) -> None:
        """Asks, waits for one deadline, and kills. A rank that has raised is already writing out its files."""
        self._is_closing, patience = True, _TERMINATE
        try:
            for child in self.alive().values():
                if child.is_busy:
                    child.worker.signal(signal.SIGTERM)
                elif not child.is_leaving:
                    child.send(requests.Exit())
                    patience = _EXIT
            self._wait(lambda: not self.alive(), patience)
        finally:
            if not all(child.has_returned and child.worker.exitcode == 0 for child in self.by_rank.values()):
                self._kill(self.by_rank, "it did not exit")
            try:
                self.dispatcher.close()
            finally:
                for child in self.by_rank.values():
                    child.release()
                self.by_rank.clear()
                self.news.clear()  # the dispatcher makes a cycle with this object, which would keep them
