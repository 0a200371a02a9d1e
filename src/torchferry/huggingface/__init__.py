"""Hugging Face: a `Trainer` that is already built, on N ranks."""

from torchferry.huggingface._train import train

__all__ = ["train"]
