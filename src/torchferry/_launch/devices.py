"""Which device each rank gets, and which backend joins them."""

from __future__ import annotations

import torch

MAX_RANKS = 256


def choose(nprocs: int | None, device: str | int | torch.device | None) -> tuple[list[torch.device], str]:
    """A device for each rank, and the backend that suits them."""
    if nprocs is not None and (not isinstance(nprocs, int) or isinstance(nprocs, bool)):
        raise TypeError(f"nprocs must be a whole number, not {nprocs!r}")
    if nprocs is not None and not 1 <= nprocs <= MAX_RANKS:
        raise ValueError(f"nprocs must be between 1 and {MAX_RANKS}, not {nprocs}")
    return spread(nprocs, None if device is None else torch.device(device), torch.cuda.device_count())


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
