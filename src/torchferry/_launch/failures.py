"""Tells the first cause of a failed call from its consequences, and makes the exception that the caller sees.

When one rank fails, its peers fail too, with errors about a lost connection that tell the user nothing. The earliest
failure is not always the cause, since a death is noticed late. So an error whose text names a lost peer is put behind
all others. This choice decides only which exception is raised: the other failures are listed in a note on it.
"""

import dataclasses
import re
import signal
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from torchferry._launch import protocol, stacks
from torchferry._util import credentials
from torchferry._util.user_warnings import named_ranks
from torchferry._workers import handle

# What gloo, NCCL and the store say when a peer has gone.
_LOST_PEER = re.compile(
    r"(?is)(gloo|nccl|c10d|Dist\w+Error).*(connection (closed|reset|refused)|broken pipe|read error|socket closed"
    r"|remote process exited|connectFullMesh|was aborted)"
)
_ADVICE = {
    "SIGKILL": "That is often the system running out of memory: look at `dmesg`, or at the job's memory limit.",
    "SIGBUS": "That is often shared memory running out, or a mapped file that has shrunk.",
}


class RankError(RuntimeError):
    """A launch failed with no exception to raise: a rank died, exited, ran out of time or left the others waiting.

    Attributes:
        rank: The rank at fault, if there is one.
        exitcode: Its exit code if it has ended, which is negative for a signal.
    """

    rank: int | None = None
    exitcode: int | None = None


class RankTimeout(RankError, TimeoutError):
    """A call or an item ran out of time, or some ranks never came."""


RankError.__module__ = "torchferry"


Failure = protocol.Failed | protocol.Ended


@dataclasses.dataclass
class Verdict:
    """Says how a call has ended. `outcomes` and `failures` are by rank."""

    outcomes: dict[int, Any] = dataclasses.field(default_factory=dict)
    failures: dict[int, Failure] = dataclasses.field(default_factory=dict)
    #: If the time is up, a text for each rank that says where it is.
    overdue: list[str] = dataclasses.field(default_factory=list)
    timeout: float = 0.0
    #: The number and the stack of a rank that waits in a collective for a rank that has returned.
    abandoned: tuple[int, protocol.Stack] | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self.failures or self.overdue or self.abandoned)

    def blame(
        self, exception: Callable[[int, protocol.Failed], BaseException], hosts: Sequence[str] = ()
    ) -> tuple[int, BaseException]:
        """Returns the rank at fault, and the exception for the caller to raise.

        Args:
            exception: Returns the exception that a rank has raised, given the rank and its failure.
            hosts: The machine of each rank, if the message is to name them.
        """
        if self.overdue:
            names = [f"rank {n}" + (f" on {hosts[n]}" if hosts else "") for n in range(len(self.overdue))]
            where = "\n".join(f"{name} {text}".rstrip() for name, text in zip(names, self.overdue, strict=True))
            rank = next((n for n in range(len(names)) if n not in self.outcomes), 0)
            return rank, RankTimeout(f"The launch did not finish within its timeout of {self.timeout:g} s.\n{where}")
        if self.abandoned and not self.failures:
            return min(self.outcomes), _left_waiting(sorted(self.outcomes), *self.abandoned)
        failure = self.failures[rank := _first_cause(self.failures)]
        error: BaseException
        if isinstance(failure, protocol.Failed) and is_consequence(failure) and self.outcomes:
            stack = [frame[:3] for frame in failure.raised.first.frames]
            rank, error = min(self.outcomes), _left_waiting(sorted(self.outcomes), rank, stack)
        else:
            if isinstance(failure, protocol.Ended):
                error = rank_error(rank, describe_death(rank, failure), failure.exitcode)
            elif failure.exit_code is not None:
                where = stacks.render([frame[:3] for frame in failure.raised.frames])
                text = f"rank {rank} called sys.exit({failure.exit_code}) without returning a result.\n{where}"
                error = rank_error(rank, text)
            else:
                error = exception(rank, failure)
            annotate(error, rank, self.failures)
        if hosts:
            add_note(error, f"Rank {rank} ran on {hosts[rank]}.")
        return rank, error


def is_consequence(failure: Failure) -> bool:
    """Returns whether `failure` is only the loss of a peer, even if the user's code has wrapped that error."""
    return isinstance(failure, protocol.Failed) and bool(_LOST_PEER.search(failure.raised.first.summary[:2000]))


def _first_cause(failures: dict[int, Failure]) -> int:
    def order(rank: int) -> tuple[bool, bool, float]:
        failure = failures[rank]
        # gloo and NCCL abort when they meet a dead peer on one of their own threads.
        aborted = isinstance(failure, protocol.Ended) and failure.exitcode == -signal.SIGABRT
        return is_consequence(failure), aborted, failure.time

    return min(failures, key=order)


def annotate(error: BaseException, rank: int, failures: dict[int, Failure]) -> None:
    """Adds a note that names the rank and says what became of the others. The exception's message stays as it is."""
    lines = [] if isinstance(error, RankError) and error.rank == rank else [f"Raised in rank {rank}."]
    for other, failure in sorted(failures.items()):
        if other != rank:
            lead = "As a consequence" if is_consequence(failure) else "Also"
            lines.append(f"{lead}, {textwrap.shorten(_summary(other, failure)[:1000], 240)}")
    if lines:
        add_note(error, "\n".join(lines))


def add_note(error: BaseException, note: str) -> None:
    """Adds a note with any credentials hidden. It also works on Python 3.10, and on a frozen dataclass."""
    (notes := vars(error).setdefault("__notes__", [])).append(credentials.hidden(note))
    is_ours = type(error.__cause__) is RankError and str(error.__cause__) == "\n".join(notes[:-1])
    # Python 3.10's tracebacks do not show notes, so there they are shown as the exception's cause.
    if sys.version_info < (3, 11) and (error.__cause__ is None or is_ours):
        BaseException.__setattr__(error, "__cause__", RankError("\n".join(notes)))


def with_notes_of(other: BaseException, error: BaseException) -> BaseException:
    """Copies the notes of `other` to `error`, and returns `error`."""
    for note in vars(other).get("__notes__", ()):
        add_note(error, note)
    return error


def _left_waiting(returned: list[int], rank: int, stack: protocol.Stack) -> RankError:
    place = f"in {name}" if (name := stacks.collective(stack)) else "in a collective"
    return rank_error(
        returned[0],
        f"{named_ranks(returned)} returned while rank {rank} was waiting {place}:\n{stacks.render(stack)}"
        "Every rank must make the same collective calls. With a loader, see that all take the same number of steps.",
    )


def rank_error(rank: int, message: str, exitcode: int | None = None) -> RankError:
    error = RankError(message.rstrip())
    error.rank, error.exitcode = rank, exitcode
    return error


def _summary(rank: int, failure: Failure) -> str:
    if isinstance(failure, protocol.Ended):
        return describe_death(rank, failure).partition("\n")[0]
    return f"rank {rank} raised {failure.raised.summary}"


def describe_death(
    rank: int, death: protocol.Ended, *, who: str = "rank", when: str = " without returning a result"
) -> str:
    """Returns a sentence that says how a process ended, followed by its stack if that is known."""
    if death.had_returned:
        when = " after it had returned, so what it wrote may be incomplete"
    if death.exitcode >= 0:
        code = "an unknown code" if death.exitcode == handle.UNKNOWN else f"code {death.exitcode}"
        text = f"{who} {rank} exited with {code}{when}."
    else:
        name = next((known.name for known in signal.Signals if known == -death.exitcode), f"signal {-death.exitcode}")
        text = f"{who} {rank} was killed by {name}{when}. {_ADVICE.get(name, '')}".rstrip()
    return f"{text}\nIt was at:\n{stacks.render(death.stack)}" if death.stack else text
