"""`train`: runs a trainer in the ranks, and makes the caller's look as if it had done the training itself."""

from __future__ import annotations

import dataclasses
import importlib
from typing import TYPE_CHECKING, Any

import torch

from torchferry import _context
from torchferry._data import to_device
from torchferry._launch import stateful
from torchferry._launch.launch import launch
from torchferry.huggingface import _corrections, _trainers
from torchferry.huggingface._packages import require

if TYPE_CHECKING:
    from transformers import Trainer
    from transformers.trainer_utils import TrainOutput

#: These stay the caller's, though they may be plain data.
_NOT_BROUGHT_BACK = frozenset({"train_dataset", "eval_dataset", "_train_batch_size", "_created_lr_scheduler"})
_CONFIGS = ("config", "generation_config")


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
        return launch(_train, trainer, options, write_back=True, **launch_options)[0]
    run = launch(_train_and_report, trainer, options, **launch_options)[0]
    assert run is not None
    run.apply(trainer)
    return run.output


def _train(trainer: Any, options: dict[str, Any]) -> TrainOutput:
    transformers = importlib.import_module("transformers")
    seed = transformers.enable_full_determinism if trainer.args.full_determinism else transformers.set_seed
    seed(trainer.args.seed)  # as its constructor did in the caller
    _corrections.correct(trainer)  # under torchrun it may have been built as a rank, and so not been set up again
    output: TrainOutput = trainer.train(**options)
    return output


def _train_and_report(trainer: Any, options: dict[str, Any]) -> _Run | None:
    output = _train(trainer, options)
    parts = [trainer.model, _trainers.bare(trainer.optimizer), trainer.lr_scheduler]
    model, optimizer, schedule = stateful.save(parts[:1]), parts[1].state_dict(), parts[2].state_dict()
    if _context.rank() != 0:
        return None
    return _Run(
        output,
        *to_device((model, optimizer, schedule), "cpu"),
        made_schedule=trainer._created_lr_scheduler,
        state=trainer.state,
        control=trainer.control,
        configs={name: _plain_attributes(getattr(trainer.model, name, None)) for name in _CONFIGS},
        attributes=_plain_attributes(trainer),
        callbacks=[(type(each), _plain_attributes(each)) for each in trainer.callback_handler.callbacks],
    )


@dataclasses.dataclass(frozen=True)
class _Run:
    """What training has changed in rank 0."""

    output: TrainOutput
    model: Any
    optimizer: dict[str, Any]
    schedule: dict[str, Any]
    made_schedule: bool
    state: Any
    control: Any
    configs: dict[str, dict[str, Any]]
    attributes: dict[str, Any]
    callbacks: list[tuple[type, dict[str, Any]]]

    def apply(self, trainer: Any) -> None:
        try:
            stateful.load([trainer.model], self.model)
            self._load_optimizer(trainer)
        except (RuntimeError, ValueError) as cause:
            error = RuntimeError(
                "Training changed the structure of the model or the optimizer, so the trainer cannot take the result. "
                f"Make that change before training. Nothing is lost: see this error's `output` and `states`.\n{cause}"
            )
            vars(error).update(output=self.output, states=[self.model[0][0], self.optimizer, self.schedule])
            raise error from cause
        trainer.state, trainer.control = self.state, self.control
        handler = trainer.callback_handler
        handler.optimizer, handler.lr_scheduler = trainer.optimizer, trainer.lr_scheduler
        _update(trainer, self.attributes)
        for name, values in self.configs.items():
            _update(getattr(trainer.model, name, None), values)
        waiting = list(handler.callbacks)
        for cls, values in self.callbacks:
            if (index := next((i for i, each in enumerate(waiting) if type(each) is cls), None)) is not None:
                _update(waiting.pop(index), values)

    def _load_optimizer(self, trainer: Any) -> None:
        if trainer.optimizer is None or trainer.model_init is not None:
            trainer.optimizer = None
            trainer.create_optimizer()
        if self.made_schedule or trainer.lr_scheduler is None:
            trainer.lr_scheduler = None
            trainer.create_scheduler(num_training_steps=self.state.max_steps)  # first: it sets the learning rate
        trainer.optimizer.load_state_dict(self.optimizer)
        trainer.lr_scheduler.load_state_dict(self.schedule)


def _plain_attributes(obj: object) -> dict[str, Any]:
    """Counters, histories and settings. Anything else would come back as a copy, cut off from the caller's objects."""
    values = getattr(obj, "__dict__", {})
    # An integration's flags are about the run that it has started in the rank.
    if type(obj).__module__.startswith("transformers.integrations"):
        return {}
    return {name: value for name, value in values.items() if name not in _NOT_BROUGHT_BACK and _is_plain(value)}


def _is_plain(value: object, depth: int = 0) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, (list, tuple, set)):
        return depth < 20 and all(_is_plain(part, depth + 1) for part in value)
    if type(value) is torch.Tensor:
        return not value.requires_grad
    return isinstance(value, (bool, int, float, str, bytes, type(None))) or type(value).__module__ == "numpy"


def _update(obj: object, values: dict[str, Any]) -> None:
    for name, value in values.items():
        old = vars(obj).get(name)
        if not _is_plain(old):
            continue
        # In place, since the caller may have handed the callback a list of its own.
        if isinstance(old, list) and isinstance(value, list):
            old[:] = value
        elif isinstance(old, (dict, set)) and type(value) is type(old):
            old.clear()
            old.update(value)
        else:
            vars(obj)[name] = value
