"""What each process runs for a function on its own rows, and for that function's backward pass."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchferry import _context
from torchferry._compat import autograd, dispatch
from torchferry._devices import rng
from torchferry._graph.tensors import checksum
from torchferry._parallel.functions import payloads
from torchferry._parallel.placement import Rows


class NotRowwise(RuntimeError):
    """The function cannot be called on parts. The message says why, and has the function as its unnamed subject."""


@dataclasses.dataclass(frozen=True)
class FunctionCall:
    """All about a call but its tensors. Those are first the arguments', and then the ones that the function reaches."""

    #: It unpacks to a function of the arguments' tensors.
    payload: bytes
    #: Whether a call leaves what the function reaches as it was, so that one unpacked copy can serve for many.
    is_reusable: bool
    arguments: int
    #: For each tensor, whether it needs a gradient, and whether it is a copy, which a write would not get back from.
    needs_gradient: tuple[bool, ...]
    is_copy: tuple[bool, ...]
    #: The rows of each result. The last stand for all further results.
    results: tuple[Rows, ...]
    #: The type of device and the dtype, under autocast.
    autocast: tuple[str, torch.dtype] | None
    #: The generator that each process may draw from for itself, as `GlobalState` names it, if there is one.
    own_generator: str | None


@dataclasses.dataclass
class InCaller:
    """What only the caller's kernel is told of the running call, and what it tells."""

    #: The function itself, so that its side effects happen, unless the caller too must use a copy.
    function: Callable[..., Any] | None = None
    is_first: bool = False
    has_written: bool = False
    has_drawn: bool = False
    #: How the results are nested, and which of them are tensors.
    structure: Any = None


class LocalGraph(NamedTuple):
    inputs: list[torch.Tensor]
    results: list[torch.Tensor]


def forward(rank: int, call: FunctionCall, operands: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Returns a workspace that holds the function's graph, and then its results."""
    own = _context.process.state(InCaller) if rank == 0 else InCaller()
    count, needs_graph = call.arguments, any(call.needs_gradient)
    with dispatch.as_in_a_new_thread(), torch.set_grad_enabled(needs_graph), contextlib.ExitStack() as stack:
        if call.autocast is not None:
            # A cast that autocast had kept would belong to an earlier call's graph.
            stack.enter_context(torch.autocast(*call.autocast, cache_enabled=False))
        # The first call writes to copies, if it writes at all, so that it can then be made on whole tensors.
        inputs = [
            (each.detach().clone() if own.is_first and is_copy else each.detach()).requires_grad_(needs_gradient)
            for each, needs_gradient, is_copy in zip(operands, call.needs_gradient, call.is_copy, strict=True)
        ]
        spares = inputs[count:]
        if own.function is not None:
            inputs[count:] = operands[count:]
        if rank:
            function = payloads.unpack_in_replica(call.payload, inputs[count:], is_reusable=call.is_reusable)
        else:
            function = own.function or payloads.unpack(call.payload, inputs[count:])
        watched = [(at, each) for at, each in enumerate(inputs) if own.is_first or call.is_copy[at]]
        before = [_stamp(each, own) for _, each in watched]
        try:
            with _watching_draws(call.own_generator, own):
                leaves, nesting = dispatch.tree_flatten(function(*inputs[:count]))
        finally:
            written = [at for (at, each), stamp in zip(watched, before, strict=True) if _stamp(each, own) != stamp]
            own.has_written = not all(call.is_copy[at] for at in written)
            for at in (at for at in written if at >= count and own.is_first):  # The function itself has the originals.
                inputs[at].detach().copy_(spares[at - count].detach())
        if any(call.is_copy[at] for at in written):
            raise NotRowwise("writes to a tensor that is not split. Have it return that result instead")
        own.structure = nesting, [each is not None for each in leaves]
        results = [each for each in leaves if each is not None]
        for at, each in enumerate(results):
            rows = call.results[min(at, len(call.results) - 1)]
            if not torch.is_tensor(each) or each.shape[rows.dim : rows.dim + 1] != (rows.outer * rows.counts[rank],):
                raise NotRowwise("returns something that does not have the rows. Reduce over them outside it")
        memories = set(map(dispatch.storage_id, inputs))
        if own.is_first and not written and not memories.isdisjoint(map(dispatch.storage_id, results)):
            raise NotRowwise("returns its argument or a view of it. Return a copy instead")
    vars(workspace := torch.empty(0))["graph"] = LocalGraph(inputs, results)
    # The processes take each stored tensor to have its memory to itself.
    taken, parts = {dispatch.storage_id(each) for each in operands}, []
    for each in results:
        parts.append(each.detach().clone() if dispatch.storage_id(each) in taken else each.detach())
        taken.add(dispatch.storage_id(each))
    return (workspace, *parts)


@contextlib.contextmanager
def _watching_draws(allowed: str | None, own: InCaller) -> Iterator[None]:
    before = rng.GlobalState.capture()
    yield
    changed = before.differences(rng.GlobalState.capture())
    own.has_drawn = bool(changed)
    if changed - {allowed}:
        raise NotRowwise("draws random numbers, which would not be one device's. Pass them in as an argument")


def _stamp(tensor: torch.Tensor, own: InCaller) -> object:
    """Native code writes without telling torch. Reading an accelerator's memory is a wait, so it is done only once."""
    return autograd.version_of(tensor), checksum(tensor) if tensor.is_cpu or own.is_first else None


def graph_in(workspace: torch.Tensor) -> LocalGraph:
    graph: LocalGraph = vars(workspace)["graph"]
    return graph


def backward(rank: int, given: Sequence[int], keeps_graph: bool, operands: list[Any]) -> tuple[torch.Tensor, ...]:
    """Returns a gradient for each input that needs one, and then a flag for each that says whether it was used.

    Args:
        given: The positions of the results whose gradients follow the workspace in `operands`.
    """
    (inputs, results), gradients = graph_in(operands[0]), operands[1:]
    inputs = [each for each in inputs if each.requires_grad]
    pairs = [(results[at], each) for at, each in zip(given, gradients, strict=True) if results[at].requires_grad]
    found: Sequence[torch.Tensor | None] = [None] * len(inputs)
    if pairs:
        with dispatch.as_in_a_new_thread(), _watching_draws(None, InCaller()):
            roots, seeds = zip(*pairs, strict=True)
            found = torch.autograd.grad(roots, inputs, seeds, retain_graph=keeps_graph, allow_unused=True)
    flags = torch.ones(len(inputs), device=inputs[0].device)
    for at in (at for at, each in enumerate(found) if each is None):
        flags[at].zero_()
    if rank == 0:
        _context.process.state(InCaller).structure = [each is not None for each in found]
    # A gradient may be another one, or be broadcast.
    pairs = list(zip(inputs, found, strict=True))
    return (
        *(torch.zeros_like(each) if own is None else torch.empty_like(each).copy_(own) for each, own in pairs),
        flags,
    )
