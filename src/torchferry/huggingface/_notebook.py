"""Under `install`: accelerate's `notebook_launcher` goes through `launch` wherever a fork would not do."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import itertools
import os
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _context
from torchferry._launch.launch import launch
from torchferry.huggingface import _state


def take_over(module: types.ModuleType, patch: Callable[[object, str, object], None]) -> None:
    """Exchanges the function's code, since a notebook has often imported it by name before it calls `install`."""
    launcher = module.notebook_launcher
    stock = types.FunctionType(launcher.__code__, launcher.__globals__, launcher.__name__, launcher.__defaults__)
    stock.__kwdefaults__ = launcher.__kwdefaults__
    patch(sys.modules[launcher.__module__], "_torchferry_launcher", functools.partial(_launcher, stock))
    patch(launcher, "__wrapped__", stock)
    patch(_Code(launcher), "code", _stand_in.__code__)


def _stand_in(*args: object, **kwargs: object) -> object:
    return globals()["_torchferry_launcher"](*args, **kwargs)


class _Code:
    """A function's code, as an attribute that `uninstall` can put back."""

    def __init__(self, function: Any) -> None:
        vars(self).update(function=function, code=function.__code__)

    def __setattr__(self, name: str, code: object) -> None:
        vars(self)["function"].__code__ = code


def _launcher(stock: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    is_local = (given["num_nodes"], given["node_rank"]) == (1, 0) and "torch_xla" not in sys.modules
    if not (is_local and (given["num_processes"] or 1) > 1 and _cannot_fork()):
        return stock(*args, **kwargs)
    utils = importlib.import_module("accelerate.utils")
    if (precision := given["mixed_precision"].lower()) not in utils.PrecisionType.list():
        raise ValueError(f"Unknown mixed_precision mode: {precision}. Choose between {utils.PrecisionType.list()}.")
    variables = {"accelerate_mixed_precision": precision}
    if not utils.check_cuda_p2p_ib_support():
        variables |= {"nccl_p2p_disable": "1", "nccl_ib_disable": "1"}
    function = functools.update_wrapper(_WithoutResult(given["function"]), given["function"], updated=())
    with utils.patch_environment(**variables):
        for restarts in itertools.count():
            try:
                launch(function, *given["args"], nprocs=given["num_processes"], unsendable=_context.process.unsendable)
            except Exception:
                if restarts >= given["max_restarts"]:
                    raise
            else:
                break
    return None


@dataclasses.dataclass
class _WithoutResult:
    """`notebook_launcher` returns nothing, so what the function returns need not be able to cross."""

    function: Callable[..., object]

    def __call__(self, *args: object) -> None:
        self.function(*args)


def _cannot_fork() -> bool:
    # It refuses after an `Accelerator`. After `TrainingArguments` it goes on, and each fork believes that it is alone.
    if _state.shared("AcceleratorState") or _state.shared("PartialState") or "bitsandbytes" in sys.modules:
        return True
    if torch.cuda.is_initialized() or not hasattr(os, "fork"):
        return True
    if not torch.backends.cuda.is_built():
        return False
    if (pid := os.fork()) == 0:  # even `cuda.is_available()` spoils a fork, and CUDA tells only the child
        os._exit(int(torch.cuda._is_in_bad_fork()))
    return os.waitpid(pid, 0)[1] != 0
