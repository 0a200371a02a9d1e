"""Tensors, with all that torch's pickle drops (aliasing, class, attributes, gradient, hooks); devices; generators."""

import contextlib
import contextvars
from typing import Any

import torch
import torch.multiprocessing.reductions
from torch.utils.hooks import RemovableHandle

from torchferry import _context
from torchferry._compat import torch_pickling
from torchferry._devices import accelerator
from torchferry._pickling import storages
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Route, filled
from torchferry._pickling.registry import adapter, inherits
from torchferry._util.objects import attribute_state, set_attributes
from torchferry._util.temporarily import setting

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@adapter("torch.Tensor", always=True, in_forks=storages.is_shared_by_a_drop_in)
def reduce_tensor(tensor: torch.Tensor, ctx: PackContext) -> Reduced:
    cls = type(tensor)
    if cls in _PLAIN:
        return _reduce(tensor, ctx, vars(tensor))
    own_way = not any(inherits(cls, plain, "__reduce__", "__reduce_ex__") for plain in _PLAIN)
    if own_way or cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        reduced = tensor.__reduce_ex__(5)
        with torch_pickling.without_torch_function():
            extras = _extras(tensor, ctx)
        return filled(reduced[0], reduced[1], _fill, (None, extras)) if len(reduced) == 2 and extras else reduced
    has_getstate = not inherits(cls, torch.Tensor, "__getstate__")
    state = tensor.__getstate__() if has_getstate else attribute_state(tensor)
    with torch_pickling.without_torch_function():
        return _reduce(tensor, ctx, state)


def _reduce(tensor: torch.Tensor, ctx: PackContext, state: object) -> Reduced:
    cls, requires_grad = type(tensor), tensor.requires_grad
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    extras = _extras(tensor, ctx)
    if tensor.grad_fn is not None:
        base = torch_pickling.view_base(tensor) if is_dense and cls is torch.Tensor and not tensor.is_conj() else None
        if base is not None and base.is_leaf and base.dtype is tensor.dtype:
            return filled(_view_of, (base, *_geometry(tensor)), _fill, (state, extras))
        reason = "It was computed from other tensors. Its values cross, but no gradient flows back through it."
        ctx.note(tensor, "detached", reason, "compute it in the worker")
        requires_grad, extras = False, None

    make: Any
    values: tuple[object, ...]
    if is_dense and not (tensor.is_cuda and ctx.shares_tensors):
        make = torch_pickling.make_dense
        values = tensor.untyped_storage(), tensor.dtype, tensor.is_conj(), tensor.is_neg(), *_geometry(tensor)
    else:
        make, values = torch_pickling.as_class, (_values(tensor.detach(), is_dense, ctx),)
    arguments = cls, requires_grad, *values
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
        parts = torch_pickling.coo_parts(tensor)
        return Call(_make_sparse, torch.sparse_coo_tensor, parts, tensor.shape, {"is_coalesced": tensor.is_coalesced()})
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr, torch.sparse_csc, torch.sparse_bsc):
        by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
        at = (tensor.crow_indices(), tensor.col_indices()) if by_row else (tensor.ccol_indices(), tensor.row_indices())
        options = {"layout": tensor.layout}
        return Call(_make_sparse, torch.sparse_compressed_tensor, (*at, tensor.values()), tensor.shape, options)
    else:
        make, arguments = tensor.__reduce_ex__(5)
    return Call(make, *arguments)


def _make_sparse(make: Any, parts: tuple[torch.Tensor, ...], shape: torch.Size, options: dict[str, object]) -> object:
    return make(*parts, shape, device=parts[-1].device, check_invariants=False, **options)


def _view_of(base: torch.Tensor, offset: int, shape: tuple[int, ...], stride: tuple[int, ...]) -> torch.Tensor:
    with torch.enable_grad():
        return base.as_strided(shape, stride, offset)


def _extras(tensor: torch.Tensor, ctx: PackContext) -> tuple[object, ...] | None:
    grad: Any = tensor.grad if tensor.is_leaf else None
    hooks, after_hooks = torch_pickling.gradient_hooks(tensor)
    if ctx.route in (Route.PROCESS, Route.MESSAGE):
        hooks, after_hooks = _serializable(hooks), _serializable(after_hooks)
        # torch gives each worker a gradient of its own, which is what makes Hogwild work.
        grad = Call(torch.clone, grad.detach().clone()) if grad is not None and ctx.shares_tensors else grad
    if hooks or after_hooks:
        reserve_hook_ids(ctx)
    elif grad is None:
        return None
    return grad, hooks, after_hooks


def _serializable(hooks: Any) -> Any:
    """Without those that `torch.utils.hooks.unserializable_hook` has marked to stay behind."""
    kept = [(key, hook) for key, hook in (hooks or {}).items() if not hasattr(hook, "__torch_unserializable__")]
    return hooks if hooks is None or len(kept) == len(hooks) else type(hooks)(kept) or None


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
        torch_pickling.set_gradient_hooks(tensor, hooks, after_hooks)


def reserve_hook_ids(ctx: PackContext) -> None:
    """Hooks are filed under a counter. Left at 0 in the receiver, new hooks would replace those that crossed."""
    if "hooks" not in ctx.prelude:
        ctx.prelude["hooks"] = Call(_advance_hook_ids, RemovableHandle.next_id)


def _advance_hook_ids(next_id: int) -> None:
    RemovableHandle.next_id = max(RemovableHandle.next_id, next_id)


@adapter("torch.device", in_forks=accelerator.is_accelerator)
def reduce_device(device: torch.device, ctx: PackContext) -> Reduced:
    """A GPU that was named on one device must mean the rank's own on N."""
    if accelerator.is_accelerator(device) and (ctx.route is Route.LAUNCH or ctx.route.is_exchange):
        return own_device, (device.type,)
    return NotImplemented


_HOME: contextvars.ContextVar[torch.device | None] = contextvars.ContextVar("home", default=None)


def own_device(kind: str) -> torch.device:
    """What takes the place of another process's accelerator: the rank's device, or the caller's."""
    if _context.process.rank is not None:
        return _context.device()
    return _HOME.get() or accelerator.current(kind)


def home(ctx: PackContext | None, first_ranks: torch.device) -> torch.device | None:
    """Where the results of a launch with this payload belong. It avoids a device that nobody has chosen to use."""
    if not accelerator.is_started():
        return first_ranks if accelerator.is_accelerator(first_ranks) else None
    sent = ctx.source_devices if ctx else []
    return sent[0] if sent and accelerator.current() not in sent else None


def arriving_on(device: torch.device | None) -> contextlib.AbstractContextManager[None]:
    return setting(_HOME, device)


@adapter("torch._C.Generator", in_forks=None)
def reduce_generator(generator: torch.Generator, ctx: PackContext) -> Reduced:
    if generator is torch.default_generator and ctx.route is not Route.BYTES:
        return getattr, (torch, "default_generator")
    return _make_generator, (generator.device, generator.device.type, generator.get_state(), generator.initial_seed())


def _make_generator(device: torch.device, kind: str, state: torch.Tensor, seed: int) -> torch.Generator:
    generator = torch.Generator(device)
    # In a rehearsal on the CPU, a GPU generator's state means nothing.
    return generator.set_state(state.clone()) if device.type == kind else generator.manual_seed(seed)
