"""transformers' `Trainer` and `TrainingArguments`: copied, and then told again which rank and device are theirs.

Their constructors are not run again, so whatever was set on them since stays as it is. _arguments.py and
_constructors.py repeat the parts of a subclass's constructor that depend on the rank.
"""

import datetime
import functools
import importlib
from typing import Any

from torchferry._compat import accelerate, transformers
from torchferry._graph import ownership
from torchferry._launch import groups
from torchferry._pickling import unpack_context
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal, Route, filled
from torchferry._pickling.registry import adapter
from torchferry._util.objects import comes_from, set_attributes
from torchferry.huggingface import _accelerators, _constructors, _corrections
from torchferry.huggingface._arguments import Derivation

_FIRST_USES = ("train", "evaluate", "predict", "save_model")


@adapter("transformers.training_args.TrainingArguments")
def reduce_arguments(arguments: Any, ctx: PackContext) -> Reduced:
    if ctx.route is Route.LAUNCH:
        if arguments.deepspeed or arguments.parallelism_config:
            raise _made_too_early("They are to shard a model, and were set up for one process.")
        ctx.note(arguments, "rebuilt", "Their device and their rank are set up again in each rank.")
    derivation = Derivation.of(arguments) if ctx.route is Route.LAUNCH else None
    return filled(object.__new__, (type(arguments),), _fill_arguments, (vars(arguments), derivation))


def _made_too_early(reason: str) -> Refusal:
    fix = "make the model, the `TrainingArguments` and the `Trainer` inside the launched function"
    return Refusal("process-group", reason, fix)


def _fill_arguments(arguments: Any, both: tuple[dict[str, Any], Derivation | None]) -> None:
    vars(arguments).update(both[0])
    if _accelerators.is_for_rank():
        unpack_context.current().afterwards.insert(0, functools.partial(renew_arguments, arguments, both[1]))


def renew_arguments(arguments: Any, derivation: Derivation | None) -> None:
    _accelerators.partial_state(cpu=arguments.use_cpu)
    transformers.forget_devices(arguments)
    # Without this setting, finding their device would empty the state of every `Accelerator` in the process. The
    # arguments remove the setting as they use it.
    arguments.accelerator_config.use_configured_state = True
    arguments.device  # noqa: B018
    groups.extend_timeout(datetime.timedelta(seconds=arguments.ddp_timeout))
    if derivation is not None:
        derivation.repeat(arguments)


@adapter("transformers.trainer_callback.CallbackHandler")
def reduce_handler(handler: Any, ctx: PackContext) -> Reduced:
    """Leaves out the loaders of the last run, which were prepared for the sender."""
    state = vars(handler) | {"train_dataloader": None, "eval_dataloader": None}
    return filled(object.__new__, (type(handler),), set_attributes, state)


@adapter("transformers.trainer.Trainer")
def reduce_trainer(trainer: Any, ctx: PackContext) -> Reduced:
    if ctx.route is Route.LAUNCH:
        if trainer.is_model_parallel or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise _made_too_early("Its model is spread over several devices, which the ranks cannot share.")
        ctx.note(trainer, "rebuilt", "Its accelerator is set up again for each rank, and only rank 0 writes.")
    ctx.state(_accelerators.of_trainers).add(id(trainer.accelerator))
    state = transformers.portable_state(trainer)
    state = {name: value for name, value in state.items() if getattr(value, "func", None) is not _first_use}
    # A drop-in's worker may become a rank later. By then it is too late to see what one process had derived.
    derivation = Derivation.of(trainer.args) if ctx.route is Route.PROCESS else None
    unchanged = _constructors.unchanged_attributes(trainer) if ctx.route.starts else {}
    return filled(object.__new__, (type(trainer),), _fill_trainer, (state, derivation, unchanged))


def _fill_trainer(trainer: Any, parts: tuple[dict[str, Any], Derivation | None, dict[str, bool]]) -> None:
    state, derivation, unchanged = parts
    vars(trainer).update(state)
    if _accelerators.is_for_rank():
        unpack_context.current().afterwards.append(functools.partial(_renew_for_rank, trainer, unchanged))
    else:  # only its first use shows whether this process is to be a rank, or holds it for some other reason
        first_use = functools.partial(_first_use, trainer, derivation, unchanged)
        vars(trainer).update({name: functools.partial(first_use, name) for name in _FIRST_USES if name not in state})


def _first_use(
    trainer: Any, derivation: Derivation | None, unchanged: dict[str, bool], name: str, /, *args: Any, **kwargs: Any
) -> Any:
    if waiting := [key for key, value in vars(trainer).items() if getattr(value, "func", None) is _first_use]:
        for key in waiting:
            del vars(trainer)[key]
        renew_arguments(trainer.args, derivation)
        _renew(trainer, unchanged)
        _constructors.seed_by_rank(trainer)
    return getattr(trainer, name)(*args, **kwargs)


def _renew_for_rank(trainer: Any, unchanged: dict[str, bool]) -> None:
    _renew(trainer, unchanged)
    library = importlib.import_module("transformers")
    library.logging.set_verbosity(trainer.args.get_process_log_level())
    # A notebook's table can only be drawn by the kernel.
    trainer.callback_handler.callbacks[:] = [
        library.ProgressCallback() if type(callback).__name__ == "NotebookProgressCallback" else callback
        for callback in trainer.callback_handler.callbacks
    ]


def _renew(trainer: Any, unchanged: dict[str, bool]) -> None:
    kept, gather = trainer.accelerator, trainer.gather_function
    accelerate.reset_unless_precision(trainer.args.mixed_precision)
    trainer.create_accelerator_and_postprocess()
    # The old accelerator keeps its place, with the hooks and objects that were registered on it.
    vars(kept).update({name: getattr(trainer.accelerator, name) for name in ("state", "scaler", "native_amp")})
    trainer.accelerator, trainer.gather_function = kept, gather
    transformers.set_up_device(trainer)
    forget_run(trainer)
    _corrections.keep_order(trainer)
    _corrections.correct(trainer)
    _constructors.repeat(trainer, unchanged)


def forget_run(trainer: Any, batch_size: int | None = None) -> int:
    """Takes off what earlier runs put on for their number of processes. Returns the batch size that they had."""
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    accelerate.unmark(trainer.model)
    accelerate.forget_prepared(vars(trainer.accelerator))
    trainer.model_wrapped = trainer.model
    while comes_from(trainer.optimizer, "accelerate", "AcceleratedOptimizer"):
        trainer.optimizer = trainer.optimizer.optimizer
    trainer.state.is_local_process_zero = trainer.is_local_process_zero()
    trainer.state.is_world_process_zero = trainer.is_world_process_zero()
    return transformers.reset_loaders(trainer, batch_size or trainer.args.train_batch_size)


def auto_classes() -> list[object]:
    """Repeats `register_for_auto_class` in a worker.

    Without it, `save_pretrained` would leave out a model's own code.
    """
    marks = transformers.auto_classes(ownership.user_modules())
    return [Call(_mark_afterwards, marks)] if marks else []


def _mark_afterwards(marks: transformers.AutoClasses) -> None:
    unpack_context.current().afterwards.append(functools.partial(transformers.set_auto_classes, marks))
