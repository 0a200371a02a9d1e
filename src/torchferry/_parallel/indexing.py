"""The rules of operators that select and write by index, as masks, graphs, routing to experts and beam search do.

An index along the rows may name any process's row. Giving the caller whole tensors would be right, but in a graph
network those operators are most of the work. So one of three ways is chosen, from the cheapest down:

    in order     Each process's rows are named in one stretch of the index, as by a mask. Nothing travels, and each
                 process has its own count of the result. It needs the index's values, which the caller reads only
                 where that costs no further wait for a device.
    few          The index names few rows, and only those travel. A selection is a partial sum, in which the other
                 processes' rows are zeros. For a write, every process gets all the values and keeps its own.
    many         The index is shared out. For a selection, every process gets all the rows. An addition gives terms.

The last two look at no value, so their plans serve for any index of that shape. They also serve when a process would
be left with no row, and they share out the result evenly.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from torchferry._compat import autograd
from torchferry._parallel import kernels, rules, tensor
from torchferry._parallel.operation import (
    CONTEXTS,
    TERM,
    AnyRule,
    Lead,
    Operation,
    Recipe,
    Run,
    Share,
    Steps,
    broadcast_to,
    rule,
)
from torchferry._parallel.placement import Rows

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)
_MOST_REMEMBERED = 64


class _Indexed(NamedTuple):
    """The context of an indexing operator. A compiled graph has none, and leaves such cases to the dispatcher."""

    #: The rows of `self` along an indexed dimension. For a `self` without rows, those that its result should get.
    rows: Rows | None
    #: How many of the indices name each process's rows, if they do so in order.
    counts: tuple[int, ...] | None = None


class _RecentRows(dict[tuple[int, int], Rows]):
    """The rows that were indexed of late, by dimension and size. They are a hint only.

    A graph's nodes, or the gradient of a selection, are added up in a new tensor of that size. It gets the same rows.
    """

    def note(self, rows: Rows) -> None:
        self.pop((rows.dim, rows.size), None)
        self[rows.dim, rows.size] = rows
        if len(self) > _MOST_REMEMBERED:
            del self[next(iter(self))]

    def find(self, sizes: Iterable[tuple[int, int]]) -> Rows | None:
        return next(filter(None, map(self.get, sizes)), None)


def _recent(given: dict[str, Any]) -> _RecentRows:
    """Returns those of the replicas that have the split operands. Other replicas may be more processes."""
    operands = (each for each in (*given.values(), *given.get("indices", ())) if type(each) is tensor.SplitTensor)
    return (
        _RecentRows() if (found := next(operands, None)) is None else found._ferry_storage.replicas.state(_RecentRows)
    )


def _indices_of(given: Any) -> dict[int, torch.Tensor]:
    if "indices" in given:
        return {dim: each for dim, each in enumerate(given["indices"]) if each is not None}
    return {given["dim"] % max(given["self"].dim(), 1): given["index"]}


def _context_of(given: dict[str, Any]) -> _Indexed | bool:
    """Returns True if the index for the rows is `arange`, which a compiled graph can tell too."""
    target, indices = given["self"], _indices_of(given)
    if "dim" in given and not -target.dim() <= given["dim"] < target.dim():
        return False
    if any(each.dtype in _MASKS for each in indices.values()):
        return _Indexed(None)
    if not isinstance(rows := tensor.placement_of(target), Rows):
        # A broadcast target is the zeros of `_added`, whose result must stay a partial sum.
        sizes = ((dim, size) for dim, size in enumerate(target.shape) if dim in indices and target.stride(dim))
        return _Indexed(_recent(given).find(sizes))
    if rows.dim not in indices:
        return _Indexed(None)
    _recent(given).note(rows)
    if "sparse_grad" in given or "src" in given or (numbers := _readable(indices[rows.dim], rows)) is None:
        return _Indexed(rows)
    if numbers.min() < -rows.size or numbers.max() >= rows.size:  # whole tensors raise at once, as on one device
        return False
    if "indices" in given and len(numbers) == rows.size and numbers.equal(torch.arange(rows.size).to(numbers.dtype)):
        return True
    return _Indexed(rows, _counts_in_order(numbers, rows))


def _readable(index: torch.Tensor, rows: Rows) -> torch.Tensor | None:
    """Returns the values of an index that runs along one dimension, if they are worth a wait or need none."""
    if index.numel() < 2 or index.numel() != max(index.shape):
        return None
    is_plain, is_training = type(index) is torch.Tensor, torch.is_grad_enabled() or autograd.is_in_backward()
    is_free = is_plain and (index.is_cpu or "_ferry_is_from_mask" in vars(index))
    # An index as long as the rows is `arange`, or reorders the beams of a cache that is far too large to travel.
    if not is_free and (index.numel() != rows.size or (is_training and not is_plain)):
        return None
    return (tensor.read(index) if type(index) is tensor.SplitTensor else index).cpu().flatten()


def _counts_in_order(numbers: torch.Tensor, rows: Rows) -> tuple[int, ...] | None:
    ends = torch.tensor([0, *itertools.accumulate(rows.counts)])
    owners = torch.bucketize(numbers.contiguous(), ends, right=True) - 1
    found, counts = owners.unique_consecutive(return_counts=True)
    is_in_order = rows.outer == 1 and len(found) == rows.processes and found.tolist() == [*range(rows.processes)]
    return tuple(counts.tolist()) if is_in_order else None


def _indexing(names: str) -> Callable[[AnyRule], AnyRule]:
    CONTEXTS.update(dict.fromkeys(names.split(), _context_of))
    return rule(names)


CONTEXTS["new_zeros"] = lambda given: _recent(given).find(enumerate(given["size"]))


def _are_few(op: Operation, rows: Rows) -> bool:
    index, *others = _indices_of(op).values()
    return not others and index.dim() == 1 and 0 < 2 * len(index) <= rows.size and rows.outer == 1


def _rerun(op: Operation, *, in_place: bool = True) -> Callable[..., Any]:
    """Returns `again(run, given, lead=None, **changes)`, which dispatches the operator with other arguments.

    It keeps no tensor of `op`, since a plan outlives its first call.
    """
    call, names, keywords = op.operator.overload, op.operator.schema.arguments[: len(op.args)], [*op.kwargs]
    if not in_place and op.operator.schema.written:
        call = op.operator.functional()

    def again(run: Run, given: dict[str, Any], lead: Lead | None = None, **changes: Any) -> Any:
        given = given | changes
        return run(call, *(given[name] for name in names), lead=lead, **{name: given[name] for name in keywords})

    return again


def _with_rows(run: Run, value: torch.Tensor, rows: Rows) -> Any:
    return run(aten.clone.default, value, lead=Lead("self", rows))


def _is_split_along(value: torch.Tensor, dim: int) -> bool:
    return isinstance(rows := tensor.placement_of(value), Rows) and rows.dim == dim


# Across the processes


def _selection(op: Operation, rows: Rows) -> Steps | None:
    """Selects rows of `self` by an index that may name any process's."""
    again, indices, dim, processes = _rerun(op), _indices_of(op), rows.dim, rows.processes
    is_listed, at = "indices" in op, max(indices, key=lambda at: indices[at].numel())

    def few(run: Run, **given: Any) -> Any:
        index = _indices_of(given)[dim]
        terms = run(kernels.selected, given["self"], index, dim, is_listed)
        return _with_rows(run, terms, Rows.even(dim, len(index), processes)) if len(index) > 1 else terms

    def many(run: Run, **given: Any) -> Any:
        given["self"], index = tensor.replicated(given["self"]), _indices_of(given)[at]
        if not is_listed:
            own = dim if index.dim() > 1 else 0
            lead = None if _is_split_along(index, own) else Lead("index", Rows.even(own, index.shape[own], processes))
            return again(run, given, lead)
        listed = list(given["indices"])
        if not any(isinstance(tensor.placement_of(each), Rows) for each in listed):
            own = index.shape.index(max(index.shape))
            listed[at] = _with_rows(run, index.to(given["self"].device), Rows.even(own, index.shape[own], processes))
        return again(run, given, indices=listed)

    if op.name != "gather" and op["self"].is_floating_point() and _are_few(op, rows):
        return Steps(few)
    return Steps(many) if indices[at].numel() > 1 and not op.name.startswith("_unsafe") else None


@rule("kernels.selected")
def _selected(op: Operation) -> Recipe | None:
    if not isinstance(rows := tensor.placement_of(op["input"]), Rows):
        return None
    through = functools.partial(kernels.selected_if_held, rows)
    return op.recipe(rows, lambda name, _: rows if name == "input" else None, TERM, through=through)


def _where_held(op: Operation, rows: Rows, kernel: Callable[..., Any]) -> Recipe | None:
    through = functools.partial(kernel, 1 if "indices" in op else 2, rows)
    recipe = op.recipe(rows, lambda name, _: rows if name == "self" else None, rows, through=through)
    return recipe if rows.outer == 1 else None


def _added(op: Operation) -> Steps | None:
    """Adds to `self` by an index that may name any of its rows. Each process adds its own values to zeros."""
    again, is_in_place = _rerun(op, in_place=False), bool(op.operator.schema.written)
    rows, has_rows = op.context.rows, isinstance(tensor.placement_of(op["self"]), Rows)

    def add(run: Run, **given: Any) -> Any:
        target = given["self"]
        terms = again(run, given, self=torch.zeros((), dtype=target.dtype, device=target.device).expand(target.shape))
        result = run(aten.add_.Tensor if is_in_place else aten.add.Tensor, target, terms)
        return result if is_in_place or has_rows or not tensor.is_split(result) else _with_rows(run, result, rows)

    return Steps(add) if op["self"].dtype is not torch.bool else None


def _needs_steps(op: Operation) -> bool:
    """Whether the result of an addition by index must be something else than a new partial sum."""
    return bool(op.context) and bool(op.operator.schema.written or op.context.rows)


# With an index for one dimension


@_indexing("index_select")
def _index_select(op: Operation) -> Recipe | Steps | None:
    name, _, rows = op.lead()
    dim = op["dim"] % max(op["self"].dim(), 1)
    if name != "self" or dim != rows.dim:
        return op.recipe(rows, lambda own, _: rows if own == name else None, rows if name == "self" else rows.at(dim))
    if not op.context or op["index"].dim() != 1:
        return None
    if (counts := op.context.counts) is None:
        return _selection(op, rows)
    through = functools.partial(kernels.own_indices, 2, rows)
    return op.recipe(
        rows, lambda own, _: rows if own == "self" else Rows(0, counts), Rows(dim, counts), through=through
    )


@_indexing("gather")
def _gather(op: Operation) -> Recipe | Steps | None:
    name, lead, rows = op.lead()
    if op["dim"] % lead.dim() != rows.dim:
        return rules.along(op)
    if name == "index":
        return op.recipe(rows, lambda own, _: rows if own == "index" else None, rows)
    return _selection(op, rows) if op.context and op["index"].dim() == lead.dim() else None


@rule("index_copy")
def _index_copy(op: Operation) -> Recipe | None:
    rows = tensor.placement_of(op["self"])
    if isinstance(rows, Rows) and op["dim"] in (rows.dim, rows.dim - op["self"].dim()):
        return _where_held(op, rows, kernels.written_if_held)
    return _along_another_dim(op)


@rule("index_fill index_reduce")
def _along_another_dim(op: Operation) -> Recipe | None:
    name, lead, rows = op.lead()
    if name == "index" or op["dim"] % lead.dim() == rows.dim:
        return None
    return op.recipe(rows, lambda own, _: rows if own in ("self", "source") else None, rows)


@_indexing("index_add index_add_ scatter_add scatter_add_")
def _add_by_index(op: Operation) -> Recipe | Steps | None:
    name, _, rows = op.lead()
    dim, is_vector = op["dim"] % op["self"].dim(), "source" in op
    if dim != rows.dim and not (is_vector and name == "index"):
        return _along_another_dim(op) if is_vector else rules.along(op)
    if isinstance(own := tensor.placement_of(op["self"]), Rows) and (own.dim != dim or not op.context):
        return None
    if isinstance(own, Rows) and is_vector and (counts := op.context.counts):
        shares = {"self": own, "index": Rows(0, counts), "source": Rows(dim, counts)}
        return op.recipe(own, lambda name, _: shares[name], own, through=functools.partial(kernels.own_indices, 2, own))
    if isinstance(own, Rows) and is_vector and _are_few(op, own):
        return _where_held(op, own, kernels.added_if_held)
    if _needs_steps(op):
        return _added(op)
    shares = {"index": rows.at(0 if is_vector else dim), "source": rows.at(dim), "src": rows}
    return op.widened(op.recipe(rows, lambda name, _: shares.get(name, TERM), TERM))


@_indexing("scatter_reduce scatter_reduce_")
def _reduce_by_index(op: Operation) -> Recipe | Steps | None:
    _, lead, rows = op.lead()
    if op["dim"] % lead.dim() != rows.dim:
        return rules.along(op)
    target, source = op["self"], op["src"]
    is_usual = source.shape == op["index"].shape and source.dtype is target.dtype and source.dim() == target.dim()
    if not (op.context and is_usual and source.is_floating_point()) or op["reduce"] == "prod":
        return None
    reduce = _extremes_by_index if op["reduce"] in ("amax", "amin") else _sums_by_index
    is_in_place = bool(op.operator.schema.written)

    def steps(run: Run, **given: Any) -> Any:
        result = reduce(run, **given)
        return run(aten.copy_.default, given["self"], result) if is_in_place else result

    return Steps(steps)


def _extremes_by_index(run: Run, self: Any, dim: int, index: Any, src: Any, reduce: str, include_self: bool) -> Any:
    tables = run(kernels.extremes, src, index, dim % src.dim(), list(self.shape), reduce)
    values, marks = run(kernels.reduced, tensor.replicated(tables), reduce, [0], False, None, None)
    if include_self:
        return run((aten.maximum if reduce == "amax" else aten.minimum).default, self, values)
    return run(aten.where.self, marks == 0, values, self)


def _sums_by_index(run: Run, self: Any, dim: int, index: Any, src: Any, reduce: str, include_self: bool) -> Any:
    sums = run(aten.scatter_add.default, self if include_self else torch.zeros_like(self), dim, index, src)
    if include_self and reduce == "sum":
        return sums
    ones = torch.ones_like(src, dtype=torch.int64)
    counts = run(aten.scatter_add.default, torch.full_like(self, include_self, dtype=torch.int64), dim, index, ones)
    return run(aten.where.self, counts > 0, sums / counts.clamp(min=1) if reduce == "mean" else sums, self)


@rule("kernels.extremes")
def _extremes(op: Operation) -> Recipe | None:
    rows = op.lead()[2]
    return op.recipe(rows, lambda *_: rows, Rows(0, (1,) * rows.processes)) if rows.dim == op["dim"] else None


# With a list of indices


@_indexing("index index_put index_put_ _unsafe_index _unsafe_index_put")
@_indexing("_unsafe_masked_index _unsafe_masked_index_put_accumulate")
def _index(op: Operation) -> Recipe | Steps | None:
    """`x[:, columns]`, `table[tokens]`, `x[arange(len(x)), positions]` and `x[edges]`, and assignments to them."""
    name, lead, rows = op.lead()
    if isinstance(own := tensor.placement_of(op["self"]), Rows):
        name, rows = "self", own
    indices = _indices_of(op)
    if any(each.dtype in _MASKS for each in indices.values()):
        return _with_masks(op)
    count = max(each.dim() for each in indices.values())
    start = min(indices) if max(indices) - min(indices) == len(indices) - 1 else 0  # where their dimensions go
    dims, through = op["self"].dim() - len(indices) + count, None
    accumulates = op["accumulate"] or op.name.endswith("accumulate")
    # `selected` are the rows of what the indices select.
    if name == "self" and rows.dim not in indices:
        kept = rows.dim - sum(dim < rows.dim for dim in indices)
        selected = rows.at(kept + count if kept >= start else kept)
    elif name == "self":
        numbers, at = indices[rows.dim], op.operator.schema.arguments.index("indices")
        if op.context is True:
            selected, through = rows, functools.partial(kernels.own_rows_indexed, at, rows.dim)
        elif not op.context or "mask" in op:
            return None
        elif op.context.counts:
            selected, through = Rows(0, op.context.counts), functools.partial(kernels.own_indices, at, rows)
        elif "values" not in op:
            return _selection(op, rows)
        elif accumulates and _are_few(op, rows):
            return _where_held(op, rows, kernels.added_if_held)
        else:
            is_many = accumulates and op.name.startswith("index")
            return _added(op) if is_many else _where_held(op, rows, kernels.written_if_held)
        selected = selected.at(start + numbers.shape.index(selected.size) + count - numbers.dim())
    else:
        selected = rows.at(rows.dim - lead.dim() + (start + count if name == "indices" else dims))
    is_among_indices = start <= selected.dim < start + count
    if name != "self" and not is_among_indices:
        others = [dim for dim in range(op["self"].dim()) if dim not in indices]
        name, rows = "self", rows.at(others[selected.dim - count if selected.dim >= start else selected.dim])
    of_table: Share = TERM if "values" in op else None
    if name != "self" and accumulates and op.name.startswith("index") and _needs_steps(op):
        return _added(op)
    if name != "self" and "values" in op and (not accumulates or op.operator.schema.written):
        return None

    def wanted(argument: str, operand: torch.Tensor) -> Share:
        if argument == "self":
            return rows if name == "self" else of_table
        if argument in ("values", "mask"):
            return broadcast_to(selected, dims)(argument, operand)
        return broadcast_to(selected.at(selected.dim - start), count)(argument, operand) if is_among_indices else None

    if "values" not in op:
        return op.recipe(rows, wanted, selected, through=through)
    recipe = op.recipe(rows, wanted, rows if name == "self" else TERM, through=through)
    return recipe if name == "self" else op.widened(recipe)


# With masks


def _with_masks(op: Operation) -> Steps | None:
    """Replaces each mask with the numbers of its true elements. On one device that is a wait for the device too."""
    again, target, dim = _rerun(op), op["self"], 0
    for each in op["indices"]:
        is_mask = each is not None and each.dtype in _MASKS
        if is_mask and (each.dtype is torch.uint8 or not each.dim() or each.shape != target.shape[dim:][: each.dim()]):
            return None
        dim += each.dim() if is_mask else 1
    trailing, fill = target.dim() - dim, aten.masked_fill_ if op.operator.schema.written else aten.masked_fill

    def filled(run: Run, self: Any, indices: list[Any], values: Any, **_: Any) -> Any:
        [mask] = (each for each in indices if each is not None)
        return run(fill.Tensor, self, mask.to(self.device)[(..., *[None] * trailing)], values)

    def by_numbers(run: Run, **given: Any) -> Any:
        indices: list[Any] = []
        for each in given["indices"]:
            indices += _true_elements(each) if each is not None and each.dtype is torch.bool else [each]
        return again(run, given, indices=indices)

    is_one_number = "values" in op and not op["values"].dim() and op["values"].dtype is target.dtype
    is_one_mask = len(_indices_of(op)) == 1 and op["indices"][-1] is not None
    return Steps(filled if is_one_number and is_one_mask and not op["accumulate"] else by_numbers)


def _true_elements(mask: torch.Tensor) -> list[torch.Tensor]:
    found = list((tensor.read(mask) if type(mask) is tensor.SplitTensor else mask).nonzero().unbind(1))
    for each in found:
        vars(each)["_ferry_is_from_mask"] = True
    return found


def _leading(mask: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Returns a mask for a tensor of this shape, less the last dimensions along which it is only broadcast."""
    mask = mask.expand(shape)
    while mask.dim() > 1 and not mask.stride(-1):
        mask = mask[..., 0]
    return mask


@rule("masked_select masked_scatter masked_scatter_backward")
def _masked(op: Operation) -> Steps | None:
    target, mask = op.tensors[0][1], op["mask"]
    if mask.dtype is not torch.bool or torch.broadcast_shapes(mask.shape, target.shape) != target.shape:
        return None
    if "source" in op:
        return Steps(_masked_scatter) if op["source"].dtype is target.dtype else None
    return Steps(_masked_scatter_backward if "sizes" in op else _masked_select)


def _masked_select(run: Run, self: Any, mask: Any) -> Any:
    return run(aten.index.Tensor, self, [_leading(mask, self.shape)]).reshape(-1)


def _masked_scatter(run: Run, self: Any, mask: Any, source: Any) -> Any:
    indices = _true_elements(_leading(mask, self.shape))
    shape = torch.Size([len(indices[0]), *self.shape[len(indices) :]])
    values = source.reshape(-1)[: shape.numel()].view(shape)
    return run(aten.index_put.default, self.contiguous(), indices, values)


def _masked_scatter_backward(run: Run, grad_output: Any, mask: Any, sizes: list[int]) -> Any:
    selected = _masked_select(run, grad_output, mask)
    missing = torch.Size(sizes).numel() - len(selected)
    return (torch.nn.functional.pad(selected, (0, missing)) if missing else selected).view(sizes)
