"""One try at a split call in the caller, and the node that stands for it in the caller's autograd graph."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from torchferry._compat import dispatch
from torchferry._devices import rng
from torchferry._launch import failures
from torchferry._launch.calls import Modes
from torchferry._parallel import channel, passes, replica
from torchferry._parallel.mirror import Mirror, ModuleState, SharedWeights
from torchferry._parallel.mode import SplitMode
from torchferry._parallel.operation import PRIMARY
from torchferry._parallel.replicas import ReplicaError, Replicas
from torchferry._parallel.sharded import MixesRows, NotSplit, Rows, RowSplit, ShardedTensor, place_of, source_line
from torchferry._pickling import pickler
from torchferry._writeback import links


@dataclasses.dataclass
class Choice:
    """Which input decides the split, and along which dimension. Other inputs of the same size there are split too."""

    position: int
    dim: int
    #: The origins of the inputs that turned out not to have rows, such as a mask as long as the batch.
    unwanted: int = 0
    #: Whether inputs and new constants with that size in another dimension are split as well.
    is_generous: bool = False

    def inputs(self, tensors: list[torch.Tensor], split: RowSplit) -> list[channel.Input]:
        found = []
        for at, each in enumerate(tensors):
            origins, rows = PRIMARY if at == self.position else 4 << at, split.guess(each.shape, self.dim)
            if (
                type(each) is nn.Parameter
                or origins & self.unwanted
                or not (self.is_generous or rows == Rows(self.dim))
            ):
                rows = None
            found.append(channel.Input(rows, each.requires_grad and torch.is_grad_enabled(), origins))
        return found


@dataclasses.dataclass
class Usage:
    """For the summary of `torchferry run`."""

    calls: int = 0
    seconds: float = 0.0

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - began


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.holder: list[Any] = [args, kwargs]
        self.walk = passes.walk(self.holder)
        self.tensors: list[torch.Tensor] = list(filter(passes.is_plain_tensor, self.walk.objects))

    def packed(self, replicas: Replicas, stack: contextlib.ExitStack) -> tuple[bytes, bool, list[int]]:
        substitutes = {id(each): (replica.find_input, (at,)) for at, each in enumerate(self.tensors)}
        if (data := pickler.dumps_plain(self.holder, substitutes)) is not None:
            return data, True, []
        payload = replicas.ranks.pack(self.holder, lambda: {"arguments": self.holder}, substitutes=substitutes)
        stack.callback(payload.close)
        return payload.data, False, payload.descriptors


def run(module: nn.Module, mirror: Mirror, arguments: Arguments, choice: Choice, usage: Usage) -> Any:
    """Returns the call's result. If it raises, the module, the arguments and the generators are as they were."""
    replicas, tensors = mirror.replicas, arguments.tensors
    inputs = choice.inputs(tensors, split := RowSplit.of(tensors[choice.position].shape[choice.dim], replicas.size))
    modes = dataclasses.replace(Modes.capture(), inference=False)
    mode = SplitMode(split, replicas.exchange, replicas.device, is_forward=True)
    mode.likely_dim = choice.dim if choice.is_generous else None
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(modes.grad))
        weights, random_state = mirror.refresh(module), rng.GlobalState.capture()
        stack.enter_context(usage.timed())
        data, is_plain, descriptors = arguments.packed(replicas, stack)
        request = channel.Forward(
            next(replicas.numbers),
            modes,
            inputs,
            mode.likely_dim,
            module=mirror.number,
            weights=weights,
            requires_grad=[each.requires_grad and each.is_leaf for each in mirror.tensors],
            random_state=random_state.to_bytes(),
            arguments=data,
            is_plain=is_plain,
        )
        stack.enter_context(replicas.running(request, split, tensors, [mirror.weights.outbox.fd, *descriptors]))
        leaves = passes.leaves_from(_own_parts(tensors, inputs, split), inputs, split)
        links.substitute(arguments.walk, dict(zip(map(id, tensors), leaves, strict=True)), stack)
        given = ModuleState([*arguments.holder[0], *arguments.holder[1].values()], module)
        stack.callback(setattr, sys, "breakpointhook", sys.breakpointhook)
        sys.breakpointhook = _refuse_breakpoint
        try:
            result, graph, positions = passes.forward(mode, module, arguments.holder, leaves, mirror.tensors)
            if given.has_changed():
                raise NotSplit(f"it changes an object that it is given, in {place_of(module.forward)}")
            if mode.first_gather and not mode.has_computed:
                raise MixesRows(mode.first_gather)
            wholes = mode.finish(graph.outputs, positions)
            graph.is_shared = mirror.accept_changes(module, by_all=len(split.counts) == replicas.size)
        except BaseException:
            given.restore()
            mirror.roll_back()
            random_state.restore()
            raise
        choice.unwanted |= mode.unwanted
        everything = [*tensors, *mirror.tensors]
        node = _SplitPass(replicas, request.number, graph, mirror.weights, [everything[at] for at in positions], usage)
        new = dict(zip(map(id, (*leaves, *graph.outputs)), (*tensors, *node.attach(wholes)), strict=True))
        links.substitute(passes.walk(holder := [result]), new, contextlib.ExitStack())
    usage.calls += 1
    return holder[0]


def _own_parts(tensors: Sequence[torch.Tensor], inputs: list[channel.Input], split: RowSplit) -> list[torch.Tensor]:
    return [
        each if how.rows is None else split.cut(each.detach(), how.rows)
        for each, how in zip(tensors, inputs, strict=True)
    ]


def _refuse_breakpoint(*args: object, **kwargs: object) -> NoReturn:
    raise NotSplit(f"it has a breakpoint, at {source_line()}")


class _SplitPass:
    """A pass that the replicas have a graph of too, for as long as this lives. `sources` are its leaves' originals."""

    def __init__(
        self,
        replicas: Replicas,
        number: int,
        graph: passes.Graph,
        weights: SharedWeights,
        sources: list[torch.Tensor],
        usage: Usage,
    ):
        self._replicas, self._number, self._generation, self._usage = replicas, number, replicas.generation, usage
        self._graph: passes.Graph | None = graph
        self._weights, self._sources = weights, sources
        if sources:
            weakref.finalize(self, replicas.drop, number, is_module=False).atexit = False

    def attach(self, wholes: list[Any]) -> list[Any]:
        assert self._graph is not None
        positions = [at for at, each in enumerate(self._graph.outputs) if each is not None and each.requires_grad]
        self._positions, results = positions, list(wholes)
        apply: Any = _SplitCall.apply
        attached = apply(self, [wholes[at] for at in positions], *self._sources) if positions else ()
        for at, each in zip(positions, attached, strict=True):
            results[at] = each
        return results

    def backward(self, gradients: Sequence[torch.Tensor | None]) -> list[Any]:
        replicas, graph, sources = self._replicas, self._graph, self._sources
        if graph is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True the first time."
            )
        given = {at: each.to_dense() for at, each in zip(self._positions, gradients, strict=True) if each is not None}
        if not given:
            return [None] * len(sources)
        creates, tensors = torch.is_grad_enabled(), list(given.values())
        inputs = [
            channel.Input(_rows_of(graph.outputs[at]), creates and each.requires_grad) for at, each in given.items()
        ]
        options: Any = {"retain_graph": dispatch.retains_graph() or graph.is_shared, "create_graph": creates}
        request = channel.Backward(
            next(replicas.numbers),
            Modes.capture(),
            inputs,
            graph.likely_dim,
            graph=self._number,
            outputs=list(given),
            **options,
        )
        mode = SplitMode(graph.split, replicas.exchange, replicas.device, is_forward=False)
        mode.likely_dim = graph.likely_dim
        try:
            with replicas.lock, self._usage.timed():
                if not replicas.are_serving() or replicas.generation != self._generation:
                    raise failures.RankError("A replica has died since this forward pass. Run the step again.")
                replicas.finish_aborting()
                if self._weights.suits(self._weights.tensors):  # one device would see a write through `.data` too
                    self._weights.write()
                with replicas.running(request, graph.split, tensors):
                    leaves = passes.leaves_from(_own_parts(tensors, inputs, graph.split), inputs, graph.split)
                    new = passes.backward(mode, graph, request, leaves)
                    wholes = mode.finish(new.outputs)
        except ReplicaError as failure:
            raise failure.error from None
        except NotSplit as reason:
            raise RuntimeError(f"torchferry.parallel cannot finish this backward pass, because {reason}.") from None
        if not (request.retain_graph or creates):
            self._graph, self._sources = None, []
        if not creates:
            return wholes
        sources = [*sources, *(each for each in tensors if each.requires_grad)]
        return _SplitPass(replicas, request.number, new, self._weights, sources, self._usage).attach(wholes)


def _rows_of(tensor: torch.Tensor) -> Rows | None:
    return tensor.placement if type(tensor) is ShardedTensor and isinstance(tensor.placement, Rows) else None


class _SplitCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: _SplitPass, outputs: list[torch.Tensor], *sources: torch.Tensor) -> Any:
        ctx.node = node
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, None, *ctx.node.backward(gradients)
