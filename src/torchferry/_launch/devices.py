"""Which device each rank gets, and which backend joins them."""

from __future__ import annotations

import os

import torch

from torchferry import _context

MAX_RANKS = 256


def choose(nprocs: int | None, device: str | int | torch.device | None) -> tuple[list[torch.device], str]:
    """A device for each rank, and the backend that suits them."""
    _check_type(nprocs)
    if nprocs is not None and not 1 <= nprocs <= MAX_RANKS:
        raise ValueError(f"nprocs must be between 1 and {MAX_RANKS}, not {nprocs}")
    return spread(nprocs, None if device is None else torch.device(device), torch.cuda.device_count())


def of_node(
    here: _context.RankInfo, nprocs: int | None, device: str | int | torch.device | None
) -> tuple[list[torch.device], str]:
    """The same for the ranks that torchrun or `srun` has started on this machine."""
    _check_type(nprocs)
    name = "torchrun" if _context.is_torchrun() else "srun"
    if nprocs is not None and nprocs != here.world_size:
        raise ValueError(
            f"nprocs={nprocs} contradicts {name}, which has started {here.world_size} "
            f"rank{'s' * (here.world_size > 1)} in all. Leave nprocs out, or have {name} start {nprocs}."
        )
    wanted, gpus = None if device is None else torch.device(device), torch.cuda.device_count()
    # With --gpus-per-task or --gpu-bind, Slurm shows each task only its own GPUs.
    is_bound = name == "srun" and {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"} & os.environ.keys()
    if is_bound and 0 < gpus < here.local_world_size:
        own, backend = spread(1, wanted, gpus)
        return own * here.local_world_size, backend
    return spread(here.local_world_size, wanted, gpus)


def _check_type(nprocs: object) -> None:
    if nprocs is not None and (not isinstance(nprocs, int) or isinstance(nprocs, bool)):
        raise TypeError(f"nprocs must be a whole number, not {nprocs!r}")


def spread(nprocs: int | None, device: torch.device | None, gpus: int) -> tuple[list[torch.device], str]:
    nprocs = nprocs or gpus or 1
    if device is None:
        device = torch.device("cuda" if gpus else "cpu")
    if device.type != "cuda":
        return [device] * nprocs, "gloo"
    visible = f"{gpus} GPU{' is' if gpus == 1 else 's are'} visible"
    if device.index is not None:
        if device.index >= gpus:
            raise ValueError(f'There is no {device}: {visible}. To rehearse without one, pass device="cpu".')
        return [device] * nprocs, "gloo"  # NCCL refuses two ranks on one GPU
    if nprocs > gpus:
        rehearsal = f'launch(..., nprocs={nprocs}, device="{"cuda:0" if gpus else "cpu"}")'
        raise ValueError(
            f"nprocs={nprocs} needs a GPU for each rank, and {visible}. To rehearse on one device: {rehearsal}"
        )
    return [
        torch.device("cuda", index) for index in range(nprocs)
    ], "nccl" if torch.distributed.is_nccl_available() else "gloo"
