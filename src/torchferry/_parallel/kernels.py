"""What a process runs on its parts where no operator of torch's does the job. Replicas find these functions by name.

Those with tensors as parameters are dispatched like operators, by the rules in `reductions`. They are right for whole
tensors too. The others take a kernel and a rank first, and change how that kernel is called.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchferry._compat import dispatch
from torchferry._parallel import placement
from torchferry._parallel.placement import Geometry, Rows

aten = torch.ops.aten
HALVES = (torch.float16, torch.bfloat16)


def unpacked(bucket: torch.Tensor, sizes: list[int]) -> list[torch.Tensor]:
    """Copies the tensors out of a bucket. A view would keep the whole bucket alive, and be saved with all of it."""
    return aten.split_with_sizes_copy(bucket, sizes) if sizes[1:] else [bucket]


def completed_sum(total: torch.Tensor, geometry: Geometry, precision: torch.dtype) -> torch.Tensor:
    """Turns the flat sum of all processes' terms into the tensor that one device has."""
    if not total.dtype is precision is geometry.dtype:
        total = total.to(precision).to(geometry.dtype)
    return total.as_strided(geometry.shape, geometry.stride)


def adjusted(
    widens: bool, factors: Sequence[float] | None, kernel: Callable[..., Any], rank: int, *args: Any, **kwargs: Any
) -> Any:
    """Calls a kernel and scales its result by this rank's factor. With `widens`, it computes in float32."""
    if widens:
        args = tuple(each.float() if torch.is_tensor(each) and each.dtype in HALVES else each for each in args)
    result = kernel(*args, **kwargs)
    return result if factors is None else result * factors[rank]


def in_float32(kernel: object, rank: int, one: torch.Tensor, other: torch.Tensor) -> Any:
    """A product of 16-bit matrices that is not rounded, at the speed of one that is."""
    return aten.mm.dtype(one, other, torch.float32)


def drawn_whole(
    wholes: dict[int, tuple[Geometry, Rows]],
    reads: bool,
    outputs: Rows | None,
    kernel: Callable[..., Any],
    rank: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Draws for all the rows, as one device does, and keeps this process's.

    Args:
        wholes: The whole geometry and the rows of each argument that is only a part, by position.
        reads: Whether the kernel reads those arguments. The other processes' rows are then ones, which suit any.
        outputs: The rows of the results. None for a kernel that fills its first argument.
    """
    padded = list(args)
    for at, (geometry, rows) in wholes.items():
        padded[at] = whole = args[at].new_empty_strided(geometry.shape, geometry.stride)
        if reads:
            rows.within(whole.fill_(1), rank).copy_(args[at].unflatten(rows.dim, (rows.outer, -1)))
    result = kernel(*padded, **kwargs)
    if outputs is None:
        return args[0].copy_(wholes[0][1].cut(result, rank))
    # The parts are copied, since a view would keep all the rows in memory.
    parts = [outputs.cut(each, rank).clone() for each in (result if type(result) is tuple else [result])]
    return tuple(parts) if type(result) is tuple else parts[0]


def recurrent(at: int, state: int, kernel: Callable[..., Any], rank: int, *args: Any) -> tuple[Any, ...]:
    """Calls a recurrent layer's kernel, and flattens the list of gradients that its backward kernel ends with.

    Args:
        at: The position of the argument that holds the state of cuDNN's dropout.
        state: The number of the caller's state, or 0 if the kernel needs none. A replica has its own in its place.
    """
    if rank and state:
        args = (*args[:at], _dropout_state(state, args[0].device), *args[at + 1 :])
    *results, last = kernel(*args)
    return (*results, *last) if type(last) is list else (*results, last)


@functools.lru_cache(1)
def _dropout_state(number: int, device: torch.device) -> torch.Tensor:
    """Returns a replica's state for cuDNN's dropout. A new `number` makes a new state."""
    seed = int(torch.empty((), dtype=torch.int64, device=device).random_())
    return dispatch.cudnn_dropout_state(seed, device)


def loss_terms(
    input: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, ignore_index: int
) -> torch.Tensor:
    """Returns the sum of the negative log-likelihoods, and the total weight of the targets that count."""
    wide = placement.accumulating(input.dtype)
    kernel = aten.nll_loss_forward if input.dim() == 2 else aten.nll_loss2d_forward
    return torch.stack(kernel(input.to(wide), target, weight if weight is None else weight.to(wide), 2, ignore_index))


def loss_of_terms(terms: torch.Tensor, is_mean: bool, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    total, weight = terms
    return (total / weight if is_mean else total).to(dtype, copy=True), weight.to(dtype, copy=True)


def reduced(
    input: torch.Tensor, name: str, dims: list[int], keepdim: bool, order: float | None, dtype: torch.dtype | None
) -> Any:
    """Calls the reduction of this name."""
    if name == "linalg_vector_norm":
        return torch.linalg.vector_norm(input, order, dims, keepdim, dtype=dtype)
    if name != "prod":
        return getattr(torch, name)(input, dims, keepdim)
    for dim in reversed(dims):  # it takes only one at a time
        input = input.prod(dim, keepdim, dtype=dtype)
    return input


def moments(input: torch.Tensor, dims: list[int], processes: int, rank: int) -> torch.Tensor:
    """A table of each process's count, means and variances over `dims`, in which only this process's row is filled.

    Adding up squares instead would lose precision where the mean is large.
    """
    wide = placement.accumulating(input.dtype)
    if dims == [0, *range(2, input.dim())] and input.dim() > 1:
        # This kernel is the faster one. CUDA's returns float32 by itself, which saves a pass over the input.
        mean, variance = torch.batch_norm_update_stats(input if input.is_cuda else input.to(wide), None, None, 0.0)
    else:
        variance, mean = (each.flatten() for each in torch.var_mean(input.to(wide), dims, correction=0))
    table = mean.new_zeros(processes, 3, len(mean))
    torch.stack([torch.full_like(mean, input.numel() // len(mean)), mean, variance], out=table[rank])
    return table


def _pooled(table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the mean and the variance of all the rows, given the table of all processes' `moments`."""
    counts, means, variances = table.unbind(1)
    shares = counts / counts.sum(0)
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0)


def spread(
    table: torch.Tensor, shape: list[int], factor: float, is_root: bool, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns what `var_mean` or `std_mean` would, given the `moments`. `factor` is Bessel's correction."""
    mean, variance = _pooled(table)
    return ((variance * factor).sqrt() if is_root else variance * factor).to(dtype).view(shape), mean.to(dtype).view(
        shape
    )


def normalized(
    input: torch.Tensor,
    table: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, ...]:
    """Batch normalization by all the `moments`: the output, the saved statistics in `dtype`, and the exact ones."""
    mean, variance = _pooled(table)
    output = aten.native_batch_norm(input, weight, bias, mean.to(dtype), variance.to(dtype), False, 0.0, eps)[0]
    return output, mean.to(dtype), (variance + eps).rsqrt().to(dtype), torch.stack([mean, variance])


def norm_gradient_terms(
    gradient: torch.Tensor, input: torch.Tensor, mean: torch.Tensor, invstd: torch.Tensor, eps: float
) -> torch.Tensor:
    """Returns these rows' terms of the gradients of a batch normalization's weight and bias, in float32 at least."""
    wide = placement.accumulating(mean.dtype)
    mean, invstd, wanted = mean.to(wide), invstd.to(wide), [False, True, True]
    terms = aten.native_batch_norm_backward(
        gradient, input, torch.ones_like(mean), None, None, mean, invstd, True, eps, wanted
    )
    return torch.stack(terms[1:])


def norm_gradients(
    gradient: torch.Tensor,
    input: torch.Tensor,
    terms: torch.Tensor,
    weight: torch.Tensor | None,
    mean: torch.Tensor,
    invstd: torch.Tensor,
    count: int,
    wants_input: bool,
) -> tuple[torch.Tensor | None, ...]:
    """The gradients of a batch normalization's input, weight and bias, given the complete `norm_gradient_terms`."""
    for_input, dtype, (for_weight, for_bias) = None, mean.dtype if weight is None else weight.dtype, terms
    if wants_input:
        mean, invstd = mean.to(terms.dtype), invstd.to(terms.dtype)
        scale = invstd if weight is None else weight * invstd
        slope, offset = -scale * invstd * for_weight / count, -scale * for_bias / count
        # With a variance and an epsilon that add up to 1, this kernel is `(input - mean) * slope + offset` in one pass.
        for_input = aten.native_batch_norm(input, slope, offset, mean, torch.full_like(mean, 0.5), False, 0.0, 0.5)[0]
        for_input.addcmul_(gradient, scale.view(-1, *[1] * (input.dim() - 2)))
    return for_input, for_weight.to(dtype, copy=True), for_bias.to(dtype, copy=True)


def joined(tensors: list[torch.Tensor], dim: int) -> torch.Tensor:
    """Like `cat`, but every process runs it on whole operands."""
    return torch.cat(tensors, dim)


def own_groups(rows: Rows, kernel: Callable[..., Any], rank: int, one: Any, other: Any, ends: Any, *args: Any) -> Any:
    """Calls a grouped product, with the end of each group counted within this process's rows."""
    return kernel(one, other, (ends - sum(rows.counts[:rank])).clamp(0, rows.counts[rank]), *args)


# Indexing. An operator takes either `(self, dim, index, ...)` or `(self, indices, ...)`, with a list for `indices`.


def _index_of(args: Sequence[Any], at: int, dim: int) -> torch.Tensor:
    index: torch.Tensor = args[at][dim] if type(args[at]) is list else args[at]
    return index


def _with_index(args: Sequence[Any], at: int, dim: int, index: torch.Tensor) -> list[Any]:
    new = [*args[at][:dim], index, *args[at][dim + 1 :]] if type(args[at]) is list else index
    return [*args[:at], new, *args[at + 1 :]]


def own_rows_indexed(at: int, dim: int, kernel: Callable[..., Any], rank: int, *args: Any) -> Any:
    """Indexes with `arange` over the rows. Each process replaces its part of that with an `arange` of its own.

    Args:
        at: The position of the argument that has the indices.
    """
    numbers = _index_of(args, at, dim)
    own = torch.arange(numbers.numel(), dtype=numbers.dtype, device=numbers.device).view(numbers.shape)
    return kernel(*_with_index(args, at, dim, own))


def own_indices(at: int, rows: Rows, kernel: Callable[..., Any], rank: int, *args: Any, **kwargs: Any) -> Any:
    """Indexes with numbers that all name this process's rows, and so counts them from its first."""
    return kernel(*_with_index(args, at, rows.dim, _index_of(args, at, rows.dim) - sum(rows.counts[:rank])), **kwargs)


def _held(index: torch.Tensor, rows: Rows, rank: int, *, wraps: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the indices counted from this process's first row, and which of them are its to use.

    One that is out of range is every process's, and stays out of range, so that the kernel raises as on one device.
    """
    index = torch.where(index < 0, index + rows.size, index) if wraps else index
    own, is_wrong = index - sum(rows.counts[:rank]), (index < 0) | (index >= rows.size)
    return own.masked_fill(is_wrong, rows.size + 1), ((own >= 0) & (own < rows.counts[rank])) | is_wrong


def selected(input: torch.Tensor, index: torch.Tensor, dim: int, wraps: bool) -> Any:
    """Selects along `dim`. With `wraps` that is done as by `input[index]`, which takes negative numbers too."""
    return aten.index(input, [*[None] * dim, index]) if wraps else input.index_select(dim, index)


def selected_if_held(rows: Rows, kernel: object, rank: int, input: Any, index: Any, dim: int, wraps: bool) -> Any:
    """Returns this process's term of `selected`, in which the other processes' rows are zeros."""
    own, is_held = _held(index.to(input.device), rows, rank, wraps=wraps)
    others = ~is_held.view(-1, *[1] * (input.dim() - dim - 1))
    return selected(input, own.where(is_held, 0), dim, wraps).masked_fill_(others, -0.0)  # adding -0 changes no number


def added_if_held(at: int, rows: Rows, kernel: Callable[..., Any], rank: int, *args: Any, **kwargs: Any) -> Any:
    """Adds the values that are for this process's rows, and zeros in place of the others. The index is one vector."""
    own, is_held = _held(_index_of(args, at, rows.dim), rows, rank, wraps=type(args[at]) is list)
    changed, values = _with_index(args, at, rows.dim, own.where(is_held, 0)), args[at + 1]
    is_held = is_held.to(args[0].device).view(-1, *[1] * (args[0].dim() - rows.dim - 1))
    changed[at + 1] = torch.where(is_held, values, torch.zeros((), dtype=values.dtype))
    return kernel(*changed, **kwargs)


def written_if_held(at: int, rows: Rows, kernel: Callable[..., Any], rank: int, *args: Any) -> Any:
    """Writes the values that are for this process's rows.

    The others go to a spare row, since leaving them out would be a wait for the device.
    """
    own, is_held = _held(_index_of(args, at, rows.dim), rows, rank, wraps=type(args[at]) is list)
    target, count = args[0], rows.counts[rank]
    padded = torch.cat([target, target.narrow(rows.dim, 0, 1)], rows.dim)
    result = kernel(padded, *_with_index(args, at, rows.dim, own.where(is_held, count))[1:])
    return (target if result is padded else torch.empty_like(target)).copy_(result.narrow(rows.dim, 0, count))


def extremes(source: torch.Tensor, index: torch.Tensor, dim: int, shape: list[int], reduce: str) -> torch.Tensor:
    """Scatters with "amax" or "amin" into a new table. Its second half is finite wherever a value has arrived."""
    table = source.new_full([1, 2, *shape], -torch.inf if reduce == "amax" else torch.inf)
    table[0, 0].scatter_reduce_(dim, index, source, reduce)
    table[0, 1].scatter_(dim, index, 0)
    return table
