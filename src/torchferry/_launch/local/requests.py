"""What the caller asks of a rank that is running. Plain `pickle` takes these."""

import dataclasses
import datetime

from torchferry._launch import debugging
from torchferry._launch.task import InternalTask, Task
from torchferry._workers.link import Command
from torchferry._workers.process_state import ProcessState


@dataclasses.dataclass(slots=True)
class Request(Command):
    """A task to perform. Its descriptors are those of the state's streams, then the payload's."""

    number: int
    #: The payload if it is small, b"" if it is in a file, or a task that holds nothing of the user's but scalars.
    content: bytes | Task
    #: Whether the rank ends after it.
    is_last: bool = False
    is_unpacked_again: bool = False
    group_timeout: datetime.timedelta | None = None
    #: The caller's state, if that has changed.
    state: ProcessState | None = None
    group: "GroupChange | None" = None


@dataclasses.dataclass(frozen=True)
class GroupChange:
    """Has all ranks make the process groups again first."""

    generation: int
    has_kept: bool
    #: The rank that has taken the most optimizer steps in the failed call, if they differ in that.
    furthest: int | None


@dataclasses.dataclass(frozen=True)
class Release(Command):
    #: The handles that are gone.
    numbers: list[int]


@dataclasses.dataclass(frozen=True)
class Rescue(Command):
    """Asks a rank whose call has failed for its shards and digests, and one such rank for its changes too."""

    is_source: bool


class Disconnect(Command):
    """For a rank that has returned, so that a peer which waits for it in a collective finds out."""


class Exit(Command):
    pass


@dataclasses.dataclass
class PostMortem(InternalTask):
    #: The request that has failed.
    request: int

    def run(self) -> None:
        debugging.post_mortem(self.request)
