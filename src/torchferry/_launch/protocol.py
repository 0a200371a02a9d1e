"""Every message between a rank and the process that supervises it, and the order in which they are sent.

LOCAL RANKS. The caller supervises. Only a rank's main thread reads the connection, and the user's code keeps that
thread busy. So the orders that stop a call (==>) take a second pipe, which a thread of the rank's `Stopper` reads.

    caller                                   rank
      |---- Request ------------------------->|   The first one comes in the worker's start message.
      |<--- Ready ----------------------------|   Only after the first Request.
      |<--- Position -------------------------|   Every few seconds while the call runs.
      |<--- Paused ---------------------------|   At `input()` or `breakpoint()`.
      |---- Reply.YOUR_TURN ----------------->|
      |<--- Resumed --------------------------|
      |                                       |
      |  A call that succeeds:                |
      |<--- Returned -------------------------|
      |---- Disconnect ---------------------->|   If another rank is still running a second later.
      |---- Reply.TAKEN, Reply.ALL_RETURNED ->|   Only to a rank that exits with its first call.
      |                                       |
      |  Ctrl-C, a timeout, or a failure in any rank:
      |==== Hold ============================>|   Only if the ranks must stop at the same optimizer step.
      |<--- Holding --------------------------|
      |==== Stop ============================>|
      |<--- LeftFunction ---------------------|   A rank that does not send this in time is killed.
      |<--- Failed (or Returned) -------------|
      |---- Rescue -------------------------->|   Only if the call has a write-back.
      |<--- Rescued --------------------------|
      |                                       |
      |  Between two calls:                   |
      |---- Release, Request or Exit -------->|

UNDER TORCHRUN OR SRUN. Each rank is its own caller, so there are no requests. A thread in rank 0 supervises.

    coordinator                              rank
      |<--- Hello ----------------------------|
      |---- Welcome ------------------------->|   Once every rank has said hello.
      |<--- Ready, Position ------------------|
      |---- Where --------------------------->|   When the time is up. The rank answers with a Position.
      |<--- Returned or Failed ---------------|
      |---- failures.Verdict ---------------->|   If the call has failed, the rank gives its own `Stopper` a Stop.

No rank sends `Ended`. The supervising process makes one when a rank's process or connection has gone.

Plain `pickle` takes all of these. The user's objects travel inside them as payloads that are already packed.
"""

from __future__ import annotations

import dataclasses
import datetime
import enum
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from torchferry._workers.errors import CapturedError
from torchferry._workers.link import Command
from torchferry._workers.process_state import ProcessState

if TYPE_CHECKING:
    from torchferry._launch.task import Task

#: The file, line and function of each call, outermost first.
Stack = list[tuple[str, int, str]]


class RankState(enum.Enum):
    """Where a local rank is in its life, as far as the caller has heard. A rank can reach ENDED from any state.

    RUNNING -- Returned, Failed ------------------------> IDLE -- Request --> RUNNING
    RUNNING -- LeftFunction --> REPORTING -- the same --> IDLE -- Rescue ---> REPORTING -- Rescued --> IDLE

    LEAVING takes the place of IDLE if the rank is going to exit without being asked.
    """

    #: The rank has a request, and may be in the user's code.
    RUNNING = enum.auto()
    #: The rank is packing an answer. That may take long for a large model, so no time limit applies.
    REPORTING = enum.auto()
    IDLE = enum.auto()
    LEAVING = enum.auto()
    ENDED = enum.auto()


# From the caller to a local rank


@dataclasses.dataclass
class Request(Command):
    """Asks a rank to perform a task. The descriptors of `state`'s streams come with it, and then the payload's."""

    number: int
    #: A small payload's bytes, b"" for a payload in a file, or a task that is simple enough for plain `pickle`.
    content: bytes | Task
    #: Whether the task keeps the payload, so that `map` can make its arguments anew.
    is_unpacked_again: bool = False
    group_timeout: datetime.timedelta | None = None
    #: The caller's environment, directory, logging and so on, if any of that has changed since the last call.
    state: ProcessState | None = None
    group: GroupChange | None = None


class GroupChange(NamedTuple):
    """Has every rank make its process groups again before the task, because a failed call has broken them."""

    generation: int
    #: Whether the ranks keep values, which may hold the old groups.
    has_kept: bool
    #: The rank that took the most optimizer steps in the failed call, or None if all took the same number.
    furthest: int | None


@dataclasses.dataclass(frozen=True)
class Release(Command):
    """Frees the kept values whose handles the caller has dropped."""

    numbers: list[int]


@dataclasses.dataclass(frozen=True)
class Rescue(Command):
    """Asks a rank whose call has failed for its shards and digests. The source sends all its changes too."""

    is_source: bool


class Disconnect(Command):
    """Has a rank that has returned close gloo's connections. A peer that waits for it in a collective then raises."""


class Exit(Command):
    """Has an idle rank write out its files and exit."""


class Reply(enum.Enum):
    """The caller's answer to a message after which the rank waits."""

    #: The rank may read from the terminal.
    YOUR_TURN = enum.auto()
    #: The caller has the descriptors. On Windows it takes them out of the rank's process, which must still exist.
    TAKEN = enum.auto()
    #: No peer needs this rank any more, so it can leave the process group.
    ALL_RETURNED = enum.auto()


# To a rank's Stopper. Each order names its request, or a late order would stop the next call.


class Hold(NamedTuple):
    """Has a rank wait before its next optimizer step, until a `Stop` comes."""

    request: int


class Stop(NamedTuple):
    """Has a rank stop once it has taken `steps` optimizer steps, or wherever it is after `grace` seconds."""

    request: int
    steps: int = 0
    grace: float = 0.0


# From a rank to its supervisor


class Ready:
    """The rank has made its imports. The time limit starts once every rank is ready."""


class Position(NamedTuple):
    """Says where a running rank is, and how many collectives it has entered."""

    stack: Stack
    collectives: int


class Standing(NamedTuple):
    """Says how far a rank's weights have come. After a failure, this decides whose weights are written back."""

    #: The optimizer steps that the rank has finished, and whether it was stopped in the middle of the next one.
    steps: int
    is_in_step: bool
    #: False if the rank's device has failed, or has gone on to compute with the output of an aborted collective.
    is_sound: bool
    #: Whether the rank has entered a collective for each step. Ranks that train one model do, and a sweep's do not.
    is_synchronized: bool


class Status(NamedTuple):
    """Says what a call has left in a rank that stays up."""

    #: The optimizer steps that the rank has begun in this call.
    steps: int
    has_group: bool
    #: The description of each kept value that the call has used, by the number of its handle.
    kept: dict[int, Any]


class Returned(NamedTuple):
    """The task has returned."""

    #: From a local rank, the bytes of a small payload. A larger one is in the descriptors that come with the message.
    outcome: Any = None
    #: How many collectives the rank has entered. Only set for a backend such as NCCL, under which a peer that enters
    #: one more would wait for ever. The supervisor notices that from the counts.
    collectives: int | None = None
    status: Status | None = None
    #: Only set if the call has a write-back.
    standing: Standing | None = None


class Failed(NamedTuple):
    """The task has raised an exception."""

    #: On the monotonic clock of the supervisor's machine.
    time: float
    raised: CapturedError
    while_unpacking: bool
    #: The `repr` of the exit code, if the exception was `SystemExit`.
    exit_code: str | None
    status: Status | None = None
    #: Whether the rank is about to exit.
    is_leaving: bool = False
    #: Only set if the rank will answer a `Rescue`.
    standing: Standing | None = None

    @classmethod
    def of(cls, error: BaseException, *, while_unpacking: bool = False) -> Failed:
        now, code = time.monotonic(), repr(error.code) if isinstance(error, SystemExit) else None
        return cls(now, CapturedError.capture(error), while_unpacking, code)


class Ended(NamedTuple):
    """The rank's process has gone."""

    time: float
    exitcode: int
    stack: Stack
    had_returned: bool = False


#: The messages that reach the `Supervisor`. A local rank's other messages are handled by `RankProcesses`.
Event = Ready | Position | Returned | Failed | Ended


class Holding(NamedTuple):
    """Answers a `Hold`: the rank has begun `steps` optimizer steps, and may need `grace` seconds to reach the next."""

    steps: int
    grace: float


class LeftFunction:
    """Answers a `Stop`: the rank is out of the user's code, and need not be killed."""


class Rescued(NamedTuple):
    """Answers a `Rescue` with a payload, as in `Returned`, or with None if the rank's state could not be packed."""

    outcome: bytes | None


class Paused:
    """The rank waits for its turn at the terminal."""


class Resumed(NamedTuple):
    """The rank is done with the terminal. One that is being stepped through in a debugger will be back soon."""

    is_stepping: bool


# Only under torchrun or srun


@dataclasses.dataclass(frozen=True)
class Hello:
    """A rank has reached the launch."""

    rank: int
    host: str
    #: The same in the ranks that torchrun or `srun` counts as local to each other.
    node: str
    cores: frozenset[int]
    #: What every other rank is to know before the call, such as this rank's seed and the shapes of its model.
    offer: Any


class Welcome(NamedTuple):
    """Every rank has reached the launch."""

    #: Keeps this launch's keys apart from those of earlier launches and restarts, which the store still holds.
    name: str
    hellos: list[Hello]


class Where:
    """Asks a rank for its `Position`."""
