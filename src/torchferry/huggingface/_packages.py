"""The optional packages."""

import importlib.util


def require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        advice = 'torchferry.huggingface needs transformers and accelerate: pip install "torchferry[huggingface]"'
        raise ModuleNotFoundError(advice, name=package)
