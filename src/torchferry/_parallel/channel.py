"""The messages between the caller and its replicas, and the shared memory that carries their tensors."""

import ctypes
import dataclasses
import itertools
import mmap
import os
import platform
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchferry._launch import events
from torchferry._launch.calls import Modes
from torchferry._parallel.sharded import Rows, dense_strides
from torchferry._pickling import arena, memory_file
from torchferry._workers.errors import CapturedError
from torchferry._workers.link import Command

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Location(NamedTuple):
    """Where a tensor is in an outbox."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool


class Parcel(NamedTuple):
    """Tensors in the outbox whose descriptor comes with the message."""

    #: Tells the outbox's memory from what it had before it grew.
    generation: int
    slots: list[Location]


def _view(memory: torch.Tensor, slot: Location) -> torch.Tensor:
    return memory.view(slot.dtype).as_strided(slot.shape, slot.strides, slot.offset // slot.dtype.itemsize)


def _mapped(fd: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(mmap.mmap(fd, 0), dtype=torch.uint8)


def keep_freed_memory() -> None:
    """Has glibc reuse a pass's activations, and not hand them back to the system and fault them in again at each step.

    A split pass frees all of them at once, which would cost up to a tenth of its time.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it would reach by itself


class Outbox:
    """Memory that one process writes, and others read. It is used again, since new pages cost more than the copy."""

    _generations = itertools.count()

    def __init__(self) -> None:
        self.fd = -1
        self._grow(1 << 16)

    def _grow(self, size: int) -> None:
        fd = memory_file.anonymous_file()
        try:
            os.ftruncate(fd, size)
            self._memory = _mapped(fd)
        finally:
            self.close()
            self.fd, self._generation = fd, next(self._generations)
        self._slots: list[Location] = []
        self.views: list[torch.Tensor] = []

    def write(self, tensors: Sequence[torch.Tensor]) -> Parcel:
        slots, end = [], 0
        for each in tensors:
            slots.append(Location(end, tuple(each.shape), dense_strides(each), each.dtype, each.is_cpu))
            end += each.nbytes + -each.nbytes % arena.ALIGNMENT
        if end > len(self._memory):
            self._grow(1 << end.bit_length())  # pages that are never written take no memory
        if slots != self._slots:
            self._slots, self.views = slots, [_view(self._memory, slot) for slot in slots]
        with torch.no_grad():
            for view, each in zip(self.views, tensors, strict=True):
                view.copy_(each)
        return Parcel(self._generation, slots)

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    __del__ = close


class Inbox:
    """A reader's mapping of one outbox."""

    def __init__(self) -> None:
        self._generation = -1

    def read(self, parcel: Parcel, fd: int) -> list[torch.Tensor]:
        """Views, which are good until the writer has next heard from this process. It closes `fd`."""
        try:
            if parcel.generation != self._generation:
                self._memory, self._generation = _mapped(fd), parcel.generation
        finally:
            os.close(fd)
        return [_view(self._memory, slot) for slot in parcel.slots]

    def take(self, parcel: Parcel, fd: int, device: torch.device) -> list[torch.Tensor]:
        """Copies. Those that were on the writer's device are on this one."""
        pairs = zip(self.read(parcel, fd), parcel.slots, strict=True)
        return [view.to("cpu" if slot.is_cpu else device, copy=True) for view, slot in pairs]


class Input(NamedTuple):
    """How a tensor enters a pass."""

    rows: Rows | None
    requires_grad: bool
    origins: int = 0


@dataclasses.dataclass
class Pass(Command):
    number: int
    modes: Modes
    inputs: list[Input]
    #: For `SplitMode.likely_dim`.
    likely_dim: int | None
    #: The replica's part of each input, and its place among the processes.
    parcel: Any = None
    split: Any = None
    #: The graphs, by the number of the pass that made them, and the modules that the caller has dropped.
    dropped: tuple[list[int], list[int]] = ([], [])


@dataclasses.dataclass(kw_only=True)
class Forward(Pass):
    """Its descriptors are those of the inputs' outbox, of the weights' and of the arguments' payload."""

    module: int
    weights: Parcel
    requires_grad: list[bool]
    random_state: bytes
    #: Pickled with a reference in place of each input. They are a payload unless they are plain.
    arguments: bytes
    is_plain: bool


@dataclasses.dataclass(kw_only=True)
class Backward(Pass):
    graph: int
    #: Which of the graph's outputs have a gradient, and so an input here.
    outputs: list[int]
    retain_graph: bool
    create_graph: bool


@dataclasses.dataclass
class JoinedParts(Command):
    parcel: Parcel


class Abort(Command):
    """Ends the present pass, if any. The replica answers with an empty `Contribution`."""


class Stop(Command):
    """Has a replica return, so that its rank can take another call."""


@dataclasses.dataclass
class Contribution(events.Message):
    """A replica's parts, followed by the samples of its trace."""

    operations: int = 0
    parcel: Parcel | None = None
    error: CapturedError | None = None
