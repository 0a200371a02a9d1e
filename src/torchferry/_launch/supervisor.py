"""Listens to the ranks of a call until all have returned, one has failed, or the time is up.

The first failure to arrive is often not the cause. When a rank dies, its peers may report a closed connection before
the death itself is noticed. So after a failure the supervisor listens a little longer, and `failures` picks the cause
from all that it has heard.

The supervisor does not know who has started the ranks. It hears them through a `Transport`.
"""

import dataclasses
import sys
import time
from collections.abc import Callable, Iterable
from typing import Protocol

from torchferry._launch import failures, protocol, stacks
from torchferry._util.user_warnings import named_ranks

#: The seconds that ranks may wait in a collective before the supervisor prints where each one is.
PATIENCE = 60.0
#: The seconds that the other ranks get to notice that a failed rank has gone, and the longest wait after any failure.
_NOTICE, _LONGEST = 0.3, 2.5
#: The system cannot wait for longer than 24 days at once.
_LONGEST_POLL = 86_400.0


def pulse() -> float:
    """Returns the seconds between two reports of a rank's position."""
    return PATIENCE / 12


class Transport(Protocol):
    """Connects the supervisor to the ranks. `RankProcesses` and `Coordinator` are the two kinds."""

    #: Whether a rank's process ends with its call. Its exit code then counts too.
    ranks_exit: bool

    def poll(self, timeout: float | None) -> Iterable[tuple[int, protocol.Event]]:
        """Waits for up to `timeout` seconds, and returns each new event with the rank that it is about."""

    def stacks(self, ranks: list[int]) -> dict[int, protocol.Stack]:
        """Returns where these ranks are at this moment. A rank that does not answer has no stack."""


@dataclasses.dataclass
class _Progress:
    """What the supervisor has heard from one rank."""

    ready: bool = False
    position: protocol.Position | None = None
    #: When the rank last entered a collective, as far as its reports tell.
    moved: float = 0.0
    #: When the last event that is expected of the rank arrived.
    finished: float | None = None
    #: How many collectives the rank had entered when it returned. Only known under a backend such as NCCL.
    collectives: int | None = None


class Supervisor:
    def __init__(
        self, transport: Transport, size: int, timeout: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`clock` measures the time limit and the ranks' waits. It may stand still while the user is in a debugger."""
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
        """Returns when to stop listening for more failures, given that the first was heard at `began`.

        That is shortly after a likely cause has finished, since its peers fail only then. While only consequences have
        been heard, the cause may still be on its way, and the longest wait applies.
        """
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
                    verdict.failures.setdefault(number, event._replace(had_returned=had_returned))
                is_waiting = isinstance(event, protocol.Failed) and not event.is_leaving
                if isinstance(event, protocol.Ended) or is_waiting or not self._transport.ranks_exit:
                    rank.finished = time.monotonic()

    def _is_abandoned(self, number: int, position: protocol.Position) -> bool:
        """Returns whether a rank has entered a collective that another rank never will, because it has returned."""
        counts = [rank.collectives for rank in self._ranks if rank.collectives is not None]
        return number not in self.verdict.outcomes and position.collectives > min(counts, default=position.collectives)

    def _warn_if_stuck(self) -> None:
        """Prints once where each rank is, if some have waited for long in a call that has no time limit."""
        positions = {
            n: rank.position for n, rank in enumerate(self._ranks) if rank.position and n not in self.verdict.outcomes
        }
        if self._has_warned or self._timeout is not None or not positions:
            return
        stuck = stacks.waiting(positions)
        if not stuck or any(self._ranks[number].moved >= self._clock() - PATIENCE for number in stuck):
            return
        if len(stuck) == len(self._ranks) and len({tuple(at.stack) for at in positions.values()}) == 1:
            return  # All ranks are in the same collective, which is only slow.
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
