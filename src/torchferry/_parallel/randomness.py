"""Random operators on split tensors.

By default each process draws for all the rows, from the caller's generator state, and keeps its own. That gives one
device's numbers, and leaves the caller's generator where one device's would be. It is right only for an operator that
uses as many numbers whatever its operands' values are. Any other gets whole tensors.

Otherwise the processes draw apart: the caller for its own rows, and each replica from a seed that is derived from the
caller's state. That is what `exact_random=False` asks for, and all that a fused kernel allows. A checkpoint
repeats a draw by putting the state back, and must get the same mask again. So a call remembers how it split each one.
"""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch
import xxhash

from torchferry._compat import autograd
from torchferry._devices import rng
from torchferry._parallel import kernels, protocol
from torchferry._parallel.calls import ModuleCall
from torchferry._parallel.operation import Lead, Operation, Recipe
from torchferry._parallel.placement import Geometry, Rows
from torchferry._parallel.replicas import Replicas


class Draw(enum.Enum):
    NOTHING = "it draws nothing with these arguments"
    EXACT = "each process draws for all the rows"
    APART = "each process draws for its own rows"
    WHOLE = "the caller draws, on whole tensors"


#: These operators draw a fixed amount for each element. The `_FILLING` ones read no element of their first argument.
_FILLING = ("bernoulli_", "normal_", "uniform_", "exponential_", "random_", "rand_like", "randn_like", "randint_like")
_READING = ("bernoulli", "normal", "native_dropout", "multinomial")


def choose(given: dict[str, Any], call: ModuleCall | None) -> Draw:
    if draws_nothing(given):
        return Draw.NOTHING
    is_fused = "dropout_p" in given or "dropout" in given
    if call is not None and call.may_draw_apart and not autograd.is_in_backward():
        # Hooks that move saved tensors would have to move each process's own seed.
        if is_fused and not autograd.moves_saved_tensors():
            call.settings.report.has_fused_dropout = True
            return Draw.APART
        if not is_fused and not call.settings.exact_random:
            return Draw.APART
    return Draw.WHOLE if is_fused else Draw.EXACT


def draws_nothing(given: dict[str, Any]) -> bool:
    return given.get("dropout_p", given.get("dropout")) == 0 or given.get("train") is False


def _digest(state: bytes) -> int:
    return xxhash.xxh3_64_intdigest(state)


def prepare(draw: Draw, lead: Lead, call: ModuleCall | None, replicas: Replicas) -> protocol.SetGenerator | None:
    """Returns the instruction that the replicas need for a draw that the caller is about to make."""
    if draw is Draw.NOTHING:
        return None
    state = rng.device_state(replicas.device)
    if draw is Draw.EXACT:
        return protocol.SetGenerator(state)
    may_be_repeated = not torch.is_grad_enabled() or autograd.has_saved_tensor_hooks()
    if call is not None and may_be_repeated and not autograd.is_in_backward():
        call.note_draw(_digest(state), lead, replicas)
    return protocol.SetGenerator(_digest(state))


def repeated(draws: dict[int, Lead], given: dict[str, Any], replicas: Replicas) -> Lead | None:
    """Returns how the coming draw was split the first time, if it repeats one of these `draws`."""
    if draws_nothing(given) or given.get("generator") is not None:
        return None
    lead = draws.get(_digest(rng.device_state(replicas.device)))
    return lead if lead and getattr(given.get(lead.name), "device", None) == replicas.device else None


def with_draws(op: Operation, recipe: Recipe) -> Recipe | None:
    """Adapts the recipe of an operator that draws, to its `Draw`."""
    if op.draw in (Draw.NOTHING, Draw.APART):
        return recipe
    if op.draw is Draw.WHOLE or op.name not in (*_FILLING, *_READING):
        return None
    wholes = {}
    for (name, each), share in zip(op.tensors, recipe.wanted, strict=True):
        geometry = Geometry.of(each)
        if isinstance(share, Rows):
            # Kernels draw in the order of memory, and in another way where that has gaps or is not aligned.
            if geometry.is_broadcast() or not geometry.is_packed() or (geometry.offset and not each.is_cpu):
                return None
            wholes[op.operator.schema.arguments.index(name)] = geometry, share
    reads = op.name in _READING or len(op.tensors) > 1
    outputs: Any = None if op.operator.schema.written else recipe.outputs
    return recipe._replace(through=functools.partial(kernels.drawn_whole, wholes, reads, outputs))
