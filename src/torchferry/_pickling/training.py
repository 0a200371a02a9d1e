"""Modules and optimizers, where their own `__getstate__` loses something or refuses."""

from __future__ import annotations

import copyreg
import functools
import weakref
from typing import Any

import torch

from torchferry._pickling.pack_context import PackContext, Reduced, filled
from torchferry._pickling.registry import adapter, inherits
from torchferry._pickling.tensors import reserve_hook_ids

_new: Any = copyreg.__newobj__  # type: ignore[attr-defined]


@adapter("torch.nn.modules.module.Module", always=True)
def reduce_module(module: torch.nn.Module, ctx: PackContext) -> Reduced:
    reserve_hook_ids(ctx)
    cls, values = type(module), vars(module)
    # `parametrize` slips in a subclass whose `__getstate__` raises.
    parametrized = "parametrizations" in values.get("_modules", ()) and cls.__name__.startswith("Parametrized")
    compiled = values.get("_compiled_call_impl")
    original: Any = cls.__bases__[0] if parametrized else cls
    if not (parametrized or compiled) or not inherits(original, torch.nn.Module, "__reduce__", "__reduce_ex__"):
        return NotImplemented
    return filled(_new, (cls,), _fill_module, (original.__getstate__(module), compiled))


def _fill_module(module: Any, both: tuple[object, object]) -> None:
    state, compiled = both
    module.__setstate__(state)
    if compiled is not None:
        module._compiled_call_impl = compiled


@adapter("torch.optim.optimizer.Optimizer")
def reduce_optimizer(optimizer: torch.optim.Optimizer, ctx: PackContext) -> Reduced:
    """All of its attributes: torch keeps three, and so loses hooks and whatever a subclass has added."""
    reserve_hook_ids(ctx)
    state = dict(vars(optimizer))
    scheduled = hasattr(state.get("step"), "_wrapped_by_lr_sched")
    if scheduled:
        del state["step"]
    return filled(_new, (type(optimizer),), _fill_optimizer, (state, scheduled))


def _fill_optimizer(optimizer: Any, both: tuple[dict[str, object], bool]) -> None:
    state, scheduled = both
    if "param_groups" in state:
        optimizer.__setstate__(state)
    else:  # a wrapper that never ran the base's constructor
        vars(optimizer).update(state)
    if scheduled:
        _count_steps(optimizer)


def _count_steps(optimizer: Any) -> None:
    """Wraps `step` as a scheduler does. Without that, the scheduler warns that `step` was overridden."""
    reference, unwrapped = weakref.ref(optimizer), type(optimizer).step

    @functools.wraps(unwrapped)
    def step(*args: object, **kwargs: object) -> object:
        owner: Any = reference()
        owner._opt_called = True
        return unwrapped(owner, *args, **kwargs)

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = step
