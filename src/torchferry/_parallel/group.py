"""The private process group, and the collectives that carry all tensor data."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from torchferry._compat import private_group
from torchferry._devices import accelerator
from torchferry._launch import groups
from torchferry._launch.local.rendezvous import Rendezvous
from torchferry._parallel.placement import Chunks
from torchferry._parallel.shared_memory import SharedMemoryGroup
from torchferry._pickling import memory_file

#: A replica waits for as long as the caller stands at a breakpoint. A dead peer is noticed in other ways.
_ENDLESS = datetime.timedelta(days=365)
#: How often a wait looks for Ctrl-C and for dead replicas.
PATIENCE = datetime.timedelta(milliseconds=50)


class Group:
    """The caller is rank 0, and the root of each collective. Each method only starts one, and returns its work."""

    copies_at_once = False

    def __init__(
        self, store: Any, rank: int, size: int, device: torch.device, backend: str, address: str | None = None
    ) -> None:
        self.rank, self.size, self.device = rank, size, device
        #: Whether a wait only has the device's stream wait, and a peer's death goes unnoticed, as with NCCL.
        self.is_native = accelerator.has_native_backend(backend)
        with groups.new_threads_wait_their_turn(backend):
            name = backend.rpartition(":")[2]
            self._group, self._backend = private_group.make(store, rank, size, device, name, _ENDLESS, address)

    def broadcast(self, data: torch.Tensor) -> Any:
        return self._group.broadcast([data.view(torch.uint8)], dist.BroadcastOptions())

    def reduce(self, terms: torch.Tensor, *, to_all: bool) -> Any:
        real = torch.view_as_real(terms) if terms.is_complex() else terms
        return self._group.allreduce([real]) if to_all else self._group.reduce([real], dist.ReduceOptions())

    def scatter(self, own: torch.Tensor, table: torch.Tensor | None = None) -> Any:
        """Sends each process its row of `table`, which only the caller passes."""
        return self._group.scatter([own], [] if table is None else [list(table)], dist.ScatterOptions())

    def gather(self, own: torch.Tensor, table: torch.Tensor | None = None) -> Any:
        return self._group.gather([] if table is None else [list(table)], [own], dist.GatherOptions())

    def all_gather(self, own: torch.Tensor, table: torch.Tensor) -> Any:
        return self._group.allgather([list(table)], [own])

    def wait(self, work: Any, while_waiting: Callable[[], object] | None = None) -> None:
        """Waits until this process's later operators can use what a collective has written."""
        # `work.is_completed` takes a lock and keeps the GIL, and gloo's thread can hold that lock and want the GIL.
        while while_waiting is not None and not self.is_native and not work.get_future().done():
            with contextlib.suppress(RuntimeError):
                work.wait(PATIENCE)
            while_waiting()
        work.wait()

    def abort(self) -> None:
        private_group.abort(self._group, self._backend)

    def close(self) -> None:
        # The last reference to a gloo backend joins its threads, which may need the GIL to free a tensor. The
        # backend's own Python object releases the GIL meanwhile, so it must go last.
        del self._group
        del self._backend


AnyGroup = Group | SharedMemoryGroup
#: The name under which `SharedMemoryGroup` is chosen, like one of torch's backends.
SHARED_MEMORY = "shared memory"


def backend_for(devices: Sequence[torch.device]) -> str:
    if devices[0].type == "cpu" and memory_file.IN_MEMORY:
        return SHARED_MEMORY
    return accelerator.backend(devices[0], is_shared=len(set(devices)) < len(devices))


def join(rendezvous: Rendezvous, fd: int | None, rank: int, size: int, device: torch.device) -> AnyGroup:
    """Joins the group. `fd` is the rendezvous's file in this process, in which shared memory keeps its data."""
    if rendezvous.backend == SHARED_MEMORY and fd is not None:
        return SharedMemoryGroup(fd, rank, size)
    return Group(rendezvous.store(fd), rank, size, device, rendezvous.backend)


def part_sizes(nbytes: int, chunks: Chunks) -> list[int]:
    """Returns the bytes that each process has of a storage. A collective pads all parts to the largest."""
    return [nbytes // sum(chunks.sizes) * size for size in chunks.sizes]


def to_table(whole: torch.Tensor, chunks: Chunks, processes: int) -> torch.Tensor:
    """Returns a new table in which each row starts with one process's part of these bytes."""
    sizes, periods = part_sizes(len(whole), chunks), whole.view(-1, sum(chunks.sizes))
    table = whole.new_empty(processes, max(sizes))
    for row, size, part in zip(table, sizes, periods.split_with_sizes(chunks.sizes, 1), strict=False):
        row[:size].view(part.shape).copy_(part)
    return table


def from_table(table: torch.Tensor, nbytes: int, chunks: Chunks) -> torch.Tensor:
    """The reverse of `to_table`."""
    if table.numel() == nbytes == sum(chunks.sizes):
        return table.view(-1)
    periods = nbytes // sum(chunks.sizes)
    parts = [row[: periods * size].view(periods, size) for row, size in zip(table, chunks.sizes, strict=False)]
    return torch.cat(parts, 1).view(-1)
