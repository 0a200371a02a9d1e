"""For a launch in place, what a local one gets by copying: ranks start alike, and the caller's state is kept."""

from __future__ import annotations

import contextlib
import copy
import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter

from torchferry import _context
from torchferry._launch import groups, stateful


def _dense(held: list[Any]) -> list[torch.Tensor]:
    return list(filter(stateful.is_dense, stateful.tensors(held)))


def outline(held: list[Any]) -> int:
    """Equal in ranks whose modules have the same shapes."""
    return hash(tuple((*tensor.shape, tensor.element_size()) for tensor in _dense(held)))


def start_alike(held: list[Any]) -> None:
    """Each rank has built its own modules, from its own random state."""
    stateful.move(held, _context.device())
    for tensor in _dense(held):
        groups.follow_first(tensor, _context.device())


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    numpy = sys.modules.get("numpy.random")
    python, theirs, device = random.getstate(), numpy and numpy.get_state(), _context.device()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        if numpy:
            numpy.set_state(theirs)


@contextlib.contextmanager
def borrowed(held: list[Any], *, write_back: bool) -> Iterator[None]:
    """Hands the objects back on their devices, and as they were unless the launch succeeds and is to write back."""
    modules = [module for obj in held if isinstance(obj, Module) for module in obj.modules()]
    modes = [module.training for module in modules]
    weights = [(p, p.requires_grad, _copy(p.grad)) for p in stateful.tensors(held) if isinstance(p, Parameter)]
    homes = [(obj, {tensor.device for tensor in stateful.tensors([obj])}) for obj in held if isinstance(obj, Module)]
    states, restore = _copy(stateful.save(held)), True
    try:
        yield
        restore = not write_back
    finally:
        for module, devices in homes:
            if len(devices) == 1:
                stateful.move([module], devices.pop())
        stateful.move([obj for obj in held if not isinstance(obj, Module)], torch.device("cpu"))
        for module, training in zip(modules, modes, strict=True):
            module.training = training
        try:
            for weight, requires_grad, grad in weights:
                weight.requires_grad, weight.grad = requires_grad, grad if grad is None else grad.to(weight.device)
            if restore:
                stateful.load(held, states)
        except (RuntimeError, ValueError) as error:
            warnings.warn(
                "Under torchrun or srun the function is given the caller's own objects. It has changed the structure "
                f"of a module or an optimizer, which therefore stays changed. Work on a `copy.deepcopy`.\n{error}",
                stacklevel=2,
            )


def _copy(value: Any, seen: dict[object, torch.Tensor] | None = None) -> Any:
    """A state with its tensors copied to the CPU, once each, and its containers new."""
    seen = {} if seen is None else seen
    if isinstance(value, torch.Tensor):
        if torch.nn.parameter.is_lazy(value) or value.is_meta:
            return value
        is_plain = type(value) is torch.Tensor and value.layout is torch.strided
        key = (value.data_ptr(), value.shape, value.stride(), value.dtype) if is_plain else id(value)
        if key not in seen:
            seen[key] = value.detach().to("cpu", copy=True)
        return seen[key]
    if isinstance(value, dict):
        twin = copy.copy(value)  # with the `_metadata` of a module's state
        for name, part in value.items():
            twin[name] = _copy(part, seen)
        return twin
    return type(value)(_copy(part, seen) for part in value) if type(value) in (list, tuple) else value
