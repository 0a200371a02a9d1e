"""The rules of products, and of the kernels that have a batch dimension: convolution, attention and recurrent layers.

Each kind of device has its own kernels for the last two. What those hand to their backward kernels, such as seeds and
workspaces, stays in the process that has made it.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchferry._compat import autograd, dispatch
from torchferry._parallel import kernels, placement, tensor, whole
from torchferry._parallel.operation import (
    CALLERS,
    CONTEXTS,
    RULES,
    SAME,
    TERM,
    WORKSPACE,
    Operation,
    Recipe,
    Share,
    broadcast_to,
    local_sizes,
    rule,
)
from torchferry._parallel.placement import Rows
from torchferry._parallel.program import ByRank


def _contraction(op: Operation, letters: Mapping[str, str], result: str) -> Recipe | None:
    name, lead, rows = op.lead()
    if any(op[own].dim() != len(each) for own, each in letters.items()) or lead.dim() > len(letters.get(name, result)):
        return None
    letter = letters.get(name, result[len(result) - lead.dim() :])[rows.dim]
    output: Share = rows.at(result.index(letter)) if letter in result else TERM
    if "b" in result and letter != "b" and _are_split_apart(op, letters):
        # This is attention over a sequence that was taken for the batch. Declining lets the split begin anew.
        return None

    def wanted(name: str, operand: torch.Tensor) -> Share:
        if name in letters:
            return rows.at(letters[name].index(letter)) if letter in letters[name] else None
        return broadcast_to(output, len(result))(name, operand) if isinstance(output, Rows) else TERM

    recipe = op.recipe(rows, wanted, output)
    if recipe is None or output is not TERM or lead.dtype not in kernels.HALVES:
        return recipe
    if lead.is_cpu or op.name != "mm":
        return op.widened(recipe)
    # Casting the operands would take a weight's gradient off the tensor cores.
    if hasattr(torch.ops.aten.mm, "dtype") and dispatch.has_kernel(torch.ops.aten.mm.dtype, lead.device.type):
        return recipe._replace(through=kernels.in_float32, sum_dtype=lead.dtype)
    return op.widened(recipe)


def _are_split_apart(op: Operation, letters: Mapping[str, str]) -> bool:
    found = [(tensor.placement_of(op[name]), each) for name, each in letters.items()]
    return len({each[rows.dim] for rows, each in found if isinstance(rows, Rows)} - {"b"}) > 1


for _name, _letters, _result in (
    ("mm", {"self": "mk", "mat2": "kn"}, "mn"),
    ("addmm", {"mat1": "mk", "mat2": "kn"}, "mn"),
    ("bmm", {"self": "bmk", "mat2": "bkn"}, "bmn"),
    ("baddbmm", {"batch1": "bmk", "batch2": "bkn"}, "bmn"),
    ("mv", {"self": "mk", "vec": "k"}, "m"),
    ("addmv", {"mat": "mk", "vec": "k"}, "m"),
    ("dot", {"self": "k", "tensor": "k"}, ""),
):
    RULES[_name] = functools.partial(_contraction, letters=_letters, result=_result)


@rule("_grouped_mm")
def _grouped_product(op: Operation) -> Recipe | None:
    """Applies each expert's matrix to its own stretch of the rows, or computes the gradients of those matrices."""
    name, _, rows = op.lead()
    if op["offs"] is None or op["bias"] is not None or op["self"].dim() != 2 or rows.outer > 1:
        return None
    is_gradient = op["mat2"].dim() == 2
    dims = {"self": 1, "mat2": 0} if is_gradient else {"self": 0}
    if dims.get(name) != rows.dim:
        return None
    return op.recipe(
        rows,
        lambda name, _: rows.at(dims[name]) if name in dims else None,
        TERM if is_gradient else rows,
        through=functools.partial(kernels.own_groups, rows),
    )


#: These decompositions are not unique. An accelerator picks its algorithm, and so their signs, by the batch's size.
_NOT_UNIQUE = ("svd", "eig", "qr", "ldl")
_VECTORS = ("pivots", "LU_pivots", "tau", "input2")


@rule("matrices cholesky cholesky_inverse cholesky_solve triangular_solve geqrf ormqr lu_unpack")
def _matrices(op: Operation) -> Recipe | None:
    """The rule of these operators, and of all in `linalg` that work on each matrix of a batch."""
    _, lead, rows = op.lead()
    first = op.tensors[0][1]
    # What `lstsq` returns depends on all the matrices. The error of a check names a matrix by its place in the batch.
    if op.name in ("linalg_lstsq", "_linalg_check_errors") or op["check_errors"] or rows.dim >= first.dim() - 2:
        return None
    if not lead.is_cpu and any(word in op.name for word in _NOT_UNIQUE):
        return None
    if op.name in whole.BY_STRIDES and not first.is_contiguous():  # a process's part may be contiguous all the same
        return None
    for name, each in op.tensors:
        is_vector = name in _VECTORS and op.name != "cholesky_solve"
        is_vector |= op.name == "_linalg_solve_ex" and each.shape == first.shape[:-1]
        if each.dim() and each.shape[: -1 if is_vector else -2] != first.shape[:-2]:
            return None
    return op.recipe(rows, lambda _, each: rows if each.dim() else None, rows)


@rule("_cdist_forward _euclidean_dist _cdist_backward")
def _distances(op: Operation) -> Recipe | None:
    """The rows are those of the first set of points, or a batch of sets."""
    name, lead, rows = op.lead()
    one, other = op["x1"], op["x2"]
    if one.shape[:-2] != other.shape[:-2] or rows.dim == lead.dim() - 1 or lead.dim() != one.dim():
        return None
    if rows.dim < one.dim() - 2:
        return op.recipe(rows, lambda *_: rows, rows)
    # By default the kernel picks its formula by the number of points, and the two differ by more than rounding.
    may_differ = op["p"] == 2 and op.name == "_cdist_forward" and not op["compute_mode"] and one.shape[-2] > 25
    return None if name == "x2" or may_differ else op.recipe(rows, lambda own, _: None if own == "x2" else rows, rows)


#: These arguments may lack the batch dimension, or have it with size 1.
_MASKS = ("attn_mask", "attn_bias")


def batched(
    op: Operation, dims: Mapping[str, int | Share], outputs: Sequence[int | Share], sizes: str = "", features: int = 0
) -> Recipe | None:
    """The rule of a kernel with a batch dimension. `dims` and `outputs` say where each argument and output has it.

    `sizes` names an argument that holds the batch's size, and `features` is how many dimensions must follow it.
    """
    if (rows := op.workspace()) is None:
        name, lead, rows = op.lead()
        if dims.get(name) != rows.dim or lead.dim() - rows.dim <= features:
            return None
    batch, changes = rows, {}
    if type(size := op[sizes]) is int:
        changes[sizes] = ByRank(tuple(rows.outer * count for count in rows.counts))
    elif size is not None:
        changes[sizes] = local_sizes(size, rows)

    def wanted(name: str, operand: torch.Tensor) -> Share:
        if isinstance(tensor.placement_of(operand), placement.Private):
            return WORKSPACE
        if name in _MASKS:
            return broadcast_to(batch.at(0), op["query"].dim())(name, operand)
        return share_of(dims.get(name))

    def share_of(value: int | Share) -> Share:
        return batch.at(value) if isinstance(value, int) else value

    return op.recipe(rows, wanted, [share_of(each) for each in outputs], changes)


def _add_batched(
    names: str, dims: Mapping[str, int] | str, outputs: Sequence[int | Share], sizes: str = "", features: int = 0
) -> None:
    by_name = dict.fromkeys(dims.split(), 0) if isinstance(dims, str) else dims
    rule(names)(functools.partial(batched, dims=by_name, outputs=outputs, sizes=sizes, features=features))


_add_batched("convolution", "input", [0])
_add_batched("native_group_norm", "input", [0, 0, 0], "N")
_add_batched("grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward", "grad_output input grid", [0, 0])
_add_batched("cudnn_grid_sampler cudnn_grid_sampler_backward", "grad_output self grid", [0, 0])
_add_batched("pixel_shuffle pixel_unshuffle channel_shuffle im2col", "self", [0], features=3)
_add_batched("prims::_low_memory_max_pool_with_offsets", "self", [0, 0], features=3)
_add_batched("prims::_low_memory_max_pool_offsets_to_indices", "self", [0], features=3)
_add_batched("col2im", "self", [0], features=2)
_add_batched("max_unpool2d", "self indices", [0], features=2)
_add_batched("max_unpool3d", "self indices", [0], features=3)
for _name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _add_batched(f"{_name} {_name}_backward", "self grad_output", [0], "input_size", 2)
for _count, _kinds in enumerate(("linear nearest", "bilinear bicubic nearest", "trilinear nearest"), 1):
    _spatial = ["reflection_pad{}d", "replication_pad{}d", "_upsample_nearest_exact{}d"]
    _spatial += (f"upsample_{kind}{{}}d" for kind in _kinds.split())
    if _count > 1:  # torch pools one dimension as two
        _spatial += "max_pool{}d_with_indices", "avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d"
    for _name in (each.format(_count) for each in _spatial):
        _add_batched(f"{_name} {_name}_backward", "self grad_output indices", [0, 0], "input_size", _count)


@rule("convolution_backward")
def _convolution_backward(op: Operation) -> Recipe | None:
    """An accelerator has no kernel that returns float32 for 16-bit operands. Its terms are rounded, as under DDP."""
    recipe = batched(op, {"grad_output": 0, "input": 0}, [0, TERM, TERM])
    return op.widened(recipe) if op["input"].is_cpu and any(op["output_mask"][1:]) else recipe


@rule("native_group_norm_backward")
def _group_norm_backward(op: Operation) -> Recipe | None:
    return op.widened(batched(op, dict.fromkeys(("grad_out", "input", "mean", "rstd"), 0), [0, TERM, TERM], "N"))


_ATTENTION = dict.fromkeys(("query", "key", "value", "grad_out", "grad_out_", "out", "logsumexp"), 0)
ATTENTION_KERNELS = [
    *(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_fused_attention_overrideable"),
]


@rule(" ".join(ATTENTION_KERNELS))
def _attention(op: Operation) -> Recipe | None:
    """The outputs after the second are sizes, empty tensors and seeds. Without dropout, any process's seed serves."""
    if op["return_debug_mask"]:
        return None
    return batched(op, _ATTENTION, [0, 0, *[WORKSPACE if op["dropout_p"] else SAME] * 7], features=3)


_add_batched(" ".join(f"{name}_backward" for name in ATTENTION_KERNELS), _ATTENTION, [0, 0, 0, 0], features=3)

_LSTM = {"input": 1, "output": 1, "grad_output": 1}
_LSTM |= dict.fromkeys(("hx_", "cx_", "cx_tmp", "hy_", "cy_", "grad_hy", "grad_cy"), 0)


@rule("mkldnn_rnn_layer")
def _lstm(op: Operation) -> Recipe | None:
    """Declines under hooks for saved tensors.

    They would copy the workspace, or compare its size with another pass's.
    """
    return None if op.context else batched(op, _LSTM, [1, 0, 0, WORKSPACE])


CONTEXTS["mkldnn_rnn_layer"] = lambda _: autograd.has_saved_tensor_hooks()


@rule("mkldnn_rnn_layer_backward")
def _lstm_backward(op: Operation) -> Recipe | None:
    """Declines unless the forward pass was split. A workspace for all the rows is of no use for some of them."""
    return op.workspace() and batched(op, _LSTM, [1, *[TERM] * 4, 0, 0])


def recurrent_batch_dim(given: Any) -> int:
    return 0 if given["batch_first"] else 1


def _recurrent(op: Operation, outputs: Sequence[int | Share]) -> Recipe | None:
    """Only the caller gets the buffer of all weights. A replica's kernel makes one from the weights themselves."""
    dims: dict[str, int | Share] = dict.fromkeys(("hx", "cx", "grad_hy", "grad_cy"), 1)
    dims |= dict.fromkeys(("input", "output", "grad_output"), recurrent_batch_dim(op))
    dims |= dict.fromkeys(("weight_buf", "dropout_state"), CALLERS)
    recipe = batched(op, dims, [recurrent_batch_dim(op), 1, 1, *outputs])
    at = op.operator.schema.arguments.index("dropout_state")
    return recipe and recipe._replace(through=functools.partial(kernels.recurrent, at, op.context[1]))


@rule("_cudnn_rnn miopen_rnn")
def _rnn(op: Operation) -> Recipe | None:
    """Declines a packed sequence, in which the rows are not a dimension."""
    return None if op.context[0] or op["batch_sizes"] else _recurrent(op, [WORKSPACE, WORKSPACE])


@rule("_cudnn_rnn_backward miopen_rnn_backward")
def _rnn_backward(op: Operation) -> Recipe | None:
    recipe = op.workspace() and _recurrent(op, [TERM] * len(op["weight"]))
    return recipe and recipe._replace(listed_from=3)


def _hooks_and_dropout_state(given: dict[str, Any]) -> tuple[bool, int]:
    """Returns whether saved tensors have hooks, and a number for the state of cuDNN's dropout.

    torch makes a new state after each `manual_seed`, and a new number tells the replicas to do so too.
    """
    state, number = given["dropout_state"], 0
    if given["dropout"] and given["train"] and state is not None and state.numel():
        number = vars(state.untyped_storage()).setdefault("_ferry_number", next(_STATE_NUMBERS))
    return autograd.has_saved_tensor_hooks(), number


_STATE_NUMBERS = itertools.count(1)
for _name in ("_cudnn_rnn", "miopen_rnn"):
    CONTEXTS[_name] = CONTEXTS[f"{_name}_backward"] = _hooks_and_dropout_state

_CELL = "input_gates hidden_gates hx cx cy grad_hy grad_cy workspace"
_add_batched("_thnn_fused_lstm_cell _thnn_fused_gru_cell", _CELL, [0, 0, 0])
_add_batched("_thnn_fused_lstm_cell_backward_impl", _CELL, [0, 0, TERM])
_add_batched("_thnn_fused_gru_cell_backward", _CELL, [0, 0, 0, TERM, TERM])


@rule("_native_multi_head_attention _transformer_encoder_layer_fwd")
def _fused_attention(op: Operation) -> Recipe | None:
    """torch's fast path for inference. A mask of type 0 is the same for every row."""
    dims = dict.fromkeys(("query", "key", "value", "src"), 0)
    if op["mask_type"]:
        dims["mask"] = 0
    return batched(op, dims, [0, 0])
