"""Runs a graph as a series of stages. Each is planned when it is first reached, for the tensors that it then finds.

What an operator returns that runs by itself cannot be known beforehand, so the stages of a graph form a tree.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from torchferry._compat import dispatch
from torchferry._parallel import costs, dispatcher, gradients, storage, tensor, views
from torchferry._parallel.calls import ModuleCall
from torchferry._parallel.compiled import segments, stages
from torchferry._parallel.compiled.graph import Graph, GraphNode, Sizes, TensorRef
from torchferry._parallel.compiled.planner import Planner
from torchferry._parallel.compiled.stages import GraphStage
from torchferry._parallel.mode import SplitMode
from torchferry._parallel.placement import Replicated
from torchferry._parallel.replicas import LOCK, Replicas
from torchferry._parallel.tensor import SplitTensor

#: The stages of this many sets of sizes are kept. Sequence lengths may differ in every step.
_MOST_SHAPES = 1 << 10


class _Branches(dict[tuple[int, ...], dict[tuple[Any, ...], tuple[GraphStage, "_Branches"]]]):
    """The stages that may come next, by the tensors that they depend on and then by the forms of those."""


class GraphRunner:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._first = functools.lru_cache(_MOST_SHAPES)(lambda *_: _Branches())

    @dispatch.never_compile
    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Runs the graph. It empties `inputs`, so that what a backward pass has used can be freed."""
        run = _Run(self._graph, inputs)
        inputs.clear()
        hints = run.call and (run.call.batch_dim, *run.call.batches)
        branches = self._first(run.sizes.key, hints, run.replicas and run.replicas.number)
        start: int | None = 0
        while start is not None:
            with LOCK:
                stage, branches = dispatch.without_modes(run.run_stage, branches, start)
            if stage.alone is not None:
                run.run_alone(stage.alone)
            for number in stage.unneeded:
                run.tensors.pop(number, None)
            start = stage.next
        if self._graph.writes:
            run.write_inputs()
        return [run.given(each) for each in self._graph.outputs]


class _Run:
    """One call of a graph."""

    def __init__(self, graph: Graph, inputs: list[Any]) -> None:
        self._graph, self.sizes = graph, Sizes(graph, inputs)
        self.tensors = {
            ref.number: each for ref, each in zip(graph.inputs, inputs, strict=True) if type(ref) is TensorRef
        }
        self.tensors.update(graph.constants)
        self._mode = mode = next((each for each in dispatch.modes() if isinstance(each, SplitMode)), None)
        self.call: ModuleCall | None = None if mode is None else mode.current_call()
        split = (each._ferry_storage.replicas for each in inputs if tensor.is_split(each))
        self.replicas: Replicas | None = next(split, None)
        if self.replicas is None and self.call is not None:
            if self.call.cost is not None and not graph.is_backward:
                self._add_to(self.call.cost)
            with LOCK:
                self.replicas = self.call.replicas_for_a_start(graph.device)

    def _add_to(self, cost: costs.CallCost) -> None:
        """Adds the graph's work. It counts as few operators, since the host runs it as a few segments."""
        graph = self._graph
        shapes = [self.sizes.geometry(geometry).shape for geometry, _ in graph.tensors]
        for node in graph.nodes:
            if not node.operator.is_view:
                cost.work += costs.products_of(node.operator.name, [shapes[each] for each in node.operands])
                cost.work += sum(math.prod(shapes[each]) for each in node.used_results)
            cost.operators += not node.is_fusible
        trained = (self.tensors[each] for each in graph.weights if self.tensors[each].requires_grad)
        cost.weights.update((dispatch.storage_id(each), each.numel()) for each in trained)

    def given(self, value: Any) -> Any:
        return self.tensors[value.number] if type(value) is TensorRef else self.sizes.of(value)

    def run_stage(self, branches: _Branches, start: int) -> tuple[GraphStage, _Branches]:
        """Runs the next stage, except for its node that runs by itself."""
        (stage, _), tensors = (found := self._stage_among(branches, start)), self.tensors
        for plan, inputs, outputs in stage.calls:
            given = [tensors[each.number] if type(each) is TensorRef else each for each in inputs]
            if isinstance(plan, bytes):
                results = segments.run(plan, given, rank=0, device=self._graph.device)
            else:
                assert self.replicas is not None
                results = plan.run(self.replicas, given)
            tensors.update(zip(outputs, results, strict=True))
        for number in stage.kept:
            tensors[number] = tensors.pop(~number)
        for node in stage.views:
            self.run_node(node)
        gradients.start_sums(tensors[each]._ferry_storage for each in stage.finished)
        for number in stage.due:
            storage.add_up(tensors[number]._ferry_storage, to_all=True)
        return found

    def run_alone(self, node: GraphNode) -> None:
        """Runs a node under our mode alone.

        In a graph's first call torch adds one that would take split operands past it.
        """
        if self._mode is None or dispatch.count_modes() == 1:
            self.run_node(node)
        else:
            dispatch.without_modes(dispatch.call_under, self._mode, self.run_node, [node], {})

    def run_node(self, node: GraphNode) -> None:
        args, kwargs = node.arguments(self.given)
        result = views.view(node.operator, args, kwargs) if node.operator.is_view else None
        if result is None:
            # A segment may have chosen other strides than the compiler has expected.
            result = (torch.reshape if node.target is torch.ops.aten.view.default else node.target)(*args, **kwargs)
        pairs = zip(node.results, result if node.returns_list else [result], strict=True)
        self.tensors.update((number, each) for number, each in pairs if number is not None)

    def write_inputs(self) -> None:
        """Does the graph's writes to its inputs, such as new running statistics, with one wait for all of them."""
        sources = [self.tensors[node.operands[1]] for node in self._graph.writes]
        with LOCK:
            storage.finish_sums(list(dict.fromkeys(each._ferry_storage for each in sources if tensor.is_split(each))))
        for node in self._graph.writes:
            self.run_node(node)

    def _stage_among(self, branches: _Branches, start: int) -> tuple[GraphStage, _Branches]:
        for numbers, by_forms in branches.items():
            if (found := by_forms.get(self._forms_of(numbers))) is not None:
                return found
        planner = Planner(self._graph, self.sizes, self.tensors.keys(), self._settled, self.call, self.replicas)
        found = stages.plan(planner, start), _Branches()
        branches.setdefault(tuple(planner.seen), {})[self._forms_of(planner.seen)] = found
        return found

    def _forms_of(self, numbers: Sequence[int]) -> tuple[Any, ...]:
        key: list[Any] = []
        found = [
            each if type(each := self.tensors[number]) is not SplitTensor else self._settled(number)
            for number in numbers
        ]
        dispatcher.describe(found, key, [])
        return tuple(key)

    def _settled(self, number: int) -> torch.Tensor:
        """Returns a tensor as it is now: plain, or shared among this run's processes as its wrapper's form says."""
        found: torch.Tensor = self.tensors[number]
        if type(found) is SplitTensor:
            memory = found._ferry_storage
            if memory.layout is not found._ferry_form.layout:
                storage.settle(memory)
                tensor.note_replication(found)
            is_in_some = type(layout := memory.layout) is Replicated and layout.processes < memory.replicas.size
            if layout is None or is_in_some or tensor.is_one_row(found) or memory.replicas is not self.replicas:
                self.tensors[number] = found = tensor.alias(found)
        return found
