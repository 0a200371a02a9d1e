"""The private names of transformers. tests/compat/test_transformers.py fails when one of them moves."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from torchferry._util import objects

#: For a module's name and a class's, the name of the `Auto` class that it is registered for.
AutoClasses = dict[tuple[str, str], str]
#: Where `TrainingArguments` keeps what it has worked out about the machine.
DEVICE_ATTRIBUTES = ("_setup_devices", "_n_gpu", "distributed_state")
#: The attributes of a trainer and of its callback handler that are set up for the process which they are in.
OF_ONE_PROCESS = frozenset(
    {"args", "accelerator", "model_wrapped", "gather_function", "compute_loss", "evaluation_loop", "_memory_tracker"}
    | {"train_dataset", "eval_dataset", "train_dataloader", "eval_dataloader", "_eval_dataloaders", "_train_batch_size"}
)
#: The trainer's method that works out `train_loss`, once the last step is over.
END_OF_TRAINING = "_finalize_training"


def unlogged_loss(trainer: Any) -> Any:
    """Returns the tensor that holds the sum of this rank's losses since the trainer has last logged."""
    return trainer._tr_loss


def forget_devices(arguments: Any) -> dict[str, Any]:
    """Removes and returns what `TrainingArguments` has worked out about the machine, which it does only once."""
    values = vars(arguments)
    return {name: values.pop(name) for name in DEVICE_ATTRIBUTES if name in values}


def knows_devices(arguments: Any) -> bool:
    return "_setup_devices" in vars(arguments)


def is_built(trainer: Any) -> bool:
    """Whether the trainer's constructor has run to its end."""
    return "_train_batch_size" in vars(trainer)


def portable_state(trainer: Any) -> dict[str, Any]:
    """Returns the trainer's attributes, without those that it has made for this process."""
    state: dict[str, Any] = vars(trainer) | {"model_wrapped": trainer.model, "_memory_tracker": None}
    _forget_loaders(state)
    return state


def _forget_loaders(state: dict[str, Any]) -> None:
    """Takes the prepared loaders out of a trainer's attributes. A subclass may keep those of its last run in any."""
    state.pop("_eval_dataloaders", None)
    state |= {name: None for name in state if objects.comes_from(state[name], "accelerate", "DataLoaderStateMixin")}


def set_up_device(trainer: Any) -> None:
    """Repeats what the constructor does for the device: it starts to track its memory, and moves the model there."""
    tracker = importlib.import_module("transformers.trainer_utils").TrainerMemoryTracker
    trainer._memory_tracker = tracker(trainer.args.skip_memory_metrics)
    trainer._memory_tracker.init_reported = True
    if trainer.place_model_on_device and getattr(trainer.model, "quantization_method", None) != "bitsandbytes":
        trainer._move_model_to_device(trainer.model, trainer.args.device)


def reset_loaders(trainer: Any, batch_size: int) -> int:
    """Has the trainer make its loaders anew, with this batch size for training. Returns the size that it had."""
    _forget_loaders(vars(trainer))
    before, trainer._train_batch_size = trainer._train_batch_size, batch_size
    return int(before)


def outputs_per_example(trainer: Any) -> int:
    """Returns how many sequences a `Seq2SeqTrainer` generates for each example of the running evaluation."""
    given = getattr(trainer, "_gen_kwargs", {})
    configs = given.get("generation_config"), getattr(trainer.model, "generation_config", None)
    counts = given.get("num_return_sequences"), *(getattr(config, "num_return_sequences", None) for config in configs)
    return next(filter(None, counts), 1)


def auto_classes(modules: Mapping[str, Any]) -> AutoClasses:
    """Returns the marks that transformers has put on these modules' classes, as it loaded them as remote code."""
    return {
        (module_name, name): vars(value)["_auto_class"]
        for module_name, module in modules.items()
        for name, value in list(vars(module).items())
        if issubclass(type(value), type) and isinstance(vars(value).get("_auto_class"), str)
    }


def set_auto_classes(marks: AutoClasses) -> None:
    """Puts the marks on those classes that are imported. A worker must not import a model that it was not sent."""
    for (module, name), auto_class in marks.items():
        if isinstance(cls := getattr(sys.modules.get(module), name, None), type):
            cls._auto_class = auto_class  # type: ignore[attr-defined]
