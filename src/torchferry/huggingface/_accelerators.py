"""Sends accelerate's objects to other processes.

accelerate keeps one state for each process, and each of its objects shares that state's `__dict__`. Pickle would copy
the caller's, which says "one process", and every rank would silently train alone. So a rank of a launch gets its own
state in place of the copy. Any other process gets a copy that raises once it has a group.
"""

import functools
import os
from typing import Any

from torchferry import _context
from torchferry._compat import accelerate
from torchferry._devices.accelerator import count
from torchferry._launch import groups
from torchferry._pickling import unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, Route, filled
from torchferry._pickling.registry import adapter
from torchferry._util.objects import set_attributes

#: Why an object that `prepare` returned cannot be used in a launch, and the fix.
PREPARED = (
    "It was prepared for one process, so every rank would work through all the data alone.",
    "call `accelerator.prepare` inside the launched function",
)


def of_trainers(ctx: PackContext) -> set[int]:
    """For `ctx.state`: the ids of the accelerators that belong to a trainer, which prepares all again for each run."""
    return set()


def is_for_rank() -> bool:
    """Whether the payload that is being unpacked is that of a launch, in a rank whose group is ready."""
    return unpack_context.current().route is Route.LAUNCH and _context.has_group()


def partial_state(*, cpu: bool) -> Any:
    """Returns this process's `PartialState`, made anew if the process has joined a group that it does not know of."""
    info, known = _context.current(), accelerate.shared_state("PartialState")
    is_stale = (known.get("process_index"), known.get("num_processes")) != (info.rank, info.world_size)
    if is_stale and _context.has_group():
        known.clear()
        accelerate.shared_state("AcceleratorState").clear()
        for name, value in info.variables().items():  # a group of the user's own may have been made without them
            os.environ.setdefault(name, value)
        cpu = cpu or not count()
    return accelerate.states().PartialState(cpu=cpu)


@adapter("accelerate.accelerator.Accelerator")
def reduce_accelerator(accelerator: Any, ctx: PackContext) -> Reduced:
    state = vars(accelerator) | {"flag_tensor": None}
    if id(accelerator) in ctx.state(of_trainers):
        accelerate.forget_prepared(state)
    if ctx.route is Route.LAUNCH:
        _check(state)
        ctx.note(accelerator, "rebuilt", "It is set up again for each rank.")
    return filled(object.__new__, (type(accelerator),), _fill_accelerator, state)


def _fill_accelerator(accelerator: Any, state: dict[str, Any]) -> None:
    vars(accelerator).update(state)
    if is_for_rank():
        groups.extend_timeout(getattr(state.get("init_handler"), "timeout", None))


def _check(state: dict[str, Any]) -> None:
    inside = "make the `Accelerator` inside the launched function"
    plugins = [name for name in ("FSDP", "DEEPSPEED", "MEGATRON_LM") if os.getenv(f"ACCELERATE_USE_{name}") == "true"]
    if plugins or vars(state["state"]).get("parallelism_config"):
        raise Refusal("process-group", "It is to shard a model, and was set up for one process.", inside)
    if accelerate.has_prepared(state):
        reason = "It has prepared a model, an optimizer or a loader for one process, so every rank would train alone."
        raise Refusal("process-group", reason, PREPARED[1])
    if state["trackers"]:
        fix = "call `accelerator.init_trackers` inside the launched function"
        raise Refusal("process-group", "Its trackers are running, and every rank would write to them.", fix)


@adapter("accelerate.data_loader.DataLoaderShard", "accelerate.data_loader.DataLoaderDispatcher", always=True)
def reduce_prepared_loader(loader: Any, ctx: PackContext) -> Reduced:
    if ctx.route is Route.LAUNCH:
        raise Refusal("process-group", *PREPARED)
    return NotImplemented


@adapter("accelerate.utils.operations.ConvertOutputsToFp32", always=True)
def reduce_mixed_precision(forward: Any, ctx: PackContext) -> Reduced:
    """Bypasses the class's own refusal, which exists only because plain pickle cannot take its closure."""
    return filled(object.__new__, (type(forward),), set_attributes, vars(forward))


@adapter("accelerate.state.GradientState")
def reduce_gradient_state(state: Any, ctx: PackContext) -> Reduced:
    return _gradient_state, (vars(state).get("plugin_kwargs", {}),)


def _gradient_state(settings: dict[str, Any]) -> Any:
    """Returns the process's own `GradientState`.

    Loaders report their end to that one, and a copy would never hear it.
    """
    state = accelerate.states().GradientState()
    if is_for_rank() or not state.plugin_kwargs:
        state.plugin_kwargs = settings
    return state


@adapter("accelerate.state.PartialState", "accelerate.state.AcceleratorState", always=True)
def reduce_state(state: Any, ctx: PackContext) -> Reduced:
    return _load_state, (type(state).__name__, dict(vars(state)))


def _load_state(name: str, values: dict[str, Any]) -> Any:
    if is_for_rank():
        partial = partial_state(cpu=accelerate.is_for_cpu(values))
        return partial if name == "PartialState" else accelerate.accelerator_state_like(values)
    if unpack_context.current().route is Route.RESULT and values:
        alone = accelerate.states().DistributedType.NO
        values |= {"distributed_type": alone, "backend": None, "num_processes": 1}
        values |= {"process_index": 0, "local_process_index": 0}
    # The receiver may be a loader's worker, which must not join a group, or may be about to make one of its own.
    state: Any = object.__new__(_guarded(name))
    vars(state).update(values)
    return state


@functools.cache
def _guarded(name: str) -> type:
    """Returns the class for a state's copy, which raises rather than tell a rank that it is alone."""
    stock = getattr(accelerate.states(), name)

    def guard(attribute: str) -> property:
        def get(state: Any) -> Any:
            values, info = vars(state), _context.current()
            if attribute not in values:
                raise AttributeError(attribute)
            if _context.has_group() and values["num_processes"] < info.world_size:
                raise RuntimeError(
                    "This Accelerator or TrainingArguments was set up for one process, and has since been sent to "
                    f"rank {info.rank} of {info.world_size}, which would train alone. Make it after "
                    "init_process_group, or start the ranks with torchferry.launch, which sets it up again."
                )
            return values[attribute]

        return property(get, lambda state, value: vars(state).update({attribute: value}))

    body: dict[str, Any] = {key: guard(key) for key in ("num_processes", "process_index", "distributed_type")}
    # A checkpoint holds its `TrainingArguments`, and must load without torchferry.
    body["__reduce_ex__"] = lambda state, protocol: (stock.__new__, (stock,), dict(vars(state)))
    return type(name, (stock,), body)
