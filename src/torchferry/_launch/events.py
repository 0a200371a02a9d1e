"""What the supervisor hears about a rank. Times are on the monotonic clock of the supervisor's machine."""

import dataclasses
import time
from typing import Any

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


@dataclasses.dataclass(frozen=True)
class Returned:
    #: A local rank sends descriptors in its place.
    outcome: Any = None
    #: How many collectives it has entered, if its backend will not tell the other ranks that it has gone.
    collectives: int | None = None


@dataclasses.dataclass(frozen=True)
class Failed:
    time: float
    raised: CapturedError
    while_unpacking: bool
    #: The `repr` of its code, if the exception was `SystemExit`.
    exit_code: str | None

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


Event = Ready | Position | Returned | Failed | Ended
