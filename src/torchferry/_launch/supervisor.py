"""Watches the ranks of a launch, on the launching thread, until it can return or raise. No rank outlives it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from torchferry._launch import events, failures, stacks
from torchferry._launch.local.rank import STACK_SIGNAL
from torchferry._transport import checked
from torchferry._workers import handle, ipc
from torchferry._workers.dispatcher import Dispatcher
from torchferry._workers.handle import Worker

#: How long ranks wait in a collective before the parent says where each is.
PATIENCE = 60.0
#: After a failure: the time for the others to notice, for a cause to follow its consequences, and for SIGTERM to work.
_NOTICE, _AWAIT_CAUSE, _TERMINATE = 0.5, 2.5, 1.5


@dataclasses.dataclass
class Rank:
    worker: Worker
    stack_file: int
    ready: bool = False
    returned: bool = False
    result: Any = None
    position: events.Position | None = None
    #: When it last entered a collective, as far as its reports tell.
    moved: float = 0.0
    ended: bool = False


class Supervisor:
    def __init__(self, timeout: float | None, explain: Callable[[BaseException], BaseException]) -> None:
        self.dispatcher = Dispatcher(self._hear)
        self._timeout, self._explain = timeout, explain
        self._ranks: list[Rank] = []
        self._failures: dict[int, failures.Failure] = {}
        self._deadline: float | None = None
        self._has_warned = self._is_ending = False

    def run(self, workers: list[Worker], stack_files: list[int]) -> list[Any]:
        self._ranks = [Rank(*both) for both in zip(workers, stack_files, strict=True)]
        while self._alive() and not self._failures:
            if self._deadline is not None and time.monotonic() > self._deadline:
                raise failures.timed_out(self._timeout or 0, self._locate())
            self._step(self._deadline)
        if self._failures:
            raise self._blame()
        return [rank.result for rank in self._ranks]

    def _alive(self) -> list[Rank]:
        return [rank for rank in self._ranks if not rank.ended]

    def _step(self, deadline: float | None) -> None:
        alive = self._alive()
        timeout = None if deadline is None else max(0.0, deadline - time.monotonic())
        self.dispatcher.serve(timeout, [rank.worker for rank in alive])
        for rank in alive:
            if rank.worker.sentinel.poll():
                self._bury(rank)

    def _bury(self, rank: Rank) -> None:
        now, code = time.monotonic(), rank.worker.wait(0.1)
        if code is None:
            return
        rank.ended = True
        self.dispatcher.drain(rank.worker)
        if (code != 0 or not rank.returned) and not self._is_ending:
            death = failures.Died(now, code, stacks.read_dump(rank.stack_file), rank.returned)
            self._failures.setdefault(self._ranks.index(rank), death)

    def _hear(self, worker: Worker, event: object, descriptors: list[int]) -> None:
        number, rank = next(((n, r) for n, r in enumerate(self._ranks) if r.worker is worker), (0, None))
        if rank is None or self._is_ending:
            for fd in descriptors:
                os.close(fd)
        elif isinstance(event, events.Ready):
            rank.ready = True
            if self._timeout is not None:
                self._deadline = time.monotonic() + self._timeout if all(r.ready for r in self._ranks) else None
        elif isinstance(event, events.Failed):
            self._failures[number] = event
        elif isinstance(event, events.Returned):
            try:
                rank.result, rank.returned = checked.unpack_file(descriptors), True
            except Exception as error:
                failures.annotate(error, number, {})
                raise
            if all(other.returned for other in self._ranks):
                for other in self._alive():
                    with contextlib.suppress(OSError):
                        ipc.send(other.worker.connection, True)
        elif isinstance(event, events.Position):
            if (
                rank.position is None
                or rank.position.collectives != event.collectives
                or (stacks.collective(event.stack) and event.stack != rank.position.stack)
            ):
                rank.moved = time.monotonic()
            rank.position = event
            self._warn_if_stuck()

    def _warn_if_stuck(self) -> None:
        positions = {n: rank.position for n, rank in enumerate(self._ranks) if rank.position and not rank.returned}
        if self._has_warned or self._timeout is not None or not positions:
            return
        long_ago = time.monotonic() - PATIENCE
        stuck = [number for number in stacks.waiting(positions) if self._ranks[number].moved < long_ago]
        if not stuck or (len(stuck) == len(self._ranks) and len({tuple(at.stack) for at in positions.values()}) == 1):
            return
        if any(self._ranks[number].moved >= long_ago for number in stacks.waiting(positions)):
            return
        self._has_warned = True
        lines = [f"torchferry: {stacks.named(stuck)} waited {PATIENCE:g} s in a collective, and will go on waiting."]
        for number, rank in enumerate(self._ranks):
            lines.append(f"rank {number} {_whereabouts(rank, rank.position.stack if rank.position else [])}".rstrip())
        print("\n".join(lines), file=sys.stderr, flush=True)

    def _locate(self) -> dict[int, str]:
        """Asks by signal, which also works where native code keeps the interpreter's lock."""
        asked = [rank for rank in self._alive() if STACK_SIGNAL is not None]
        for rank in asked:
            rank.worker.signal(STACK_SIGNAL or 0)
        sizes, deadline = None, time.monotonic() + 1
        while time.monotonic() < deadline:
            time.sleep(0.05)
            if sizes == (sizes := [os.fstat(rank.stack_file).st_size for rank in asked]) and all(sizes):
                break
        return {
            number: _whereabouts(
                rank, stacks.read_dump(rank.stack_file) or (rank.position.stack if rank.position else [])
            )
            for number, rank in enumerate(self._ranks)
        }

    def _blame(self) -> BaseException:
        began = time.monotonic()
        while any(not rank.returned and number not in self._failures for number, rank in enumerate(self._ranks)):
            has_cause = not all(map(failures.is_consequence, self._failures.values()))
            deadline = began + (_NOTICE if has_cause or any(r.returned for r in self._ranks) else _AWAIT_CAUSE)
            if time.monotonic() > deadline:
                break
            self._step(deadline)
        number = failures.first_cause(self._failures)
        failure = self._failures[number]
        returned = [n for n, rank in enumerate(self._ranks) if rank.returned]
        if isinstance(failure, events.Failed) and failures.is_consequence(failure) and returned:
            return failures.left_waiting(returned, number, failure)
        error = failures.error_for(number, failure)
        if isinstance(failure, events.Failed) and failure.while_unpacking:
            error = self._explain(error)
        failures.annotate(error, number, self._failures)
        return error

    def close(self, workers: list[Worker]) -> None:
        """Asks, waits for one deadline, and kills. A rank that has raised is already writing out its files."""
        self._is_ending = True
        clean = len(self._ranks) == len(workers) and not self._alive() and not self._failures
        try:
            for number, rank in enumerate(self._ranks):
                if number not in self._failures and not rank.returned:
                    rank.worker.signal(signal.SIGTERM)
            deadline = time.monotonic() + _TERMINATE
            while self._alive() and time.monotonic() < deadline:
                self._step(deadline)
        finally:
            if not clean:
                handle.kill_descendants(worker.pid for worker in workers if worker.exitcode is None)
                for worker in workers:
                    worker.kill()
                    handle.kill_group(worker.pid)
                for worker in workers:
                    worker.wait(2)
            try:
                self.dispatcher.close()
            finally:
                for worker in workers:
                    worker.close()
                self._ranks = []


def _whereabouts(rank: Rank, stack: events.Stack) -> str:
    if rank.returned:
        return "has returned." if rank.ended or not stack else f"has returned, and is exiting:\n{stacks.render(stack)}"
    return f"is at:\n{stacks.render(stack)}" if stack else "does not answer."
