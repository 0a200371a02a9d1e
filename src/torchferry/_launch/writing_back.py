"""`write_back`, and the ways in which it could lose a run."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchferry._launch import stateful
from torchferry._transfer import names, uses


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
    """The globals and closure variables of `fn`, and of the user's own helpers that it calls, however deep."""
    waiting, seen = [fn], set()
    while waiting:
        helper = waiting.pop()
        if id(helper) in seen:
            continue
        seen.add(id(helper))
        if type(helper) in (functools.partial, types.MethodType):
            waiting += uses.code_inside(helper)
        elif type(helper) is types.FunctionType:
            used = uses.cell_values(helper)  # a library's decorator holds the user's function there
            if helper is fn or names.is_users(helper.__globals__.get("__name__", "")):
                used |= {name: helper.__globals__.get(name) for name in uses.global_names(helper.__code__)}
                yield from used.items()
            waiting += used.values()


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
