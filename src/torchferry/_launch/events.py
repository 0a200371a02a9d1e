"""What the supervisor hears about a rank. Times are on the monotonic clock of the supervisor's machine."""

import dataclasses
import time
from typing import Any, NamedTuple

from torchferry._workers.errors import CapturedError

#: The file, line and function of each call, outermost first.
Stack = list[tuple[str, int, str]]


@dataclasses.dataclass(frozen=True)
class Ready:
    """The imports that every rank needs are done. The time limit runs from here."""


@dataclasses.dataclass(frozen=True)
class Position:
    """Where a rank that has been running for a while is, and how many collectives it has entered."""

    stack: Stack
    collectives: int


class Standing(NamedTuple):
    """How far a rank's weights have come."""

    #: The optimizer steps that it has finished, and whether it has been stopped in the middle of the next.
    steps: int
    is_in_step: bool
    #: False if its device has failed, or has gone on to compute with the output of an aborted collective.
    is_sound: bool
    #: Whether it has entered a collective for each step, as ranks that train one model do, and those of a sweep do not.
    is_synchronized: bool


class Status(NamedTuple):
    """What a call has left in a rank that lives on."""

    #: The optimizer steps that it has taken.
    steps: int
    has_group: bool
    #: The descriptions of kept values that have changed, by number.
    kept: dict[int, Any]


@dataclasses.dataclass(frozen=True)
class Returned:
    #: From a local rank, the payload's bytes if it is small. Descriptors come with it.
    outcome: Any = None
    #: How many collectives it has entered, if its backend will not tell the other ranks that it has gone.
    collectives: int | None = None
    status: Status | None = None
    #: Only from a call with a write-back.
    standing: Standing | None = None


@dataclasses.dataclass(frozen=True)
class Failed:
    time: float
    raised: CapturedError
    while_unpacking: bool
    #: The `repr` of its code, if the exception was `SystemExit`.
    exit_code: str | None
    status: Status | None = None
    #: Whether the rank is about to exit.
    is_leaving: bool = False
    #: Only from a rank that can be asked for its state.
    standing: Standing | None = None

    @classmethod
    def of(cls, error: BaseException, *, while_unpacking: bool = False) -> "Failed":
        now, code = time.monotonic(), repr(error.code) if isinstance(error, SystemExit) else None
        return cls(now, CapturedError.capture(error), while_unpacking, code)


@dataclasses.dataclass(frozen=True)
class Ended:
    """The rank's process has gone."""

    time: float
    exitcode: int
    stack: Stack
    had_returned: bool = False


@dataclasses.dataclass(frozen=True)
class Holding:
    """It has begun so many optimizer steps and will begin no more. Reaching the next may take `grace` seconds."""

    steps: int
    grace: float


@dataclasses.dataclass(frozen=True)
class Rescued:
    """The answer to a request for its state, like `Returned`. None if that could not be packed."""

    outcome: bytes | None


class LeftFunction:
    """It has left the user's code, as it was told to."""


class Paused:
    """It waits for its turn at the terminal."""


@dataclasses.dataclass(frozen=True)
class Resumed:
    is_stepping: bool


#: Those that the supervisor hears.
Event = Ready | Position | Returned | Failed | Ended
