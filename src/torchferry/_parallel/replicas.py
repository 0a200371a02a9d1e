"""The caller's side of the replicas. All modules that use the same devices share them, and they end with the last."""

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from torchferry import _context
from torchferry._launch import events, failures
from torchferry._launch.local.children import Child
from torchferry._launch.local.ranks import LocalRanks
from torchferry._parallel import channel, replica, sharded
from torchferry._parallel.mode import Trace
from torchferry._parallel.sharded import Diverged, Placement, RowSplit
from torchferry._pickling import script
from torchferry._pickling.pack_context import Reduced
from torchferry._util import interrupts
from torchferry._workers import threads


class ReplicaError(BaseException):
    """Carries an exception from a replica, or its death, out through the model's own code."""

    def __init__(self, error: BaseException, *, has_died: bool = False) -> None:
        self.error, self.has_died = error, has_died


@dataclasses.dataclass
class _Member:
    rank: int
    child: Child
    inbox: channel.Inbox = dataclasses.field(default_factory=channel.Inbox)
    #: Whether it has yet to answer an `Abort`.
    is_aborting: bool = False
    dropped: tuple[list[int], list[int]] = dataclasses.field(default_factory=lambda: ([], []))


class Replicas:
    def __init__(self, device: torch.device, others: Sequence[torch.device]) -> None:
        self.device, self.size, self.lock = device, len(others) + 1, threading.Lock()
        self.ranks = LocalRanks(others, None, "drop")
        script.never_run_in(self.ranks.destination)
        self.numbers = itertools.count()
        #: Changes whenever a replica has been started, which then has no module and no graph.
        self.generation = 0
        self._members: list[_Member] = []
        #: Those that take part in the present pass, and how its rows are split.
        self._present: list[_Member] = []
        self._split = RowSplit(())
        self._outbox = channel.Outbox()
        self._deaths: dict[int, failures.Failure] = {}
        if device.type == "cpu":
            channel.keep_freed_memory()
        weakref.finalize(self, _close, os.getpid(), self.ranks, self._outbox)

    def are_serving(self) -> bool:
        """Raises if one has died since the last call."""
        if self._members:
            self.ranks.listen(0)
            self._check_alive()
        return bool(self._members)

    def send_module(self, copy: replica.ModuleCopy, substitutes: Mapping[int, Reduced]) -> None:
        """Starts the replicas if need be, and gives them the caller's code and process state too."""
        self.finish_aborting()
        earlier, self._members = {member.child: member for member in self._members}, []
        for child in self.ranks.processes().values():
            child.send(channel.Stop())
        try:
            self.ranks.call(copy, copy.roots, substitutes=substitutes)
        finally:
            self.ranks.catch_up()
            if len(children := self.ranks.processes()) == self.size - 1:
                self.generation += not earlier.keys() >= set(children.values())
                self._deaths.clear()
                for rank, child in sorted(children.items()):
                    child.drop_messages()
                    self.ranks.submit(rank, replica.Serve(), functools.partial(self._deaths.__setitem__, rank))
                    self._members.append(earlier.get(child) or _Member(rank, child))

    def drop(self, number: int, *, is_module: bool) -> None:
        """For finalizers. The replicas hear of it with the next pass."""
        for member in self._members:
            member.dropped[is_module].append(number)

    @contextlib.contextmanager
    def running(
        self, request: channel.Pass, split: RowSplit, tensors: list[torch.Tensor], descriptors: Sequence[int] = ()
    ) -> Iterator[None]:
        """Has the replicas begin a pass, which the caller then runs too, inside the block."""
        self.finish_aborting()
        self._split = split
        members = self._present = self._members[: len(split.counts) - 1]
        whole = [each for each, (rows, *_) in zip(tensors, request.inputs, strict=True) if rows is None]
        parts = [
            each if rows is None else split.cut(each.detach(), rows, rank)
            for rank in range(1, len(split.counts))
            for each, (rows, *_) in zip(tensors, request.inputs, strict=True)
        ]
        unique = {id(each): each for each in (*whole, *parts)}
        parcel = self._outbox.write(list(unique.values()))
        slots = dict(zip(unique, parcel.slots, strict=True))
        own_threads = torch.get_num_threads()
        try:
            with interrupts.Postponed():
                for at, member in enumerate(members):
                    own = [slots[id(each)] for each in parts[at * len(tensors) : (at + 1) * len(tensors)]]
                    request.parcel, request.split = parcel._replace(slots=own), RowSplit(split.counts, at + 1)
                    request.dropped, member.dropped = member.dropped, ([], [])
                    member.child.send(request, [self._outbox.fd, *descriptors])
            del parts, unique
            if self.device.type == "cpu":
                torch.set_num_threads(min(own_threads, _threads_for(self.size)))
            yield
        except BaseException:
            with interrupts.Postponed():
                for member in members:
                    member.is_aborting = True
                    member.child.send(channel.Abort())
            self.drop(request.number, is_module=False)
            raise
        finally:
            torch.set_num_threads(own_threads)

    def exchange(self, trace: Trace, parts: list[torch.Tensor], placements: list[Placement], to_all: bool) -> list[Any]:
        split = self._split
        wholes = [sharded.begin_whole(*pair, split) for pair in zip(parts, placements, strict=True)]  # as they write
        for rank, member in enumerate(self._present, 1):
            message, descriptors = self._next_message(member)
            if message.error is not None:
                failures.add_note(error := message.error.rebuild(), f"Raised in replica {member.rank + 1}.")
                raise ReplicaError(error)
            theirs = member.inbox.read(message.parcel, descriptors[0])
            if message.operations != trace.operations or not _are_close(trace.samples, theirs[len(parts) :]):
                raise Diverged(f"a replica did not compute what this process did, by {sharded.source_line()}")
            wholes = [sharded.add_part(*each, split, rank) for each in zip(wholes, theirs, placements, strict=False)]
        if to_all:
            answer = channel.JoinedParts(self._outbox.write(wholes))
            with interrupts.Postponed():
                for member in self._present:
                    member.child.send(answer, [self._outbox.fd])
        return wholes

    def _next_message(self, member: _Member) -> tuple[Any, list[int]]:
        while not member.child.messages:
            self._check_alive()
            self.ranks.listen(None)
        return member.child.messages.popleft()

    def _check_alive(self) -> None:
        if self._deaths:
            rank, death = min(self._deaths.items(), key=lambda pair: pair[1].time)
            self._deaths.clear()
            for member in self._members:
                member.child.send(channel.Abort())
            self._members = []
            if isinstance(death, events.Ended):
                error = failures.RankError(failures.describe_death(rank + 1, death))
                error.rank, error.exitcode = rank + 1, death.exitcode
                raise ReplicaError(error, has_died=True)
            raise ReplicaError(death.raised.rebuild(), has_died=True)

    def finish_aborting(self) -> None:
        for member in self._members:
            while member.is_aborting:
                message, descriptors = self._next_message(member)
                member.is_aborting = message.parcel is not None or message.error is not None
                for fd in descriptors:
                    os.close(fd)


_threads_for = functools.cache(threads.threads_for)


def _are_close(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    def is_close(own: torch.Tensor, other: torch.Tensor) -> bool:
        if own.shape != other.shape or own.dtype != other.dtype:
            return False
        if own.equal(other) or not own.is_floating_point():
            return own.equal(other)
        tolerance = 8 * torch.finfo(own.dtype).eps  # another number of threads may add in another order
        return torch.allclose(own, other, tolerance, tolerance * float(own.nan_to_num(0, 0, 0).abs().max()), True)

    return len(ours) == len(theirs) and all(is_close(own.cpu(), other) for own, other in zip(ours, theirs, strict=True))


def _close(pid: int, ranks: LocalRanks, outbox: channel.Outbox) -> None:
    if os.getpid() == pid:
        ranks.close()
        outbox.close()


class _ByDevices(weakref.WeakValueDictionary[tuple[object, ...], Replicas]):
    pass


def beside(own: torch.device, devices: Sequence[torch.device]) -> Replicas:
    """Those on all of `devices` but the caller's own."""
    others = list(devices)
    others.pop(others.index(own) if own in others else -1)
    known, key = _context.process.state(_ByDevices), (os.getpid(), own, *others)
    return known.get(key) or known.setdefault(key, Replicas(own, others))
