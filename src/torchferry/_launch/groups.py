"""The default process group: joining it, and leaving it in a launch in place, where the process lives on."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import functools
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

_UNUSED_TAG = 0x7F3E11
_PIECE = 1 << 26
_SECONDS_TO_SETTLE = 0.25


def join(
    store: Any, rank: int, size: int, device: torch.device, backend: str, timeout: datetime.timedelta | None
) -> None:
    hook = sys.excepthook
    with _new_threads_wait_their_turn() if backend == "gloo" else contextlib.nullcontext():
        dist.init_process_group(
            backend,
            store=store,
            rank=rank,
            world_size=size,
            timeout=timeout,
            # Otherwise a barrier guesses the device, and may open a context on GPU 0.
            device_id=device if "nccl" in backend and device.type == "cuda" else None,
        )
    sys.excepthook = hook  # each new group would put its rank before every line of a traceback once more


@contextlib.contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Gives them Linux's batch policy, with the same share of the cores but no right to cut in as they wake.

    gloo's network thread spins on a lock. On full cores it would displace the very thread that holds the lock.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@functools.cache
def settle_at_exit() -> None:
    """For a rank that ends through Python's own shutdown, where a thread that waits for the GIL aborts the process.

    gloo's threads need the GIL to let go of a collective's tensors, after its caller has moved on. They cannot be
    joined: a DDP wrapper keeps them beyond `destroy_process_group`. So they are given the GIL, and time to use it.
    """
    atexit.register(time.sleep, _SECONDS_TO_SETTLE)


def _all_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def hang_up() -> None:
    """Closes gloo's connections, so that whoever waits on one raises. Only a wait that times out makes gloo do that."""
    for group in _all_groups():
        with contextlib.suppress(RuntimeError, ValueError):  # it has no backend for CPUs
            backend = group._get_backend(torch.device("cpu"))
            for peer in set(range(group.size())) - {group.rank()} if backend.name() == "gloo" else ():
                with contextlib.suppress(RuntimeError):
                    waiting = backend.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                    waiting.wait(datetime.timedelta(milliseconds=1))


def break_off() -> None:
    """Ends the collectives that this rank is in. It may be called from any thread."""
    hang_up()
    for group in _all_groups():
        with contextlib.suppress(RuntimeError, ValueError, AttributeError):
            backend = group._get_backend(torch.device("cuda"))
            if backend.name() == "nccl":
                backend.abort()


def _carrier(device: torch.device) -> torch.device:
    return device if "nccl" in str(dist.get_backend()) else torch.device("cpu")


def follow_first(tensor: torch.Tensor, device: torch.device) -> None:
    """Gives a dense tensor the values that it has in rank 0."""
    if not tensor.numel():
        return
    sent = tensor.detach().resolve_conj().to(_carrier(device)).contiguous()
    dist.broadcast(sent.view(-1).view(torch.uint8), 0)  # the backends know fewer dtypes than torch does
    if (
        dist.get_rank() != 0
        and sent.data_ptr() != tensor.data_ptr()
        and not torch.equal(sent.to(tensor.device), tensor)
    ):
        tensor.detach().copy_(sent)


def from_first(data: bytes, device: torch.device) -> memoryview:
    """Rank 0's `data`, in pieces that a full GPU still has room for."""
    size = torch.tensor([len(data)], device="cpu")
    follow_first(size, device)
    buffer = bytearray(data) if dist.get_rank() == 0 else bytearray(int(size))
    for piece in torch.frombuffer(buffer, dtype=torch.uint8).split(_PIECE):
        follow_first(piece, device)
    return memoryview(buffer)
