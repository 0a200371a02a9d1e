"""The modules, optimizers and schedulers among a launch's arguments: onto the rank's device, and back to the caller."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from torchferry._util.objects import attribute_state

_STATEFUL = (Module, Optimizer, LRScheduler, torch.amp.GradScaler)
# A transform inside a dataset is a module too, and must stay on the CPU.
_NOT_ENTERED = (
    *(str, bytes, int, float, type(None), type, types.ModuleType, types.FunctionType),
    *(torch.Tensor, torch.utils.data.Dataset, torch.utils.data.DataLoader),
)


def find(values: Iterable[object]) -> list[Any]:
    """The outermost modules and the other stateful objects, in `values` and in the containers and objects there."""
    found, seen, waiting = [], set(), list(values)[::-1]
    while waiting:
        value: Any = waiting.pop()
        cls = type(value)
        if issubclass(cls, _NOT_ENTERED) or id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(cls, _STATEFUL):
            found.append(value)
            waiting += [part for part in vars(value).values() if issubclass(type(part), _STATEFUL[1:])]
        else:
            waiting += _parts(value)
    return found


def _parts(value: Any) -> Iterable[object]:
    cls = type(value)
    if issubclass(cls, dict):
        return dict.values(value)
    if issubclass(cls, (list, tuple, set, frozenset)):
        return value  # type: ignore[no-any-return]
    if cls is types.MethodType:
        return [value.__self__]
    if cls is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not dataclasses.is_dataclass(cls):
        return []  # a dataset in all but name
    return [part for group in attribute_state(value) if group for part in group.values()]


def tensors(objects: list[Any], *, buffers: bool = True) -> list[torch.Tensor]:
    """Those of the modules and optimizers among `objects`, once each."""
    found: list[torch.Tensor] = []
    for obj in objects:
        if issubclass(type(obj), Module):
            found += (*obj.parameters(), *(obj.buffers() if buffers else ()))
        elif issubclass(type(obj), Optimizer):
            found += (tensor for group in obj.param_groups for tensor in group["params"])
    return list({id(tensor): tensor for tensor in found}.values())


def is_dense(tensor: torch.Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # a DTensor is meant to differ by rank
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_quantized)
    )


def move(objects: list[Any], device: torch.device) -> None:
    for module in objects:
        if isinstance(module, Module):
            module.to(device)  # its parameters keep their identity, so optimizers stay tied to them
    for optimizer in objects:
        if isinstance(optimizer, Optimizer) and optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())  # puts each moment where its parameter is


def _loose_tensors(obj: Any) -> dict[object, torch.Tensor]:
    """What `state_dict` leaves out: buffers that are not persistent, and parameters that only an optimizer holds."""
    if isinstance(obj, Module):
        return dict(obj.named_buffers())
    groups = obj.param_groups if isinstance(obj, Optimizer) else []
    return {(g, p): tensor for g, group in enumerate(groups) for p, tensor in enumerate(group["params"])}


def save(objects: list[Any]) -> list[tuple[Any, dict[object, torch.Tensor]]]:
    return [
        (obj.state_dict(), {key: tensor.detach() for key, tensor in _loose_tensors(obj).items()}) for obj in objects
    ]


def load(objects: list[Any], states: list[tuple[Any, dict[object, torch.Tensor]]]) -> None:
    for obj, (state, loose) in zip(objects, states, strict=True):
        if isinstance(obj, Module):
            _follow_buffers(obj, loose)
        obj.load_state_dict(state)
        with torch.no_grad():
            for key, tensor in _loose_tensors(obj).items():
                if key in loose and not torch.nn.parameter.is_lazy(tensor) and tensor.shape == loose[key].shape:
                    tensor.copy_(loose[key])


def _follow_buffers(module: Module, buffers: dict[Any, torch.Tensor]) -> None:
    """A buffer that was None, or has grown, is replaced: it could not be loaded in place."""
    ours = dict(module.named_buffers())
    device = next((tensor.device for tensor in (*module.parameters(), *ours.values())), None)
    for path, tensor in buffers.items():
        old = ours.get(path)
        if old is None or (not torch.nn.parameter.is_lazy(old) and old.shape != tensor.shape):
            owner, _, name = path.rpartition(".")
            with contextlib.suppress(AttributeError):  # its module is new too, which `load_state_dict` reports
                holder = module.get_submodule(owner)
                if name in holder._buffers:
                    setattr(holder, name, tensor.to(device))
