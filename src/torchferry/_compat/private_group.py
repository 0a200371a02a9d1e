"""A process group that `torch.distributed` does not list, so that a script neither sees it nor destroys it."""

import datetime
import os
from typing import Any

import torch
import torch.distributed as dist

from torchferry._util import temporarily

_dist: Any = dist
#: NCCL reads these as a group is made. By default its watchdog would end the process, which here is the user's own.
_NCCL_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}


def make(
    store: Any,
    rank: int,
    size: int,
    device: torch.device,
    name: str,
    timeout: datetime.timedelta,
    address: str | None = None,
) -> tuple[Any, Any]:
    """Returns the group and its backend. It waits for the others to make theirs.

    `address` is where other machines can reach this one. Without it, the group stays on loopback.
    """
    kinds = dist.ProcessGroup.BackendType
    if name == "gloo":
        options = _dist.ProcessGroupGloo._Options()
        options._timeout, options._threads = timeout, 1
        chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0] if address else ""
        where = {"interface": chosen} if chosen else {"hostname": address or "127.0.0.1"}
        options._devices = [_dist.ProcessGroupGloo.create_device(**where)]
        backend, kind = _dist.ProcessGroupGloo(store, rank, size, options), kinds.GLOO
    elif name in ("nccl", "xccl"):
        native = getattr(dist, f"ProcessGroup{name.upper()}")
        (options := native.Options())._timeout = timeout
        with temporarily.environment(_NCCL_SETTINGS | ({} if address else {"NCCL_SOCKET_IFNAME": "lo"})):
            backend, kind = native(store, rank, size, options), getattr(kinds, name.upper())
            backend.eager_connect_single_device(device)
    else:
        backend, kind = _from_plugin(store, rank, size, name, timeout), kinds.CUSTOM
    if isinstance(backend, dist.ProcessGroup):
        return backend, backend
    group = _dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(device, kind, backend)
    return group, backend


def _from_plugin(store: Any, rank: int, size: int, name: str, timeout: datetime.timedelta) -> Any:
    plugin = dist.Backend._plugins[name.upper()]
    if not plugin.extended_api:
        return plugin.creator_fn(store, rank, size, timeout)
    options = _dist.distributed_c10d._DistributedBackendOptions()
    options.store, options.group_rank, options.group_size, options.timeout = store, rank, size, timeout
    options.group_id, options.global_ranks_in_group = "torchferry", list(range(size))
    return plugin.creator_fn(options, None)


def abort(group: Any, backend: Any) -> None:
    """Ends the pending collectives of a backend such as NCCL, which would otherwise wait for a dead peer for ever."""
    (group if hasattr(group, "abort") else backend).abort()  # groups have it from torch 2.7
