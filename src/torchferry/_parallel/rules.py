"""The operators that treat each row by itself, and where the rows are in their results.

`layers` and `indexing` have more of them, and `reductions` has those that sum over rows. An operator that has no rule,
or whose rule declines, is given whole tensors. Views need no rule: see `placement`.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torchferry._parallel import kernels, placement, tensor
from torchferry._parallel.operation import (
    TERM,
    WORKSPACE,
    Lead,
    Operation,
    Recipe,
    Run,
    Share,
    Steps,
    broadcast_to,
    local_sizes,
    rule,
)
from torchferry._parallel.placement import Geometry, Rows
from torchferry._parallel.program import ByRank


def dims_in(value: int | Iterable[int] | None, count: int) -> set[int]:
    """Returns the dimensions that a `dim` argument names, counted from 0. None and an empty list mean all."""
    dims = [value] if isinstance(value, int) else list(value or range(count))
    return {dim % count for dim in dims}


@rule("""
    pointwise _to_copy clone copy copy_ fill fill_ zero_ masked_fill masked_fill_ where empty_like zeros_like ones_like
    full_like rand_like randn_like randint_like bernoulli bernoulli_ normal normal_ uniform_ exponential_ random_
    native_dropout native_dropout_backward complex polar floor_divide floor_divide_ rsub
    elu elu_ elu_backward celu celu_ gelu gelu_ gelu_backward hardtanh hardtanh_ hardtanh_backward hardsigmoid
    hardsigmoid_ hardsigmoid_backward hardswish hardswish_ hardswish_backward hardshrink hardshrink_backward softshrink
    softshrink_backward leaky_relu leaky_relu_ leaky_relu_backward softplus softplus_backward mish mish_ mish_backward
    silu silu_ silu_backward threshold threshold_ threshold_backward _prelu_kernel _prelu_kernel_backward
    prims::fma
""")
def pointwise(op: Operation) -> Recipe | None:
    """The rule of these operators, and of every other that torch tags as pointwise."""
    # torch clones a workspace, since the backward kernel overwrites it. Each process clones its own.
    if op.name == "clone" and (of_workspace := op.workspace()):
        return op.recipe(of_workspace, lambda *_: WORKSPACE, WORKSPACE)
    _, lead, rows = op.lead()
    result = rows.at(rows.dim + max(each.dim() for _, each in op.tensors) - lead.dim())
    return op.recipe(rows, broadcast_to(rows, lead.dim()), result)


@rule("log_sigmoid_forward log_sigmoid_backward")
def _log_sigmoid(op: Operation) -> Recipe | None:
    """The buffer that the forward kernel passes to the backward one has rows on the CPU, and is empty on a GPU."""
    rows = op.lead()[2]
    return op.recipe(rows, lambda _, each: rows if each.numel() else None, rows)


@rule("new_empty new_zeros new_ones new_full new_empty_strided")
def _new(op: Operation) -> Recipe | None:
    """Splits a new tensor that has the batch's size, since it is likely to be filled with rows. Any choice is right.

    For `new_zeros`, `indexing` may name other rows in the context.
    """
    rows = own = op.lead()[2]
    if list((size := op["size"])[rows.dim : rows.dim + 1]) != [rows.size] and not (rows := op.context):
        return None
    if rows.processes != own.processes:
        return None
    changes = {"size": local_sizes(size, rows)}
    if "stride" in op:
        whole = Geometry(tuple(size), tuple(op["stride"]), 0, torch.uint8)
        if not whole.nbytes or whole.is_broadcast() or not whole.is_packed():
            return None
        chunks = placement.chunks_for(whole, rows)
        parts = (placement.local_view(whole, chunks, rank, rows) for rank in range(rows.processes))
        changes["stride"] = ByRank(tuple(part.stride for part in parts))
    return op.recipe(rows, lambda *_: own, rows, changes)


# Along other dimensions


@rule("""
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod cummax cummin
    logcumsumexp sort topk flip roll rot90 glu glu_backward scatter scatter_ argmax argmin aminmax median nanmedian mode
    kthvalue norm linalg_cross _fft_r2c _fft_c2c _fft_c2r slice_scatter prims::rev
""")
def along(op: Operation) -> Recipe | None:
    """The rule of an operator that works along a `dim` other than the rows. A false `keepdim` drops that dimension."""
    _, lead, rows = op.lead()
    dims = dims_in(op["dims"] or op["dim"], lead.dim())
    if rows.dim in dims or any(each.dim() != lead.dim() for _, each in op.tensors if not _is_skipped(op, each)):
        return None
    drops = op["keepdim"] is False or op.name == "count_nonzero"
    dropped = sum(dim < rows.dim for dim in dims) if drops else 0
    return op.recipe(rows, lambda _, each: None if _is_skipped(op, each) else rows, rows.at(rows.dim - dropped))


def _is_skipped(op: Operation, operand: torch.Tensor) -> bool:
    return op.name == "cat" and operand.shape == (0,)


@rule("cat")
def _cat(op: Operation) -> Recipe | Steps | None:
    """Along the rows, the parts need not move if each tensor is some batches that are all shared out alike."""
    _, lead, rows = op.lead()
    if op["dim"] % lead.dim() != rows.dim:
        return along(op)
    batch, sizes = sum(rows.counts), [each.shape[rows.dim] for _, each in op.tensors if not _is_skipped(op, each)]
    if any(size % batch or not size for size in sizes):
        return Steps(functools.partial(_joined, Rows.even(rows.dim, sum(sizes), rows.processes)))

    def wanted(_: str, operand: torch.Tensor) -> Share:
        return None if _is_skipped(op, operand) else rows._replace(outer=operand.shape[rows.dim] // batch)

    return op.recipe(rows, wanted, rows._replace(outer=sum(sizes) // batch))


def _joined(rows: Rows, run: Run, tensors: list[torch.Tensor], dim: int) -> Any:
    whole = run(kernels.joined, [tensor.replicated(each) for each in tensors], dim)
    return run(torch.ops.aten.clone.default, whole, lead=Lead("self", rows))


@rule("multinomial")
def _multinomial(op: Operation) -> Recipe | None:
    _, lead, rows = op.lead()
    return op.recipe(rows, lambda *_: rows, rows) if (lead.dim(), rows.dim) == (2, 0) else None


@rule("stack")
def _stack(op: Operation) -> Recipe | None:
    _, lead, rows = op.lead()
    return op.recipe(rows, lambda *_: rows, rows.at(rows.dim + (op["dim"] % (lead.dim() + 1) <= rows.dim)))


@rule("slice_backward select_backward")
def _put_part(op: Operation) -> Recipe | None:
    _, lead, rows = op.lead()
    sizes = op["input_sizes"]
    dim = op["dim"] % len(sizes)
    new = rows.at(rows.dim + (len(sizes) > lead.dim() and dim <= rows.dim))
    changes: dict[str, Any] = {"input_sizes": local_sizes(sizes, new)}
    if dim == new.dim and list(lead.shape) == list(sizes):
        changes["start"] = 0
    elif dim == new.dim:  # one of several batches that were joined
        batch, (start, end, step) = sum(rows.counts), slice(op["start"], op["end"], op["step"]).indices(sizes[dim])
        if step != 1 or start % batch or sizes[dim] % batch:
            return None
        new = rows._replace(outer=sizes[dim] // batch)
        changes["input_sizes"] = local_sizes(sizes, new)
        for name, bound in ("start", start), ("end", end):
            changes[name] = ByRank(tuple(bound // batch * count for count in rows.counts))
    return op.recipe(rows, lambda *_: rows, new, changes)


@rule("select_scatter")
def _select_scatter(op: Operation) -> Recipe | None:
    name, _, rows = op.lead()
    dim = op["dim"] % op["self"].dim()
    own = rows if name == "self" else rows.at(rows.dim + (dim <= rows.dim))
    part = own.at(own.dim - (dim < own.dim))
    return None if dim == own.dim else op.recipe(rows, lambda name, _: own if name == "self" else part, own)


@rule("repeat")
def _repeat(op: Operation) -> Recipe | None:
    _, source, rows = op.lead()
    if (dim := rows.dim + len(op["repeats"]) - source.dim()) < rows.dim:
        return None
    return op.recipe(rows, lambda *_: rows, Rows(dim, rows.counts, rows.outer * op["repeats"][dim]))


@rule("constant_pad_nd tril triu tril_ triu_ native_layer_norm native_layer_norm_backward")
@rule("_fused_rms_norm _fused_rms_norm_backward")
def _on_last_dims(op: Operation) -> Recipe | None:
    name, lead, rows = op.lead()
    if "pad" in op:
        is_apart = not any(op["pad"][2 * (lead.dim() - 1 - rows.dim) :][:2])
    else:
        is_apart = rows.dim < lead.dim() - (len(op["normalized_shape"]) if "normalized_shape" in op else 2)
    if not is_apart or name in ("weight", "bias"):
        return None
    is_backward = op.name.endswith("backward")
    outputs: Sequence[Share] | Share = [rows, TERM, TERM] if is_backward else rows
    recipe = op.recipe(rows, lambda name, _: None if name in ("weight", "bias") else rows, outputs)
    return op.widened(recipe) if is_backward and any(op["output_mask"][1:]) else recipe


@rule("embedding embedding_dense_backward")
def _embedding(op: Operation) -> Recipe | None:
    name, _, rows = op.lead()
    if name == "weight" or rows.dim >= op["indices"].dim():
        return None
    if "weight" in op:
        return op.recipe(rows, lambda name, _: None if name == "weight" else rows, rows)
    return None if op["scale_grad_by_freq"] else op.widened(op.recipe(rows, lambda *_: rows, TERM))


@rule("diag_embed diagonal_backward diagonal_scatter unfold_backward")
def _before_the_dims(op: Operation) -> Recipe | None:
    """The rule of an operator that adds or drops dimensions, for rows that lie before all those that it touches."""
    _, lead, rows = op.lead()
    sizes = op["input_sizes"]
    count = len(sizes) if sizes is not None else op["self"].dim() + (op.name == "diag_embed")
    if rows.dim >= min(*(op[name] % count for name in ("dim", "dim1", "dim2") if name in op), lead.dim() - 1):
        return None
    return op.recipe(rows, lambda *_: rows, rows, {} if sizes is None else {"input_sizes": local_sizes(sizes, rows)})


@rule("bucketize searchsorted isin")
def _search(op: Operation) -> Recipe | None:
    """Looks each element up in a table. That is the same for all rows, or `searchsorted` has one for each."""
    name, _, rows = op.lead()
    if op.name == "searchsorted" and rows.dim < op["sorted_sequence"].dim() - 1:
        return op.recipe(rows, lambda *_: rows, rows)
    if name not in ("self", "elements") or (op.name == "searchsorted" and op["sorted_sequence"].dim() > 1):
        return None
    return op.recipe(rows, lambda own, _: rows if own == name else None, rows)


@rule("renorm")
def _renorm(op: Operation) -> Recipe | None:
    _, lead, rows = op.lead()
    return op.recipe(rows, lambda *_: rows, rows) if op["dim"] % lead.dim() == rows.dim else None
