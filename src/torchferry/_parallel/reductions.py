"""The operators that sum over rows, such as means, losses and batch normalization, and what can be done with such sums.

Each process adds up its own rows. The result is a partial sum, which stays one for as long as only linear operators are
applied to it. So a weight's gradient travels once, however many operators lie between its layer and its `.grad`.
"""

import functools
import math
from typing import Any

import torch

from torchferry._parallel import kernels, placement, rules, tensor
from torchferry._parallel.operation import SAME, TERM, Operation, Recipe, Run, Share, Steps, rule
from torchferry._parallel.placement import Partial, Replicated, Rows
from torchferry._parallel.program import ByRank, OwnRank

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)


def _shares(rows: Rows) -> tuple[float, ...]:
    return tuple(count / sum(rows.counts) for count in rows.counts)


@rule("sum mean nansum count_nonzero")
def _sum(op: Operation) -> Recipe | None:
    if (recipe := rules.along(op)) is not None:
        return recipe
    _, lead, rows = op.lead()
    if (recipe := op.recipe(rows, lambda *_: rows, TERM)) is None:
        return None
    if (dtype := op["dtype"] or lead.dtype) in kernels.HALVES and "dtype" in op:
        recipe = recipe._replace(changes={"dtype": torch.float32}, sum_dtype=dtype)
    if op.name == "mean":
        return recipe._replace(through=functools.partial(kernels.adjusted, False, _shares(rows)))
    return recipe


@rule("any all")
def _any(op: Operation) -> Recipe | Steps | None:
    _, lead, rows = op.lead()
    if op["dim"] == []:  # unlike a sum, these then reduce nothing
        return op.recipe(rows, lambda *_: rows, rows)
    if (recipe := rules.along(op)) is not None:
        return recipe
    if op.name == "any":
        return op.recipe(rows, lambda *_: rows, TERM, precision=torch.bool)
    return None if lead.dtype is torch.uint8 else Steps(_all)


def _all(run: Run, self: torch.Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    dims = sorted(rules.dims_in(dim, self.dim()))
    return run(aten.logical_not.default, run(aten.any.dims, run(aten.logical_not.default, self), dims, keepdim))


@rule("amax amin max min prod logsumexp linalg_vector_norm")
def _in_two_stages(op: Operation) -> Recipe | Steps | None:
    """The rule of a reduction that gives the right result when it is applied again, to the processes' results."""
    if "other" in op:
        return rules.pointwise(op)
    _, lead, rows = op.lead()
    if (recipe := rules.along(op)) is not None or (op.name in ("max", "min") and "dim" in op) or op["ord"] == 0:
        return recipe
    if op.name == "prod" and (op["dtype"] or lead.dtype) in kernels.HALVES:  # a part could overflow by itself
        return None
    dims = sorted(rules.dims_in(op["dim"], lead.dim()))
    name, order, keepdim = {"max": "amax", "min": "amin"}.get(op.name, op.name), op["ord"], bool(op["keepdim"])

    def reduce(run: Run, self: torch.Tensor, dtype: torch.dtype | None = None, **_: Any) -> Any:
        parts = run(kernels.reduced, self, name, dims, True, order, dtype)
        return run(kernels.reduced, tensor.replicated(parts), name, dims, keepdim, order, None)

    is_repeated = op["dim"] is not None and not isinstance(op["dim"], int) and 0 < len(dims) < len(op["dim"])
    return Steps(reduce) if rows.dim in dims and not is_repeated else None


@rule("kernels.reduced")
def _reduced_apart(op: Operation) -> Recipe | None:
    rows = op.lead()[2]
    return op.recipe(rows, lambda *_: rows, Rows(rows.dim, (1,) * rows.processes))


@rule("var std var_mean std_mean")
def _variance(op: Operation) -> Recipe | Steps | None:
    _, lead, rows = op.lead()
    if (recipe := rules.along(op)) is not None or not lead.is_floating_point() or "correction" not in op:
        return recipe
    return Steps(functools.partial(_variance_over_rows, op.name, rows.processes))


def _variance_over_rows(
    name: str, processes: int, run: Run, self: Any, dim: Any, correction: Any, keepdim: bool
) -> Any:
    dims = sorted(rules.dims_in(dim, self.dim()))
    table = run(kernels.moments, self, dims, processes, 0)
    shape = [1 if at in dims else size for at, size in enumerate(self.shape) if keepdim or at not in dims]
    count = math.prod(self.shape[at] for at in dims)
    freedom = count - (1 if correction is None else correction)
    factor = count / freedom if freedom > 0 else math.inf
    results = run(kernels.spread, table, shape, factor, name.startswith("std"), self.dtype)
    return results if name.endswith("mean") else results[0]


_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")


@rule(" ".join((*_LOSSES, "binary_cross_entropy_with_logits")))
def _loss(op: Operation) -> Recipe | None:
    recipe = rules.pointwise(op)
    if recipe is None or op["reduction"] == _NONE:
        return recipe
    return op.widened(recipe._replace(outputs=TERM), _shares(op.lead()[2]) if op["reduction"] == _MEAN else None)


@rule(" ".join(f"{name}_backward" for name in _LOSSES))
def _loss_backward(op: Operation) -> Recipe | None:
    """For a mean, the kernel divides by this process's number of elements, so its result is scaled to all of them."""
    recipe = rules.pointwise(op)
    return op.widened(recipe, _shares(op.lead()[2])) if op["reduction"] == _MEAN else recipe


@rule("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward kernels.loss_terms")
def _nll_loss(op: Operation) -> Recipe | Steps | None:
    name, _, rows = op.lead()
    if rows.dim != 0 or name == "weight" or op["self" if "self" in op else "input"].dim() < 2:
        return None
    if op.name.endswith("forward") and op["reduction"] != _NONE:
        return Steps(_reduced_nll_loss)
    outputs: list[Share] = [rows, None] if "reduction" in op else [TERM]
    return op.recipe(rows, lambda name, each: rows if name != "weight" and each.dim() else None, outputs)


def _reduced_nll_loss(run: Run, self: Any, target: Any, weight: Any, reduction: int, ignore_index: int) -> Any:
    """Divides after adding up. The mean is over the targets that count, and a process with more padding has fewer."""
    terms = run(kernels.loss_terms, self, target, weight, ignore_index)
    return run(kernels.loss_of_terms, terms, reduction == _MEAN, self.dtype)


# Batch normalization


def _per_channel(op: Operation) -> Recipe | None:
    """Instance normalization is a batch normalization in which each row has channels of its own."""
    rows = op.lead()[2]
    if op["running_mean"] is not None:
        return None
    return op.recipe(rows, lambda _, each: rows if each.dim() > 1 else rows.at(0), [rows, rows.at(0), rows.at(0), None])


@rule("native_batch_norm cudnn_batch_norm miopen_batch_norm")
def _batch_norm(op: Operation) -> Recipe | Steps | None:
    name, _, rows = op.lead()
    if name != "input" or rows.dim == 1:
        return _per_channel(op) if name == "input" and op.name.startswith("native") else None
    if any(tensor.placement_of(op[name]) for name in ("running_mean", "running_var")):
        return None
    if not op["training"]:
        return op.recipe(rows, lambda name, _: rows if name == "input" else None, [rows, None, None, None])
    return Steps(functools.partial(_batch_norm_in_training, op.name.startswith("cudnn"), rows.processes))


def _batch_norm_in_training(has_reserve: bool, processes: int, run: Run, **given: Any) -> Any:
    input, weight, bias, running_mean, running_var, _, momentum, eps = given.values()
    is_mixed = any(each is not None and each.dtype != input.dtype for each in (weight, bias, running_mean))
    dtype = input.dtype if input.is_cpu and not is_mixed else placement.accumulating(input.dtype)
    table = run(kernels.moments, input, [0, *range(2, input.dim())], processes, 0)
    *results, exact = run(kernels.normalized, input, table, weight, bias, eps, dtype)
    if running_mean is not None:
        # The caller reads its own copy of the statistics, which needs no wait. A replica that has failed has added no
        # rows to them.
        mean, variance = exact._ferry_storage.local if tensor.is_split(exact) else exact
        count = input.numel() // input.shape[1]
        for running, now in (running_mean, mean), (running_var, variance * (count / (count - 1))):
            running.mul_(1 - momentum).add_(now, alpha=momentum)
    return (*results, torch.empty(0, dtype=torch.uint8, device=input.device)) if has_reserve else tuple(results)


@rule("native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward")
def _batch_norm_backward(op: Operation) -> Recipe | Steps | None:
    _, lead, rows = op.lead()
    if rows.dim == 1 or lead.dim() == 1:
        return _per_channel(op) if lead.dim() > 1 and op.name.startswith("native") else None
    if op["train"] is False:
        return op.widened(op.recipe(rows, lambda _, each: rows if each.dim() > 1 else None, [rows, TERM, TERM]))
    return Steps(_batch_norm_gradients)


def _batch_norm_gradients(run: Run, **given: Any) -> Any:
    names = ("grad_out", "save_invstd", "eps") if "train" in given else ("grad_output", "save_var", "epsilon")
    gradient, invstd, eps = (given[name] for name in names)
    input, mean, wanted = given["input"], given["save_mean"], given.get("output_mask", [True] * 3)
    terms = run(kernels.norm_gradient_terms, gradient, input, mean, invstd, eps)
    count = input.numel() // input.shape[1]
    results = run(kernels.norm_gradients, gradient, input, terms, given["weight"], mean, invstd, count, wanted[0])
    return tuple(each if is_wanted else None for each, is_wanted in zip(results, wanted, strict=True))


@rule("kernels.moments kernels.normalized kernels.norm_gradient_terms kernels.norm_gradients")
def _part_of_batch_norm(op: Operation) -> Recipe | None:
    name, _, rows = op.lead()
    if name not in ("gradient", "input") or (rows.dim not in op["dims"] if "dims" in op else rows.dim == 1):
        return None
    is_first = "table" not in op and "terms" not in op
    changes = {"rank": OwnRank()} if "rank" in op else {}
    outputs: list[Share] = [TERM] if is_first else [rows, SAME, SAME, SAME]
    return op.recipe(rows, lambda name, _: rows if name in ("gradient", "input") else None, outputs, changes)


# Without rows


def without_rows(op: Operation) -> Recipe | None:
    """The rule of an operator whose split operands are all partial sums, or the same in every process."""
    return _linear(op) or _in_every_process(op) or _in_the_caller(op)


_LINEAR = ("clone", "neg", "sum", "cat", "stack", "slice_backward", "select_backward", "copy_", "add", "add_", "sub")


def _linear(op: Operation) -> Recipe | None:
    sums = {each for each in op.placements if isinstance(each, Partial)}
    if len(sums) != 1 or not (partial := sums.pop()).dtype.is_floating_point:
        return None
    is_wide = partial.precision is partial.dtype is placement.accumulating(partial.dtype)
    largest = max(each.numel() for (_, each), how in zip(op.tensors, op.placements, strict=True) if how == partial)
    others = [each for (_, each), how in zip(op.tensors, op.placements, strict=True) if how != partial]
    if any(not is_wide or each.dtype is not partial.dtype or each.numel() > largest for each in others):
        return None
    changes: dict[str, Any] = {}
    dtype, precision, number = op["dtype"] or partial.dtype, partial.precision, op["other"]
    if op.name == "_to_copy" and dtype.is_floating_point and dtype.itemsize >= partial.dtype.itemsize:
        changes["dtype"] = placement.accumulating(dtype)
        if precision is torch.bfloat16:  # it overflows no sooner than float32, so only its rounding is left out
            precision = dtype
        if dtype.itemsize == partial.dtype.itemsize and dtype is not partial.dtype:
            return None
    elif dtype is not partial.dtype:
        return None
    elif op.name in ("mul", "div"):
        # Terms of opposite signs would give NaN where one device has an infinity.
        if (
            type(number) not in (int, float)
            or not (is_wide and math.isfinite(number) and number)
            or op["rounding_mode"]
        ):
            return None
    elif op.name == "new_empty_strided":  # autograd makes one to copy a gradient into
        if list(op["size"]) != list(op["self"].shape) or 0 in op["stride"]:
            return None
        changes["dtype"] = placement.accumulating(dtype)
    elif op.name not in _LINEAR or not math.isfinite(abs(op["alpha"] or 1)):
        return None
    elif number is not None and not torch.is_tensor(number):
        if type(number) not in (int, float) or not is_wide:
            return None
        changes["other"] = ByRank((number, *[0] * (partial.processes - 1)))
    elif op.name == "sum":
        changes["dtype"] = None
    return op.recipe(partial, lambda *_: TERM, TERM, changes, sum_dtype=dtype, precision=precision)


_IN_EVERY_PROCESS = ("kernels.loss_of_terms", "kernels.spread", "kernels.reduced", "kernels.joined")


def _in_every_process(op: Operation) -> Recipe | None:
    """Has every process do arithmetic on a loss or a mean, which needs no wait. It declines a large whole operand."""
    is_small = all(how or each.numel() <= 1 for (_, each), how in zip(op.tensors, op.placements, strict=True))
    is_pointwise = op.operator.rule is rules.pointwise and not op.operator.draws and not op.name.endswith("_like")
    if not (op.name in _IN_EVERY_PROCESS or (is_pointwise and is_small)):
        return None
    counts = {each.processes for each in op.placements if isinstance(each, Replicated)}
    if len(counts) > 1 or len({each.precision for each in op.placements if isinstance(each, Partial)}) > 1:
        return None
    return op.recipe(min(counts or {each.processes for each in op.placements if each}), lambda *_: None, SAME)


def _in_the_caller(op: Operation) -> Recipe | None:
    """Has only the caller run an operator, as for the gradient of a table of positions. Whole tensors need a wait.

    The replicas compute nothing. They only keep track of whether a term has failed.
    """
    is_fixed = not (op.operator.draws or op.operator.has_dynamic_shape or op.operator.reads_nothing)
    return op.recipe(1, lambda *_: None, SAME) if is_fixed and not op.operator.schema.written else None


rule("kernels.loss_of_terms kernels.spread kernels.joined _weight_norm_interface_backward")(lambda _: None)
