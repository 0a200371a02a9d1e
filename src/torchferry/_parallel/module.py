"""`parallel`, and what happens around a parallel module's call and around a backward pass.

The module itself is not changed. `nn.Module.__call__` looks it up in a table, so every copy of it is a plain module.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from torchferry import _context
from torchferry._compat import autograd, compiler, dispatch
from torchferry._devices import accelerator
from torchferry._graph import writes
from torchferry._launch import devices
from torchferry._parallel import calls, dispatcher, gradients, one_device, plain, replica, replicas
from torchferry._parallel.calls import ModuleCall, ModuleSettings
from torchferry._parallel.compiled import hooks
from torchferry._parallel.mode import SplitMode
from torchferry._parallel.placement import Chunks
from torchferry._parallel.replicas import LOCK, Devices
from torchferry._parallel.report import SplitReport
from torchferry._parallel.storage import SplitStorage
from torchferry._parallel.tensor import SplitTensor
from torchferry._workers import threads
from torchferry._workers.template import warming

Model = TypeVar("Model", bound=nn.Module)

#: The settings of each parallel module, by its id.
_PARALLEL: dict[int, ModuleSettings] = {}


class Adoption:
    #: `torchferry run` sets this function. It gets each outermost call of a module, with the function that makes that
    #: call. It may make the module parallel, and returns the function to call.
    adopt: Callable[[nn.Module, Callable[..., Any]], Callable[..., Any]] | None = None


def parallel(
    module: Model, *, nprocs: int | None = None, device: str | torch.device | None = None, exact_random: bool = True
) -> Model:
    """Has the work of `module`, forward and backward, shared out by rows among several devices. Returns `module`.

    The script still runs once, with the whole batch, and gets the outputs, gradients, buffers and random numbers of one
    device. An operator that needs all the rows gets them, with a `NotSplitWarning` if that costs much.

    Example:
        ```python
        model = torchferry.parallel(model)
        loss_function(model(inputs), labels).backward()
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
    chosen, was_installed = devices.choose(nprocs, device)[0], install.cache_info().currsize
    if len(chosen) == 1:
        _forget(id(inner(module)))
    else:
        register(module, functools.partial(beside, chosen), exact_random=exact_random)
        warming.prepare(replica.__name__)
        # Code that was compiled earlier has no guard to keep it from being used in a parallel call.
        if not was_installed:
            compiler.forget_compiled_code()
    return module


def beside(chosen: Sequence[torch.device], own: torch.device) -> Devices | None:
    """Returns the devices of all processes. The caller stays on the module's, and the replicas take the others."""
    if own.type != chosen[0].type:
        return None
    others = list(chosen)
    others.pop(others.index(own) if own in others else -1)
    return Devices((own, *others) if accelerator.is_accelerator(own) else (own,) * len(chosen))


def inner(module: nn.Module) -> nn.Module:
    """Returns the module inside an `nn.DataParallel` or a compiled module, which is the one to share out."""
    wrapped = module.module if isinstance(module, nn.DataParallel) else compiler.original(module)
    return module if wrapped is None else inner(wrapped)


def register(
    module: nn.Module, devices_beside: Callable[[torch.device], Devices | None], *, exact_random: bool
) -> SplitReport:
    install()
    module = inner(module)
    _forget(id(module))
    report = SplitReport(type(module).__name__)
    _PARALLEL[id(module)] = ModuleSettings(weakref.ref(module), devices_beside, exact_random, report)
    weakref.finalize(module, _forget, id(module)).atexit = False
    return report


def settings_of(module: nn.Module) -> ModuleSettings | None:
    return _PARALLEL.get(id(inner(module)))


def _forget(key: int) -> None:
    if (settings := _PARALLEL.pop(key, None)) is not None:
        # The replicas remember the module's calls. That cycle would keep their processes until a garbage collection.
        settings.replicas = None


@functools.cache
def install() -> None:
    """Patches torch, for good. Without a parallel module or a split tensor, each patch does what torch does."""
    usual, adoption = nn.Module.__call__, _context.process.state(Adoption)

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # The compiler may be going through this call. `hooks` then finds the module's parameters in its graph.
        if is_compiling() or not (id(module) in _PARALLEL or (adoption.adopt and not dispatch.count_modes())):
            return usual(module, *args, **kwargs)
        return compiler.paused(_call_module, functools.partial(usual, module), module, args, kwargs)

    is_compiling = torch.compiler.is_dynamo_compiling
    nn.Module.__call__ = compiler.skip_frame(call)  # type: ignore[method-assign]
    hooks.install(_owner_of, _call_module)
    autograd.around_backward(_backward)
    dispatcher.install()
    plain.install()
    writes.watch_other_writers()
    one_device.keep_data_parallel_on_one(lambda module: settings_of(module) is not None)
    one_device.keep_trainers_on_one(lambda: bool(_PARALLEL) or adoption.adopt is not None)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_PARALLEL.clear)  # a fork, such as a loader's worker, computes by itself


def _call_module(forward: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (adopt := _context.process.state(Adoption).adopt) is not None and not dispatch.count_modes():
        forward = adopt(module, forward)
    if (settings := _PARALLEL.get(id(module))) is None:
        return forward(*args, **kwargs)
    return _call(forward, settings, args, kwargs)


def _owner_of(name: str, parameter: nn.Parameter) -> nn.Module | None:
    """Returns the parallel module that has this parameter of a compiled graph.

    Under `torchferry run` every module is to be parallel, so a stand-in is made if none has it.
    """
    modules = (module for settings in list(_PARALLEL.values()) if (module := settings.module()) is not None)
    owner = next((each for each in modules if any(own is parameter for own in each.parameters())), None)
    if owner is None and _context.process.state(Adoption).adopt is not None:
        owner = type(name, (nn.ParameterList,), {})([torch.empty(0)])
    return owner


def _call(forward: Callable[..., Any], settings: ModuleSettings, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    modes = dispatch.modes()
    if len(modes) == 1 and isinstance(mode := modes[0], SplitMode) and mode.call is None:
        # A checkpoint repeats the call in a backward pass, whose mode serves.
        try:
            mode.call, hooks.THIS_THREAD.is_in_call = ModuleCall(settings, args, kwargs), True
            return forward(*args, **kwargs)
        finally:
            mode.call, hooks.THIS_THREAD.is_in_call = None, False
    # Another mode, a tracer or a CUDA graph is recording this thread's operators, and must see all of them.
    if modes or dispatch.is_tracing() or accelerator.is_capturing():
        return forward(*args, **kwargs)
    plain.watch_extensions()
    call, began = ModuleCall(settings, args, kwargs), time.perf_counter()
    try:
        # TorchScript's optimizer fuses operators into kernels that take the tensors' addresses.
        with _sharing_cores(settings.processes_on_cpu), torch.jit.optimized_execution(False):
            hooks.THIS_THREAD.is_in_call = True
            result = dispatch.call_under(SplitMode(call), forward, args, kwargs)
    finally:
        hooks.THIS_THREAD.is_in_call = False
        call.end()
    if call.work and settings.replicas is not None:
        settings.report.calls += 1
        settings.report.seconds += time.perf_counter() - began
        with LOCK:
            settings.replicas.flush()
    if not call.has_turned:  # otherwise the next call looks for the batch where it is
        settings.report.note_whole(call.whole, call.work)
    return result


@contextlib.contextmanager
def _sharing_cores(processes: int) -> Iterator[None]:
    """On the CPU, the caller leaves the replicas their share of the cores."""
    before = torch.get_num_threads()
    if not processes or before <= (share := _threads_for(processes)):
        yield
        return
    try:
        torch.set_num_threads(share)
        yield
    finally:
        torch.set_num_threads(before)


_threads_for = functools.cache(threads.threads_for)


@dispatch.never_compile
def _backward(run: Callable[[], Any], roots: Sequence[Any], inputs: Sequence[Any] | None) -> Any:
    if autograd.is_in_backward():  # the outermost pass finishes the gradients of a reentrant checkpoint too
        return run()
    with LOCK:
        found = [each for each in replicas.running() if _may_be_in_a_graph(each)]
        for each in found:
            each.follow_flags()
    mode = SplitMode(None, found, from_split=any(type(each) is SplitTensor for each in roots))
    began, before = time.perf_counter(), [each.work for each in found]
    pending = _context.process.state(gradients.Gradients)
    on_cpu = next((each.size for each in found if each.device.type == "cpu"), 0)
    try:
        with _sharing_cores(on_cpu), _in_this_thread(found):
            results = dispatch.call_under(mode, run, (), {}) if found and not dispatch.count_modes() else run()
    except BaseException:
        with LOCK, contextlib.suppress(Exception):
            pending.finish()
        raise
    with LOCK:
        pending.finish()
        if inputs is not None:
            results = _with_whole_sums(results)
    for each, work in zip(found, before, strict=True):
        if each.work > work and (latest := calls.recent(each)):
            latest[-1].settings.report.seconds += time.perf_counter() - began
            if not latest[-1].has_turned:
                latest[-1].settings.report.note_whole(mode.whole, each.work - work, is_backward=True)
    return results


def _in_this_thread(found: Sequence[replicas.Replicas]) -> contextlib.AbstractContextManager[Any]:
    """Keeps a backward pass in this thread. In autograd's own, Ctrl-C ends no wait, and nodes are numbered anew."""
    return torch.autograd.set_multithreading_enabled(False) if found else contextlib.nullcontext()


def _may_be_in_a_graph(found: replicas.Replicas) -> bool:
    """Whether a backward pass may need these replicas. A checkpoint may hold no split tensor, yet repeat its draws."""
    is_split = any(type(each) is SplitStorage and each.layout is not None for each in found.numbered())
    return is_split or bool(calls.with_draws(found))


def _with_whole_sums(results: tuple[Any, ...]) -> tuple[Any, ...]:
    """Of what `autograd.grad` returns, the weights' gradients become plain. Those that have rows stay split."""
    sums = [each for each in results if type(each) is SplitTensor and type(each._ferry_storage.layout) is not Chunks]
    if sums:
        gradients.complete(sums)
    pairs = zip(sums, gradients.plain_gradients(sums), strict=True)
    wholes = {id(each): whole for each, whole in pairs if not each.requires_grad}
    return tuple(wholes.get(id(each), each) for each in results)
