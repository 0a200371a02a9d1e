"""A worker from its first instruction to its last, whichever way it was started and whatever it is for."""

import abc
import contextlib
import dataclasses
import os
import sys
import traceback
from typing import ClassVar, NoReturn

from torchferry import _context
from torchferry._workers import ipc, shutdown, temp_folder
from torchferry._workers.link import Link
from torchferry._workers.state import ProcessState


@dataclasses.dataclass(frozen=True)
class WorkerContext:
    """What a role has to work with."""

    state: ProcessState
    link: Link
    parent: ipc.Connection
    payload: list[int]
    descriptors: list[int]


class Role(abc.ABC):
    """What a worker is for. It crosses by plain `pickle`, ahead of the payload."""

    #: Whether the worker leads a process group, which the terminal's Ctrl-C does not reach and one signal can end.
    own_group: ClassVar[bool] = False
    #: Modules for the template to import.
    imports: ClassVar[tuple[str, ...]] = ()

    def thread_count(self) -> int | None:
        """The threads that it will limit itself to, if it will."""
        return None

    def descriptors(self) -> list[int]:
        """In the parent: what to send along as `WorkerContext.descriptors`."""
        return []

    @abc.abstractmethod
    def run(self, worker_ctx: WorkerContext) -> int:
        """In the worker: does the work, and returns the exit code."""


@dataclasses.dataclass(frozen=True)
class StartMessage:
    state: ProcessState
    role: Role
    #: How many of the descriptors are the payload's. They follow the fork socket and the streams; the role's come last.
    payload_descriptors: int


def main(connection: int, parent: int) -> NoReturn:
    run(ipc.adopt(connection), ipc.adopt(parent))


def run(connection: ipc.Connection, parent: ipc.Connection) -> NoReturn:
    code, pid = 1, os.getpid()
    try:
        try:
            start, descriptors = ipc.receive(connection)
        except (EOFError, ConnectionError):  # the parent was interrupted
            os._exit(code)
        try:
            code = _work(start, descriptors, connection, parent)
        except SystemExit as stop:  # from the script's top level
            code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except BaseException:
            traceback.print_exc()
        del start
        shutdown.finalize()
        if os.getpid() == pid:
            with contextlib.suppress(OSError):
                ipc.send(parent, code & 0xFF)  # in case the template, which would tell, has died
    finally:
        os._exit(code)


def _work(start: StartMessage, descriptors: list[int], connection: ipc.Connection, parent: ipc.Connection) -> int:
    def take(count: int) -> list[int]:
        return [descriptors.pop(0) for _ in range(count)]

    state = start.state
    _context.process.parent = link = Link(connection, None if sys.platform == "win32" else ipc.adopt(*take(1)))
    state.streams.apply(take(len(state.streams.descriptors())))
    state.enter(own_group=start.role.own_group)
    temp_folder.name_after_this_process()
    shutdown.watch_parent(parent, own_group=start.role.own_group)
    return start.role.run(WorkerContext(state, link, parent, take(start.payload_descriptors), descriptors))
