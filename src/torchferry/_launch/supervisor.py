"""Listens to the ranks of a launch until it has a verdict. A transport hides who has started them."""

import dataclasses
import sys
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from torchferry._launch import failures, protocol, stacks
from torchferry._util.user_warnings import named_ranks

#: How long ranks wait in a collective before the supervisor says where each is.
PATIENCE = 60.0
#: How long the others get to notice that a rank which failed has gone, and the longest wait after any failure.
_NOTICE, _LONGEST = 0.3, 2.5
#: The system cannot wait for longer than 24 days at once.
_LONGEST_POLL = 86_400.0


def pulse() -> float:
    """The seconds between two reports of a rank's position."""
    return PATIENCE / 12


class Transport(Protocol):
    #: Whether a rank's process ends with its call. Its exit code then counts too.
    ranks_exit: bool

    def poll(self, timeout: float | None) -> Iterable[tuple[int, protocol.Event]]:
        """Waits for news, and gives it with the rank that it is about."""

    def stacks(self, ranks: list[int]) -> dict[int, protocol.Stack]:
        """Where these ranks are at this moment, as far as they answer."""


@dataclasses.dataclass
class _Progress:
    ready: bool = False
    position: protocol.Position | None = None
    #: When it last entered a collective, as far as its reports tell.
    moved: float = 0.0
    #: When it had nothing more to say.
    finished: float | None = None
    #: Those that it had entered when it returned, under a backend like NCCL.
    collectives: int | None = None


class Supervisor:
    def __init__(
        self, transport: Transport, size: int, timeout: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`clock` measures the time limit and how long ranks have waited. It may stand still for a debugger."""
        self._transport, self._timeout, self._clock = transport, timeout, clock
        self._ranks = [_Progress() for _ in range(size)]
        self._deadline: float | None = None
        self._has_warned = False
        self.verdict = failures.Verdict(timeout=timeout or 0.0)

    def run(self) -> failures.Verdict:
        while self._unfinished() and not self.verdict.has_failed:
            if self._deadline is not None and self._clock() > self._deadline:
                found = self._transport.stacks(self._unfinished())
                self.verdict.overdue = [self._whereabouts(n, found.get(n)) for n in range(len(self._ranks))]
                return self.verdict
            self._listen(None if self._deadline is None else self._deadline - self._clock())
        if self.verdict.abandoned:
            return self.verdict
        began = time.monotonic()
        while len({*self.verdict.outcomes, *self.verdict.failures}) < len(self._ranks):
            if time.monotonic() > (deadline := self._end_of_failure(began)):
                break
            self._listen(deadline - time.monotonic())
        return self.verdict

    def _unfinished(self) -> list[int]:
        return [number for number, rank in enumerate(self._ranks) if rank.finished is None]

    def _end_of_failure(self, began: float) -> float:
        """A cause may follow its consequences, and the consequences follow only once the cause has gone."""
        causes = [number for number, failure in self.verdict.failures.items() if not failures.is_consequence(failure)]
        gone = [self._ranks[number].finished for number in causes] or [began for _ in self.verdict.outcomes]
        return min([began + _LONGEST, *(max(began, when) + _NOTICE for when in gone if when is not None)])

    def _listen(self, seconds: float | None) -> None:
        for number, event in self._transport.poll(seconds and min(max(0.0, seconds), _LONGEST_POLL)):
            rank, verdict = self._ranks[number], self.verdict
            if isinstance(event, protocol.Ready):
                rank.ready = True
                if self._timeout is not None and all(other.ready for other in self._ranks):
                    self._deadline = self._clock() + self._timeout
            elif isinstance(event, protocol.Position):
                before, rank.position = rank.position, event
                is_new_call = before is not None and stacks.collective(event.stack) and event.stack != before.stack
                if before is None or before.collectives != event.collectives or is_new_call:
                    rank.moved = self._clock()
                elif event.stack == before.stack and self._is_abandoned(number, event):
                    verdict.abandoned = number, event.stack
                self._warn_if_stuck()
            else:
                if isinstance(event, protocol.Returned):
                    verdict.outcomes[number], rank.collectives = event.outcome, event.collectives
                elif isinstance(event, protocol.Failed):
                    verdict.failures[number] = event
                elif event.exitcode != 0 or number not in verdict.outcomes:
                    had_returned = number in verdict.outcomes and self._transport.ranks_exit
                    verdict.failures.setdefault(number, dataclasses.replace(event, had_returned=had_returned))
                is_waiting = isinstance(event, protocol.Failed) and not event.is_leaving
                if isinstance(event, protocol.Ended) or is_waiting or not self._transport.ranks_exit:
                    rank.finished = time.monotonic()

    def _is_abandoned(self, number: int, position: protocol.Position) -> bool:
        """Whether a rank has entered a collective that another, having returned, never will."""
        counts = [rank.collectives for rank in self._ranks if rank.collectives is not None]
        return number not in self.verdict.outcomes and position.collectives > min(counts, default=position.collectives)

    def _warn_if_stuck(self) -> None:
        positions = {
            n: rank.position for n, rank in enumerate(self._ranks) if rank.position and n not in self.verdict.outcomes
        }
        if self._has_warned or self._timeout is not None or not positions:
            return
        stuck = stacks.waiting(positions)
        if not stuck or any(self._ranks[number].moved >= self._clock() - PATIENCE for number in stuck):
            return
        if len(stuck) == len(self._ranks) and len({tuple(at.stack) for at in positions.values()}) == 1:
            return  # one slow collective
        self._has_warned = True
        lines = [f"torchferry: {named_ranks(stuck)} waited {PATIENCE:g} s in a collective, and will go on waiting."]
        lines += (f"rank {number} {self._whereabouts(number)}".rstrip() for number in range(len(self._ranks)))
        print("\n".join(lines), file=sys.stderr, flush=True)

    def _whereabouts(self, number: int, stack: protocol.Stack | None = None) -> str:
        rank = self._ranks[number]
        stack = stack or (rank.position.stack if rank.position else [])
        if number not in self.verdict.outcomes:
            return f"is at:\n{stacks.render(stack)}" if stack else "does not answer."
        is_exiting = rank.finished is None and stack
        return f"has returned, and is exiting:\n{stacks.render(stack)}" if is_exiting else "has returned."
