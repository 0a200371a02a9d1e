"""Names the extra to install when an optional package is missing."""

import importlib.util


def require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        advice = "torchferry.huggingface needs the extra torchferry[huggingface]: pip install transformers accelerate"
        raise ModuleNotFoundError(advice, name=package)
