"""Hugging Face: a `Trainer` that is already built, on N ranks."""

# A trainer, its arguments and its accelerator each remember that they were made in one process. Sent as they are, they
# would have every rank train alone. Building them again is no answer, since the user may have changed them since. So
# they are copied, and only what depends on the rank is set up again.
#
#     _train                       `train`, `evaluate` and `predict`
#     _trainers, _accelerators     how the objects of transformers and accelerate cross
#     _arguments, _constructors    repeat what a subclass has derived from the number of ranks
#     _rank, _corrections          patch the two libraries in a rank
#     _notebook                    accelerate's `notebook_launcher`

import importlib.util
import sys
from typing import TYPE_CHECKING

from torchferry._compat import import_hooks

__all__ = ["evaluate", "predict", "train"]

if TYPE_CHECKING:
    from torchferry.huggingface._train import evaluate, predict, train
else:

    def __getattr__(name):  # the adapters load through this package, and must not bring in torch and the launcher
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}._train"), name)

    def __dir__():
        return [*globals(), *__all__]


def _require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        advice = "torchferry.huggingface needs the extra torchferry[huggingface]: pip install transformers accelerate"
        raise ModuleNotFoundError(advice, name=package)


if importlib.util.find_spec("transformers") is None:  # the adapters also serve those who have only one of the two
    _require("accelerate")


def _record_inputs(module: str) -> None:
    importlib.import_module(f"{__name__}._arguments").record_inputs(sys.modules[module].TrainingArguments)


import_hooks.watch(["transformers.training_args"], _record_inputs)
