"""Follows the rows through a graph, from one node on, until a collective or an operator that cannot be split is due.

It asks the same rules as the dispatcher does, with tensors that have no memory, and turns each recipe into a step of a
segment. A value is one of two kinds:

- A split value exists only in parts. If it is needed after the segment, it is one of its outputs.
- Any other value follows from tensors that are whole. It is computed in each segment that needs it, all of it
  or only each process's rows, whichever is needed there. Such are masks, random numbers and the casts of weights.

An input's rows begin as the second kind, and become the first where weights are applied to them. So a wrong guess at
which inputs have rows costs nothing. Views are taken again wherever they are needed, and are never outputs.
"""

from __future__ import annotations

import dataclasses
import fractions
import functools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from torchferry._compat import dispatch
from torchferry._parallel import copies, placement, plans, starts, tensor, views
from torchferry._parallel.calls import ModuleCall
from torchferry._parallel.compiled import segments
from torchferry._parallel.compiled.graph import RESHAPES, Graph, GraphNode, Sizes, Symbolic, TensorRef, filled
from torchferry._parallel.compiled.segments import OperatorName, SegmentStep
from torchferry._parallel.operation import RULES, SAME, TERM, WORKSPACE, Operation, Recipe, Share, as_list
from torchferry._parallel.placement import Form, Geometry, Layout, Partial, Private, Replicated, Rows
from torchferry._parallel.program import ByRank
from torchferry._parallel.randomness import Draw
from torchferry._parallel.replicas import Replicas
from torchferry._parallel.tensor import SplitTensor

_RESHAPE, _EXPAND = OperatorName("aten.reshape.default"), OperatorName("aten.expand.default")


class _Shaped(torch.Tensor):
    """What a rule sees of a whole tensor that does not exist yet."""

    __torch_function__ = dispatch.NO_TORCH_FUNCTION
    __torch_dispatch__ = None  # type: ignore[assignment]


def _shaped(geometry: Geometry, device: torch.device) -> torch.Tensor:
    return dispatch.new_wrapper(_Shaped, *dispatch.wrapper_arguments(*geometry, device))  # type: ignore[no-any-return]


@dataclasses.dataclass
class Value:
    #: The whole tensor, for a rule to look at, and the step that computes it. It is None for a split value.
    whole: tuple[torch.Tensor, SegmentStep] | None = None
    #: The split tensor, and the step that computes each process's part. It is None if the value has no rows.
    parts: tuple[SplitTensor, SegmentStep] | None = None
    is_weight: bool = False
    #: Whether its rows are an input's, and not those of something like `arange` that has the batch's size.
    is_from_input: bool = False
    #: Whether it follows from a sum that every process has. The caller may not use that as a plain tensor yet.
    is_from_sum: bool = False

    @property
    def form(self) -> Form:
        assert self.parts is not None
        return self.parts[0]._ferry_form


class Planner:
    def __init__(
        self,
        graph: Graph,
        sizes: Sizes,
        existing: Collection[int],
        tensor: Callable[[int], torch.Tensor],
        call: ModuleCall | None,
        replicas: Replicas | None,
    ) -> None:
        """`existing` are the numbers of the tensors that the run has, and `tensor` gives one of those."""
        self.graph, self._sizes, self.existing, self.tensor = graph, sizes, existing, tensor
        self._call, self.replicas = call, replicas
        self._values: dict[int, Value] = {}
        self._inputs: dict[object, SegmentStep] = {}
        #: The existing tensors that the planner has looked at, and the split values, other than views, that the segment
        #: makes.
        self.seen: list[int] = []
        self.made: list[int] = []
        #: How many processes take part in the segment, and its work. None until it has a split step.
        self.processes: int | None = None
        self.work = 0
        #: The partial sums that the next node needs complete. If there are none, that node runs by itself, unless the
        #: segment has ended only because it `is_full` of gradients.
        self.due: list[int] = []
        self.is_full = False

    def advance(self, start: int) -> int:
        """Returns the position of the first node that is not part of the segment."""
        graph, gradient_bytes = self.graph, 0
        gradients = set(map(graph.base_of, graph.results)) if graph.is_backward else set()
        for at in range(start, len(graph.nodes)):
            # The gradients so far can be added up while the next segment runs.
            self.is_full = gradient_bytes >= copies.BUCKET_BYTES
            if self.is_full or not self._add(node := graph.nodes[at]):
                return at
            forms = (self._values[each].form for each in gradients.intersection(node.results) if each in self.made)
            gradient_bytes += sum(form.nbytes for form in forms if type(form.layout) is Partial)
        return len(graph.nodes)

    def value(self, number: int) -> Value:
        """Returns the value with this number. One from before the segment is worked out again unless it exists."""
        pending = [number]
        while number not in self._values:
            if pending[-1] in self._values:
                pending.pop()
            elif pending[-1] in self.existing:
                self._values[pending[-1]] = self._existing_value(pending[-1])
            else:
                node = self.graph.nodes[self.graph.makers[pending[-1]]]
                missing = [each for each in node.operands if each not in self._values]
                pending += missing
                if not missing and not self._add(node):
                    raise AssertionError(f"{node.target} was part of an earlier segment.")
        return self._values[number]

    def _existing_value(self, number: int) -> Value:
        self.seen.append(number)
        if type(found := self.tensor(number)) is SplitTensor:
            how = found._ferry_form.placement
            if type(how) is Replicated:
                step = self._input(number, None)
                value = Value((_shaped(Geometry.of(found), found.device), step), is_from_sum=True)
                return self._with_likely_rows(value, functools.partial(segments.cut, step))
            share = {Rows: how, Partial: TERM, Private: WORKSPACE}.get(type(how))
            return Value(parts=(found, self._input(number, share)))
        is_weight = number in self.graph.weights or starts.is_weight(found)
        value = Value((found, self._input(number, None)), is_weight=is_weight, is_from_input=not is_weight)
        return self._with_likely_rows(value, functools.partial(self._input, number))

    def _input(self, *which: Any, key: object = None) -> SegmentStep:
        """Returns the step for an input of the segment. `which` is a tensor's number and its share, or else a size."""
        return self._inputs.setdefault(key or which, SegmentStep(None, list(which)))

    def _with_likely_rows(self, value: Value, step_for: Callable[[Rows], SegmentStep]) -> Value:
        assert value.whole is not None
        whole, call, replicas = value.whole[0], self._call, self.replicas
        if value.is_weight or call is None or replicas is None or whole.device != replicas.device or not whole.numel():
            return value
        if (start := starts.likely(call, whole.shape)) is not None and whole.stride(start.dim):
            rows, geometry = start.lead(replicas.size).rows, Geometry.of(whole).packed()
            value.parts = (
                self._split_tensor(geometry, placement.chunks_for(geometry, rows), whole.device),
                step_for(rows),
            )
        return value

    def _split_tensor(self, geometry: Geometry, layout: Layout | None, device: torch.device) -> SplitTensor:
        assert layout is not None and self.replicas is not None
        form = placement.form_of(geometry, layout, geometry, device, self.replicas.number)
        memory: Any = types.SimpleNamespace(layout=form.layout)
        return tensor.wrap(memory, form)

    def _add(self, node: GraphNode) -> bool:
        """Returns False if the node cannot be part of the segment."""
        if not node.is_fusible:
            return False
        operands = [self.value(each) for each in node.operands]
        if all(each.whole for each in operands):
            self._add_whole(node, operands)
            return True
        shown: Any = [each.whole or each.parts for each in operands]
        return self._add_split(node, self._parts_of(node, operands, [each[0] for each in shown]))

    def _add_split(self, node: GraphNode, parts: list[tuple[SplitTensor, SegmentStep]] | None) -> bool:
        if parts is None:
            return False
        if not node.operator.is_view:
            if self.processes not in (None, count := parts[0][0]._ferry_form.placement.processes):  # type: ignore[union-attr]
                return False
            self.processes = count
            self.made += node.used_results
            self.work += sum(each.numel() for each, _ in parts)
        self._values.update((number, Value(parts=each)) for number, each in zip(node.used_results, parts, strict=True))
        return True

    def _add_whole(self, node: GraphNode, operands: list[Any]) -> None:
        shown = [each.parts[0] if each.parts else each.whole[0] for each in operands]
        parts = self._parts_of(node, operands, shown) if any(each.parts for each in operands) else None
        if parts and any(type(each._ferry_form.placement) is not Rows for each, _ in parts):
            parts = None
        is_from_input = any(each.is_from_input for each in operands)
        has_weight = any(each.is_weight for each in operands)
        if has_weight and any(each.parts and each.is_from_input for each in operands) and self._add_split(node, parts):
            return
        is_weight = has_weight and all(each.is_weight or not (each.is_from_input or each.parts) for each in operands)
        steps = self._results(node, self._step(node, [each.whole[1] for each in operands], {}))
        for at, (number, step) in enumerate(zip(node.used_results, steps, strict=True)):
            whole, is_from_sum = _shaped(*self.expected(number)), any(each.is_from_sum for each in operands)
            value = Value((whole, step), parts[at] if parts else None, is_weight, is_from_input, is_from_sum)
            self._values[number] = (
                value if parts else self._with_likely_rows(value, functools.partial(segments.cut, step))
            )

    def expected(self, number: int) -> tuple[Geometry, torch.device]:
        geometry, device = self.graph.tensors[number]
        return self._sizes.geometry(geometry), device

    def _parts_of(
        self, node: GraphNode, operands: list[Value], shown: list[Any]
    ) -> list[tuple[SplitTensor, SegmentStep]] | None:
        """Returns the parts of each result that is used, or None if the processes cannot compute them by themselves."""
        remaining = iter(shown)
        args, kwargs = node.arguments(lambda each: next(remaining) if type(each) is TensorRef else self._sizes.of(each))
        if node.operator.is_view:
            return self._views_of(node, operands[0], args, kwargs)
        assert self.replicas is not None
        op = Operation(node.operator, args, kwargs, None, Draw.NOTHING, self._context(node, operands))
        recipe = plans.recipe_for(op, node.operator.rule or RULES.get(node.operator.name), self.replicas)
        if not op.has_rows() and not (isinstance(recipe, Recipe) and recipe.outputs is TERM):
            self.due = [each for each, how in zip(node.operands, op.placements, strict=True) if type(how) is Partial]
            return None
        if not isinstance(recipe, Recipe):
            return None
        if not all(each.whole for each in operands) and (move := plans.move_for(op, recipe)):
            self.due = [] if move.gathered else [node.operands[at] for at in move.summed]
            return None
        shares: Any = recipe.outputs if type(recipe.outputs) is list else [recipe.outputs] * len(node.results)
        used = [(number, share) for number, share in zip(node.results, shares, strict=False) if number is not None]
        results = [self._result(number, share, recipe) for number, share in used]
        if WORKSPACE in shares or any(each is None for each in results):
            return None
        self.work += plans.work_of(op)
        wanted = [self._operand(each, share) for each, share in zip(operands, recipe.wanted, strict=True)]
        steps = self._results(node, self._step(node, wanted, recipe.changes, recipe.through))
        found: list[Any] = []
        for result, step, (_, share) in zip(results, steps, used, strict=True):
            dtype = placement.accumulating(result.dtype) if share is TERM else result.dtype  # type: ignore[union-attr]
            found.append(
                (result, SegmentStep(segments.cast, [step, dtype]) if share is TERM or recipe.through else step)
            )
        return found

    def _context(self, node: GraphNode, operands: list[Value]) -> bool:
        """Whether a node indexes the rows with `arange`.

        The index has no values yet, so the node that makes it tells.
        """
        rows = operands[0].form.placement if operands[0].parts else None
        if "indices" not in node.operator.schema.arguments or not node.operator.context or not isinstance(rows, Rows):
            return False
        index = dict(enumerate(node.operator.named(node.args, node.kwargs)["indices"])).get(rows.dim)
        at = None if index is None else self.graph.makers.get(self.graph.base_of(index.number))
        if at is None or (maker := self.graph.nodes[at]).operator.name != "prims::iota":
            return False
        shape, stride, offset, _ = self.expected(index.number)[0]  # type: ignore[union-attr]
        steps = [(size, step) for size, step in zip(shape, stride, strict=True) if size > 1]
        return (maker.kwargs["start"], maker.kwargs["step"], offset, steps) == (0, 1, 0, [(rows.size, 1)])

    def _result(self, number: int, share: Share, recipe: Recipe) -> SplitTensor | None:
        geometry, device = self.expected(number)
        if share is None or geometry.is_broadcast() or not geometry.is_packed() or geometry.offset:
            return None
        if share is SAME:
            return self._split_tensor(geometry, Replicated(recipe.processes), device)
        if share is TERM and geometry.nbytes:
            layout = Partial(recipe.processes, geometry.dtype, recipe.precision or geometry.dtype)
            return self._split_tensor(geometry, layout, device)
        if isinstance(share, Rows) and geometry.nbytes and geometry.shape[share.dim :][:1] == (share.size,):
            return self._split_tensor(geometry, placement.chunks_for(geometry, share), device)
        return None

    def _operand(self, value: Value, share: Share) -> SegmentStep:
        how = value.form.placement if value.parts else None
        if value.parts and (how == share or not (value.whole or type(how) is Replicated)):
            return value.parts[1]
        step = (value.whole or value.parts)[1]  # type: ignore[index]
        if isinstance(share, Rows):
            is_plain_input = value.whole and not step.function and not value.is_from_sum
            return self._input(step.args[0], share) if is_plain_input else segments.cut(step, share)
        return segments.term(step) if share is TERM else step

    def _views_of(
        self, node: GraphNode, source: Value, args: Any, kwargs: Any
    ) -> list[tuple[SplitTensor, SegmentStep]] | None:
        if source.parts is None or (found := views.view(node.operator, args, kwargs)) is None:
            return None
        results = [each for each, number in zip(as_list(found), node.results, strict=True) if number is not None]
        whole, step = source.parts
        rows, name = source.form.placement, node.operator.name
        if node.target is torch.ops.aten.view.dtype:
            return None
        if isinstance(rows, Rows) and name in RESHAPES:
            return [(found, self._reshaped(node, step, found._ferry_form.placement))]
        dim = node.operator.named(args, kwargs).get("dim")
        if isinstance(rows, Rows) and name != "unsqueeze" and dim is not None and dim % whole.dim() == rows.dim:
            # A process does not know which of its rows a slice means, unless that is all of them.
            return [(results[0], step)] if results[0].shape == whole.shape else None
        return list(zip(results, self._results(node, self._step(node, [step], {})), strict=True))

    def _reshaped(self, node: GraphNode, source: SegmentStep, rows: Rows | None) -> SegmentStep:
        shape = [self._size(each) for each in self.graph.tensors[node.used_results[0]][0].shape]
        if rows is not None:
            whole = self.graph.tensors[node.used_results[0]][0].shape[rows.dim]
            shape[rows.dim] = self._size(whole, [rows.outer * count for count in rows.counts])
        return SegmentStep(_EXPAND if node.operator.name == "expand" else _RESHAPE, [source, shape])

    def _step(
        self, node: GraphNode, operands: list[SegmentStep], changes: Mapping[str, Any], through: Any = None
    ) -> SegmentStep:
        if node.operator.name in RESHAPES and node.target is not torch.ops.aten.view.dtype:
            return self._reshaped(node, operands[0], None)
        remaining, names = iter(operands), node.operator.schema.arguments[: len(node.args)]
        original = dict(zip(names, node.args, strict=True)) | node.kwargs
        given = {
            name: filled(value, lambda each: next(remaining) if type(each) is TensorRef else self._size(each))
            for name, value in original.items()
        }
        for name, new in changes.items():
            if type(new) is not ByRank:
                given[name] = new
            elif isinstance(original[name], list):
                given[name] = list(map(self._size, original[name], zip(*new.values, strict=True)))
            else:
                given[name] = self._size(original[name], new.values)
        function, args = OperatorName(str(node.target)), [given.pop(name) for name in names]
        if through is None:
            return SegmentStep(function, args, given)
        return SegmentStep(
            getattr(through, "func", through), [*getattr(through, "args", ()), function, segments.RANK, *args], given
        )

    def _size(self, whole: Any, by_rank: Sequence[Any] = ()) -> Any:
        """Returns an argument, or what each process has in its place. One that may vary becomes an input."""
        own = ByRank(tuple(by_rank)) if by_rank else self._sizes.of(whole)
        if type(whole) is not Symbolic:
            return own
        shares = tuple(fractions.Fraction(each) / fractions.Fraction(self._sizes.of(whole) or 1) for each in by_rank)
        return self._input(own, key=(whole, shares))

    def _results(self, node: GraphNode, step: SegmentStep) -> list[SegmentStep]:
        used = [at for at, number in enumerate(node.results) if number is not None]
        return [SegmentStep(operator.getitem, [step, at]) for at in used] if node.returns_list else [step]

    def with_rows_in_use(self, numbers: Iterable[int]) -> list[int]:
        """Returns those of these whole values whose rows the split values need. A guess at the others' may be wrong."""
        used = segments.needed_by([self._values[each].parts[1] for each in self.made])  # type: ignore[index]
        values = ((each, self._values.get(each)) for each in numbers)
        found = [each for each, value in values if value and value.whole and value.parts and value.parts[1] in used]
        return [each for each in found if self._values[each].form.placement.processes == self.processes]  # type: ignore[union-attr]

    def has_split_values(self) -> bool:
        return self.processes is not None or any(not each.whole or each.is_from_sum for each in self._values.values())

    def whole_step(self, number: int) -> SegmentStep:
        whole = self.value(number).whole
        assert whole is not None
        return whole[1]

    def output(self, number: int, *, by_rows: bool) -> tuple[SegmentStep, Form]:
        """Returns a value as an output of the segment.

        Unless it is split or wanted `by_rows`, each process keeps it all.
        """
        value = self.value(number)
        if value.parts and (by_rows or not value.whole):
            return value.parts[1], value.form
        assert value.whole is not None and self.replicas is not None
        self.processes = self.processes or self.replicas.size
        geometry, device = self.expected(number)
        return value.whole[1], self._split_tensor(geometry.packed(), Replicated(self.processes), device)._ferry_form
