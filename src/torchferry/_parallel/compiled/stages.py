"""A stage: a segment and all that happens before the next one. This works out which tensors each has to make."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torchferry._parallel import dispatcher
from torchferry._parallel.compiled import segments
from torchferry._parallel.compiled.graph import GraphNode, TensorRef
from torchferry._parallel.compiled.planner import Planner
from torchferry._parallel.operation import Operation, Recipe
from torchferry._parallel.placement import Partial
from torchferry._parallel.plans import Compute
from torchferry._parallel.program import Output


class SegmentCall(NamedTuple):
    #: The plan of all processes, or the description of a segment for the caller alone.
    plan: Compute | bytes
    inputs: list[Any]
    outputs: list[int]


class GraphStage(NamedTuple):
    """One stage of a graph. The runner acts on its fields in this order."""

    calls: list[SegmentCall]
    #: The results that were kept as `~number` until the end, and now get their own numbers. Under those, later stages
    #: would have taken them for split values, which they are not.
    kept: list[int]
    views: list[GraphNode]
    #: The gradients that can be added up from now on, and the sums that every process needs now.
    finished: list[int]
    due: list[int]
    #: A node that runs by itself, as it would without the compiler.
    alone: GraphNode | None
    unneeded: list[int]
    #: The position of the next stage's first node. None at the end of the graph.
    next: int | None


def plan(planner: Planner, start: int) -> GraphStage:
    end, graph, existing = planner.advance(start), planner.graph, planner.existing
    is_last = end == len(graph.nodes)
    alone = None if is_last or planner.is_full or planner.due else graph.nodes[end]
    # What the backward pass needs of a mask, say, stays in the processes too.
    bases = [each for each in dict.fromkeys(map(graph.base_of, graph.results)) if each not in existing]
    by_rows = planner.with_rows_in_use(each for each in bases if ~each not in existing)
    kept = [each for each in bases if ~each in existing or each in by_rows]
    live = _live(planner, end, planner.made, kept)
    shared = [each for each in planner.made if each in live]
    needed = graph.results if is_last else alone.operands if alone else []
    missing, views = _views_for(planner, needed, [*shared, *(kept if is_last else ())])
    own = [each for each in missing if not _is_for_all(planner, each, is_last=is_last)]
    shared += [each for each in missing if each not in own]
    calls = [_for_all(planner, shared, by_rows)] if shared or by_rows else []
    calls += [_for_the_caller(planner, own)] if own else []

    sums = [each for each in shared if not (value := planner.value(each)).whole and type(value.form.layout) is Partial]
    returned = [each for each in sums if _is_only_returned(planner, each, end)]
    # Sums that are no larger come along with those that are due, so that a batch normalization ends only one segment.
    largest = max((planner.value(each).form.nbytes for each in planner.due), default=0)
    due = [_stored(planner, each, shared) for each in planner.due]
    due += [each for each in sums if each not in returned and planner.value(each).form.nbytes <= largest]

    new = [*shared, *own, *(each for node in (*views, *([alone] if alone else [])) for each in node.used_results)]
    after = end + (alone is not None)
    live = _live(planner, after, new, kept)
    unneeded = [] if is_last else [each for each in (*existing, *new) if each >= 0 and each not in live]
    finished = returned if planner.is_full else []
    return GraphStage(calls, kept if is_last else [], views, finished, due, alone, unneeded, None if is_last else after)


def _live(planner: Planner, start: int, coming: Iterable[int], kept: Collection[int]) -> set[int]:
    """Returns the tensors that the nodes from `start` on need, with those that the missing ones are computed from."""
    graph, at_hand = planner.graph, {*planner.existing, *coming}
    live = {each for node in graph.nodes[start:] for each in node.operands}
    live.update(each for each in graph.results if graph.base_of(each) not in kept)
    for node in reversed(graph.nodes[:start]):
        if any(each in live and each not in at_hand for each in node.results):
            live.update(node.operands)
    return live


def _stored(planner: Planner, number: int, coming: Collection[int]) -> int:
    """Returns the tensor's number if it is going to exist, or else that of the nearest one that it is a view of."""
    graph = planner.graph
    while number not in planner.existing and number not in coming:
        if not (node := graph.nodes[graph.makers[number]]).operator.is_view:
            break
        number = node.operands[0]
    return number


def _views_for(planner: Planner, needed: Iterable[int], coming: Collection[int]) -> tuple[list[int], list[GraphNode]]:
    """Returns the tensors to compute, and the views to take after that, for the `needed` tensors to exist."""
    graph, missing, positions = planner.graph, [], set()
    for number in needed:
        if (base := _stored(planner, number, coming)) not in planner.existing and base not in coming:
            missing.append(base)
        while number != base:
            positions.add(graph.makers[number])
            number = graph.nodes[graph.makers[number]].operands[0]
    return list(dict.fromkeys(missing)), [graph.nodes[at] for at in sorted(positions)]


def _is_only_returned(planner: Planner, number: int, start: int) -> bool:
    """Whether the nodes from `start` on only take views of it."""
    return all(
        all(_is_only_returned(planner, each, start) for each in node.used_results)
        if (node := planner.graph.nodes[at]).operator.is_view
        else at < start
        for at in planner.graph.users[number]
    )


def _is_for_all(planner: Planner, number: int, *, is_last: bool) -> bool:
    """Whether every process is to compute a tensor. A result such as a weight's cast then need not travel."""
    graph, value = planner.graph, planner.value(number)
    if not value.whole or value.is_from_sum:
        return True
    geometry, device = planner.expected(number)
    is_written = any(graph.base_of(node.operands[1]) == number for node in graph.writes)
    is_usual = geometry.nbytes > 0 and geometry == geometry.packed() and not geometry.is_broadcast()
    return is_last and planner.has_split_values() and is_usual and device == graph.device and not is_written


def _for_the_caller(planner: Planner, numbers: list[int]) -> SegmentCall:
    segment = segments.describe([planner.whole_step(each) for each in numbers], planner.graph)
    return SegmentCall(
        segment.description, [TensorRef(each[0]) if each[1:] else each[0] for each in segment.inputs], numbers
    )


def _for_all(planner: Planner, numbers: list[int], by_rows: list[int]) -> SegmentCall:
    found = [planner.output(each, by_rows=False) for each in numbers]
    found += [planner.output(each, by_rows=True) for each in by_rows]
    segment, forms = segments.describe([step for step, _ in found], planner.graph), [form for _, form in found]
    replicas, processes = planner.replicas, planner.processes
    assert replicas is not None and processes is not None
    operands = [each for each in segment.inputs if each[1:]]
    args = [segment.description, [planner.tensor(each[0]) if each[1:] else each[0] for each in segment.inputs]]
    kwargs = {"rank": segments.RANK, "device": replicas.device}
    op = Operation(dispatcher.operator_of(segments.run), args, kwargs, None, None, None)
    compute = Compute(op, Recipe(processes, [share for _, share in operands], None, {}), replicas)
    compute.define(
        replicas, [Output(at, form.geometry, form.layout) for at, form in enumerate(forms)], forms, planner.work
    )
    return SegmentCall(compute, [TensorRef(number) for number, _ in operands], [*numbers, *(~each for each in by_rows)])
