"""The replicas' processes, as the caller sees them: how they start, how messages reach them, and how they end.

`LocalPeers` are workers that the caller starts. Those that torchrun or `srun` has started are in `job`. All else about
a replica is the same for both.
"""

from __future__ import annotations

import abc
import contextlib
import ctypes
import functools
import io
import multiprocessing.connection
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchferry._launch import failures
from torchferry._launch.local.rendezvous import Rendezvous
from torchferry._launch.protocol import Ended
from torchferry._parallel import group as collectives
from torchferry._parallel import replica
from torchferry._parallel.group import AnyGroup, Group
from torchferry._pickling import packing
from torchferry._pickling.pack_context import PackContext, Route
from torchferry._state import main_script
from torchferry._state.destination import Destination
from torchferry._workers import start, threads
from torchferry._workers.dispatcher import Dispatcher
from torchferry._workers.handle import Worker


class Devices(NamedTuple):
    """The caller's device and then each replica's, with the variables that make a replica see its own."""

    each: tuple[torch.device, ...]
    variables: tuple[tuple[str, str], ...] = ()
    #: The replicas, if something else has started them.
    running: Peers | None = None


class Death(NamedTuple):
    rank: int
    exitcode: int | None
    #: A sentence about it, and one about what happens next.
    text: str
    outlook: str


class Peers(abc.ABC):
    """It is kept apart from `Replicas`, so that a finalizer can close it once nothing refers to that object."""

    def __init__(self) -> None:
        self.pid, self.resources = os.getpid(), contextlib.ExitStack()
        self.group: AnyGroup | None = None
        #: The caller's variables as the replicas last learned of them. Their own differ in what names their rank.
        self.environment = dict(os.environ)
        #: What the replicas have said, each with its rank.
        self.messages: list[tuple[int, Any]] = []

    @abc.abstractmethod
    def start(self) -> Callable[[], AnyGroup]:
        """Has each replica say `Started` and join the group. Returns the function with which the caller joins it."""

    @abc.abstractmethod
    def send(self, data: bytes) -> None: ...

    @abc.abstractmethod
    def listen(self, timeout: float | None) -> bool:
        """Waits for messages, and adds them to `messages`. Returns whether a replica has ended."""

    @abc.abstractmethod
    def death(self) -> Death:
        """Returns which replica's end has caused the others'. Its last message is then among `messages`."""

    @abc.abstractmethod
    def abort_after_a_death(self, group: Group) -> None:
        """Runs in a thread, and aborts the group once a replica dies. NCCL, and the script, would wait for ever."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def name_of(self, rank: int) -> str:
        return f"replica {rank}"

    def keep_group_for_ever(self) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


class LocalPeers(Peers):
    def __init__(self, devices: Devices) -> None:
        super().__init__()
        self._devices, self.workers, self._aborting = devices, list[Worker](), threading.Lock()
        self._dispatcher = Dispatcher(lambda worker, message, _: self.messages.append((self._rank_of(worker), message)))

    def _rank_of(self, worker: Worker) -> int:
        return self.workers.index(worker) + 1

    def start(self) -> Callable[[], AnyGroup]:
        devices, size = self._devices.each, len(self._devices.each)
        rendezvous = Rendezvous.open(collectives.backend_for(devices), None, self.resources)
        count, variables = threads.threads_for(size), dict(self._devices.variables)
        roles = [
            replica.ReplicaRole(at, size, str(each), variables, rendezvous, count) for at, each in enumerate(devices)
        ]
        main_script.never_run_in(destination := Destination())
        with (
            destination.addressed(),
            contextlib.closing(packing.finish(PackContext(Route.LAUNCH), io.BytesIO())) as nothing,
        ):
            self.workers += start.start_workers(nothing, roles[1:], self._dispatcher)
        return functools.partial(collectives.join, rendezvous, rendezvous.fd, 0, size, devices[0])

    def send(self, data: bytes) -> None:
        for worker in self.workers:
            worker.connection.send_bytes(data)

    def listen(self, timeout: float | None) -> bool:
        heard = self._dispatcher.serve(timeout, self.workers)
        while heard and timeout and not self._dispatcher.ended:  # a closed connection comes just before the end
            heard = self._dispatcher.serve(timeout, self.workers)
        return bool(self._dispatcher.ended)

    def death(self) -> Death:
        ended = {self._rank_of(worker): worker.wait(2) for worker in self._dispatcher.ended}
        # A replica leaves when it loses a peer, so one that has ended in any other way is the cause.
        if set(ended.values()) == {replica.LEFT}:
            codes = {self._rank_of(worker): worker.wait(0.1) for worker in self.workers}
            ended |= {rank: code for rank, code in codes.items() if code is not None}
        rank, code = min(ended.items(), key=lambda pair: pair[1] == replica.LEFT)
        self._dispatcher.drain(self.workers[rank - 1])
        text = failures.describe_death(rank, Ended(0.0, code or 0, []), who="replica", when="")
        return Death(rank, code, text, "the next call starts new replicas")

    def abort_after_a_death(self, group: Group) -> None:
        with self._aborting:
            multiprocessing.connection.wait([worker.sentinel for worker in self.workers])
            group.abort()

    def close(self) -> None:
        if os.getpid() != self.pid:
            # In a fork, the group's destructor would wait for threads that only the parent has.
            self.keep_group_for_ever()
            return
        with self.resources:
            for worker in self.workers:
                worker.kill()
            for worker in self.workers:
                worker.wait(2)
            with self._aborting:
                self._dispatcher.close()
                for worker in self.workers:
                    worker.close()
            if self.group is not None:
                self.group.close()
