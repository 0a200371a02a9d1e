"""Chooses each rank's device, and the backend that joins the ranks."""

import os
import re

import torch

from torchferry import _context
from torchferry._devices import accelerator

MAX_RANKS = 256


def choose(nprocs: int | None, device: str | int | torch.device | None) -> tuple[list[torch.device], str]:
    """Returns a device for each local rank, and the backend that suits those devices."""
    _check_type(nprocs)
    if nprocs is not None and not 1 <= nprocs <= MAX_RANKS:
        raise ValueError(f"nprocs must be between 1 and {MAX_RANKS}, not {nprocs}")
    return _spread(nprocs, _wanted(device))


def of_node(
    here: _context.RankInfo, nprocs: int | None, device: str | int | torch.device | None
) -> tuple[list[torch.device], str]:
    """Returns a device for each rank that torchrun or `srun` has started on this machine, and their backend."""
    _check_type(nprocs)
    name = "torchrun" if _context.is_torchrun() else "srun"
    if nprocs is not None and nprocs != here.world_size:
        raise ValueError(
            f"nprocs={nprocs} contradicts {name}, which has started {here.world_size} "
            f"rank{'s' if here.world_size > 1 else ''} in all. Leave nprocs out, or have {name} start {nprocs}."
        )
    wanted = _wanted(device)
    if wanted.index is None and 0 < _count(wanted) < here.local_world_size and _sees_only_its_own():
        [own], _ = _spread(1, wanted)
        is_shared = os.environ.get("SLURM_NTASKS_PER_GPU", "1") != "1"
        return [own] * here.local_world_size, accelerator.backend(own, is_shared=is_shared)
    return _spread(here.local_world_size, wanted)


def _sees_only_its_own() -> bool:
    """Returns whether this rank has been given a device of its own, and sees no other.

    `torchrun --virtual-local-rank` does that, as do Slurm's binding and a script that sets `CUDA_VISIBLE_DEVICES` by
    rank. Seeing fewer devices than there are ranks is then no mistake.
    """
    if _context.is_torchrun():
        return accelerator.visibility(os.environ) != accelerator.visibility(_context.initial_environment(os.getppid()))
    given = accelerator.visibility(_context.initial_environment(os.getpid()))
    return _is_bound_by_slurm() or accelerator.visibility(os.environ) != given


def _is_bound_by_slurm() -> bool:
    """Returns whether Slurm shows each task only its own GPUs. The `TRES` variables may name only cores."""
    resources = (os.environ.get(f"SLURM_TRES_{option}", "") for option in ("BIND", "PER_TASK"))
    options = (f"SLURM_{option}" for option in ("GPUS_PER_TASK", "GPU_BIND", "NTASKS_PER_GPU"))
    return any(option in os.environ for option in options) or any("gpu" in each for each in resources)


def advice_on(error: BaseException) -> str | None:
    """Returns a hint for an NCCL error that Slurm's binding of GPUs may have caused."""
    if _is_bound_by_slurm() and re.search(r"NCCL error|nccl\w+Error", str(error)):
        return (
            "Slurm shows each task only its own GPU, and NCCL may then fail to reach the others. "
            "Ask for --gpus-per-node in place of --gpus-per-task or --gpu-bind."
        )
    return None


def _check_type(nprocs: object) -> None:
    if nprocs is not None and (not isinstance(nprocs, int) or isinstance(nprocs, bool)):
        raise TypeError(f"nprocs must be a whole number, not {nprocs!r}")


def _wanted(device: str | int | torch.device | None) -> torch.device:
    if device is not None:
        return torch.device(device)
    kind = accelerator.kind()
    return torch.device(kind if kind and accelerator.can_choose(kind) and accelerator.count() else "cpu")


def _count(device: torch.device) -> int:
    return accelerator.count(device.type) if accelerator.is_accelerator(device) else 0


def _spread(nprocs: int | None, device: torch.device) -> tuple[list[torch.device], str]:
    """Gives each rank its own device of this kind. If `device` is the CPU or has an index, all ranks share it."""
    if not accelerator.is_accelerator(device):
        return [device] * (nprocs or _count(_wanted(None)) or 1), "gloo"
    kind, count = device.type, _count(device)
    nprocs, noun = nprocs or count or 1, "GPU" if kind == "cuda" else f"{kind} device"
    visible = f"{count} {noun}{' is' if count == 1 else 's are'} visible"
    if device.index is not None or not accelerator.can_choose(kind):
        if (device.index or 0) >= count:
            raise ValueError(f'There is no {device}: {visible}. To rehearse without one, choose the device "cpu".')
        return [torch.device(kind, device.index or 0)] * nprocs, accelerator.backend(device, is_shared=True)
    if nprocs > count:
        single = f"{kind}:0" if count else "cpu"
        rehearsal = f'launch(..., nprocs={nprocs}, device="{single}")'
        raise ValueError(
            f"nprocs={nprocs} needs a {noun} for each rank, and {visible}. To rehearse on one device: {rehearsal}"
        )
    return [torch.device(kind, index) for index in range(nprocs)], accelerator.backend(device, is_shared=False)
