"""A forward and a backward pass, as the caller and each replica run them on their own rows."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from torchferry._compat import dispatch
from torchferry._parallel.channel import Backward, Input
from torchferry._parallel.mode import SplitMode
from torchferry._parallel.sharded import NotSplit, RowSplit, ShardedTensor, dense_strides, place_of
from torchferry._writeback import links, placement

_READER = links.Reader(links.Scope(follows_code=False))


@dataclasses.dataclass
class Graph:
    """One process's autograd graph of a pass. The caller's own graph has a single node in its place."""

    split: RowSplit
    leaves: list[torch.Tensor]
    outputs: list[Any]
    #: That of its mode, for a checkpoint that runs the forward pass again.
    likely_dim: int | None
    #: Whether it has a reentrant checkpoint, which hides leaves and works only with `backward`.
    is_reentrant: bool = False
    #: Whether something else shares its nodes, so that a backward pass must not free them.
    is_shared: bool = False
    #: In a replica: the weights that it has copied to its device, each with the caller's values.
    copied: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()


def walk(root: object) -> links.LinkWalk:
    """Through a call's arguments or its result."""
    found = links.LinkWalk({"": root}, lambda obj: {} if isinstance(obj, nn.Module) else _READER.searched(obj, bool))
    list(found)
    return found


def is_plain_tensor(obj: object) -> bool:
    return type(obj) in (torch.Tensor, nn.Parameter) and placement.is_dense(obj)  # type: ignore[arg-type]


def leaves_from(parts: list[torch.Tensor], inputs: list[Input], split: RowSplit) -> list[torch.Tensor]:
    leaves = []
    for part, (rows, requires_grad, origins) in zip(parts, inputs, strict=True):
        part, strides = part.detach(), dense_strides(part)
        # torch chooses operations by strides, so the caller's part must lie as a replica's does after its journey.
        if part.is_inference() or part.stride() != strides:
            part = part.new_empty_strided(part.shape, strides).copy_(part)
        leaf = part if rows is None else ShardedTensor.of(part, rows, split, origins)
        leaves.append(leaf.requires_grad_(requires_grad))
    return leaves


@contextlib.contextmanager
def _own_casts() -> Iterator[None]:
    """Autocast would reuse the weights that it has cast in an earlier call, and with them that call's graph."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


def forward(
    mode: SplitMode, module: nn.Module, arguments: Any, inputs: list[torch.Tensor], state: list[torch.Tensor]
) -> tuple[Any, Graph, list[int]]:
    """Returns the result, the graph, and the positions of the graph's leaves among `inputs` and `state`."""
    own = [each.local if type(each) is ShardedTensor else each for each in inputs]
    mode.protected = dict.fromkeys(map(dispatch.storage_id, own), "an input")
    mode.protected |= {dispatch.storage_id(each): "a parameter" for each in state if type(each) is nn.Parameter}
    mode.equal = {*map(dispatch.storage_id, (*own, *state))}
    known = {id(each): at for at, each in enumerate((*inputs, *state))}
    trainable = {key for each in (*inputs, *state) if each.requires_grad and each.is_leaf and (key := id(each))}
    first = dispatch.next_node_number()
    with _own_casts(), mode:
        result = dispatch.call_directly(module, *arguments)
    outputs = [each for each in walk([result]).objects if isinstance(each, torch.Tensor) and id(each) not in known]
    reached, is_reentrant = _leaves_of(outputs, first)
    if not reached <= trainable:
        what = "a tensor that needs a gradient, and that is neither an input nor one of its weights"
        raise NotSplit(f"it uses {what}, in {place_of(module.forward)}")
    positions, everything = sorted(known[key] for key in (trainable if is_reentrant else reached)), [*inputs, *state]
    return (
        result,
        Graph(mode.split, [everything[at] for at in positions], outputs, mode.likely_dim, is_reentrant),
        positions,
    )


def _leaves_of(outputs: list[torch.Tensor], first: int) -> tuple[set[int], bool]:
    """Their ids, with 0 for a node from before the call, and whether there is a reentrant checkpoint."""
    nodes = [each.grad_fn for each in outputs if each.grad_fn is not None]
    leaves, seen = {id(each) for each in outputs if each.is_leaf and each.requires_grad}, set(nodes)
    for node in nodes:
        if hasattr(node, "variable"):
            leaves.add(id(node.variable))
        elif dispatch.node_number(node) < first:
            leaves.add(0)
        else:
            new = {each for each, _ in node.next_functions if each is not None} - seen
            seen |= new
            nodes += new
    return leaves, any(node.name() == "CheckpointFunctionBackward" for node in nodes)


def backward(mode: SplitMode, graph: Graph, request: Backward, gradients: list[torch.Tensor]) -> Graph:
    """The new graph's outputs are the gradients of the leaves. With `create_graph`, it can be differentiated too."""
    outputs = [graph.outputs[at] for at in request.outputs]
    graph.is_shared |= request.create_graph
    retain = request.retain_graph or graph.is_shared
    with _own_casts(), dispatch.without_gradient_hooks(graph.leaves), mode:
        if graph.is_reentrant and not request.create_graph:
            found = _accumulated(graph.leaves, outputs, gradients, retain)
        else:
            found = torch.autograd.grad(
                outputs, graph.leaves, gradients, retain, request.create_graph, allow_unused=True
            )
    leaves = [*graph.leaves, *(each for each in gradients if each.requires_grad)]
    return Graph(graph.split, leaves, list(found), graph.likely_dim, is_shared=True)


def _accumulated(leaves: list[torch.Tensor], outputs: list[Any], gradients: list[torch.Tensor], retain: bool) -> Any:
    before = [each.grad for each in leaves]
    try:
        for each in leaves:
            each.grad = None
        torch.autograd.backward(outputs, gradients, retain)
        return [each.grad for each in leaves]
    finally:
        for each, gradient in zip(leaves, before, strict=True):
            each.grad = gradient
