"""Where this process stands among the ranks."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclasses.dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    device: str | None = None

    def variables(self) -> dict[str, str]:
        """This place, as torchrun would put it in the environment."""
        return {
            "RANK": str(self.rank),
            "LOCAL_RANK": str(self.local_rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.local_world_size),
        }


#: Set in a rank of a launch, and inherited by the workers that the rank starts.
assigned: RankInfo | None = None


#: Slurm numbers the batch script and the shell of `salloc` from here up. Neither is a task of `srun`.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0


def from_engine() -> RankInfo | None:
    """This process's place, without a device, if torchrun started it, or `srun` did as one of several tasks.

    None inside a launch, where a further launch starts ranks of its own.
    """
    return None if assigned is not None else from_torchrun() or from_srun()


def from_torchrun() -> RankInfo | None:
    if not {"TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"} <= os.environ.keys():
        return None
    index, size = _number("RANK"), _number("WORLD_SIZE")
    return RankInfo(index, _number("LOCAL_RANK", default=index), size, _number("LOCAL_WORLD_SIZE", default=size))


def from_srun() -> RankInfo | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it runs once. So does the shell of `srun --pty`.
    in_step = {"SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS"} & os.environ.keys()
    if not in_step or "SLURM_PROCID" not in os.environ or "SLURM_PTY_PORT" in os.environ:
        return None
    size = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1)
    if size == 1 or _number("SLURM_STEP_ID", "SLURM_STEPID") >= _SLURM_SPECIAL_STEPS:
        return None
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE") or str(size)
    tasks = [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout) for _ in range(int(times or 1))]
    index, node = _number("SLURM_PROCID"), min(_number("SLURM_NODEID"), len(tasks) - 1)
    return RankInfo(index, _number("SLURM_LOCALID", default=index), size, tasks[node])


def _number(*names: str, default: int = 0) -> int:
    for name in names:
        if name in os.environ:
            try:
                return int(os.environ[name]) & 0xFFFFFFFF  # some versions of Slurm print a special step with a sign
            except ValueError:
                raise ValueError(f"The variable {name} must be a whole number, not {os.environ[name]!r}") from None
    return default


def current(*, among_engines: bool = False) -> RankInfo:
    """The place that a launch assigned, else the one in a group that the user made, else that of a lone process.

    Between launches an engine's ranks have no group, and each works alone, as the parent of a local launch does.
    With `among_engines` they are told apart all the same, so that a script can have one of them save.
    """
    if assigned is not None:
        return assigned
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        index, size = dist.get_rank(), dist.get_world_size()
        return RankInfo(
            index, int(os.environ.get("LOCAL_RANK", index)), size, int(os.environ.get("LOCAL_WORLD_SIZE", size))
        )
    return (among_engines and from_engine()) or RankInfo()


def rank() -> int:
    """This process's number among all ranks. Outside a launch it is 0, or what torchrun or `srun` gave it."""
    return current(among_engines=True).rank


def local_rank() -> int:
    """This process's number among the ranks on its machine. Outside a launch, see `rank`."""
    return current(among_engines=True).local_rank


def world_size() -> int:
    """The number of ranks. Outside a launch it is 1, or as many as torchrun or `srun` started."""
    return current(among_engines=True).world_size


def device() -> torch.device:
    """This rank's device; torch's default device outside a launch."""
    import torch

    name = current().device
    # Older versions of `torch.get_default_device` overlook `with torch.device(...)`.
    return torch.empty(0).device if name is None else torch.device(name)
