"""The operators that sum over rows, and stay exact by adding up the processes' sums: means, losses and batch norm."""

import functools
import math
from typing import Any

import torch

from torchferry._parallel import rules
from torchferry._parallel.operation import Operation, rule
from torchferry._parallel.rules import PARTIAL

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)


def _share(op: Operation) -> float:
    return op.split.counts[op.split.rank] / sum(op.split.counts)


def _accumulating(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@rule("sum mean any all")
def _sum(op: Operation) -> Any:
    if (result := rules.along(op)) is not NotImplemented:
        return result
    rows = op.lead()[2]
    own = op.local(lambda *_: rows)
    if op.schema.name in ("any", "all"):
        [count] = op.peers.total([own.int()])
        return (count > 0 if op.schema.name == "any" else count == len(op.split.counts)).to(own.dtype)
    return op.wrap(own * _share(op) if op.schema.name == "mean" else own, PARTIAL)


_LOSSES = "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy"


@rule(f"{_LOSSES} binary_cross_entropy_with_logits")
def _loss(op: Operation) -> Any:
    if op["reduction"] == _NONE:
        return rules.pointwise(op)
    own = rules.pointwise(op, {"reduction": _NONE}).local
    return op.wrap(own.mean() * _share(op) if op["reduction"] == _MEAN else own.sum(), PARTIAL)


@rule(" ".join(f"{name}_backward" for name in _LOSSES.split()))
def _loss_backward(op: Operation) -> Any:
    gradient = rules.pointwise(op)
    if op["reduction"] == _MEAN:  # the kernel has divided by this process's number of elements
        return op.wrap(gradient.local * _share(op), gradient.placement)
    return gradient


@rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def _nll_loss(op: Operation) -> Any:
    """The mean is over the targets that count, of which a process with more padding has fewer."""
    name, _, rows = op.lead()
    if rows.dim != 0 or op["self"].dim() < 2 or name == "weight":
        return NotImplemented
    run = functools.partial(op.local, lambda name, _: None if name in ("weight", "total_weight") else rows)
    if "total_weight" in op.given:
        return op.wrap(run(), rows)
    if op["reduction"] == _NONE:
        return op.wrap(run(), [rows, None])
    own = run({"reduction": _SUM})
    total, weight = op.peers.total([each.to(_accumulating(each.dtype)) for each in own])
    return (total / weight if op["reduction"] == _MEAN else total).to(own[0].dtype), weight.to(own[1].dtype)


def _per_channel(op: Operation) -> Any:
    """Instance norm is a batch norm in which each row has channels of its own."""
    rows = op.lead()[2]
    if op["running_mean"] is not None:
        return NotImplemented
    result = op.local(lambda _, tensor: rows if tensor.dim() > 1 else rows.at(0))
    return op.wrap(result, [rows, rows.at(0), rows.at(0), rules.PRIVATE])


@rule("native_batch_norm cudnn_batch_norm miopen_batch_norm")
def _batch_norm(op: Operation) -> Any:
    name, whole, rows = op.lead()
    if name != "input" or rows.dim == 1:
        return _per_channel(op) if name == "input" else NotImplemented
    if not op["training"]:
        return op.wrap(op.local(lambda name, _: rows if name == "input" else None), [rows, None, None, None])
    momentum, eps = (op[name] for name in op.schema.arguments[6:8])
    weight, bias = (op.part(op[name], None) for name in ("weight", "bias"))
    dtype = (
        whole.dtype if whole.is_cpu and (weight is None or weight.dtype == whole.dtype) else _accumulating(whole.dtype)
    )
    # Each process's mean and variance. Adding up squares instead would lose precision where the mean is large.
    own = torch.batch_norm_update_stats(whole.local.to(_accumulating(whole.dtype)), None, None, 0.0)
    table = own[0].new_zeros(2, len(op.split.counts), whole.shape[1])
    table[:, op.split.rank] = torch.stack(own)
    means, variances = op.peers.total([table])[0]
    shares = torch.tensor(op.split.counts, device="cpu").to(means)[:, None] / sum(op.split.counts)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    if op["running_mean"] is not None:
        count = whole.numel() // whole.shape[1]
        for running, now in (op["running_mean"], mean), (op["running_var"], variance * count / (count - 1)):
            running.data.mul_(1 - momentum).add_(now, alpha=momentum)
    output = aten.native_batch_norm(whole.local, weight, bias, mean.to(dtype), variance.to(dtype), False, 0.0, eps)[0]
    reserve = [output.new_empty(0, dtype=torch.uint8)] * op.schema.name.startswith("cudnn")
    return op.wrap(output, rows), mean.to(dtype), (variance + eps).rsqrt().to(dtype), *reserve


@rule("native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward")
def _batch_norm_backward(op: Operation) -> Any:
    _, lead, rows = op.lead()
    if rows.dim == 1 or lead.dim() == 1:
        return _per_channel(op) if lead.dim() > 1 else NotImplemented
    if op["train"] is False:
        return op.wrap(op.local(lambda _, tensor: rows if tensor.dim() > 1 else None), [rows, PARTIAL, PARTIAL])
    names = ("grad_out", "save_invstd", "eps") if "train" in op.given else ("grad_output", "save_var", "epsilon")
    gradient, values = op.part(op[names[0]], rows), op.part(op["input"], rows)
    weight, mean, invstd = (op.part(op[name], None) for name in ("weight", "save_mean", names[1]))
    wanted = op["output_mask"] or [True] * 3
    scale = torch.ones_like(mean) if weight is None else weight
    own = aten.native_batch_norm_backward(
        gradient, values, scale, None, None, mean, invstd, True, op[names[2]], [False, True, True]
    )
    for_weight, for_bias = op.peers.total(list(own[1:]))
    for_input = None
    if wanted[0]:
        scale, count = scale * invstd, math.prod(lead.shape) // lead.shape[1]
        slope, offset = -scale * invstd * for_weight / count, -scale * for_bias / count
        for_input = aten.native_batch_norm(values, slope, offset, mean, torch.full_like(mean, 0.5), False, 0.0, 0.5)[0]
        for_input.addcmul_(gradient, scale.view(-1, *[1] * (lead.dim() - 2)))
    return op.wrap(for_input, rows), for_weight if wanted[1] else None, for_bias if wanted[2] else None
