"""Runs a trainer's method in the ranks, and makes the caller's trainer look as if it had done the work itself."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import math
from typing import TYPE_CHECKING, Any

from torchferry import _context
from torchferry._checks import mistakes, report
from torchferry._compat.transformers import OF_ONE_PROCESS
from torchferry._devices import rng
from torchferry._launch import launch
from torchferry._writeback import metrics
from torchferry._writeback.links import Scope
from torchferry.huggingface import _constructors, _corrections, _require, _trainers
from torchferry.huggingface._corrections import is_stock

if TYPE_CHECKING:
    from transformers import Trainer
    from transformers.trainer_utils import PredictionOutput, TrainOutput

_LAUNCH_OPTIONS = frozenset({"nprocs", "device", "backend", "unsendable", "timeout"})
#: Integrations, such as trackers, are not written back. Their flags are about a run that began in the rank.
_SCOPE = Scope(
    everything=True,
    framework=("transformers.trainer",),
    skipped=OF_ONE_PROCESS,
    skipped_modules=("transformers.integrations.integration_utils",),
)


def train(
    trainer: Trainer,
    *,
    resume_from_checkpoint: str | bool | None = None,
    ignore_keys_for_eval: list[str] | None = None,
    **launch_options: Any,
) -> TrainOutput:
    """Runs `trainer.train()` on N ranks, and leaves its model, optimizer, scheduler and state updated.

    Each rank takes `per_device_train_batch_size` examples a step, and only rank 0 writes.

    Args:
        resume_from_checkpoint: As for `Trainer.train`, and so is `ignore_keys_for_eval`.
        launch_options: `nprocs`, `device`, `backend`, `unsendable` and `timeout`, as for `torchferry.launch`.
    """
    _check_trainer("train", trainer)
    if unknown := launch_options.keys() - _LAUNCH_OPTIONS:
        raise TypeError(f"train() got an unexpected keyword argument {min(unknown)!r}")
    if trainer.train_dataset is None and is_stock(trainer, "get_train_dataloader"):
        raise ValueError("This trainer has nothing to train on: pass it a `train_dataset`.")
    given = {"resume_from_checkpoint": resume_from_checkpoint, "ignore_keys_for_eval": ignore_keys_for_eval}
    options = {name: value for name, value in given.items() if value is not None}  # a subclass may not take them all
    output: TrainOutput = _launch(trainer, "train", (), options | launch_options)
    return output


def evaluate(trainer: Trainer, eval_dataset: Any = None, **options: Any) -> dict[str, float]:
    """Runs `trainer.evaluate()` on N ranks, and returns the metrics over the whole dataset.

    Args:
        eval_dataset: As for `Trainer.evaluate`. By default it is the trainer's own.
        options: The launch options of `train`, and any that `trainer.evaluate` takes, such as `metric_key_prefix`.
    """
    _check_trainer("evaluate", trainer)
    if eval_dataset is None and trainer.eval_dataset is None and is_stock(trainer, "get_eval_dataloader"):
        raise ValueError("This trainer has nothing to evaluate: pass an `eval_dataset`.")
    found: dict[str, float] = _launch(trainer, "evaluate", () if eval_dataset is None else (eval_dataset,), options)
    return found


def predict(trainer: Trainer, test_dataset: Any, **options: Any) -> PredictionOutput:
    """Runs `trainer.predict(test_dataset)` on N ranks, and returns the predictions in the dataset's order.

    Args:
        options: The launch options of `train`, and any that `trainer.predict` takes, such as `num_beams`.
    """
    _check_trainer("predict", trainer)
    output: PredictionOutput = _launch(trainer, "predict", (test_dataset,), options)
    return output


def _check_trainer(method: str, trainer: object) -> None:
    _require("transformers")
    _require("accelerate")
    if not isinstance(trainer, importlib.import_module("transformers").Trainer):
        kind = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise TypeError(f"{method}() takes a transformers.Trainer that is already built, not {kind}")


def _launch(trainer: Any, method: str, args: tuple[object, ...], options: dict[str, Any]) -> Any:
    launch_options = {name: options.pop(name) for name in options.keys() & _LAUNCH_OPTIONS}
    try:
        inspect.signature(getattr(trainer, method)).bind(*args, **options)
    except TypeError as error:
        raise TypeError(f"{method}() {error}") from None
    if trainer.args.use_cpu:
        launch_options["device"] = launch_options.get("device") or "cpu"
    here, call = _context.external_rank(), (trainer, method, args, options, rng.GlobalState.capture())
    # In place, the trainer itself runs, so only its models need writing back.
    function, scope = (_run_for_caller, _SCOPE) if here is None else (_run, Scope(framework=_SCOPE.framework))
    by_rank = launch.run(function, call, scope, report.FOR_TRAINER, **launch_options)
    by_rank[here.rank if here else 0][1].restore()
    return by_rank[0][0]


def _run(
    trainer: Any, method: str, args: tuple[object, ...], options: dict[str, Any], random_state: rng.GlobalState
) -> tuple[Any, rng.GlobalState]:
    """Runs the trainer's method in a rank. It starts from the caller's random state, as it would under torchrun."""
    if trainer.args.full_determinism:
        importlib.import_module("transformers").enable_full_determinism(trainer.args.seed)
    random_state.restore()
    # This undoes `keep_order`, so that the order of the data follows the restored state.
    trainer.accelerator.dataloader_config.data_seed = trainer.args.data_seed
    _constructors.seed_by_rank(trainer)
    _corrections.correct(trainer)  # under torchrun it may have been built as a rank, and so not been set up again
    metrics.count_once(metrics.find({"trainer": trainer}, _SCOPE))
    with contextlib.ExitStack() as undo:
        _corrections.average_other_weights(trainer, undo)
        _corrections.evaluate_all_rows(trainer, undo)
        _corrections.average_last_losses(trainer, undo)
        output = getattr(trainer, method)(*args, **options)
    if method == "train" and trainer.state.global_step >= trainer.state.max_steps:
        _context.process.state(mistakes.TrainerRun).epochs = math.ceil(trainer.state.epoch or 0)
    metrics.merge(metrics.find({"trainer": trainer}, _SCOPE))
    is_needed = _context.rank() == 0 or method == "train"  # a subclass may return something sharded
    return output if is_needed else None, rng.GlobalState.capture()


def _run_for_caller(trainer: Any, *call: Any) -> tuple[Any, rng.GlobalState]:
    """Afterwards takes off what the run has put on the trainer for N ranks, so that it is fit to be written back."""
    model = trainer.model
    try:
        return _run(trainer, *call)
    finally:
        _trainers.forget_run(trainer)
        if trainer.model is not model and type(trainer.model) is type(model):  # `model_init` has made it anew
            vars(model).clear()
            vars(model).update(vars(trainer.model))
            trainer.model = trainer.callback_handler.model = model
        trainer.callback_handler.optimizer = trainer.optimizer
