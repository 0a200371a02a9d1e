"""Tensors, with all that torch's own pickle drops: aliasing, class, attributes, gradient and hooks."""

from __future__ import annotations

from typing import Any

import torch
import torch.multiprocessing.reductions
from torch.utils.hooks import RemovableHandle

from torchferry._pickling import storages
from torchferry._pickling.pack_context import Call, PackContext, Reduced, filled
from torchferry._pickling.registry import adapter, inherits
from torchferry._util.objects import attribute_state, set_attributes

__all__ = ["storages"]

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@adapter("torch.Tensor", always=True)
def reduce_tensor(tensor: torch.Tensor, ctx: PackContext) -> Reduced:
    cls = type(tensor)
    if cls in _PLAIN:
        return _reduce(tensor, ctx, vars(tensor))
    own_way = not any(inherits(cls, plain, "__reduce__", "__reduce_ex__") for plain in _PLAIN)
    if own_way or cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        reduced = tensor.__reduce_ex__(5)
        with torch._C.DisableTorchFunction():
            extras = _extras(tensor, ctx)
        return filled(reduced[0], reduced[1], _fill, (None, extras)) if len(reduced) == 2 and extras else reduced
    has_getstate = not inherits(cls, torch.Tensor, "__getstate__")
    state = tensor.__getstate__() if has_getstate else attribute_state(tensor)
    with torch._C.DisableTorchFunction():
        return _reduce(tensor, ctx, state)


def _reduce(tensor: torch.Tensor, ctx: PackContext, state: object) -> Reduced:
    cls, requires_grad = type(tensor), tensor.requires_grad
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    extras = _extras(tensor, ctx)
    if tensor.grad_fn is not None:
        base = tensor._base
        if (
            is_dense
            and cls is torch.Tensor
            and base is not None
            and base.is_leaf
            and base.dtype is tensor.dtype
            and not tensor.is_conj()
        ):
            return filled(_view_of, (base, *_geometry(tensor)), _fill, (state, extras))
        ctx.note(
            tensor,
            "detached",
            "It was computed from other tensors. Its values cross, but no gradient flows back through it.",
            "compute it in the worker",
        )
        requires_grad, extras = False, None

    make: Any
    if is_dense and not (tensor.is_cuda and ctx.shares_tensors):
        bits = tensor.is_conj(), tensor.is_neg()
        make, arguments = (
            _make_dense,
            (cls, requires_grad, tensor.untyped_storage(), tensor.dtype, *_geometry(tensor), *bits),
        )
    else:
        make, arguments = _dress, (cls, requires_grad, _values(tensor.detach(), is_dense, ctx))  # type: ignore[assignment]
    return filled(make, arguments, _fill, (state, extras)) if state or extras else (make, arguments)


def _geometry(tensor: torch.Tensor) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    return int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()


def _values(tensor: torch.Tensor, is_dense: bool, ctx: PackContext) -> Call:
    """Rebuilds a tensor that is not a plain view of a storage from the dense ones that it is made of."""
    if is_dense:  # on a GPU, for a drop-in. An IPC handle counts one receiver, and is good while the tensor lives.
        tensor = tensor.resolve_conj().resolve_neg()
        ctx.single_use = True
        ctx.keep(tensor)
        make, arguments = torch.multiprocessing.reductions.reduce_tensor(tensor)
    elif tensor.is_mkldnn:
        make, arguments = torch.Tensor.to_mkldnn, (tensor.to_dense(),)
    elif tensor.layout is torch.sparse_coo:
        return Call(_make_coo, tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced())
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return Call(
            _make_compressed,
            tensor.crow_indices(),
            tensor.col_indices(),
            tensor.values(),
            tuple(tensor.shape),
            tensor.layout,
        )
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return Call(
            _make_compressed,
            tensor.ccol_indices(),
            tensor.row_indices(),
            tensor.values(),
            tuple(tensor.shape),
            tensor.layout,
        )
    else:
        make, arguments = tensor.__reduce_ex__(5)
    return Call(make, *arguments)


def _make_coo(indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...], coalesced: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=coalesced, check_invariants=False
    )


def _make_compressed(
    compressed: torch.Tensor, plain: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...], layout: torch.layout
) -> torch.Tensor:
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, device=values.device, check_invariants=False
    )


def _make_dense(
    cls: type[torch.Tensor],
    requires_grad: bool,
    storage: Any,
    dtype: torch.dtype,
    offset: int,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    conjugate: bool,
    negative: bool,
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)
    if conjugate or negative:
        torch._C._set_conj(tensor, conjugate)
        torch._C._set_neg(tensor, negative)
    return _dress(cls, requires_grad, tensor)


def _dress(cls: type[torch.Tensor], requires_grad: bool, tensor: torch.Tensor) -> torch.Tensor:
    if cls is not torch.Tensor:
        return torch.Tensor._make_subclass(cls, tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _view_of(base: torch.Tensor, offset: int, shape: tuple[int, ...], stride: tuple[int, ...]) -> torch.Tensor:
    with torch.enable_grad():
        return base.as_strided(shape, stride, offset)


def _extras(tensor: torch.Tensor, ctx: PackContext) -> tuple[object, ...] | None:
    grad = tensor.grad if tensor.is_leaf else None
    hooks, after_hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    if hooks or after_hooks:
        reserve_hook_ids(ctx)
    elif grad is None:
        return None
    return grad, hooks or None, after_hooks or None


def _fill(tensor: Any, both: tuple[Any, Any]) -> None:
    state, extras = both
    if state is not None and not inherits(type(tensor), torch.Tensor, "__setstate__"):
        tensor.__setstate__(state)
    elif state:
        set_attributes(tensor, state)
    if extras:
        grad, hooks, after_hooks = extras
        if grad is not None:
            if grad.dtype is not tensor.dtype:
                tensor.grad_dtype = grad.dtype
            tensor.grad = grad
        # The dictionaries themselves, so that a handle which crossed with them still removes its hook.
        if hooks is not None:
            tensor._backward_hooks = hooks
            if tensor.grad_fn is not None:
                tensor.grad_fn._register_hook_dict(tensor)
        if after_hooks is not None:
            tensor._post_accumulate_grad_hooks = after_hooks


def reserve_hook_ids(ctx: PackContext) -> None:
    """Hooks are filed under a counter. Left at 0 in the receiver, new hooks would replace those that crossed."""
    if "hooks" not in ctx.prelude:
        ctx.prelude["hooks"] = Call(_advance_hook_ids, RemovableHandle.next_id)


def _advance_hook_ids(next_id: int) -> None:
    RemovableHandle.next_id = max(RemovableHandle.next_id, next_id)
