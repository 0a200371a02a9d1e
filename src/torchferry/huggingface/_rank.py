"""Makes accelerate and transformers see the launch that this process is a rank of."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from torchferry import _context
from torchferry._compat import accelerate, transformers
from torchferry._data import share
from torchferry._launch import groups
from torchferry._launch.integrations import PendingGroup
from torchferry._util import collection, objects
from torchferry._util.intercepting import intercept
from torchferry.huggingface import _accelerators, _constructors, _corrections, _trainers
from torchferry.huggingface._arguments import Derivation

_SHARED = ("PartialState", "AcceleratorState", "GradientState")


def set_up_rank(module: ModuleType, undo: contextlib.ExitStack, in_place: bool) -> None:
    """Patches `accelerate.accelerator` or `transformers.trainer` in a rank, once that module has been imported."""
    if module.__name__ == "transformers.trainer":
        _wrap(module.Trainer, "__init__", _make_trainer, undo)
        _wrap(module.Trainer, "train", _train, undo)
        return
    _wrap(module.PartialState, "__init__", _make_state, undo)
    _wrap(module.Accelerator, "__init__", _make_accelerator, undo)
    _wrap(module.Accelerator, "prepare_data_loader", _prepare_loader, undo)
    _wrap(module.Accelerator, "prepare_model", _prepare_model, undo)
    info, device = _context.current(), _context.device()
    # accelerate takes a rank's GPU to be that of its local rank, unless it is told otherwise.
    if device.index not in (None, info.local_rank):
        _wrap(module.PartialState, "wait_for_everyone", _wait_for_everyone, undo)
        patch_environment = importlib.import_module("accelerate.utils").patch_environment
        undo.enter_context(patch_environment(accelerate_torch_device=info.device, accelerate_bypass_device_map="true"))
    if in_place:
        _set_up_in_place(undo)
    elif _context.process.is_fork_of_caller and accelerate.shared_state("PartialState"):
        _renew_state()  # The objects that the launch reaches are set up as they are unpacked.


def _wrap(cls: type, name: str, wrapper: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    def handle(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if _context.process.rank is None else wrapper(original, *args, **kwargs)

    intercept(cls, name, handle, undo)


def _make_trainer(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    _corrections.correct(trainer)
    if _context.process.state(PendingGroup).join:  # the launch has yet to seed this rank
        _corrections.keep_order(trainer)


def _train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    _constructors.seed_by_rank(trainer)
    return original(trainer, *args, **kwargs)


def _make_state(original: Callable[..., None], state: Any, /, cpu: bool = False, **options: Any) -> None:
    if (join := _context.process.state(PendingGroup).join) and not _context.has_group():
        join()  # accelerate would open a store of its own, on every interface
    # Without `cpu`, ranks on CPUs each report one process. ACCELERATE_USE_CPU does not reach a bare `PartialState()`.
    original(state, cpu or _context.device().type == "cpu", **options)
    groups.extend_timeout(options.get("timeout"))


def _make_accelerator(original: Callable[..., None], accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    """A fork may have its state already, and accelerate then passes the timeout to nobody."""
    original(accelerator, *args, **kwargs)
    groups.extend_timeout(getattr(accelerator.init_handler, "timeout", None))


def _wait_for_everyone(original: Callable[..., None], state: Any, /) -> None:
    """Runs a plain barrier. accelerate's names the local rank's device, which may be another rank's or not exist."""
    if state.num_processes > 1:
        torch.distributed.barrier()


def _prepare_loader(
    original: Callable[..., Any], accelerator: Any, /, data_loader: Any, *args: Any, **kwargs: Any
) -> Any:
    """Prepares a share's whole loader in its place. `gather_for_metrics` is right only about accelerate's own split."""
    if share.is_share(data_loader):
        state = share.share_state(data_loader)
        data_loader, options = state.source, state.options
        if options.uneven not in (None, "pad") or options.world_size is not None or options.rank is not None:
            raise ValueError(
                "accelerator.prepare splits a loader in its own way, and would undo the options given to shard(). "
                "Prepare the whole loader, or do not prepare the share and move its batches with to_device()."
            )
    return original(accelerator, data_loader, *args, **kwargs)


def _prepare_model(original: Callable[..., Any], accelerator: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Unmarks a model that was prepared for one process. accelerate would skip it, and it would train alone."""
    is_plain = accelerator.distributed_type.startswith("MULTI_") and not accelerator.parallelism_config
    if is_plain and accelerator.unwrap_model(model) is model and accelerate.unmark(model):
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    return original(accelerator, model, *args, **kwargs)


def _set_up_in_place(undo: contextlib.ExitStack) -> None:
    """Under torchrun or srun nothing crosses. This sets up what the script has built, until the launch ends."""
    known = accelerate.shared_state("PartialState")
    if known.get("num_processes") == _context.current().world_size:
        return
    for name in _SHARED:
        undo.enter_context(mock.patch.dict(accelerate.shared_state(name)))
    if known:
        _renew_objects(undo)


def _renew_state() -> None:
    """Replaces the state that accelerate has for one process with the rank's, and keeps its settings."""
    settings = dict(accelerate.shared_state("AcceleratorState"))  # the next line clears it
    _accelerators.partial_state(cpu=accelerate.is_for_cpu(accelerate.shared_state("PartialState")))
    accelerate.accelerator_state_like(settings)


def _renew_objects(undo: contextlib.ExitStack) -> None:
    """Sets up all living arguments and trainers for this rank. The function may reach them through any global."""

    def refuse(*_: object) -> None:
        raise RuntimeError("This loader cannot be used in a launch. {} Fix: {}.".format(*_accelerators.PREPARED))

    def living(module: str, name: str) -> list[Any]:
        return objects.instances(getattr(sys.modules.get(module), name, None), everything)

    everything = collection.everything()
    for loader in living("accelerate.data_loader", "DataLoaderStateMixin"):
        intercept(loader, "begin", refuse, undo)  # the first thing that its `__iter__` calls on it
    # A constructor that has failed may have left half of an object.
    all_arguments = filter(transformers.knows_devices, living("transformers.training_args", "TrainingArguments"))
    derivations = [(arguments, Derivation.of(arguments)) for arguments in all_arguments]
    built = filter(transformers.is_built, living("transformers.trainer", "Trainer"))
    trainers = [(trainer, _constructors.unchanged_attributes(trainer)) for trainer in built]

    _renew_state()
    for arguments, derivation in derivations:
        with _undone_later(arguments, undo):
            _trainers.renew_arguments(arguments, derivation)
    # A trainer's accelerator holds the process's own state, which is already that of the rank.
    for trainer, unchanged in trainers:
        undo.callback(_trainers.forget_run, trainer, _trainers.forget_run(trainer))
        _corrections.keep_order(trainer)
        _corrections.correct(trainer)
        with _undone_later(trainer, undo):
            _constructors.repeat(trainer, unchanged)


@contextlib.contextmanager
def _undone_later(obj: object, undo: contextlib.ExitStack) -> Iterator[None]:
    """When `undo` is closed, the attributes that the block has replaced get their old values."""
    before = dict(vars(obj))
    try:
        yield
    finally:
        undo.callback(vars(obj).update, {name: old for name, old in before.items() if vars(obj).get(name) is not old})
