"""A replica, in its own process: it follows the caller's instructions, and runs none of the script.

An operator that raises does not end the replica. Its error takes the place of its outputs, and of whatever is computed
from those. The replica still enters every collective, with zeros, so that the others are not left waiting. The caller
asks about a tensor before it uses the value, and so learns of the error.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import os
import pickle
import platform
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from torchferry._compat import dispatch, flags
from torchferry._devices import accelerator, rng
from torchferry._launch.local.rendezvous import Rendezvous
from torchferry._parallel import kernels, placement, protocol
from torchferry._parallel.group import AnyGroup, from_table, join, part_sizes
from torchferry._parallel.placement import Chunks, Geometry, Rows
from torchferry._parallel.program import KernelCall, Operand, Program
from torchferry._parallel.shared_memory import SharedMemoryGroup
from torchferry._workers import threads
from torchferry._workers.errors import CapturedError
from torchferry._workers.worker import Role, WorkerContext

#: The exit code of a replica that has sent `Leaving`.
LEFT = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Has glibc reuse a step's activations. Handing them back and faulting them in again costs up to a tenth of it."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it would reach by itself


@dataclasses.dataclass(frozen=True)
class ReplicaRole(Role):
    rank: int
    size: int
    device: str
    #: The environment variables that make that device visible to the replica, where the caller's do not.
    variables: dict[str, str]
    rendezvous: Rendezvous
    threads: int

    own_group: ClassVar[bool] = True
    imports: ClassVar[tuple[str, ...]] = (kernels.__name__,)

    def thread_count(self) -> int:
        return self.threads

    def descriptors(self) -> list[int]:
        return [] if self.rendezvous.fd is None else [self.rendezvous.fd]

    def run(self, worker_ctx: WorkerContext) -> int:
        def prepare() -> None:
            os.environ.update(self.variables)
            threads.share(self.threads, worker_ctx.state)

        fd, device = next(iter(worker_ctx.descriptors), None), torch.device(self.device)
        code = serve(worker_ctx.link, device, prepare, lambda: join(self.rendezvous, fd, self.rank, self.size, device))
        os._exit(code)  # the group's destructor would wait for collectives that can no longer end


class CallerLink(Protocol):
    def report(self, event: object) -> None: ...

    def next_bytes(self) -> bytes | memoryview: ...


#: The one replica of this process. It is never dropped, since that would destroy its group.
_REPLICA: list[_Replica] = []


def serve(link: CallerLink, device: torch.device, prepare: Callable[[], object], join: Callable[[], AnyGroup]) -> int:
    """Follows the caller's instructions until it has gone, and returns 0, or until it cannot, and returns `LEFT`."""
    warnings.simplefilter("ignore")  # the caller runs the same operators, and gives their warnings once
    try:
        prepare()
        accelerator.choose(device)
        if device.type == "cpu":
            keep_freed_memory()
        link.report(protocol.Started())
        _REPLICA.append(_Replica(link, join()))
        _REPLICA[0].serve()
    except EOFError:
        return 0
    except Exception as error:
        # A failed kernel can ruin a device's context. Its error then explains the one that a collective raises.
        earlier = _REPLICA[0].error if _REPLICA else None
        with contextlib.suppress(OSError):
            link.report(protocol.Leaving(earlier or CapturedError.capture(error)))
    return LEFT


class _Failure(NamedTuple):
    """Takes the place of a tensor that could not be computed."""

    error: CapturedError


class _Arrival(NamedTuple):
    """A collective that fills `data` with the values of these numbers."""

    work: Any
    data: torch.Tensor
    numbers: list[int]
    sizes: list[int]


class _Values(dict[int, Any]):
    """The tensors and the programs, by number. A tensor that is still arriving is waited for when it is first used."""

    def __init__(self, group: AnyGroup) -> None:
        super().__init__({protocol.NOTHING: None})
        self._group = group
        self.arriving: dict[int, _Arrival] = {}

    def __missing__(self, number: int) -> Any:
        arrival = self.arriving[number]
        self._group.wait(arrival.work)
        for each, part in zip(arrival.numbers, kernels.unpacked(arrival.data, arrival.sizes), strict=True):
            if self.arriving.get(each) is arrival:  # otherwise it has been freed, or sent again
                del self.arriving[each]
                self[each] = part
        return self[number]


class _Replica:
    def __init__(self, link: CallerLink, group: AnyGroup) -> None:
        self._link, self._group, self._rank, self._device = link, group, group.rank, group.device
        self._values = _Values(group)
        #: The first error that the caller has not heard of.
        self.error: CapturedError | None = None
        #: Whether any value may be a `_Failure`. Until then, operands need not be checked.
        self._has_failures = False
        self._default_dtype = torch.get_default_dtype()

    @dispatch.on_kernels
    def serve(self) -> None:
        handlers: dict[type, Callable[..., None]] = {
            protocol.Define: self._define,
            protocol.Free: self._free,
            protocol.SetFlags: flags.apply,
            protocol.SetEnvironment: self._set_environment,
            protocol.SetGenerator: self._set_generator,
            protocol.Put: self._put,
            protocol.Broadcast: self._broadcast,
            protocol.Scatter: self._scatter,
            protocol.Gather: self._gather,
            protocol.AllGather: self._all_gather,
            protocol.Reduce: self._reduce,
            protocol.AllReduce: self._all_reduce,
            protocol.Forgive: self._forgive,
            protocol.Confirm: self._confirm,
            protocol.Cast: self._cast,
            protocol.Rewind: self._rewind,
            list: self._run,
        }
        while True:
            for instruction in pickle.loads(self._link.next_bytes()):
                handlers[type(instruction)](*instruction)

    def _define(self, number: int, step: KernelCall) -> None:
        self._values[number] = Program(step, self._rank, self._device)

    def _free(self, numbers: list[int]) -> None:
        for number in numbers:
            self._values.pop(number, None)
            self._values.arriving.pop(number, None)

    def _set_environment(self, changes: dict[str, str | None]) -> None:
        for name, value in changes.items():
            os.environ.pop(name, None) if value is None else os.environ.update({name: value})

    def _set_generator(self, state: bytes | int) -> None:
        if isinstance(state, int):
            rng.seed_device(self._device, rng.derive(state, self._rank))
        else:
            rng.set_device_state(self._device, state)

    def _run(self, number: int, first: int, *operands: int) -> None:
        values = self._values
        program, stored = values[number], list(map(values.__getitem__, operands))
        failure = next((each for each in stored if type(each) is _Failure), None) if self._has_failures else None
        if failure is None and not program.is_idle:
            if program.step.default_dtype is not self._default_dtype:
                self._default_dtype = program.step.default_dtype
                torch.set_default_dtype(self._default_dtype)
            try:
                result = program.run(stored)
                if program.stride is not None and result.stride() == program.stride:
                    values[first] = result
                else:
                    values.update(enumerate(program.to_store(result), first))
                return
            except Exception as error:
                failure, self._has_failures = _Failure(CapturedError.capture(error)), True
                self.error = self.error or failure.error
        values.update(dict.fromkeys(range(first, first + len(program.step.outputs)), failure))
        if failure is not None and program.step.written is not None:
            values[operands[program.step.written]] = failure

    def _cast(self, number: int, source: int, dtype: torch.dtype) -> None:
        self._values[number] = self._values[source].to(dtype, copy=True)

    def _rewind(self) -> None:
        assert isinstance(self._group, SharedMemoryGroup)
        self._group.rewind()

    def _forgive(self) -> None:
        self.error = None

    def _confirm(self, serial: int, numbers: list[int]) -> None:
        failed = {number: each.error for number in numbers if type(each := self._values.get(number)) is _Failure}
        self._link.report(protocol.Confirmation(serial, self.error, failed))
        self.error = None

    def _put(self, number: int, data: bytes, dtype: torch.dtype, is_on_host: bool) -> None:
        device = "cpu" if is_on_host else self._device
        tensor = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype, device=device)
        self._values[number] = tensor

    def _expect(self, work: Any, data: torch.Tensor, numbers: list[int], sizes: list[int]) -> None:
        self._values.arriving.update(dict.fromkeys(numbers, _Arrival(work, data, numbers, sizes)))

    def _broadcast(self, numbers: list[int], sizes: list[int], dtype: torch.dtype) -> None:
        # The old values are freed first, so that their memory can serve for the new ones.
        self._free(numbers)
        data = torch.empty(sum(sizes), dtype=dtype, device=self._device)
        self._expect(self._group.broadcast(data), data, numbers, sizes)

    def _scatter(self, number: int, nbytes: int, chunks: Chunks, dtype: torch.dtype) -> None:
        self._free([number])
        data = torch.empty(max(part_sizes(nbytes, chunks)), dtype=torch.uint8, device=self._device)
        self._expect(self._group.scatter(data), placement.view_of(data, Geometry.flat(0, dtype)), [number], [])

    def _gather(self, number: int, view: Operand) -> None:
        stored = self._values[number]
        own = rows_to_send(stored if torch.is_tensor(stored) else None, view, self._group)
        self._group.wait(self._group.gather(own))

    def _all_gather(self, number: int, source: int, view: Operand) -> None:
        stored = self._values[source]
        own = rows_to_send(stored if torch.is_tensor(stored) else None, view, self._group)
        table = own.new_empty(self._group.size, len(own))
        self._group.wait(self._group.all_gather(own, table))
        self._values[number] = stored if type(stored) is _Failure else rows_received(table, view)

    def _terms(self, number: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        if torch.is_tensor(stored := self._values[number]):
            return stored.as_strided((size,), (1,))
        return torch.zeros(size, dtype=dtype, device=self._device)

    def _reduce(self, numbers: list[int], sizes: list[int], dtype: torch.dtype) -> None:
        terms = [self._terms(number, size, dtype) for number, size in zip(numbers, sizes, strict=True)]
        self._group.reduce(torch.cat(terms) if len(terms) > 1 else terms[0], to_all=False)
        for number in numbers:
            if type(self._values[number]) is not _Failure:
                self._values[number] = None

    def _all_reduce(self, number: int, geometry: Geometry, precision: torch.dtype) -> None:
        size = geometry.nbytes // geometry.dtype.itemsize
        terms = self._terms(number, size, placement.accumulating(geometry.dtype))
        self._group.wait(self._group.reduce(terms, to_all=True))
        if type(self._values[number]) is not _Failure:
            self._values[number] = kernels.completed_sum(terms, geometry, precision)


def _packed(view: Operand) -> tuple[Geometry, Rows, Chunks]:
    """Returns the layout in which a view's rows travel."""
    packed, rows = view.geometry.packed(), view.wanted
    assert isinstance(rows, Rows)
    chunks = placement.chunks_for(packed, rows)
    assert chunks is not None
    return packed, rows, chunks


def rows_received(table: torch.Tensor, view: Operand) -> torch.Tensor:
    """Returns the whole tensor, given a table of what `rows_to_send` has returned in each process."""
    packed, _, chunks = _packed(view)
    return placement.view_of(from_table(table, packed.nbytes, chunks), packed)


def rows_to_send(stored: torch.Tensor | None, view: Operand, group: AnyGroup) -> torch.Tensor:
    """Returns a process's bytes for a gather, padded to the largest part.

    Without a tensor they are zeros. Other processes may compute with them, and a stray index would crash a device.
    """
    packed, rows, chunks = _packed(view)
    sizes = part_sizes(packed.nbytes, chunks)
    if stored is None:
        return torch.zeros(max(sizes), dtype=torch.uint8, device=group.device)
    read, own = view.reader(group.rank, group.device), placement.local_view(packed, chunks, group.rank, rows)
    part = stored if read is None else read(stored)
    data = placement.bytes_of(part if own.has_strides(part.stride()) else placement.copy_as(part, own), own.nbytes)
    return data if len(data) == max(sizes) else torch.cat([data, data.new_empty(max(sizes) - len(data))])
