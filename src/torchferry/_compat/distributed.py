"""Private names of `torch.distributed`."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist


def default_store() -> Any:
    """The default process group's key-value store; None where there is no group."""
    # A forked loader worker has the rank's connection, and must not speak on it.
    if dist.is_available() and dist.is_initialized() and torch.utils.data.get_worker_info() is None:
        return dist.distributed_c10d._get_default_store()
    return None


def collectives_entered() -> int:
    """Also counts those that native code starts, as DDP does in `backward`, and that a stack would not show."""
    group: Any = dist.group.WORLD
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # no group at present, or a backend that does not count
        return 0


def backends(name: str, device_type: str) -> Iterator[Any]:
    """The backends of this name, such as "gloo", that this process's groups use for a type of device."""
    for group in list(dist.distributed_c10d._world.pg_map):
        try:
            backend = group._get_backend(torch.device(device_type))
        except (RuntimeError, ValueError):  # it has none for that type
            continue
        if backend.name() == name:
            yield backend
