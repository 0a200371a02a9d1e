"""transformers' `Trainer` and `TrainingArguments`: copied, and then told again which rank and device are theirs.

Their constructors are not run again, so subclasses and whatever was set on them since stay as they are.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from torchferry._pickling import unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, Route, filled
from torchferry._pickling.registry import adapter
from torchferry.huggingface import _accelerators, _corrections, _state

#: What `TrainingArguments` works out about the machine, once.
_DEVICES = ("_setup_devices", "_n_gpu", "distributed_state")
_FIRST_USES = ("train", "evaluate", "predict", "save_model")


@adapter("transformers.training_args.TrainingArguments")
def reduce_arguments(arguments: Any, ctx: PackContext) -> Reduced:
    if ctx.route is Route.LAUNCH:
        if arguments.deepspeed or arguments.parallelism_config:
            raise _made_too_early("They are to shard a model, and were set up for one process.")
        ctx.note(arguments, "rebuilt", "Their device and their rank are set up again in each rank.")
    return filled(object.__new__, (type(arguments),), _fill_arguments, vars(arguments))


def _made_too_early(reason: str) -> Refusal:
    fix = "make the model, the `TrainingArguments` and the `Trainer` inside the launched function"
    return Refusal("process-group", reason, fix)


def _fill_arguments(arguments: Any, state: dict[str, Any]) -> None:
    vars(arguments).update(state)
    if _accelerators.is_for_rank():
        unpack_context.current().afterwards.insert(0, functools.partial(_renew_arguments, arguments))


def _renew_arguments(arguments: Any) -> None:
    _state.partial_state(cpu=arguments.use_cpu)
    for name in _DEVICES:
        vars(arguments).pop(name, None)
    # Otherwise they empty the state of every `Accelerator` in the process. They take the setting out as they use it.
    arguments.accelerator_config.use_configured_state = True
    arguments.device  # noqa: B018


@adapter("transformers.trainer_callback.CallbackHandler")
def reduce_handler(handler: Any, ctx: PackContext) -> Reduced:
    """Without the loaders of the last run, which were prepared for the sender."""
    state = vars(handler) | {"train_dataloader": None, "eval_dataloader": None}
    return filled(object.__new__, (type(handler),), _fill, state)


def _fill(obj: object, state: dict[str, Any]) -> None:
    vars(obj).update(state)


@adapter("transformers.trainer.Trainer")
def reduce_trainer(trainer: Any, ctx: PackContext) -> Reduced:
    if ctx.route is Route.LAUNCH:
        if trainer.is_model_parallel or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise _made_too_early("Its model is spread over several devices, which the ranks cannot share.")
        ctx.note(trainer, "rebuilt", "Its accelerator is set up again for each rank, and only rank 0 writes.")
    ctx.state(_accelerators.OfTrainers).add(id(trainer.accelerator))
    state = {name: value for name, value in vars(trainer).items() if getattr(value, "func", None) is not _first_use}
    state.pop("_eval_dataloaders", None)
    state.update(model_wrapped=trainer.model, _memory_tracker=None)
    return filled(object.__new__, (type(trainer),), _fill_trainer, state)


def _fill_trainer(trainer: Any, state: dict[str, Any]) -> None:
    vars(trainer).update(state)
    if _accelerators.is_for_rank():
        unpack_context.current().afterwards.append(functools.partial(_renew_for_rank, trainer))
    else:  # only its first use shows whether this process is to be a rank, or holds it for some other reason
        vars(trainer).update(
            {name: functools.partial(_first_use, trainer, name) for name in _FIRST_USES if name not in state}
        )


def _first_use(trainer: Any, name: str, /, *args: object, **kwargs: object) -> Any:
    if waiting := [key for key, value in vars(trainer).items() if getattr(value, "func", None) is _first_use]:
        for key in waiting:
            del vars(trainer)[key]
        _renew_arguments(trainer.args)
        _renew(trainer)
    return getattr(trainer, name)(*args, **kwargs)


def _renew_for_rank(trainer: Any) -> None:
    _renew(trainer)
    transformers = importlib.import_module("transformers")
    transformers.logging.set_verbosity(trainer.args.get_process_log_level())
    # A notebook's table can only be drawn by the kernel.
    trainer.callback_handler.callbacks[:] = [
        transformers.ProgressCallback() if type(callback).__name__ == "NotebookProgressCallback" else callback
        for callback in trainer.callback_handler.callbacks
    ]


def _renew(trainer: Any) -> None:
    arguments, kept, gather = trainer.args, trainer.accelerator, trainer.gather_function
    if _state.shared("AcceleratorState").get("_mixed_precision") != arguments.mixed_precision:
        _state.states().AcceleratorState._reset_state()
    trainer.create_accelerator_and_postprocess()
    # The old one keeps its place, with the hooks and objects that were registered on it.
    vars(kept).update({name: getattr(trainer.accelerator, name) for name in ("state", "scaler", "native_amp")})
    trainer.accelerator, trainer.gather_function = kept, gather
    keep_order(trainer)
    tracker = importlib.import_module("transformers.trainer_utils").TrainerMemoryTracker
    trainer._memory_tracker = tracker(arguments.skip_memory_metrics)
    trainer._memory_tracker.init_reported = True
    if trainer.place_model_on_device and getattr(trainer.model, "quantization_method", None) != "bitsandbytes":
        trainer._move_model_to_device(trainer.model, arguments.device)
    forget_run(trainer)
    correct(trainer)


def keep_order(trainer: Any) -> None:
    """Without a seed of its own, the order of the data follows torch's, which a launch draws anew."""
    if trainer.accelerator.dataloader_config.data_seed is None:
        trainer.accelerator.dataloader_config.data_seed = trainer.args.seed


def correct(trainer: Any) -> None:
    """Where transformers itself gives another result on N ranks than on one. In a lone process these change nothing."""
    _corrections.watch(trainer)
    _corrections.count_once(trainer)


def forget_run(trainer: Any) -> None:
    """Takes off what earlier runs put on for their number of processes, so that the next prepares it all again."""
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    vars(trainer.model).pop("_is_accelerate_prepared", None)
    vars(trainer).pop("_eval_dataloaders", None)
    vars(trainer.accelerator).update(_models=[], _optimizers=[], _schedulers=[], _dataloaders=[])
    trainer.model_wrapped, trainer.optimizer = trainer.model, bare(trainer.optimizer)
    trainer._train_batch_size = trainer.args.train_batch_size
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()


def bare(optimizer: Any) -> Any:
    wrapper = importlib.import_module("accelerate.optimizer").AcceleratedOptimizer
    while isinstance(optimizer, wrapper):
        optimizer = optimizer.optimizer
    return optimizer


@contextlib.contextmanager
def arguments_in_place(arguments: Any) -> Iterator[None]:
    before = {name: value for name, value in vars(arguments).items() if name in _DEVICES}
    if before:  # their constructor got that far
        _renew_arguments(arguments)
    try:
        yield
    finally:
        vars(arguments).update(before)


@contextlib.contextmanager
def trainer_in_place(trainer: Any) -> Iterator[None]:
    """Its accelerator holds the process's own state, which is already that of the rank."""
    if "_train_batch_size" not in vars(trainer):  # its constructor raised
        yield
        return
    keep_order(trainer)
    batch_size = trainer._train_batch_size
    forget_run(trainer)
    correct(trainer)
    try:
        yield
    finally:
        forget_run(trainer)
        trainer._train_batch_size = batch_size
