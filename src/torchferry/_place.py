"""Where this process stands among the ranks."""

from __future__ import annotations

import dataclasses
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclasses.dataclass(frozen=True)
class Place:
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
assigned: Place | None = None


def current() -> Place:
    """The place that a launch assigned, else the one in a group that the user made, else that of a lone process."""
    if assigned is not None:
        return assigned
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        index, size = dist.get_rank(), dist.get_world_size()
        return Place(
            index, int(os.environ.get("LOCAL_RANK", index)), size, int(os.environ.get("LOCAL_WORLD_SIZE", size))
        )
    return Place()


def rank() -> int:
    """This process's number among all ranks; 0 outside a launch."""
    return current().rank


def local_rank() -> int:
    """This process's number among the ranks on its machine; 0 outside a launch."""
    return current().local_rank


def world_size() -> int:
    """The number of ranks; 1 outside a launch."""
    return current().world_size


def device() -> torch.device:
    """This rank's device; torch's default device outside a launch."""
    import torch

    name = current().device
    return torch.get_default_device() if name is None else torch.device(name)
