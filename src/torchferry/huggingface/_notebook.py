"""Under `install`: accelerate's `notebook_launcher` goes through `launch` wherever a fork would not do.

It forks, which fails or gives ranks that believe they are alone once CUDA or accelerate has been set up.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import os
import sys
import types
from collections.abc import Callable

from torchferry import _context
from torchferry._compat import accelerate
from torchferry._devices import accelerator
from torchferry._launch import launch


def take_over(module: types.ModuleType, patch: Callable[[object, str, object], None]) -> None:
    accelerate.redirect_launcher(module, _launcher, patch)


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
    function = functools.update_wrapper(_InRank(given["function"], precision), given["function"], updated=())
    options = {"nprocs": given["num_processes"], "unsendable": _context.process.unsendable}
    run = functools.partial(launch.run, function, tuple(given["args"]), None, None, **options)
    with utils.patch_environment(**variables):
        for _ in range(given["max_restarts"]):
            with contextlib.suppress(Exception):
                return run()[0]
        return run()[0]


@dataclasses.dataclass
class _InRank:
    """`notebook_launcher` returns nothing, so what the function returns need not be able to cross."""

    function: Callable[..., object]
    precision: str

    def __call__(self, *args: object) -> None:
        if self.precision != "no":  # a fork has the caller's state, whose precision a new `Accelerator` would keep
            accelerate.reset_unless_precision(self.precision)
        self.function(*args)


def _cannot_fork() -> bool:
    # `notebook_launcher` refuses once there is an `Accelerator`. After `TrainingArguments` it goes on, and each fork
    # believes that it is alone.
    if any(map(accelerate.shared_state, ("AcceleratorState", "PartialState"))) or "bitsandbytes" in sys.modules:
        return True
    return not hasattr(os, "fork") or bool(accelerator.kind() and accelerator.would_spoil_a_fork())
