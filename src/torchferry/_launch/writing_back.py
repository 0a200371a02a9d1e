"""`write_back`, and the ways in which it could lose a run."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchferry._launch import stateful
from torchferry._pickling import code_refs, names
from torchferry._pickling.changed_sources import nested_code
from torchferry._util.objects import attribute_state

_LOOKED_AT = 1000  # behind each name: a global may be a whole dataset
_ENDS = (str, bytes, int, float, type(None), types.FunctionType, torch.Tensor, torch.nn.Module, torch.optim.Optimizer)


def check_reach(fn: Callable[..., object], held: list[Any]) -> None:
    """Says, before the run, what `fn` could train that would not come back."""
    ours = set(map(id, _trainable(held)))
    missed = sorted({f"`{name}`" for name, obj in _named_by(fn) if not ours.issuperset(map(id, _trainable([obj])))})
    rule = "write_back reaches only the modules, optimizers and schedulers among the arguments"
    if missed:
        message = (
            f"{rule}, and the function or its helper has {' and '.join(missed)} as a global or from a closure. "
            "Pass what it trains as arguments, as in launch(train, model, optimizer, write_back=True)."
        )
        if not held:
            raise ValueError(message)
        warnings.warn(message, stacklevel=3)
    elif not held:
        warnings.warn(f"{rule}, and there are none. Pass the model as an argument, or return it.", stacklevel=3)


def _named_by(fn: object) -> Iterator[tuple[str, object]]:
    """What `fn` reaches through globals and closures, and what the user's helpers that it calls do, however deep."""
    waiting, seen = [fn], set()
    while waiting:
        helper = waiting.pop()
        if id(helper) in seen:
            continue
        seen.add(id(helper))
        if type(helper) in (functools.partial, types.MethodType, classmethod, staticmethod):
            waiting += code_refs.code_inside(helper)
        elif type(helper) is types.FunctionType:
            used = list(code_refs.cell_values(helper).items())  # a library's decorator holds the user's function there
            if helper is fn or names.is_users(helper.__globals__.get("__name__", "")):
                used += ((name, helper.__globals__.get(name)) for name in code_refs.global_names(helper.__code__))
                mentioned = {name for code in nested_code(helper.__code__) for name in code.co_names}
                used = [part for name, root in used for part in _with_parts(name, root, mentioned)]
                yield from used
            waiting += (value for _, value in used)


def _with_parts(name: str, root: object, mentioned: set[str]) -> list[tuple[str, object]]:
    """`root` and the objects nearest behind it, each under its shortest path."""
    found, seen = [(name, root)], {id(root)}
    for path, value in found:
        if len(found) > _LOOKED_AT:
            break
        for step, part in _parts(value, mentioned):
            if id(part) not in seen:
                seen.add(id(part))
                found.append((path + step, part))
    return found


def _parts(value: Any, mentioned: set[str]) -> Iterator[tuple[str, object]]:
    """The items of a container, and the attributes within reach of code that mentions these names."""
    cls = type(value)
    if issubclass(cls, _ENDS) or (issubclass(cls, types.ModuleType) and names.is_library(value)):
        return
    if issubclass(cls, (dict, list, tuple)):
        yield from (("[...]", item) for item in code_refs.code_inside(value))
        return
    own = names.is_users(cls.__module__)  # then its methods may use any attribute
    for group in filter(None, attribute_state(value)):
        yield from ((f".{name}", part) for name, part in group.items() if own or name in mentioned)
    if own:
        yield "", cls
    if issubclass(cls, type):
        yield from (("", base) for base in value.__bases__)


def _trainable(objects: list[Any]) -> list[torch.Tensor]:
    return [weight for weight in stateful.tensors(objects, buffers=False) if weight.requires_grad]


def fingerprint(held: list[Any]) -> str:
    """A few values of each weight, which are equal in ranks that have trained together."""
    weights = filter(stateful.is_dense, _trainable(held))
    return repr([weight.detach().flatten()[:4].tolist() for weight in weights])


def check_alike(fingerprints: list[str]) -> None:
    if len(set(fingerprints)) > 1:
        warnings.warn(
            "The ranks ended with different weights, and write_back has kept only those of rank 0. "
            "To train one model on the data of all ranks, wrap it in DistributedDataParallel inside the function.",
            stacklevel=3,
        )


def load(held: list[Any], states: Any, results: list[Any]) -> None:
    try:
        stateful.load(held, states)
    except (RuntimeError, ValueError) as cause:
        error = RuntimeError(
            "write_back cannot load rank 0's state: the function changed the structure of a module or an optimizer. "
            f"Make that change before the launch. Nothing is lost: see this error's `results` and `states`.\n{cause}"
        )
        vars(error).update(results=results, states=[state for state, _ in states])
        raise error from cause
