"""The caller's side of `protocol`: hears the local ranks, stops their calls, and ends their processes.

Every wait in here also reads the ranks' messages. A rank may be printing through the caller, or calling an object that
stayed in the caller. It would never finish if the caller only waited for its process.
"""

import contextlib
import dataclasses
import math
import os
import pickle
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from torchferry._launch import debugging, failures, groups, protocol, stacks
from torchferry._launch.keep.handles import KeptRecord
from torchferry._launch.protocol import RankState
from torchferry._sending import checked
from torchferry._util import interrupts
from torchferry._workers import handle, ipc
from torchferry._workers.dispatcher import Dispatcher

#: The seconds that SIGTERM gets to work, and that an idle rank gets to write out its files as it exits.
_TERMINATE, _EXIT = 1.5, 10.0
#: The seconds that a rank gets to leave the user's code once it has been interrupted. It is then killed.
PATIENCE = 5.0


@dataclasses.dataclass(eq=False)
class RankProcess:
    """The caller's record of one rank's process. A rank that is started again gets a new record."""

    worker: handle.Worker
    #: The file into which the rank dumps its stacks, and the pipe to its `Stopper`.
    stack_file: int
    orders: int
    #: The number of the rank's last request, and the caller's objects that must stay alive for it.
    request: int = 0
    held: object = None
    state: RankState = RankState.RUNNING
    #: What the rank has said about its last request: its answers to `Hold` and `Stop`, and how the request ended.
    holding: protocol.Holding | None = None
    was_stopped: bool = False
    report: protocol.Returned | protocol.Failed | None = None
    #: The payload of `Returned` or `Rescued`, until it is unpacked.
    outcome: checked.Received | None = None
    #: When to send `Disconnect`.
    disconnect_at: float = math.inf
    #: Why the rank has gone, as a sentence that starts in lower case.
    fate: str | None = None

    @property
    def is_busy(self) -> bool:
        return self.state in (RankState.RUNNING, RankState.REPORTING)

    @property
    def has_returned(self) -> bool:
        return isinstance(self.report, protocol.Returned)

    def move_to(self, state: RankState) -> None:
        if self.state is not RankState.ENDED:  # A rank's last messages may be read after it has been killed.
            self.state = state

    def send(self, message: object, descriptors: Sequence[int] = ()) -> int:
        """Returns the size of the message."""
        with contextlib.suppress(ConnectionError):  # The rank has died, which `poll` will report.
            return ipc.send(self.worker.connection, message, descriptors)
        return 0

    def order(self, order: protocol.Hold | protocol.Stop) -> None:
        with contextlib.suppress(OSError):
            os.write(self.orders, pickle.dumps(order))

    def begin(self, request: protocol.Request, descriptors: Sequence[int]) -> int:
        """Forgets the last request, and sends this one. Returns the size of the message."""
        self.drop_outcome()
        self.move_to(RankState.RUNNING)
        self.request, self.disconnect_at, self.was_stopped = request.number, math.inf, False
        self.holding = self.report = None
        return self.send(request, descriptors)

    def drop_outcome(self) -> None:
        if self.outcome is not None:
            self.outcome.close()
            self.outcome = None

    def release(self) -> None:
        self.drop_outcome()
        self.worker.close()
        self.held = self.report = None
        os.close(self.stack_file)
        os.close(self.orders)


class RankProcesses:
    """The processes of all local ranks. This is the supervisor's `Transport` to them."""

    def __init__(self, records: dict[int, KeptRecord]) -> None:
        """`records` has the kept values, which are updated from what the ranks say of them."""
        self.dispatcher = Dispatcher(self._hear)
        self.by_rank: dict[int, RankProcess] = {}
        self.turns = debugging.Turns(lambda rank: self.by_rank[rank].send(protocol.Reply.YOUR_TURN))
        #: Whether the ranks exit with the present call, and whether that is one call in all of them, unlike a `map`.
        self.ranks_exit = self.is_collective = False
        #: Whether the ranks must make their process groups again before the next call.
        self.is_group_broken = False
        #: The events that have been heard, and that `poll` has yet to return.
        self.news: list[tuple[int, protocol.Event]] = []
        self._records, self._is_closing = records, False

    def in_state(self, *states: RankState) -> dict[int, RankProcess]:
        return {number: child for number, child in self.by_rank.items() if child.state in states}

    def alive(self) -> dict[int, RankProcess]:
        return {number: child for number, child in self.by_rank.items() if child.state is not RankState.ENDED}

    def busy(self) -> dict[int, RankProcess]:
        return {number: child for number, child in self.by_rank.items() if child.is_busy}

    def poll(self, timeout: float | None) -> list[tuple[int, protocol.Event]]:
        if not self.news:
            self.serve(timeout)
        news, self.news = self.news, []
        return news

    def serve(self, timeout: float | None) -> None:
        """Waits for up to `timeout` seconds, and handles the messages, exits and timers that are due."""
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
                child.send(protocol.Disconnect())
        self.turns.pass_on()

    def _note_end(self, number: int, child: RankProcess) -> None:
        now = time.monotonic()
        if (code := child.worker.wait(0.1)) is None:
            return
        self.dispatcher.drain(child.worker)
        is_clean = code == 0 and child.has_returned
        ended = protocol.Ended(now, code, [] if is_clean else stacks.take_dump(child.stack_file))
        when = " without returning a result" if child.is_busy else " between two calls"
        child.fate = child.fate or failures.describe_death(number, ended, when=when)
        child.state, self.is_group_broken = RankState.ENDED, True
        self.turns.forget(number)
        self.news.append((number, ended))

    def _hear(self, worker: handle.Worker, event: Any, descriptors: list[int]) -> None:
        number = next((number for number, child in self.by_rank.items() if child.worker is worker), None)
        if number is None or (self._is_closing and descriptors):
            for fd in descriptors:
                os.close(fd)
            return
        child = self.by_rank[number]
        if isinstance(event, protocol.Paused):
            self.turns.ask(number)
        elif isinstance(event, protocol.Resumed):
            self.turns.give_up(number, is_stepping=event.is_stepping)
        elif isinstance(event, protocol.Holding):
            child.holding = event
        elif isinstance(event, protocol.LeftFunction):
            child.move_to(RankState.REPORTING)
            child.was_stopped = True
        elif isinstance(event, protocol.Rescued):
            child.move_to(RankState.IDLE)
            if event.outcome is not None:
                child.outcome = checked.Received(event.outcome, descriptors)
        else:
            if isinstance(event, (protocol.Returned, protocol.Failed)):
                self._note_finish(number, event, descriptors)
            self.news.append((number, event))

    def _note_finish(self, number: int, event: protocol.Returned | protocol.Failed, descriptors: list[int]) -> None:
        child = self.by_rank[number]
        is_leaving = event.is_leaving if isinstance(event, protocol.Failed) else self.ranks_exit
        child.move_to(RankState.LEAVING if is_leaving else RankState.IDLE)
        child.report = event
        self.turns.forget(number)
        if event.status is not None:
            self.is_group_broken |= not event.status.has_group
            for kept in event.status.kept.keys() & self._records.keys():
                self._records[kept].update(event.status.kept[kept])
        if isinstance(event, protocol.Failed):
            self.is_group_broken = True
            return
        child.outcome = checked.Received(event.outcome, descriptors)
        if self.ranks_exit:
            child.send(protocol.Reply.TAKEN)
            if all(other.has_returned for other in self.by_rank.values()):
                for other in self.alive().values():
                    other.send(protocol.Reply.ALL_RETURNED)
        elif not self.busy():
            for other in self.by_rank.values():
                other.disconnect_at = math.inf
        elif self.is_collective and event.collectives is None:
            child.disconnect_at = time.monotonic() + groups.LINGER

    def unpack(self, number: int) -> Any:
        """Returns the `Outcome` that a rank has sent. It can be taken only once."""
        child = self.by_rank[number]
        assert child.outcome is not None
        try:
            return child.outcome.unpack()
        except Exception as error:
            failures.annotate(error, number, {})
            raise
        finally:
            child.drop_outcome()

    def stacks(self, ranks: list[int]) -> dict[int, protocol.Stack]:
        """Asks the ranks for their stacks by signal. That also works while native code holds the GIL."""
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
        """Ends the present call in every rank. A rank that does not stop is killed, as all are at a second Ctrl-C."""
        if not self.busy():
            return
        self.is_group_broken = True
        try:
            steps, grace = self._hold() if at_one_step else (0, 0.0)
            for child in self.busy().values():
                child.order(protocol.Stop(child.request, steps, grace))
            self._wait(lambda: not self.in_state(RankState.RUNNING), grace + PATIENCE)
            self._kill(self.in_state(RankState.RUNNING), f"it had not stopped {PATIENCE:g} s after it was interrupted")
            self._wait(lambda: not self.busy(), math.inf)
        finally:
            self._kill(self.busy(), "a second interrupt came before it had stopped")

    def _hold(self) -> tuple[int, float]:
        """Returns the most optimizer steps that any rank has begun, and the seconds that the others need to follow."""
        for child in self.busy().values():
            child.order(protocol.Hold(child.request))
        self._wait(lambda: all(child.holding for child in self.busy().values()), 1)
        held = [child.holding for child in self.by_rank.values() if child.holding]
        finished = [child.report.standing for child in self.by_rank.values() if child.report]
        steps = [each.steps for each in held] + [each.steps for each in finished if each]
        return max(steps, default=0), max((each.grace for each in held), default=0.0)

    def standings(self) -> dict[int, protocol.Standing]:
        """After a failed call, returns the standing of each rank that has sent its state or can be asked for it."""
        return {
            number: child.report.standing
            for number, child in self.by_rank.items()
            if child.report and child.report.standing
            if child.outcome or (child.state is RankState.IDLE and not child.has_returned)
        }

    def fetch_states(self, source: int) -> None:
        """Has each rank that has failed and is sound send its state, which becomes that rank's `outcome`."""
        try:
            for number, standing in self.standings().items():
                if standing.is_sound and not (child := self.by_rank[number]).has_returned:
                    child.move_to(RankState.REPORTING)
                    child.send(protocol.Rescue(number == source))
            self._wait(lambda: not self.busy(), math.inf)
        finally:
            self._kill(self.busy(), "an interrupt came before it had sent its state")

    def _kill(self, children: dict[int, RankProcess], why: str) -> None:
        handle.kill_descendants(child.worker.pid for child in children.values() if child.worker.exitcode is None)
        for number, child in children.items():
            child.fate = child.fate or f"rank {number} was killed: {why}."
            child.worker.kill()
            handle.kill_group(child.worker.pid)
        for number, child in children.items():
            code = child.worker.wait(2)
            if child.is_busy:
                self.news.append((number, protocol.Ended(time.monotonic(), code or handle.UNKNOWN, [])))
            child.state = RankState.ENDED
            self.turns.forget(number)

    def remove_ended(self) -> None:
        """Forgets the ranks that have exited, and kills what they have started, such as a loader's workers."""
        self._wait(lambda: not self.in_state(RankState.LEAVING), _TERMINATE)
        if gone := self.in_state(RankState.LEAVING, RankState.ENDED):
            with interrupts.Postponed():
                self._kill(gone, "it could not start")
                for number, child in gone.items():
                    self.dispatcher.disconnect(child.worker)
                    self.by_rank.pop(number).release()
                self.is_group_broken = True
                self.news.clear()

    def close(self) -> None:
        """Asks all ranks to exit, waits for one shared deadline, and kills those that are left."""
        self._is_closing, patience = True, _TERMINATE
        try:
            for child in self.alive().values():
                if child.is_busy:
                    child.worker.signal(signal.SIGTERM)
                elif child.state is RankState.IDLE:
                    child.send(protocol.Exit())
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
                self.news.clear()  # This object is in a cycle with the dispatcher, and would keep the events alive.
