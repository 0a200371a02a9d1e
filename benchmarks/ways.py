"""The ways to run a function on N ranks. Each joins a gloo group first, so that all do the same work."""

import functools
import os
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

PRELOAD = ["torch", "torch._dynamo"]


def by_torchferry(work, *args, nprocs=2):
    import torchferry

    torchferry.launch(work, *args, nprocs=nprocs, device="cpu")


def _rank(rank, nprocs, store, work, args):
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // nprocs))
    # A file is the peers' fastest store: over TCP, a rank that comes before the server sleeps before it tries again.
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=nprocs)
    work(*args)
    dist.barrier()  # a rank that left at once would break its peer's last collective
    dist.destroy_process_group()


def by_torch(method, work, *args, nprocs=2):
    mp.set_forkserver_preload(PRELOAD)
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(_rank, (nprocs, f"{folder}/store", work, args), nprocs, start_method=method)


WAYS = {
    "torchferry": by_torchferry,
    "spawn": functools.partial(by_torch, "spawn"),
    "tuned forkserver": functools.partial(by_torch, "forkserver"),
    "fork": functools.partial(by_torch, "fork"),
}
