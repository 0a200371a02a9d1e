"""What happens around a parallel module's call, and around a backward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torchferry import _context
from torchferry._compat import autograd, compiler, dispatch, layer_hook
from torchferry._devices import accelerator
from torchferry._parallel import calls, checking, gradients, plain, protocol, replicas, summaries
from torchferry._parallel.calls import THIS_THREAD, ModuleCall, ModuleSettings
from torchferry._parallel.costs import CallCost, Estimate
from torchferry._parallel.mode import MeasuringMode, SplitMode
from torchferry._parallel.placement import Chunks
from torchferry._parallel.registry import Adoption
from torchferry._parallel.replicas import LOCK
from torchferry._parallel.storage import SplitStorage
from torchferry._parallel.tensor import SplitTensor
from torchferry._parallel.totals import Totals
from torchferry._workers import threads

_TOTALS, _CHECKER = _context.process.state(Totals), _context.process.state(checking.Checker)
_ADOPTION = _context.process.state(Adoption)
#: A backward pass has about twice the work of its forward pass.
_PASSES_IN_TRAINING = 3


def forward(function: Callable[..., Any], settings: ModuleSettings, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function as an outermost call of the module with these settings."""
    if dispatch.count_modes():
        return _under_a_mode(function, settings, args, kwargs)
    if settings.estimates and counts_as_small(settings, args, kwargs):
        return left_whole(function, args, kwargs)
    # A tracer or a CUDA graph is recording this thread's operators, and must see all of them.
    if dispatch.is_tracing() or accelerator.is_capturing():
        return function(*args, **kwargs)
    if settings.report.variable is None:
        summaries.add(settings)
    _TOTALS.note_activity()
    estimates = None if _CHECKER.is_wanted and _CHECKER.begin_call(settings.report) else settings.estimates
    key = None if estimates is None else _key_of(args, kwargs)
    if estimates is None or key is None or ((last := estimates.get(key)) and last.pays):
        return _split(function, ModuleCall(settings, args, kwargs), args, kwargs)
    result = _split(function, call := ModuleCall(settings, args, kwargs, cost := CallCost()), args, kwargs)
    work = cost.work * (_PASSES_IN_TRAINING if cost.weights else 1)
    estimates[key] = Estimate(call.pays(), work, last.calls + 1 if last else 1)
    if not call.work:
        summaries.note_too_small(settings.report, work, has_batch=call.device is not None)
    return result


def _key_of(args: Any, kwargs: dict[str, Any]) -> tuple[int, bool] | None:
    """Returns the key of a call's `Estimate`, or None if an input is split already, and so must stay so."""
    size = calls.input_size((*args, *kwargs.values()) if kwargs else args)
    return None if size is None else (size.bit_length(), torch.is_grad_enabled())


@dispatch.never_compile
def counts_as_small(settings: ModuleSettings, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether such a call has been found too small to split. If so, it counts as made."""
    estimate = settings.estimates.get(_key_of(args, kwargs))  # type: ignore[union-attr, arg-type]
    if estimate is None or estimate.pays or estimate.is_due():
        return False
    if _CHECKER.is_wanted and _CHECKER.is_due(settings.report):
        return False
    estimate.calls += 1
    settings.report.small_calls += 1
    settings.report.small_work += estimate.work
    _TOTALS.note_activity()
    return True


@compiler.skip_frame
def left_whole(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function in which nothing starts a split."""
    was_inside = THIS_THREAD.is_inside
    try:
        THIS_THREAD.is_inside = True
        layer_hook.set_paused(True)
        return function(*args, **kwargs)
    finally:
        THIS_THREAD.is_inside = was_inside
        layer_hook.set_paused(was_inside)


def _under_a_mode(function: Callable[..., Any], settings: ModuleSettings, args: Any, kwargs: dict[str, Any]) -> Any:
    """Makes a call that another mode records, or that a checkpoint repeats under a backward pass's mode."""
    mode, *others = dispatch.modes()
    if others or not isinstance(mode, SplitMode) or mode.call is not None:
        return function(*args, **kwargs)
    try:
        mode.call, THIS_THREAD.is_in_call = ModuleCall(settings, args, kwargs), True
        return function(*args, **kwargs)
    finally:
        mode.call, THIS_THREAD.is_in_call = None, False


def _split(function: Callable[..., Any], call: ModuleCall, args: Any, kwargs: dict[str, Any]) -> Any:
    plain.watch_extensions()
    settings, mode = call.settings, (SplitMode if call.cost is None else MeasuringMode)(call)
    try:
        # TorchScript's optimizer fuses operators into kernels that take the tensors' addresses.
        with _sharing_cores(settings.processes_on_cpu), torch.jit.optimized_execution(False), layer_hook.paused():
            THIS_THREAD.is_in_call = THIS_THREAD.is_inside = True
            result = dispatch.call_under(mode, function, args, kwargs)
    finally:
        THIS_THREAD.is_in_call = THIS_THREAD.is_inside = False
        call.end()
    _TOTALS.note_activity()
    if call.work and settings.replicas is not None:
        settings.report.calls += 1
        layer_hook.switch(is_on=True)
        with LOCK:
            settings.replicas.flush()
    if not call.has_turned and (call.work or call.pays()):  # after a turn, the next call finds the batch where it is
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
def backward(run: Callable[[], Any], roots: Sequence[Any], inputs: Sequence[Any] | None) -> Any:
    if autograd.is_in_backward():  # the outermost pass finishes the gradients of a reentrant checkpoint too
        return run()
    if _ADOPTION.adopt is not None and not replicas.have_started():  # all calls so far were too small
        return left_whole(run, (), {})
    with LOCK:
        found = [each for each in replicas.running() if _may_be_in_a_graph(each)]
        for each in found:
            each.follow_flags()
    mode = SplitMode(None, found, from_split=any(type(each) is SplitTensor for each in roots))
    before = [each.work for each in found]
    pending = _context.process.state(gradients.Gradients)
    on_cpu = next((each.size for each in found if each.device.type == "cpu" and not each.devices.running), 0)
    try:
        with _sharing_cores(on_cpu), _in_this_thread(found), layer_hook.paused():
            results = dispatch.call_under(mode, run, (), {}) if found and not dispatch.count_modes() else run()
    except BaseException:
        with LOCK, contextlib.suppress(Exception):
            for each in found:  # An error of a replica's would fail the next step too.
                each.queue.append(protocol.Forgive())
            pending.finish()
        raise
    with LOCK:
        pending.finish()
        if inputs is not None:
            results = _with_whole_sums(results)
    for each, work in zip(found, before, strict=True):
        if each.work > work and (latest := calls.recent(each)) and not latest[-1].has_turned:
            latest[-1].settings.report.note_whole(mode.whole, each.work - work, is_backward=True)
    _CHECKER.backward_passes += 1
    return results


def _in_this_thread(found: Sequence[replicas.Replicas]) -> contextlib.AbstractContextManager[Any]:
    """Keeps a backward pass in this thread. In autograd's own, Ctrl-C ends no wait, and nodes are numbered anew."""
    return torch.autograd.set_multithreading_enabled(False) if found else contextlib.nullcontext()


def _may_be_in_a_graph(found: replicas.Replicas) -> bool:
    """Whether a backward pass may need these replicas.

    A graph may hold no split tensor, and yet have a checkpoint that repeats its draws, or work that is worth splitting.
    """
    is_split = any(type(each) is SplitStorage and each.layout is not None for each in found.numbered())
    return calls.take_news(found) or is_split or bool(calls.with_draws(found))


def _with_whole_sums(results: tuple[Any, ...]) -> tuple[Any, ...]:
    """Of what `autograd.grad` returns, the weights' gradients become plain. Those that have rows stay split."""
    sums = [each for each in results if type(each) is SplitTensor and type(each._ferry_storage.layout) is not Chunks]
    if sums:
        gradients.complete(sums)
    pairs = zip(sums, gradients.plain_gradients(sums), strict=True)
    wholes = {id(each): whole for each, whole in pairs if not each.requires_grad}
    return tuple(wholes.get(id(each), each) for each in results)
