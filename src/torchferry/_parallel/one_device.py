"""Keeps a script on one device where it would spread itself over all that it sees.

A script that counts the GPUs multiplies its batch, its learning rate or its loss by their number, and wraps its model
in `nn.DataParallel`. Under `parallel` it gets one device's results, so it must act as it would with one visible device.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchferry._compat import import_hooks
from torchferry._data import to_device
from torchferry._devices import accelerator

#: These packages get the true count. They check device numbers against it, or are asked for several by name.
_COUNT_TRULY = ("torch", "torchferry", "lightning", "lightning_fabric", "pytorch_lightning")
#: Where Lightning decides what `devices="auto"` means.
_LIGHTNING = [
    f"{package}.accelerators.cuda"
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
]
#: The variables of torchrun and of MPI by which a library takes itself for a rank. torchrun's count of restarts stays.
_OF_RANKS = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_(RUN_ID|USE_AGENT_STORE)"
    r"|(PMI|PMIX|OMPI_COMM_WORLD|MV2_COMM_WORLD)_\w+|MPI_LOCAL\w+"
)
_OF_SLURM_SIZES = re.compile(r"SLURM_(STEP_|JOB_)?(NTASKS|NPROCS|NNODES|NUM_(TASKS|NODES)|N?TASKS_PER_NODE)")


def keep_data_parallel_on_one(is_parallel: Callable[[nn.Module], bool]) -> None:
    """Around a parallel module, `nn.DataParallel` only moves the batch to its first device, as scripts rely on."""
    usual = nn.DataParallel.forward

    @functools.wraps(usual)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.device_ids or not is_parallel(self):
            return usual(self, *args, **kwargs)
        device = next((weight.device for weight in self.parameters()), self.src_device_obj)
        args, kwargs = to_device((args, kwargs), device)
        return self.module(*args, **kwargs)

    nn.DataParallel.forward = forward  # type: ignore[method-assign]


def keep_trainers_on_one(is_wanted: Callable[[], bool]) -> None:
    """Makes `n_gpu` at most 1. transformers multiplies the batch and the loss by it, as `nn.DataParallel` needs."""

    def patch(name: str) -> None:
        arguments = sys.modules[name].TrainingArguments
        usual = arguments.n_gpu.fget
        arguments.n_gpu = property(lambda self: min(usual(self), 1) if is_wanted() else usual(self), doc=usual.__doc__)

    import_hooks.watch(["transformers.training_args"], patch)


def show_one_device() -> None:
    """Makes a script under `torchferry run` count one device. The others stay usable, as the model may be on any."""
    owner: Any
    for owner in (torch.accelerator, accelerator.module()):
        if hasattr(owner, "device_count"):
            owner.device_count = _at_most_one(owner.device_count)
    usual = nn.DataParallel.__init__

    @functools.wraps(usual)
    def init(self: Any, module: nn.Module, device_ids: Any = None, *args: Any, **kwargs: Any) -> None:
        usual(self, module, [0] if device_ids is None else list(device_ids)[:1], *args, **kwargs)

    def patch_lightning(name: str) -> None:
        kind = sys.modules[name].CUDAAccelerator
        count = kind.auto_device_count
        kind.auto_device_count = staticmethod(lambda: min(count(), 1))

    nn.DataParallel.__init__ = init  # type: ignore[method-assign]
    import_hooks.watch(_LIGHTNING, patch_lightning)


def _at_most_one(count: Callable[[], int]) -> Callable[[], int]:
    @functools.wraps(count)
    def device_count() -> int:
        package = str(sys._getframe(1).f_globals.get("__name__"))
        is_trusted = package.partition(".")[0] in _COUNT_TRULY or package == count.__module__
        return count() if is_trusted else min(count(), 1)

    return device_count


def hide_job() -> None:
    """Makes the script's process look like the only one of its job, so that no library starts or awaits ranks.

    Slurm's variables stay, as for a job of one task. Lightning needs them to requeue the job at the warning signal.
    """
    for name in list(os.environ):
        if _OF_RANKS.fullmatch(name):
            del os.environ[name]
        elif _OF_SLURM_SIZES.fullmatch(name):
            os.environ[name] = "1"
    if "SLURM_GTIDS" in os.environ:
        os.environ["SLURM_GTIDS"] = "0"
