"""Hugging Face: a `Trainer` that is already built, on N ranks."""

import importlib.util
from typing import TYPE_CHECKING

from torchferry.huggingface._packages import require

__all__ = ["train"]

if TYPE_CHECKING:
    from torchferry.huggingface._train import train
else:

    def __getattr__(name):  # the adapters load through this package, and must not bring in torch and the launcher
        if name != "train":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}._train").train

    def __dir__():
        return [*globals(), *__all__]


if importlib.util.find_spec("transformers") is None:  # the adapters also serve those who have only one of the two
    require("accelerate")
