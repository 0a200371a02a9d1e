"""Keeps the replicas' copies of a module like the caller's.

Its tensors are copied to shared memory for every call, since no counter sees a write through `.data`. The rest is sent
again when any object that it leads to has changed. A change that this misses still shows in the processes' traces.
"""

import dataclasses
import inspect
import itertools
import re
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from torchferry._compat import dispatch
from torchferry._launch.starting_state import ReachableState
from torchferry._parallel import channel, passes, replica
from torchferry._parallel.replicas import Replicas
from torchferry._parallel.sharded import NotSplit, ShardedTensor, place_of
from torchferry._pickling import ownership
from torchferry._util.objects import module_of, package_of
from torchferry._workers import state
from torchferry._writeback import digests

_NUMBERS = itertools.count()
#: torch's older `weight_norm`, `spectral_norm` and pruning compute `weight` from these in each call, and leave it.
_REPARAMETRIZED = re.compile(r"(.+)_(g|orig)")


class ModuleState(ReachableState):
    """It also enters the objects of the model's own libraries, such as a configuration."""

    watches_all_variables = True

    def __init__(self, roots: object, module: nn.Module) -> None:
        self._packages, self._module = set[str](), module
        self.modules: list[nn.Module] = []
        self.functions: list[Any] = []
        self.derived: dict[int, object] = {}
        super().__init__(roots, ())
        del self._module
        self._checksums = self._take_checksums()

    def _note(self, obj: Any) -> Iterable[object]:
        if inspect.isfunction(obj):
            self.functions.append(obj)
        elif isinstance(obj, nn.Module):
            self.modules.append(obj)
            names = (
                found[1]
                for name, _ in obj.named_parameters(recurse=False)
                if (found := _REPARAMETRIZED.fullmatch(name))
            )
            self.derived |= {id(vars(obj)[name]): obj for name in names if name in vars(obj)}
        return () if isinstance(obj, Transparent) or id(obj) in self.derived else super()._note(obj)

    def _is_entered(self, obj: object) -> bool:
        package = package_of(type(obj))
        if not self._packages:
            bases = {base for each in self._module.modules() for base in type(each).__mro__}
            self._packages = {package_of(base) for base in bases}
        is_models = (
            package in self._packages and package != "builtins" and not module_of(type(obj)).startswith("torch.utils")
        )
        is_framework = "lightning" in package and not isinstance(obj, nn.Module)  # a trainer changes with every step
        return super()._is_entered(obj) or ((is_models or dataclasses.is_dataclass(obj)) and not is_framework)

    def _take_checksums(self) -> list[object]:
        return [digests.sample(each, 1 << 16) for each in self.arrays]

    def has_changed(self) -> bool:
        return super().has_changed() or self._take_checksums() != self._checksums


class Transparent:
    """The base of what `parallel` puts on a module, and which is no part of its state."""


class SharedWeights:
    """A module's tensors in shared memory. A graph in a replica goes on reading that, so its layout never changes."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.tensors, self.outbox, self._forms = tensors, channel.Outbox(), _forms_of(tensors)

    def suits(self, tensors: list[torch.Tensor]) -> bool:
        return self._forms == _forms_of(tensors)

    def write(self) -> channel.Parcel:
        return self.outbox.write(self.tensors)


def _forms_of(tensors: list[torch.Tensor]) -> list[object]:
    return [(id(each), each.shape, each.stride(), each.dtype, each.is_cpu) for each in tensors]


class Mirror:
    def __init__(self, replicas: Replicas) -> None:
        self.replicas, self.number, self.weights = replicas, next(_NUMBERS), SharedWeights([])
        self.tensors: list[torch.Tensor] = []
        self._state: ModuleState | None = None
        self._sent_with: object = None
        weakref.finalize(self, replicas.drop, self.number, is_module=True).atexit = False

    def forget(self) -> None:
        self._sent_with = None

    def _look(self, module: nn.Module) -> ModuleState:
        return ModuleState([module, dispatch.global_hook_tables()], module)

    def refresh(self, module: nn.Module) -> channel.Parcel:
        surroundings = state.fingerprint(of_settings_only=True)
        is_serving = self.replicas.are_serving()
        if not is_serving or self._sent_with != (self.replicas.generation, surroundings) or self._state.has_changed():  # type: ignore[union-attr]
            self._send(module)
            self._sent_with = self.replicas.generation, state.fingerprint(of_settings_only=True)
        self.replicas.finish_aborting()
        if not self.weights.suits(self.tensors):
            self.weights = SharedWeights(self.tensors)
        return self.weights.write()

    def _send(self, module: nn.Module) -> None:
        self._sent_with, self._state = None, self._look(module)
        if hooks := dispatch.backward_hooks(self._state.modules):
            raise NotSplit(f"it has a backward hook, {place_of(hooks[0])}")
        self.tensors = list(filter(passes.is_plain_tensor, self._state.tensors))
        substitutes = {
            id(each): (replica.placeholder, (type(each) is nn.Parameter, tuple(each.shape), each.dtype, each.is_cpu))
            for each in self.tensors
        }
        self.replicas.send_module(replica.ModuleCopy(self.number, module, self.tensors), substitutes)

    def roll_back(self) -> None:
        if self._state is not None:
            self._state.restore()
        for tensor, before in zip(self.tensors, self.weights.outbox.views, strict=True):
            if type(tensor) is not nn.Parameter and tensor.shape == before.shape and not tensor.cpu().equal(before):
                tensor.data.copy_(before)
        self.forget()

    def accept_changes(self, module: nn.Module, *, by_all: bool) -> bool:
        """After a forward pass, which may count its calls or fill a cache, but must not keep an activation.

        Returns whether the module now holds a weight that is part of the pass's graph.
        """
        assert self._state is not None
        if self._state.has_changed():
            now, known = self._look(module), {*map(id, self._state.tensors)}
            new = [each for each in now.tensors if id(each) not in known]
            if kept := [each for each in new if type(each) is ShardedTensor or each.grad_fn is not None]:
                raise NotSplit(self._how_kept(module, kept[0], now))
            self._state = now
            if new or not by_all:
                self.forget()
        return bool(self._state.derived)

    def _how_kept(self, module: nn.Module, activation: torch.Tensor, now: ModuleState) -> str:
        for holder in now.modules:
            for name, value in (*vars(holder).items(), *holder.named_buffers(recurse=False)):
                is_own = name not in vars(nn.Module()) and not isinstance(value, Transparent)
                if is_own and any(each is activation for each in passes.walk([value]).objects):
                    places = (place_of(each, f".{name}") for each in (holder.forward, *now.functions))
                    place = next((each for each in places if f".{name}" in each), place_of(holder.forward))
                    return f"it keeps an activation in `{name}`, at {place}"
        if hooks := [
            hook
            for hook in dispatch.forward_hooks(now.modules)
            if ownership.is_user_code(getattr(hook, "func", hook)) or inspect.ismethod(hook)
        ]:
            return f"a hook keeps an activation, at {place_of(hooks[0])}"
        return f"it keeps an activation, in {place_of(module.forward)}"
