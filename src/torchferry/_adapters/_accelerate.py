"""accelerate's state, which is one for the whole process: makes it that of the rank, and keeps it from going stale."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torchferry import _context
from torchferry._util import import_hooks

_HOME = "accelerate.accelerator"
_TRAINERS = "transformers.trainer"
_SHARED = ("PartialState", "AcceleratorState", "GradientState")

PREPARED = (
    "It was prepared for one process, so every rank would work through all the data alone.",
    "call `accelerator.prepare` inside the launched function",
)


def states() -> Any:
    return importlib.import_module("accelerate.state")


def shared(name: str) -> dict[str, Any]:
    """The one `__dict__` of all instances of a state's class."""
    return getattr(states(), name)._shared_state  # type: ignore[no-any-return]


def has_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def variables(place: _context.RankInfo) -> dict[str, str]:
    """accelerate takes a rank's GPU to be that of its local rank, unless it is told otherwise."""
    if place.device is None or place.device in ("cpu", f"cuda:{place.local_rank}"):
        return {}
    return {"ACCELERATE_TORCH_DEVICE": place.device, "ACCELERATE_BYPASS_DEVICE_MAP": "true"}


def partial_state(*, cpu: bool) -> Any:
    """This process's `PartialState`, made anew if it does not know of the group that the process has joined since."""
    place, known = _context.current(), shared("PartialState")
    if not has_group() or (known.get("process_index"), known.get("num_processes")) == (place.rank, place.world_size):
        return states().PartialState(cpu=cpu)
    import torch

    states().AcceleratorState._reset_state(reset_partial_state=True)
    for name, value in place.variables().items():  # a group of the user's own may have been made without them
        os.environ.setdefault(name, value)
    return states().PartialState(cpu=cpu or not torch.cuda.is_available())


def accelerator_state(settings: dict[str, Any]) -> Any:
    """This process's `AcceleratorState`, with the precision and the compiler of one that had these attributes."""
    cls, precision = states().AcceleratorState, settings.get("_mixed_precision")
    partial_state(cpu=settings.get("_cpu", False))
    if precision is None:  # a later `TrainingArguments` has emptied it, and it waits for the next `Accelerator`
        empty = object.__new__(cls)
        empty.__dict__ = shared("AcceleratorState")
        return empty
    if shared("AcceleratorState").get("_mixed_precision") != precision:
        cls._reset_state()
    return cls(mixed_precision=precision, dynamo_plugin=settings["dynamo_plugin"], _from_accelerator=True)


#: In a rank that is still running the script's top level: joins the launch's group.
_join: list[Callable[[], object]] = []


def serve_rank(join: Callable[[], object] | None = None) -> None:
    """Has accelerate and transformers see the launch that this process is a rank of, whenever they are imported."""
    _join[:] = filter(None, [join])
    _mend_on_import()


@functools.cache
def _mend_on_import() -> None:
    import_hooks.watch((_HOME, _TRAINERS), lambda name: _mend(sys.modules[name]))


@functools.cache
def _mend(module: ModuleType) -> None:
    def wrap(cls: type, name: str, wrapper: Callable[..., Any]) -> None:
        stock = getattr(cls, name)

        @functools.wraps(stock)
        def method(*args: Any, **kwargs: Any) -> Any:
            return stock(*args, **kwargs) if _context.process.rank is None else wrapper(stock, *args, **kwargs)

        setattr(cls, name, method)

    if module.__name__ == _TRAINERS:
        wrap(module.Trainer, "__init__", _make_trainer)
    else:
        wrap(module.PartialState, "__init__", _make_state)
        wrap(module.Accelerator, "prepare_data_loader", _prepare_loader)
        wrap(module.Accelerator, "prepare_model", _prepare_model)


def _make_trainer(stock: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    from torchferry._adapters import trainers

    stock(trainer, *args, **kwargs)
    trainers.correct(trainer)
    if _join:  # the launch has yet to seed this rank
        trainers.keep_order(trainer)


def _make_state(stock: Callable[..., None], state: Any, /, cpu: bool = False, **options: Any) -> None:
    if _join and not has_group():
        _join[0]()  # accelerate would open a store of its own, on every interface
    # Without `cpu`, ranks on CPUs each report one process. ACCELERATE_USE_CPU does not reach a bare `PartialState()`.
    stock(state, cpu or _context.device().type == "cpu", **options)


def _prepare_loader(stock: Callable[..., Any], accelerator: Any, /, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
    """A share is exchanged for its whole loader: `gather_for_metrics` is only right about accelerate's own split."""
    from torchferry._data import share

    if share.is_share(data_loader):
        core = share._core(data_loader)
        if core.request.uneven != "pad" or core.request.world_size is not None or core.request.rank is not None:
            raise ValueError(
                "accelerator.prepare splits a loader in its own way, and would undo the options given to shard(). "
                "Prepare the whole loader, or do not prepare the share and move its batches with to_device()."
            )
        data_loader = core.source
    return stock(accelerator, data_loader, *args, **kwargs)


def _prepare_model(stock: Callable[..., Any], accelerator: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A model that was once prepared for one process keeps a mark, and would be left to train without the others."""
    is_plain = accelerator.distributed_type in ("MULTI_CPU", "MULTI_GPU") and not accelerator.parallelism_config
    if is_plain and accelerator.unwrap_model(model) is model and vars(model).pop("_is_accelerate_prepared", False):
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    return stock(accelerator, model, *args, **kwargs)


@contextlib.contextmanager
def in_place(place: _context.RankInfo) -> Iterator[None]:
    """Under torchrun or srun nothing crosses. This sets up what the script has built, until the launch ends."""
    serve_rank()
    with contextlib.ExitStack() as stack:
        before = {name: dict(shared(name)) for name in _SHARED} if _HOME in sys.modules else {}
        known = before.get("PartialState")
        if known and known["num_processes"] == place.world_size:
            yield
            return
        stack.callback(_put_back, before)
        if known:
            partial_state(cpu=known["_cpu"])
            accelerator_state(before["AcceleratorState"])
            _renew_objects(stack)
        yield


def _put_back(before: dict[str, dict[str, Any]]) -> None:
    for name in _SHARED if _HOME in sys.modules else ():
        shared(name).clear()
        shared(name).update(before.get(name, {}))


def _renew_objects(stack: contextlib.ExitStack) -> None:
    """All that is alive is looked at, since the function may reach it through any closure or global."""
    from torchferry._adapters import trainers

    def refuse(*_: object) -> None:
        raise RuntimeError("This loader cannot be used in a launch. {} Fix: {}.".format(*PREPARED))

    def living(module: str, name: str) -> list[Any]:
        cls = getattr(sys.modules.get(module), name, None)
        kinds = {kind for kind in set(map(type, objects)) if cls in kind.__mro__}
        return [obj for obj in objects if type(obj) in kinds] if kinds else []

    objects = gc.get_objects()
    for loader in living("accelerate.data_loader", "DataLoaderStateMixin"):
        loader.begin = refuse  # the first thing that its `__iter__` calls on it
        stack.callback(vars(loader).pop, "begin", None)
    for arguments in living("transformers.training_args", "TrainingArguments"):
        stack.enter_context(trainers.arguments_in_place(arguments))
    for trainer in living("transformers.trainer", "Trainer"):
        stack.enter_context(trainers.trainer_in_place(trainer))
