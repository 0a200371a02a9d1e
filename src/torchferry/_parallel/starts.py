"""Where a split begins: at the first operator of a call that applies weights to a whole batch.

A module's inputs stay the plain tensors that they are. The choices made here decide only how fast a call is. A wrong
one meets an operator that needs other rows, which then gets whole tensors, and may begin a better split itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torchferry._compat import autograd, dispatch
from torchferry._parallel import copies, layers
from torchferry._parallel.calls import ModuleCall
from torchferry._parallel.operation import Lead, Operator
from torchferry._parallel.placement import Rows

#: A product of this many multiplications is worth splitting even if no input says what its rows are.
_LARGE = 1 << 24


class Start(NamedTuple):
    """The argument to split, and the dimension that has the batch. That is (outer, batch, inner), flattened."""

    name: str
    dim: int
    batch: int
    outer: int = 1
    inner: int = 1

    def lead(self, processes: int) -> Lead:
        return Lead(self.name, Rows.even(self.dim, self.batch, processes, outer=self.outer, inner=self.inner))


Starter = Callable[[ModuleCall, dict[str, Any]], Start | None]


def has_nested(operator: Operator, args: Any, kwargs: dict[str, Any]) -> bool:
    """A nested tensor raises if it is asked for its shape. `nn.TransformerEncoder` makes one in evaluation."""
    return any(each.is_nested for _, each in operator.tensors(args, kwargs))


def is_weight(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
        return False
    return type(dispatch.view_base(value)) is torch.nn.Parameter or copies.is_cast(value)


def _factor_of(call: ModuleCall, name: str, dim: int, size: int) -> Start | None:
    """Chooses the start for a dimension whose outermost factor may be the batch."""
    batch = next((each for each in call.batches if each and size % each == 0), None)
    return None if batch is None else Start(name, dim, batch, inner=size // batch)


def _batch_dim(call: ModuleCall, sizes: Sequence[int]) -> int | None:
    for batch in call.batches:
        if batch in sizes:
            return call.batch_dim if tuple(sizes[call.batch_dim :][:1]) == (batch,) else sizes.index(batch)
    return None


def _among(call: ModuleCall, name: str, dim: int, sizes: Sequence[int]) -> Start | None:
    """Chooses the start for a dimension that has been flattened from these sizes."""
    at = _batch_dim(call, sizes)
    return None if at is None else Start(name, dim, sizes[at], math.prod(sizes[:at]), math.prod(sizes[at + 1 :]))


def _own_dim(call: ModuleCall, name: str, shape: Sequence[int]) -> Start | None:
    """Chooses the start for an operand that may have the batch as one of its first two dimensions."""
    dim = _batch_dim(call, shape[:2]) if call.batches else 0
    return None if dim is None or not shape or shape[dim] < 2 else Start(name, dim, shape[dim])


def likely(call: ModuleCall, shape: Sequence[int]) -> Start | None:
    """Chooses the start for a tensor of which only the shape is known."""
    start = _own_dim(call, "", shape) or (_factor_of(call, "", 0, shape[0]) if shape else None)
    return start if start and start.batch > 1 else None


def _product(left: str, right: str) -> Starter:
    def start(call: ModuleCall, given: dict[str, Any]) -> Start | None:
        one, other = given[left], given[right]
        name, dim = (right, 1) if is_weight(one) else (left, 0)
        if one.dim() != 2 or given[name].dim() != 2 or is_weight(given[name]):
            return None
        # In a backward pass, a product without a weight is a weight's gradient, which is a sum over the batch. Adding
        # up its terms must not cost more than sending its operands.
        if autograd.is_in_backward() and not torch.is_grad_enabled() and not (is_weight(one) or is_weight(other)):
            is_small = len(one) * other.shape[-1] <= one.numel() + other.numel()
            return _factor_of(call, left, 1, one.shape[1]) if is_small else None
        size, flattened = given[name].shape[dim], tuple(call.flattened[:-1])
        if size == call.other_batch() and size not in call.batches:  # one step of a loop over time
            call.turn(is_certain=call.has_unbound)
            return Start(name, dim, size)
        is_known = math.prod(flattened) == size and len(flattened) > 1
        found = _among(call, name, dim, flattened) if is_known else _factor_of(call, name, dim, size)
        is_large = one.numel() * (other.shape[-1] if other.dim() == 2 else 1) >= _LARGE
        return found or (Start(name, dim, size) if is_large or not call.batches else None)

    return start


def _batched_product(left: str, right: str) -> Starter:
    def start(call: ModuleCall, given: dict[str, Any]) -> Start | None:
        one, other = given[left], given[right]
        if one.dim() != 3 or other.dim() != 3 or (is_weight(one) and is_weight(other)):
            return None
        weight, name, dim = (one, right, 2) if is_weight(one) else (other, left, 1)
        # Unless a weight is broadcast over the matrices, the rows are within each, as under `einsum`.
        is_within = is_weight(weight) and (len(weight) == 1 or weight.stride(0))
        return _factor_of(call, name, dim if is_within else 0, given[name].shape[dim if is_within else 0])

    return start


def _on_batch(*names: str, needs_weights: bool = True) -> Starter:
    """Returns a starter for an operand that has the batch as a dimension of its own."""

    def start(call: ModuleCall, given: dict[str, Any]) -> Start | None:
        if needs_weights and not any(map(is_weight, given.values())):
            return None
        for name in names:
            if torch.is_tensor(operand := given[name]) and not is_weight(operand):
                return _own_dim(call, name, operand.shape)
        return None

    return start


def _always(name: str, dim: int = 0) -> Starter:
    """Returns a starter for a kernel that says itself which dimension is the batch."""

    def start(call: ModuleCall, given: dict[str, Any]) -> Start | None:
        operand = given[name]
        return None if is_weight(operand) or operand.dim() < 3 else Start(name, dim, operand.shape[dim])

    return start


def _by_experts(call: ModuleCall, given: dict[str, Any]) -> Start | None:
    return Start("self", 0, len(given["self"])) if (given["self"].dim(), given["mat2"].dim()) == (2, 3) else None


def _by_edges(call: ModuleCall, given: dict[str, Any]) -> Start | None:
    """Starts where a graph's nodes are selected by its edges, of which there are several for each."""
    nodes, edges = given["self"], given["index"]
    if is_weight(nodes) or nodes.dim() < 2 or edges.dim() != 1 or not nodes.is_floating_point():
        return None
    is_for_edges = given["dim"] % nodes.dim() == 0 and len(edges) >= 2 * len(nodes) and len(nodes) in call.batches
    return Start("index", 0, len(edges)) if is_for_edges else None


def _recurrent(call: ModuleCall, given: dict[str, Any]) -> Start | None:
    return _always("input", layers.recurrent_batch_dim(given))(call, given)


_NORMS = (
    *("native_layer_norm", "native_group_norm", "_fused_rms_norm"),
    *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
)
_STARTERS: dict[str, Starter] = {
    "mm": _product("self", "mat2"),
    "addmm": _product("mat1", "mat2"),
    "mv": _product("self", "vec"),
    "addmv": _product("mat", "vec"),
    "bmm": _batched_product("self", "mat2"),
    "baddbmm": _batched_product("batch1", "batch2"),
    "_grouped_mm": _by_experts,
    "index_select": _by_edges,
    "embedding": _on_batch("indices", needs_weights=False),
    "convolution": _always("input"),
    "convolution_backward": _always("grad_output"),
    "mkldnn_rnn_layer": _always("input", 1),
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), _recurrent),
    "_native_multi_head_attention": _always("query"),
    "_transformer_encoder_layer_fwd": _always("src"),
    **dict.fromkeys(layers.ATTENTION_KERNELS, _always("query")),
    **dict.fromkeys(_NORMS, _on_batch("input")),
    **dict.fromkeys(("mul", "add"), _on_batch("self", "other")),
}
#: The operators whose work is mostly multiplications of matrices.
HEAVY = _STARTERS.keys() - {*_NORMS, "mul", "add", "embedding", "index_select"}
#: The operators that show where the batch is: the argument, and the dimension that it is a factor of.
_BY_BATCH = {"bmm": ("self", 0), "baddbmm": ("batch1", 0), "mkldnn_rnn_layer": ("input", 1)}
_BY_BATCH |= dict.fromkeys(("_cudnn_rnn", "miopen_rnn"), ("hx", 1))
_BY_BATCH |= dict.fromkeys(layers.ATTENTION_KERNELS, ("query", 0))
#: These operators start no split, but `note` takes hints from them.
NOTED = ("view", "_unsafe_view", "_to_copy")


def may_start(operator: Operator) -> bool:
    """Whether this file has any use for a call of the operator that has no split operand."""
    is_layer = not operator.has_plans and len(operator.schema.arguments) > 1
    return is_layer or operator.is_composite or operator.name in (*_STARTERS, *NOTED, "div")


def note(operator: Operator, call: ModuleCall, source: torch.Tensor, result: torch.Tensor) -> None:
    """Notes how an input was flattened or a weight was cast. Both happen before the product that may start a split."""
    if operator.name != "_to_copy":
        call.flattened = torch.Size() if source.is_nested else source.shape
    elif type(source) is torch.nn.Parameter:
        copies.note_cast(source, result)


def choose(
    operator: Operator, call: ModuleCall, args: Any, kwargs: dict[str, Any], *, is_restarting: bool
) -> Start | None:
    """Chooses where a split begins. With `is_restarting`, this operator has just needed all rows of an earlier one."""
    if (starter := _STARTERS.get(operator.name)) is None:
        return None
    given = operator.named(args, kwargs)
    if is_restarting and operator.name in _BY_BATCH and (other := call.other_batch()) > 1:
        name, dim = _BY_BATCH[operator.name]
        call.turn(is_certain=given[name].shape[dim] % other == 0)
    start = starter(call, given)
    if start is None or start.batch < 2 or not given[start.name].numel():
        return None
    if start.batch not in call.batches and start.batch != call.other_batch():
        call.batches.append(start.batch)
    return start


def after_a_sum(operator: Operator, call: ModuleCall, args: Any) -> Start | None:
    """Starts a split where a mean's backward pass expands one number, or the caller would fill in all the rows."""
    if operator.name not in ("div", "mul") or not torch.is_tensor(args[0]) or any(args[0].stride()):
        return None
    return _own_dim(call, "self", args[0].shape)


def unsplit(operator: Operator, call: ModuleCall, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Returns the operands of an operator that has no rule, if it is a layer that applies weights to a batch."""
    operands = [each for _, each in operator.tensors(args, kwargs)]
    if autograd.is_in_backward() or not any(map(is_weight, operands)):
        return []
    batches = set(call.batches) - {1}
    return operands if any(not is_weight(each) and batches.intersection(each.shape[:2]) for each in operands) else []
