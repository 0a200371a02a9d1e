"""Keeps a `Seq2SeqTrainer` from counting the examples that were repeated to give all ranks a last batch."""

from __future__ import annotations

import functools
from typing import Any


def count_once(trainer: Any) -> None:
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
