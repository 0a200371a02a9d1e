"""The operators that treat each row by itself, and where the rows are in their results.

An operator that is not here, or whose rule declines, is given whole tensors. `reductions` has those that sum over rows.
"""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from torchferry._compat import dispatch
from torchferry._parallel import sharded
from torchferry._parallel.operation import COMPUTED, RULES, Operation, rule
from torchferry._parallel.sharded import Rows, ShardedTensor, Spread

PARTIAL, PRIVATE = Spread.PARTIAL, Spread.PRIVATE


def dims_in(value: int | Iterable[int] | None, count: int) -> set[int]:
    """None and an empty list mean all."""
    dims = [value] if isinstance(value, int) else list(value or range(count))
    return {dim % count for dim in dims}


@rule("""
    _to_copy clone copy copy_ fill fill_ zero_ masked_fill masked_fill_ where type_as empty_like zeros_like ones_like
    full_like rand_like randn_like randint_like bernoulli bernoulli_ normal normal_ uniform_ exponential_ random_
    poisson native_dropout native_dropout_backward complex polar floor_divide floor_divide_ rsub __and__ __or__ __xor__
    __iand__
    __ior__ elu elu_ elu_backward celu celu_ gelu gelu_ gelu_backward hardtanh hardtanh_ hardtanh_backward hardsigmoid
    hardsigmoid_ hardsigmoid_backward hardswish hardswish_ hardswish_backward hardshrink hardshrink_backward softshrink
    softshrink_backward leaky_relu leaky_relu_ leaky_relu_backward softplus softplus_backward mish mish_ mish_backward
    silu silu_ silu_backward threshold threshold_ threshold_backward _prelu_kernel _prelu_kernel_backward
""")
def pointwise(op: Operation, changes: Mapping[str, Any] = {}) -> Any:
    """Also for every operator that torch tags as pointwise."""
    _, lead, rows = op.lead()
    from_end = rows.dim - lead.dim()
    result = op.local(lambda _, tensor: rows.at(tensor.dim() + from_end), changes)
    return op.wrap(result, rows.at(max(tensor.dim() for _, tensor in op.tensors) + from_end))


@rule("log_sigmoid_forward log_sigmoid_backward")
def _log_sigmoid(op: Operation) -> Any:
    rows = op.lead()[2]
    return op.wrap(op.local(lambda *_: rows), [rows, PRIVATE] if "buffer" not in op.given else rows)


@rule("new_empty new_zeros new_ones new_full new_empty_strided")
def _new(op: Operation) -> Any:
    """A constant can have any placement. One with a dimension of the batch's size is likely to be filled with rows."""
    source, size = op["self"], op["size"]
    rows, changes = source.placement, {"self": source.local}
    is_flat = len(size) == 1 < source.dim()  # a buffer that torch is about to view with strides of its own
    if is_flat or not (isinstance(rows, Rows) and list(size[rows.dim : rows.dim + 1]) == [source.shape[rows.dim]]):
        return op.local(lambda *_: None, changes)
    changes["size"] = op.split.local_shape(size, rows)
    if "stride" in op.given:
        changes["stride"] = sharded.strides_like(changes["size"], op["stride"])
    return ShardedTensor.of(op.local(lambda *_: None, changes), rows, op.split, 0, op["stride"])


# Views


def view(op: Operation, placement: Any, changes: Mapping[str, Any] = {}, local: Any = None) -> Any:
    """The result has the strides that it would have on one device, since torch decides by them when to copy."""
    source = op["self"]
    if op.schema.name in ("view", "_unsafe_view") and source.is_contiguous() and source.local.is_contiguous():
        return ShardedTensor.of(op.local(lambda *_: source.placement, changes), placement, op.split, op.origins)
    twin = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype, device="meta")
    shapes = op.local(lambda *_: None, {"self": twin})
    op.runs.clear()
    if local is None:
        local = op.local(lambda *_: source.placement, changes)
    if op.schema.written:  # such as `squeeze_`, which changes the wrapper too
        with dispatch.no_dispatch():
            op.local(lambda *_: None, {"self": source})
        source.hold(local, placement, source.origins)
        return source
    if isinstance(local, torch.Tensor):
        return ShardedTensor.of(local, placement, op.split, op.origins, shapes.stride())
    pairs = zip(local, shapes, strict=True)
    return [ShardedTensor.of(part, placement, op.split, op.origins, whole.stride()) for part, whole in pairs]


@rule("detach alias view_as_real view_as_complex")
def _alias(op: Operation) -> Any:
    source = op["self"]
    if op.schema.name in ("detach", "alias"):
        return ShardedTensor.of(
            op.local(lambda *_: source.placement), source.placement, op.split, op.origins, source.stride()
        )
    return NotImplemented if source.placement.dim == source.dim() - 1 else view(op, source.placement)


@rule("view _unsafe_view")
def _reshape(op: Operation) -> Any:
    _, source, rows = op.lead()
    if "size" not in op.given:
        return view(op, rows) if op["dtype"].itemsize == source.dtype.itemsize else NotImplemented
    known = math.prod(size for size in op["size"] if size != -1)
    shape = [source.numel() // max(known, 1) if size == -1 else size for size in op["size"]]
    if (new := sharded.rows_after_reshape(source.shape, rows, shape, sum(op.split.counts))) is None:
        return NotImplemented
    return view(op, new, {"size": op.split.local_shape(shape, new)})


@rule("permute transpose transpose_ t t_")
def _permute(op: Operation) -> Any:
    _, source, rows = op.lead()
    order = [dim % source.dim() for dim in op["dims"] or range(source.dim())]
    if not op["dims"]:
        one, other = (op["dim0"], op["dim1"]) if "dim0" in op.given else (0, -1)
        order[one], order[other] = order[other], order[one]
    return view(op, rows.at(order.index(rows.dim)))


@rule("unsqueeze unsqueeze_")
def _unsqueeze(op: Operation) -> Any:
    _, source, rows = op.lead()
    return view(op, rows.at(rows.dim + (op["dim"] % (source.dim() + 1) <= rows.dim)))


@rule("squeeze squeeze_")
def _squeeze(op: Operation) -> Any:
    _, source, rows = op.lead()
    dims = [dim for dim in dims_in(op["dim"], source.dim()) if source.shape[dim] == 1 and op["dim"] != []]
    return view(op, rows.at(rows.dim - sum(dim < rows.dim for dim in dims)), local=source.local.squeeze(dims))


@rule("as_strided_")
def _restride(op: Operation) -> Any:
    """Pooling to one pixel marks its result as channels-last, by the strides of the dimensions of size 1."""
    _, source, rows = op.lead()
    pairs = list(zip(source.shape, source.stride(), op["stride"], strict=False))
    if list(source.shape) != list(op["size"]) or op["storage_offset"] or any(n > 1 and a != b for n, a, b in pairs):
        return NotImplemented
    return view(op, rows, local=source.local)


@rule("expand")
def _expand(op: Operation) -> Any:
    _, source, rows = op.lead()
    new = rows.at(rows.dim + len(op["size"]) - source.dim())
    return view(op, new, {"size": op.split.local_shape(op["size"], new)})


@rule("slice select unbind split split_with_sizes unsafe_split unsafe_split_with_sizes unfold")
def _take_part(op: Operation) -> Any:
    _, source, rows = op.lead()
    dim = op["dimension" if op.schema.name == "unfold" else "dim"] % source.dim()
    if dim != rows.dim:
        return view(op, rows.at(rows.dim - (dim < rows.dim and op.schema.name in ("select", "unbind"))))
    everything = range(source.shape[dim])
    if op.schema.name == "slice" and everything[op["start"] : op["end"] : op["step"]] == everything:
        return view(op, rows, local=source.local.detach())
    return NotImplemented


# Along other dimensions


@rule("""
    _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod cummax cummin
    logcumsumexp sort topk flip roll glu glu_backward gather scatter scatter_ scatter_add scatter_add_ scatter_reduce
    scatter_reduce_ cat amax amin max min argmax argmin logsumexp prod var std var_mean std_mean median kthvalue norm
    linalg_vector_norm _fft_r2c _fft_c2c _fft_c2r
""")
def along(op: Operation) -> Any:
    """For an operator with a `dim`, which its result may lack."""
    _, lead, rows = op.lead()
    dims = dims_in(op["dims"] or op["dim"], lead.dim())
    others = [each for _, each in op.tensors if each.shape != (0,)]  # `cat` skips such a one
    if rows.dim in dims or any(t.dim() != lead.dim() or t.shape[rows.dim] != lead.shape[rows.dim] for t in others):
        return NotImplemented
    result = op.local(lambda _, tensor: rows if tensor.shape != (0,) else None)
    is_reduced = (result[0] if isinstance(result, tuple) else result).dim() < lead.dim()
    return op.wrap(result, rows.at(rows.dim - is_reduced * sum(dim < rows.dim for dim in dims)))


@rule("stack")
def _stack(op: Operation) -> Any:
    _, lead, rows = op.lead()
    return op.wrap(op.local(lambda *_: rows), rows.at(rows.dim + (op["dim"] % (lead.dim() + 1) <= rows.dim)))


@rule("slice_backward select_backward")
def _put_part(op: Operation) -> Any:
    _, lead, rows = op.lead()
    sizes = op["input_sizes"]
    dim = op["dim"] % len(sizes)
    new = rows.at(rows.dim + (len(sizes) > lead.dim() and dim <= rows.dim))
    if dim == new.dim:
        return op.wrap(lead.local.clone(), rows) if list(lead.shape) == list(sizes) else NotImplemented
    return op.wrap(op.local(lambda *_: rows, {"input_sizes": op.split.local_shape(sizes, new)}), new)


@rule("repeat")
def _repeat(op: Operation) -> Any:
    _, source, rows = op.lead()
    dim = rows.dim + len(op["repeats"]) - source.dim()
    return op.wrap(op.local(lambda *_: rows), Rows(dim, rows.outer * op["repeats"][dim], rows.inner))


@rule("constant_pad_nd tril triu tril_ triu_ native_layer_norm native_layer_norm_backward")
@rule("_fused_rms_norm _fused_rms_norm_backward")
def _on_last_dims(op: Operation) -> Any:
    _, lead, rows = op.lead()
    if pad := op["pad"]:
        is_apart = not any(pad[2 * (lead.dim() - 1 - rows.dim) :][:2])
    else:
        is_apart = rows.dim < lead.dim() - len(op["normalized_shape"] or "rc")
    if not is_apart:
        return NotImplemented
    result = op.local(lambda name, _: None if name in ("weight", "bias") else rows)
    return op.wrap(result, [rows, PARTIAL, PARTIAL] if op.schema.name.endswith("backward") else rows)


@rule("embedding embedding_dense_backward")
def _embedding(op: Operation) -> Any:
    name, _, rows = op.lead()
    if name == "weight" or rows.dim >= op["indices"].dim() or (name != "indices" and op["scale_grad_by_freq"]):
        return NotImplemented
    if "grad_output" in op.given and op["scale_grad_by_freq"]:
        return NotImplemented
    op.origins |= COMPUTED
    result = op.local(lambda name, _: None if name == "weight" else rows)
    return op.wrap(result, rows if "weight" in op.given else PARTIAL)


@rule("index_select")
def _index_select(op: Operation) -> Any:
    name, _, rows = op.lead()
    dim = op["dim"] % op["self"].dim()
    if name == "self" and dim == rows.dim:
        return NotImplemented
    return op.wrap(op.local(lambda own, _: rows if own == name else None), rows if name == "self" else rows.at(dim))


@rule("index")
def _index(op: Operation) -> Any:
    """`x[:, columns]`, `table[tokens]` and `x[arange(len(x)), positions]`."""
    name, lead, rows = op.lead()
    indices = {dim: each for dim, each in enumerate(op["indices"]) if each is not None}
    if any(each.dtype in (torch.bool, torch.uint8) for each in indices.values()):
        return NotImplemented
    count = max(each.dim() for each in indices.values())
    start = min(indices) if max(indices) - min(indices) == len(indices) - 1 else 0  # where their dimensions go
    if name == "self" and rows.dim not in indices:
        kept = rows.dim - sum(dim < rows.dim for dim in indices)
        return op.wrap(op.local(lambda own, _: rows if own == name else None), rows.at(kept + count * (kept >= start)))
    from_end, parts = rows.dim - lead.dim(), list(op["indices"])
    if name == "self":
        numbers, size = indices.pop(rows.dim), lead.shape[rows.dim]
        if type(numbers) is ShardedTensor or size not in numbers.shape or numbers.flatten().tolist() != [*range(size)]:
            return NotImplemented
        from_end = numbers.shape.index(size) - numbers.dim()
        shape = op.split.local_shape(numbers.shape, rows.at(numbers.dim() + from_end))
        parts[rows.dim] = torch.arange(math.prod(shape), device=numbers.device).view(shape)
    for dim, each in indices.items():
        parts[dim] = op.part(each, rows.at(each.dim() + from_end))
    result = op.local(lambda *_: rows if name == "self" else None, {"indices": parts})
    return op.wrap(result, rows.at(start + count + from_end))


# Layers


def _contraction(op: Operation, letters: Mapping[str, str], result: str) -> Any:
    name, lead, rows = op.lead()
    letter = letters.get(name, result[len(result) - lead.dim() :])[rows.dim]

    def wanted(name: str, tensor: torch.Tensor) -> Any:
        if name in letters:
            return rows.at(letters[name].find(letter))
        return rows.at(result.find(letter) - len(result) + tensor.dim()) if letter in result else PARTIAL

    op.origins |= COMPUTED
    return op.wrap(op.local(wanted), rows.at(result.index(letter)) if letter in result else PARTIAL)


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


def batched(op: Operation, dims: Mapping[str, int], outputs: Sequence[Any], sizes: str = "", features: int = 0) -> Any:
    """For a kernel with a batch dimension: that of each argument that has one, and of each output.

    `sizes` names an argument that holds the batch's size, and `features` is how many dimensions must follow it.
    """
    name, lead, rows = op.lead()
    if dims.get(name) != rows.dim or lead.dim() - rows.dim <= features:
        return NotImplemented
    changes = {}
    if (size := op[sizes]) is not None:
        changes[sizes] = op.split.size(rows, is_local=True) if type(size) is int else op.split.local_shape(size, rows)
    op.origins |= COMPUTED
    result = op.local(lambda name, _: rows.at(dims[name]) if name in dims else None, changes)
    placements = [rows.at(each) if type(each) is int else each for each in outputs]
    return op.wrap(result, placements if isinstance(result, (tuple, list)) else placements[0])


def _add_batched(
    names: str, dims: Mapping[str, int] | str, outputs: Sequence[Any], sizes: str = "", features: int = 0
) -> None:
    by_name = dict.fromkeys(dims.split(), 0) if isinstance(dims, str) else dims
    rule(names)(functools.partial(batched, dims=by_name, outputs=outputs, sizes=sizes, features=features))


_add_batched("convolution convolution_overrideable", "input", [0])
_add_batched("convolution_backward convolution_backward_overrideable", "grad_output input", [0, PARTIAL, PARTIAL])
_add_batched("native_group_norm", "input", [0, 0, 0], "N")
_add_batched("native_group_norm_backward", "grad_out input mean rstd", [0, PARTIAL, PARTIAL], "N")
_add_batched("grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward", "grad_output input grid", [0, 0])
_add_batched("pixel_shuffle pixel_unshuffle channel_shuffle im2col", "self", [0], features=3)
_add_batched("col2im", "self", [0], features=2)
for _count, _kinds in enumerate(("linear nearest", "bilinear bicubic nearest", "trilinear nearest"), 1):
    _spatial = "max_pool{}d_with_indices avg_pool{}d _adaptive_avg_pool{}d adaptive_max_pool{}d reflection_pad{}d"
    _spatial += " replication_pad{}d _upsample_nearest_exact{}d" + "".join(
        f" upsample_{k}{{}}d" for k in _kinds.split()
    )
    for _name in _spatial.replace("{}", str(_count)).split():
        _add_batched(f"{_name} {_name}_backward", "self grad_output indices", [0, 0], "input_size", _count)

_ATTENTION = "query key value attn_mask attn_bias grad_out grad_out_ out logsumexp"
for _kind in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"):
    _add_batched(f"_scaled_dot_product_{_kind}", _ATTENTION, [0, 0, *[PRIVATE] * 7], features=3)
    _add_batched(f"_scaled_dot_product_{_kind}_backward", _ATTENTION, [0, 0, 0, 0], features=3)

_LSTM = {"input": 1, "output": 1, "grad_output": 1}
_LSTM |= dict.fromkeys(("hx_", "cx_", "cx_tmp", "hy_", "cy_", "grad_hy", "grad_cy"), 0)
_add_batched("mkldnn_rnn_layer", _LSTM, [1, 0, 0, PRIVATE])
_add_batched("mkldnn_rnn_layer_backward", _LSTM, [1, *[PARTIAL] * 4, 0, 0])


@rule("_native_multi_head_attention _transformer_encoder_layer_fwd")
def _fused_attention(op: Operation) -> Any:
    """torch's fast path for inference. A mask of type 0 is the same for every row."""
    return batched(op, dict.fromkeys(("query", "key", "value", "src", *["mask"] * bool(op["mask_type"])), 0), [0, 0])


# On partial sums, which stay partial under a linear map

_LINEAR_VIEWS = re.compile("view|_unsafe_view|t|transpose|permute|squeeze|unsqueeze|expand|slice|select|split|unbind")
_LINEAR = frozenset(["add", "add_", "sub", "neg", "sum", "clone", "cat", "stack", "slice_backward", "select_backward"])


def on_partial_sums(op: Operation) -> Any:
    name, first = op.schema.name, op["self"]
    if name in ("detach", "alias") or name.startswith("new_"):
        return RULES[name](op)
    if any(each.placement is not PARTIAL for _, each in op.sharded):
        return NotImplemented
    if _LINEAR_VIEWS.fullmatch(name) and "dtype" not in op.given:
        return view(op, PARTIAL)
    is_scaling = name in ("mul", "div") and [own for own, _ in op.sharded] == ["self"] and not op["rounding_mode"]
    if is_scaling or (name == "_to_copy" and (op["dtype"] or first.dtype).is_floating_point):
        return op.wrap(op.local(lambda own, _: PARTIAL if own == "self" else None), PARTIAL)
    if name in _LINEAR and isinstance(
        op.given.get("other", first if first is not None else op.tensors[0][1]), torch.Tensor
    ):
        return op.wrap(op.local(lambda *_: PARTIAL), PARTIAL)
    return NotImplemented
