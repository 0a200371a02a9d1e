"""A replica, in its rank: it repeats each pass that the caller announces, on its own rows."""

import contextlib
import contextvars
import dataclasses
import os
import pickle
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn

from torchferry import _context
from torchferry._devices import rng
from torchferry._launch import kept
from torchferry._launch.task import InternalTask, Outcome, Packed
from torchferry._parallel import channel, passes
from torchferry._parallel.mode import SplitMode, Trace
from torchferry._parallel.sharded import Placement
from torchferry._pickling.pack_context import Reduced
from torchferry._transport import checked
from torchferry._workers import errors
from torchferry._workers.link import Link
from torchferry._writeback.snapshot import Snapshot
from torchferry._writeback.transfer import FinalState

_INPUTS: contextvars.ContextVar[list[torch.Tensor]] = contextvars.ContextVar("inputs")


def find_input(index: int) -> torch.Tensor:
    return _INPUTS.get()[index]


def placeholder(is_parameter: bool, shape: tuple[int, ...], dtype: torch.dtype, is_cpu: bool) -> torch.Tensor:
    """What one of a module's tensors arrives as. Each forward pass brings its values."""
    values = torch.empty(shape, dtype=dtype, device="cpu" if is_cpu else _context.device())
    return nn.Parameter(values, requires_grad=False) if is_parameter else values


@dataclasses.dataclass
class ModuleCopy(InternalTask):
    number: int
    module: nn.Module
    tensors: list[torch.Tensor]

    def roots(self) -> dict[str, object]:
        return {type(self.module).__name__: self.module}

    def run(self) -> None:
        self._inbox, self._parcel = channel.Inbox(), None
        #: Each parameter on an accelerator, with the shared memory that it is a copy of.
        self.copied: list[tuple[torch.Tensor, torch.Tensor]] = []
        kept.here().add(self.number, self)

    def refresh(self, request: channel.Forward, fd: int) -> None:
        """On the CPU, a parameter is the shared memory itself. `forward` may write to the others."""
        views, is_as_before = self._inbox.read(request.weights, fd), self._parcel == request.weights
        self._parcel = request.weights  # type: ignore[assignment]
        for tensor, view, slot, wants in zip(
            self.tensors, views, request.weights.slots, request.requires_grad, strict=True
        ):
            is_shared = slot.is_cpu and type(tensor) is nn.Parameter
            if not is_as_before:
                tensor.requires_grad_(False).data = view.to(
                    "cpu" if slot.is_cpu else _context.device(), copy=not is_shared
                )
            elif not is_shared:
                tensor.data.copy_(view)
            tensor.requires_grad = wants
        pairs = zip(self.tensors, views, strict=True)
        self.copied = [(each.data, view) for each, view in pairs if type(each) is nn.Parameter and not each.is_cpu]


class _Aborted(BaseException):
    pass


class Serve(InternalTask):
    """Lasts until the caller has something else for the rank."""

    def perform(
        self,
        snapshot: Snapshot | None,
        tracked: Container[int],
        pack: Callable[[Outcome, dict[int, Reduced]], Packed],
    ) -> Packed:
        self.run()
        return pack(Outcome(FinalState([]), None, None), {})

    def run(self) -> None:
        _context.process.state(_Replica).serve()


class _Replica:
    def __init__(self) -> None:
        assert isinstance(_context.process.parent, Link)
        self._link, self._device = _context.process.parent, _context.device()
        self._inbox, self._outbox = channel.Inbox(), channel.Outbox()
        self._graphs: dict[int, passes.Graph] = {}
        if self._device.type == "cpu":
            channel.keep_freed_memory()

    def serve(self) -> None:
        while True:
            request, descriptors = self._link.next_command()
            try:
                if isinstance(request, channel.Stop):
                    return
                if isinstance(request, channel.Abort):
                    raise _Aborted
                if isinstance(request, channel.Pass):
                    self._run(request, descriptors)
            except _Aborted:
                self._link.report(channel.Contribution())
            except BaseException as error:
                self._link.report(channel.Contribution(error=errors.CapturedError.capture(error)))
            finally:
                for fd in descriptors:
                    os.close(fd)

    def _run(self, request: channel.Pass, descriptors: list[int]) -> None:
        graphs, modules = request.dropped
        for number in graphs:
            self._graphs.pop(number, None)
        if modules:
            kept.here().release(modules)
        parts = self._inbox.take(request.parcel, descriptors.pop(0), self._device)
        inputs = passes.leaves_from(parts, request.inputs, request.split)
        mode = SplitMode(request.split, self._exchange, self._device, is_forward=isinstance(request, channel.Forward))
        mode.likely_dim = request.likely_dim
        if isinstance(request, channel.Forward):
            (copy := kept.here().values[request.module]).refresh(request, descriptors.pop(0))
            arguments = _unpack(request, inputs, descriptors)
            rng.GlobalState.from_bytes(request.random_state).restore()
            with request.modes.entered():
                _, graph, positions = passes.forward(mode, copy.module, arguments, inputs, copy.tensors)
            mode.finish(graph.outputs, positions)
            is_needed, graph.copied = bool(positions), copy.copied
        else:
            assert isinstance(request, channel.Backward)
            for weight, view in (earlier := self._graphs[request.graph]).copied:
                weight.copy_(view)
            with request.modes.entered():
                graph = passes.backward(mode, earlier, request, inputs)
            graph.copied = earlier.copied
            mode.finish(graph.outputs)
            if not (request.retain_graph or earlier.is_shared):
                del self._graphs[request.graph]
            is_needed = request.create_graph
        if is_needed:
            self._graphs[request.number] = graph

    def _exchange(
        self, trace: Trace, parts: list[torch.Tensor], placements: list[Placement], to_all: bool
    ) -> list[Any]:
        parcel = self._outbox.write([*parts, *trace.samples])
        self._link.report(channel.Contribution(trace.operations, parcel), [self._outbox.fd])
        if not to_all:
            return []
        answer, descriptors = self._link.next_command()
        if not isinstance(answer, channel.JoinedParts):
            raise _Aborted
        return self._inbox.take(answer.parcel, descriptors[0], self._device)


def _unpack(request: channel.Forward, inputs: list[torch.Tensor], descriptors: list[int]) -> Any:
    with contextlib.ExitStack() as stack:
        stack.callback(_INPUTS.reset, _INPUTS.set(inputs))
        if request.is_plain:
            return pickle.loads(request.arguments)
        received = checked.Received(request.arguments, descriptors.copy())
        descriptors.clear()
        return received.unpack()
