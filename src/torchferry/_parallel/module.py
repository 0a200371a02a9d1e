"""`parallel`, and the patches to torch by which a parallel module's calls reach `passes`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from torchferry import _context
from torchferry._compat import autograd, compiler, dispatch
from torchferry._devices import accelerator
from torchferry._graph import writes
from torchferry._launch import devices
from torchferry._parallel import (
    direct,
    dispatcher,
    one_device,
    passes,
    plain,
    registry,
    replica,
    summaries,
)
from torchferry._parallel.calls import THIS_THREAD
from torchferry._parallel.compiled import hooks
from torchferry._parallel.functions import packed
from torchferry._parallel.peers import Devices
from torchferry._parallel.registry import MEMBERS, PARALLEL, Adoption
from torchferry._workers.template import warming

Model = TypeVar("Model", bound=nn.Module)

_ADOPTION = _context.process.state(Adoption)


def parallel(
    module: Model, *, nprocs: int | None = None, device: str | torch.device | None = None, exact_random: bool = True
) -> Model:
    """Has the work of `module`, forward and backward, shared out by rows among several devices. Returns `module`.

    The script still runs once, with the whole batch, and gets the outputs, gradients, buffers and random numbers of one
    device. An operator that needs all the rows gets them, with a `NotSplitWarning` if that costs much. Its other
    methods, its submodules and code that uses its parameters directly are shared out too.

    Example:
        ```python
        model = torchferry.parallel(torch.nn.Linear(4, 1), nprocs=2)
        model(torch.randn(32, 4)).square().mean().backward()
        ```

    Args:
        module: It stays the same object. A copy or a pickle of it is a plain module.
        nprocs: The number of processes, this one included. By default, one for each visible GPU, else one.
        device: "cpu" or "cuda:0" puts all processes on that device. By default each has its own GPU, if any.
        exact_random: If false, each process draws dropout and noise only for its own rows. That is faster, and
            repeats for one seed and one `nprocs`, but the numbers are not those that one device draws.

    Raises:
        TypeError: `module` is not a module.
        ValueError: There are fewer devices than `nprocs`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"parallel() takes a torch.nn.Module, not a {type(module).__name__}")
    root = registry.inner(module)
    if nprocs is None and (job := _ADOPTION.job) is not None:
        devices_beside: Callable[[torch.device], Devices | None] = job.beside
        size = job.size
    else:
        chosen, was_installed = devices.choose(nprocs, device)[0], install.cache_info().currsize
        if len(chosen) == 1:
            registry.forget(id(root))
            return module
        devices_beside, size = functools.partial(beside, chosen), len(chosen)
        install()
        warming.prepare(replica.__name__)
        # Code that was compiled earlier has no guard to keep it from being used in a parallel call.
        if not was_installed:
            compiler.forget_compiled_code()
    registry.register(root, devices_beside, size, exact_random=exact_random)
    registry.add_members(root, id(root))
    return module


def beside(chosen: Sequence[torch.device], own: torch.device) -> Devices | None:
    """Returns the devices of all processes. The caller stays on the module's, and the replicas take the others."""
    if own.type != chosen[0].type:
        return None
    others = list(chosen)
    others.pop(others.index(own) if own in others else -1)
    return Devices((own, *others) if accelerator.is_accelerator(own) else (own,) * len(chosen))


@functools.cache
def install() -> None:
    """Patches torch, for good. Without a parallel module or a split tensor, each patch does what torch does."""
    usual, adoption = nn.Module.__call__, _context.process.state(Adoption)

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Every call of every module comes here, so the common cases go first and call as little as they can."""
        # The compiler may be going through this call. `hooks` then finds the module's parameters in its graph.
        if is_compiling():
            return usual(module, *args, **kwargs)
        if THIS_THREAD.is_inside:
            is_packed = THIS_THREAD.is_in_call and packed.is_packed_call(module, args)
            return (on_packed if is_packed else usual)(module, *args, **kwargs)
        if (settings := PARALLEL.get(id(module))) is None:
            if not (adoption.adopt or id(module) in MEMBERS) or compiler.is_empty(module) or dispatch.count_modes():
                return usual(module, *args, **kwargs)
        elif settings.estimates and not adoption.compiles and passes.counts_as_small(settings, args, kwargs):
            return passes.left_whole(usual, (module, *args), kwargs)
        forward = functools.partial(on_packed if packed.is_packed_call(module, args) else usual, module)
        return compiler.paused(_call_module, forward, module, args, kwargs)

    def on_packed(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with packed.PackedMode() if THIS_THREAD.is_in_call else contextlib.nullcontext():
            return usual(module, *args, **kwargs)

    is_compiling = torch.compiler.is_dynamo_compiling
    nn.Module.__call__ = compiler.skip_frame(call)  # type: ignore[method-assign]
    hooks.install(_owner_of, _call_module)
    autograd.around_backward(passes.backward)
    for part in (dispatcher, plain, registry, direct, summaries):
        part.install()
    writes.watch_other_writers()
    one_device.keep_data_parallel_on_one(lambda module: registry.settings_of(module) is not None)
    one_device.keep_trainers_on_one(registry.is_in_use)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=PARALLEL.clear)  # a fork, such as a loader's worker, computes by itself


def _call_module(forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (adopt := _ADOPTION.adopt) is not None and not dispatch.count_modes():
        forward = adopt(module, forward)
    if (settings := PARALLEL.get(id(module)) or registry.owner_of(module)) is None:
        return forward(*args, **kwargs)
    return passes.forward(forward, settings, args, kwargs)


def _owner_of(name: str, parameter: nn.Parameter) -> nn.Module | None:
    """Returns the parallel module that has this parameter of a compiled graph.

    Under `torchferry run` every module is to be parallel, so a stand-in is made if none has it.
    """
    modules = (module for settings in list(PARALLEL.values()) if (module := settings.module()) is not None)
    owner = next((each for each in modules if any(own is parameter for own in each.parameters())), None)
    if owner is None and _ADOPTION.adopt is not None:
        owner = type(name, (nn.ParameterList,), {})([torch.empty(0)])
    return owner
