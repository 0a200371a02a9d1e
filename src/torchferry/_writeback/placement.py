"""Finds the modules and optimizers among a launch's arguments, and moves them between devices."""

import dataclasses
import functools
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from torchferry._devices import accelerator
from torchferry._graph import rows, search
from torchferry._util import objects, walk
from torchferry._writeback.links import STATEFUL

# A transform inside a dataset is a module too, and must stay on the CPU.
_NOT_ENTERED = (
    *(type, types.ModuleType, types.FunctionType),
    *(torch.Tensor, torch.utils.data.Dataset, torch.utils.data.DataLoader),
)


def find(values: Iterable[object]) -> list[Any]:
    """Returns the outermost modules and the other stateful objects in `values`, at any depth."""
    return [obj for obj in walk.Walk({"": list(values)}, _children) if _is_stateful_class(type(obj))]


def _is_stateful_class(cls: type) -> bool:
    return issubclass(cls, STATEFUL)


def _children(obj: Any) -> Iterable[object]:
    cls = type(obj)
    if issubclass(cls, STATEFUL):
        return [part for part in vars(obj).values() if issubclass(type(part), STATEFUL[1:])]
    if cls is types.MethodType:
        return [obj.__self__]
    if cls is functools.partial:
        return [obj.func, obj.args, obj.keywords]
    if issubclass(cls, _NOT_ENTERED):
        return []
    # Any object that can be indexed may be a dataset, so its attributes are left alone.
    if hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not dataclasses.is_dataclass(cls):
        # Walking a dataset's index in Python would take longer than the launch.
        is_long = (base := objects.container_of(cls)) is not None and base.__len__(obj) >= rows.LONG
        return [] if is_long and not search.find(obj, _is_stateful_class) else objects.contents(obj)
    return walk.children(obj)


def tensors(stateful: Iterable[Any]) -> list[torch.Tensor]:
    """Returns the parameters and buffers of these objects, once each."""
    found: list[torch.Tensor] = []
    for obj in stateful:
        if isinstance(obj, Module):
            found += (*obj.parameters(), *obj.buffers())
        elif isinstance(obj, Optimizer):
            found += (tensor for group in obj.param_groups for tensor in group["params"])
        elif isinstance(obj, torch.Tensor):
            found.append(obj)
    return list({id(tensor): tensor for tensor in found}.values())


def move(stateful: list[Any], device: torch.device) -> None:
    """Moves the modules to `device`, and the optimizers' moments with them."""
    for module in stateful:
        # A module on the meta device has nothing to move. The function materialises it where it wants to.
        if isinstance(module, Module) and not any(tensor.is_meta for tensor in tensors([module])):
            accelerator.move(module, device)
    follow_parameters(stateful)


def homes(stateful: list[Any]) -> list[tuple[Module, torch.device]]:
    """Returns each outermost module whose tensors are all on one real device, with that device."""
    modules = [obj for obj in stateful if isinstance(obj, Module)]
    inner = {id(child) for module in modules for child in module.children()}
    devices = [(module, {each.device for each in tensors([module])}) for module in modules if id(module) not in inner]
    return [
        (module, device) for module, found in devices if len(found) == 1 for device in found if device.type != "meta"
    ]


def follow_parameters(stateful: list[Any]) -> None:
    """Puts each optimizer's moments where their parameters are."""
    for optimizer in stateful:
        states = optimizer.state.items() if isinstance(optimizer, Optimizer) else ()
        if any(
            torch.is_tensor(value) and torch.is_tensor(weight) and value.dim() and value.device != weight.device
            for weight, state in states
            for value in (state.values() if isinstance(state, dict) else ())
        ):
            optimizer.load_state_dict(optimizer.state_dict())
