"""Keeps a `Trainer` from multiplying the loss of T5, and of models like it, by the number of ranks.

A trainer hands each model whose `forward` takes `**kwargs` the number of labels in all ranks. It expects the loss to be
divided by that, and multiplies it by the number of ranks to undo DDP's mean. Some models ignore the number and return a
plain mean. Nothing declares which do, so the first loss is watched.
"""

import functools
from typing import Any

_COUNT = "num_items_in_batch"


def watch(trainer: Any) -> None:
    own = vars(trainer).get("compute_loss")
    if getattr(own, "func", None) is not _first_loss:
        trainer.compute_loss = functools.partial(_first_loss, trainer, own)


def _first_loss(trainer: Any, own: object, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(vars(trainer).get("compute_loss"), "func", None) is _first_loss:
        del trainer.compute_loss
        vars(trainer).update({"compute_loss": own} if own else {})
    compute_loss = own if callable(own) else functools.partial(type(trainer).compute_loss, trainer)
    if trainer.args.world_size == 1 or not trainer.args.average_tokens_across_devices:
        return compute_loss(*args, **kwargs)
    import torch

    uses: list[object] = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            uses.append(func)
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(model: object, args: Any, inputs: dict[str, Any]) -> Any:
        count = inputs.get(_COUNT)
        return (args, inputs | {_COUNT: count.as_subclass(Watched)}) if torch.is_tensor(count) else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(model: object, args: Any, inputs: dict[str, Any], output: object) -> None:
        # Without labels the model computes no loss, and whoever does may well use the number.
        if type(inputs.get(_COUNT)) is Watched and "labels" in inputs and not uses:
            trainer.args.average_tokens_across_devices = False  # which the trainer reads after the forward pass

    with (
        trainer.model.register_forward_pre_hook(before, with_kwargs=True),
        trainer.model.register_forward_hook(after, with_kwargs=True),
    ):
        return compute_loss(*args, **kwargs)


def count_once(trainer: Any) -> None:
    """Keeps a `Seq2SeqTrainer` from counting the examples that were repeated to give all ranks a last batch."""
    own = vars(trainer).get("evaluation_loop")
    is_seq2seq = any(cls.__module__ == "transformers.trainer_seq2seq" for cls in type(trainer).__mro__)
    if is_seq2seq and getattr(own, "func", None) is not _evaluation_loop:
        trainer.evaluation_loop = functools.partial(_evaluation_loop, trainer, own)


def _evaluation_loop(trainer: Any, own: object, /, *args: Any, **kwargs: Any) -> Any:
    """Its `evaluate` has just switched to a plain `gather`, in case there are several outputs for each example."""
    if trainer.gather_function == trainer.accelerator.gather and _outputs_per_example(trainer) == 1:
        trainer.gather_function = trainer.accelerator.gather_for_metrics
    return own(*args, **kwargs) if callable(own) else type(trainer).evaluation_loop(trainer, *args, **kwargs)


def _outputs_per_example(trainer: Any) -> int:
    given = getattr(trainer, "_gen_kwargs", {})
    configs = given.get("generation_config"), getattr(trainer.model, "generation_config", None)
    counts = given.get("num_return_sequences"), *(getattr(config, "num_return_sequences", None) for config in configs)
    return next(filter(None, counts), 1)
