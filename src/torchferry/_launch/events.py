"""What a rank reports to its parent. Times are on the monotonic clock, which all processes of a machine share."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from torchferry._workers.errors import CapturedError

#: The file, line and function of each call, outermost first.
Stack = list[tuple[str, int, str]]


class Outcome(NamedTuple):
    """What the user's function returned, with the state that goes back beside it. A diagnosis uses these names."""

    result: Any
    state: Any
    #: Of the rank's final weights, where they are to be written back.
    fingerprint: str = ""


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
    """Comes with the descriptors of the packed result."""


@dataclasses.dataclass(frozen=True)
class Failed:
    time: float
    raised: CapturedError
    while_unpacking: bool
    #: Set if the exception was `SystemExit`.
    exit_code: object = None
    exited: bool = False


def roots(result: object) -> dict[str, object]:
    """The names from which a path starts, if something in a rank's result cannot cross."""
    return dict(result._asdict()) if isinstance(result, Outcome) else {"result": result}
