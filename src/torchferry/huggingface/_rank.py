"""Makes accelerate and transformers see the launch that this process is a rank of."""

import contextlib
import functools
import gc
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchferry import _context
from torchferry._compat import accelerate, transformers
from torchferry._data import share
from torchferry._launch.integrations import PendingGroup
from torchferry.huggingface import _accelerators, _corrections, _trainers

_SHARED = ("PartialState", "AcceleratorState", "GradientState")


def set_up_rank(module: ModuleType, undo: contextlib.ExitStack, in_place: bool) -> None:
    """Called for `accelerate.accelerator` and for `transformers.trainer`, once each has been imported."""
    if module.__name__ == "transformers.trainer":
        _wrap(module.Trainer, "__init__", _make_trainer, undo)
        return
    _wrap(module.PartialState, "__init__", _make_state, undo)
    _wrap(module.Accelerator, "prepare_data_loader", _prepare_loader, undo)
    _wrap(module.Accelerator, "prepare_model", _prepare_model, undo)
    info = _context.current()
    # accelerate takes a rank's GPU to be that of its local rank, unless it is told otherwise.
    if info.device not in (None, "cpu", f"cuda:{info.local_rank}"):
        patch_environment = importlib.import_module("accelerate.utils").patch_environment
        undo.enter_context(patch_environment(accelerate_torch_device=info.device, accelerate_bypass_device_map="true"))
    if in_place:
        _set_up_in_place(undo)


def _wrap(cls: type, name: str, wrapper: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    original = vars(cls)[name]

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if _context.process.rank is None else wrapper(original, *args, **kwargs)

    @undo.callback
    def restore() -> None:
        if vars(cls)[name] is method:  # a patch that another library has since put on top must stay
            setattr(cls, name, original)

    setattr(cls, name, method)


def _make_trainer(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    _corrections.correct(trainer)
    if _context.process.state(PendingGroup).join:  # the launch has yet to seed this rank
        _corrections.keep_order(trainer)


def _make_state(original: Callable[..., None], state: Any, /, cpu: bool = False, **options: Any) -> None:
    if (join := _context.process.state(PendingGroup).join) and not _context.has_group():
        join()  # accelerate would open a store of its own, on every interface
    # Without `cpu`, ranks on CPUs each report one process. ACCELERATE_USE_CPU does not reach a bare `PartialState()`.
    original(state, cpu or _context.device().type == "cpu", **options)


def _prepare_loader(
    original: Callable[..., Any], accelerator: Any, /, data_loader: Any, *args: Any, **kwargs: Any
) -> Any:
    """A share is exchanged for its whole loader: `gather_for_metrics` is only right about accelerate's own split."""
    if share.is_share(data_loader):
        core = share.share_state(data_loader)
        if core.options.uneven != "pad" or core.options.world_size is not None or core.options.rank is not None:
            raise ValueError(
                "accelerator.prepare splits a loader in its own way, and would undo the options given to shard(). "
                "Prepare the whole loader, or do not prepare the share and move its batches with to_device()."
            )
        data_loader = core.source
    return original(accelerator, data_loader, *args, **kwargs)


def _prepare_model(original: Callable[..., Any], accelerator: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A model that was once prepared for one process keeps a mark, and would be left to train without the others."""
    is_plain = accelerator.distributed_type in ("MULTI_CPU", "MULTI_GPU") and not accelerator.parallelism_config
    if is_plain and accelerator.unwrap_model(model) is model and accelerate.unmark(model):
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    return original(accelerator, model, *args, **kwargs)


def _set_up_in_place(undo: contextlib.ExitStack) -> None:
    """Under torchrun or srun nothing crosses. This sets up what the script has built, until the launch ends."""
    before = {name: dict(accelerate.shared_state(name)) for name in _SHARED}
    known = before["PartialState"]
    if known and known["num_processes"] == _context.current().world_size:
        return
    for name, values in before.items():
        undo.callback(accelerate.shared_state(name).update, values)
        undo.callback(accelerate.shared_state(name).clear)
    if known:
        _accelerators.partial_state(cpu=accelerate.is_for_cpu(known))
        accelerate.accelerator_state_like(before["AcceleratorState"])
        _renew_objects(undo)


def _renew_objects(undo: contextlib.ExitStack) -> None:
    """All that is alive is looked at, since the function may reach it through any closure or global."""

    def refuse(*_: object) -> None:
        raise RuntimeError("This loader cannot be used in a launch. {} Fix: {}.".format(*_accelerators.PREPARED))

    def living(module: str, name: str) -> list[Any]:
        cls = getattr(sys.modules.get(module), name, None)
        kinds = {kind for kind in set(map(type, objects)) if cls in kind.__mro__}
        return [obj for obj in objects if type(obj) in kinds] if kinds else []

    objects = gc.get_objects()
    for loader in living("accelerate.data_loader", "DataLoaderStateMixin"):
        loader.begin = refuse  # the first thing that its `__iter__` calls on it
        undo.callback(vars(loader).pop, "begin", None)
    for arguments in living("transformers.training_args", "TrainingArguments"):
        if before := transformers.forget_devices(arguments):  # their constructor got that far
            undo.callback(vars(arguments).update, before)
            _trainers.renew_arguments(arguments)
    # A trainer's accelerator holds the process's own state, which is already that of the rank.
    for trainer in filter(transformers.is_built, living("transformers.trainer", "Trainer")):
        undo.callback(_trainers.forget_run, trainer, _trainers.forget_run(trainer))
        _corrections.keep_order(trainer)
        _corrections.correct(trainer)
