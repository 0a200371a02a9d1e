"""The instructions that the caller streams to its replicas, and their answers.

Every replica gets the same instructions, in batches, and follows them in order. They name tensors and programs by
number. The commonest instruction is a plain list, which pickles fastest:

    [program, number of its first output, number of each operand ...]

Tensor data goes by collectives. An instruction that names a collective is the last of its batch, and the caller enters
that collective as soon as it has sent the batch. So neither side can wait for something that the other holds back.
A replica speaks only when it is asked to, so it never blocks on a connection that the caller is not reading.
"""

from typing import Any, NamedTuple

import torch

from torchferry._parallel.placement import Chunks, Geometry
from torchferry._parallel.program import KernelCall, Operand
from torchferry._workers.errors import CapturedError

#: The number of an operand that the replicas do not need.
NOTHING = 0


class Define(NamedTuple):
    number: int
    step: KernelCall


class Free(NamedTuple):
    numbers: list[int]


class SetFlags(NamedTuple):
    """torch's process-wide settings, such as whether to use TF32."""

    flags: dict[str, Any]


class SetEnvironment(NamedTuple):
    """The environment variables that the caller has changed. None removes one."""

    changes: dict[str, str | None]


class SetGenerator(NamedTuple):
    """The state that the next program draws from, or a number from which each replica derives a seed of its own."""

    state: bytes | int


class Put(NamedTuple):
    """Carries a tensor that no collective can: an empty one, or one on the host beside operands on a device."""

    number: int
    data: bytes
    dtype: torch.dtype
    is_on_host: bool


class Cast(NamedTuple):
    """Makes a copy of another tensor, in this dtype."""

    number: int
    source: int
    dtype: torch.dtype


class Broadcast(NamedTuple):
    """Whole tensors of one dtype, one after another in one buffer."""

    numbers: list[int]
    sizes: list[int]
    dtype: torch.dtype


class Scatter(NamedTuple):
    number: int
    nbytes: int
    chunks: Chunks
    dtype: torch.dtype


class Gather(NamedTuple):
    """Each process packs its rows of a view, and sends them to the caller."""

    number: int
    view: Operand


class AllGather(NamedTuple):
    """Each process packs its rows of a view of `source`, and stores all processes' rows under `number`."""

    number: int
    source: int
    view: Operand


class Reduce(NamedTuple):
    """Adds up partial sums of one dtype in the caller. The replicas' terms are then used up."""

    numbers: list[int]
    sizes: list[int]
    dtype: torch.dtype


class AllReduce(NamedTuple):
    """Adds up one partial sum in every process, which rounds it to `precision` and stores it with `geometry`."""

    number: int
    geometry: Geometry
    precision: torch.dtype


class Rewind(NamedTuple):
    """All that has gone through shared memory has been read, and the space can be used again."""


class Forgive(NamedTuple):
    """Has the replicas forget their errors. The caller has raised its own, and theirs would fail the next step too."""


class Confirm(NamedTuple):
    """Asks for a `Confirmation`."""

    serial: int
    numbers: list[int]


class Confirmation(NamedTuple):
    """A replica has followed all instructions up to the `Confirm` with this serial."""

    serial: int
    #: The first error since the last `Confirmation`.
    error: CapturedError | None
    #: Of the tensors that were asked about, those that an error has kept it from computing.
    failed: dict[int, CapturedError]


class Started(NamedTuple):
    """A replica is about to join the group."""


class Leaving(NamedTuple):
    """A replica's last message, after an error that leaves it out of step with the others."""

    error: CapturedError
