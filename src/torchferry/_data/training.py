"""Tells whether a pass trains. Only then must all ranks take equal steps, which is worth repeating a batch for."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchferry import _context
from torchferry._compat import autograd, distributed
from torchferry._data.uneven import UnevenStep
from torchferry._util import collection, objects

_SHARDED = ("FSDPModule", "FullyShardedDataParallel")


class _BackwardPasses:
    """Counts the calls of `backward`, from the first pass on. Those of `torch.autograd.grad` train nothing."""

    def __init__(self) -> None:
        self.count = 0
        autograd.around_backward(self._run)

    def _run(self, run: Callable[[], Any], roots: object, inputs: object) -> Any:
        self.count += inputs is None
        return run()


def wrapper_modes() -> list[bool]:
    """For each model whose training steps are collectives: whether it is in training mode."""
    modules = objects.instances(nn.Module, collection.living()) if _context.has_group() else []
    wrapped = [each.module for each in modules if "reducer" in vars(each) and "process_group" in vars(each)]
    return [each.training for each in (*wrapped, *(m for m in modules if objects.comes_from(m, "torch", *_SHARDED)))]


class PassWatch:
    """What the loop has done since its pass began."""

    def __init__(self, loader_name: str) -> None:
        self._loader_name = loader_name
        self._uneven_step: UnevenStep | None = None
        self.has_stepped = self._has_built_graph = False
        self._backward_passes = _context.process.state(_BackwardPasses)
        self._first_backward, self._first_collective = self._backward_passes.count, distributed.collectives_entered()
        self._hook = register_optimizer_step_pre_hook(self._note_step)

    def _note_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.has_stepped = True

    def before_step(self) -> None:
        self._node = autograd.next_node_number()

    def after_step(self) -> None:
        self._has_built_graph |= autograd.next_node_number() != self._node

    def refuse_collectives(self, idle_ranks: Callable[[], list[int]] | None) -> None:
        """Makes a collective in the loop's body an error if it needs one of `idle_ranks()`. None ends that."""
        if idle_ranks is not None:
            self._uneven_step = self._uneven_step or UnevenStep(self._loader_name, idle_ranks)
        elif self._uneven_step is not None:
            self._uneven_step.close()
            self._uneven_step = None

    def close(self) -> None:
        self.refuse_collectives(None)
        self._hook.remove()

    @functools.cached_property
    def _modes(self) -> list[bool]:
        return wrapper_modes()

    def has_trained(self) -> bool:
        return self.has_stepped or (self._backward_passes.count != self._first_backward and any(self._modes))

    def needs_equal_steps(self) -> bool:
        if self.has_stepped:
            return True
        if self._backward_passes.count != self._first_backward:
            return distributed.collectives_entered() != self._first_collective or any(self._modes)
        # A loop that has done nothing so far may have had no batch, or may be collecting batches to train on later.
        return torch.is_grad_enabled() and not self._has_built_graph and bool(self._modes) and all(self._modes)
