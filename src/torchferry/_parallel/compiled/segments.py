"""A segment: some operators that every process runs on its own rows, with no collective between them.

The caller describes a segment once for all ranks. Sizes that may vary are its inputs, so that a new sequence length
gives the same description, and the code that a process has compiled for it serves again.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchferry._compat import compiler
from torchferry._parallel import program
from torchferry._parallel.compiled.graph import Graph, filled, leaves
from torchferry._parallel.placement import Rows
from torchferry._parallel.program import ByRank, OperandSlot

#: It stands for each process's own rank.
RANK = program.OwnRank()


class OperatorName(NamedTuple):
    name: str


@dataclasses.dataclass(eq=False)
class SegmentStep:
    """A call whose arguments may be other steps. One without a function is an input, and `args` say which."""

    function: OperatorName | Callable[..., Any] | None
    args: list[Any]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    order: int = dataclasses.field(default_factory=itertools.count().__next__)


class Segment(NamedTuple):
    description: bytes
    #: The `args` of each input.
    inputs: list[list[Any]]


def describe(outputs: Sequence[SegmentStep], graph: Graph) -> Segment:
    """Describes the segment that computes `outputs`. Only the steps that those need are part of it."""
    steps = sorted(needed_by(outputs), key=lambda step: (step.function is not None, step.order))
    slots = {step: OperandSlot(at) for at, step in enumerate(steps)}

    def slotted(value: Any) -> Any:
        return filled(value, lambda each: slots[each] if type(each) is SegmentStep else program.portable(each))

    inputs = [step.args for step in steps if step.function is None]
    calls = [(step.function, slotted(step.args), slotted(list(step.kwargs.values())), [*step.kwargs]) for step in steps]
    description = len(inputs), calls[len(inputs) :], slotted(list(outputs)), graph.options, bool(graph.symbols)
    return Segment(_interned(pickle.dumps(description)), inputs)


def needed_by(outputs: Sequence[SegmentStep]) -> set[SegmentStep]:
    found, pending = set(outputs), list(outputs)
    while pending:
        step = pending.pop()
        new = {each for each in leaves([step.args, list(step.kwargs.values())]) if type(each) is SegmentStep} - found
        found |= new
        pending += new
    return found


@functools.lru_cache(1 << 10)
def _interned(description: bytes) -> bytes:
    return description


def run(description: bytes, inputs: list[Any], *, rank: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    return _compiled(description, rank, device)([program.for_rank(each, rank) for each in inputs])  # type: ignore[no-any-return]


@functools.lru_cache(1 << 12)
def _compiled(description: bytes, rank: int, device: torch.device) -> Callable[..., Any]:
    *_, options, may_vary = pickle.loads(description)
    return compiler.compiled(function_for(description, rank, device), options, may_vary=may_vary)


def function_for(description: bytes, rank: int, device: torch.device) -> Callable[..., Any]:
    count, calls, outputs, *_ = pickle.loads(description)
    graph = torch.fx.Graph()
    inputs = graph.placeholder("inputs")
    nodes = [graph.call_function(operator.getitem, (inputs, at)) for at in range(count)]

    def own(value: Any) -> Any:
        if type(value) is OperandSlot:
            return nodes[value.position]
        if type(value) is OperatorName:
            return compiler.operator_named(value.name)
        return device if type(value) is torch.device and value.type != "cpu" else program.for_rank(value, rank)

    for function, args, values, names in calls:
        kwargs = dict(zip(names, filled(values, own), strict=True))
        nodes.append(graph.call_function(own(function), tuple(filled(args, own)), kwargs))
    graph.output(tuple(filled(outputs, own)))
    return torch.fx.GraphModule({}, graph).forward


def cut(whole: SegmentStep, rows: Rows) -> SegmentStep:
    """Returns a step that takes each process's rows of a whole tensor.

    It names no size, so it serves for any length.
    """
    counts = [count // math.gcd(*rows.counts) for count in rows.counts]
    starts = ByRank(tuple(itertools.accumulate(counts, initial=0)))
    return SegmentStep(_own_rows, [whole, rows.dim, rows.outer, sum(counts), starts, ByRank(tuple(counts))])


def _own_rows(whole: torch.Tensor, dim: int, outer: int, total: int, start: int, count: int) -> torch.Tensor:
    return torch.unflatten(whole, dim, (outer, total, -1)).narrow(dim + 1, start, count).flatten(dim, dim + 2)


def term(whole: SegmentStep) -> SegmentStep:
    """Returns a step that makes a whole tensor a term of a sum. It must count once, so the replicas add zeros."""
    return SegmentStep(_own_term, [whole, RANK])


def _own_term(whole: torch.Tensor, rank: int) -> torch.Tensor:
    return torch.zeros_like(whole) if rank else whole


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype)
