"""`train`: runs a trainer in the ranks, and makes the caller's look as if it had done the training itself."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from torchferry import _context
from torchferry._compat.transformers import OF_ONE_PROCESS
from torchferry._launch import launch
from torchferry._writeback.links import Scope
from torchferry.huggingface import _corrections, _trainers
from torchferry.huggingface._packages import require

if TYPE_CHECKING:
    from transformers import Trainer
    from transformers.trainer_utils import TrainOutput

#: An integration's flags are about the run that it has started in the rank.
_SCOPE = Scope(
    everything=True,
    framework=("transformers.trainer",),
    skipped=OF_ONE_PROCESS,
    skipped_modules=("transformers.integrations.integration_utils",),
    compares_ranks=False,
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
    require("transformers")
    require("accelerate")
    if not isinstance(trainer, importlib.import_module("transformers").Trainer):
        kind = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise TypeError(f"train() takes a transformers.Trainer that is already built, not {kind}")
    if unknown := launch_options.keys() - {"nprocs", "device", "backend", "unsendable", "timeout"}:
        raise TypeError(f"train() got an unexpected keyword argument {min(unknown)!r}")
    if trainer.train_dataset is None and type(trainer).get_train_dataloader.__module__.startswith("transformers."):
        raise ValueError("This trainer has nothing to train on: pass it a `train_dataset`.")
    if trainer.args.use_cpu:
        launch_options["device"] = launch_options.get("device") or "cpu"
    given = {"resume_from_checkpoint": resume_from_checkpoint, "ignore_keys_for_eval": ignore_keys_for_eval}
    options = {name: value for name, value in given.items() if value is not None}  # a subclass may not take them all
    if _context.external_rank() is not None:
        # The trainer itself has run, so only its model needs writing back.
        return launch.run(_train, (trainer, options), Scope(), **launch_options)[0]
    return launch.run(_train_for_caller, (trainer, options), _SCOPE, **launch_options)[0]


def _train(trainer: Any, options: dict[str, Any]) -> TrainOutput:
    transformers = importlib.import_module("transformers")
    seed = transformers.enable_full_determinism if trainer.args.full_determinism else transformers.set_seed
    seed(trainer.args.seed)  # as its constructor did in the caller
    _corrections.correct(trainer)  # under torchrun it may have been built as a rank, and so not been set up again
    output: TrainOutput = trainer.train(**options)
    return output


def _train_for_caller(trainer: Any, options: dict[str, Any]) -> TrainOutput:
    model, output = trainer.model, _train(trainer, options)
    _trainers.forget_run(trainer)
    if trainer.model is not model and type(trainer.model) is type(model):  # `model_init` has made it anew
        vars(model).clear()
        vars(model).update(vars(trainer.model))
        trainer.model = trainer.callback_handler.model = model
    trainer.callback_handler.optimizer = trainer.optimizer
    return output
