"""Hugging Face: a `Trainer` that is already built, on N ranks."""

from torchferry.huggingface._packages import require
from torchferry.huggingface._train import train

__all__ = ["train"]

require("accelerate")  # not transformers: `install` comes here too, for those who use accelerate alone
