"""`shard` and `to_device` against their peers."""

import multiprocessing
import resource
import time
import timeit
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.utils import data

from benchmarks.report import Row
from torchferry import shard, to_device

INDICES, BATCH_SIZE, RANKS = 10_000_000, 32, 8


class Indices(data.Dataset):
    """Loads nothing, so that only the indices are timed."""

    def __len__(self) -> int:
        return INDICES

    def __getitems__(self, indices: list[int]) -> list[int]:
        return indices


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in kilobytes


def one_epoch(ours: bool) -> tuple[float, float]:
    """The seconds and the added peak memory of one rank's shuffled epoch, through a DataLoader on both sides."""
    dataset = Indices()
    before, start = peak_megabytes(), time.perf_counter()
    if ours:
        loader = shard(data.DataLoader(dataset, BATCH_SIZE, shuffle=True, collate_fn=len), rank=1, world_size=RANKS)
    else:
        batches = data.BatchSampler(data.DistributedSampler(dataset, RANKS, 1), BATCH_SIZE, drop_last=False)
        loader = data.DataLoader(dataset, batch_sampler=batches, collate_fn=len)
    assert abs(sum(loader) - INDICES / RANKS) <= BATCH_SIZE
    return time.perf_counter() - start, peak_megabytes() - before


def best_epoch(ours: bool) -> tuple[float, float]:
    # A peak never falls, and a spawned process starts with its parent's. One forked from the server starts afresh.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        runs = [pool.submit(one_epoch, ours).result() for _ in range(3)]
    return min(seconds for seconds, _ in runs), runs[0][1]


def microseconds_to_move(move) -> float:
    """The tensors are on the device already, so this is the cost of the walk alone."""
    batch, device = {f"key{n}": torch.ones(4) for n in range(20)}, torch.device("cpu")
    return min(timeit.repeat(lambda: move(batch, device), number=1000, repeat=9)) * 1000


def measure() -> list[Row]:
    from lightning.fabric.utilities import move_data_to_device

    (our_time, our_memory), (their_time, their_memory) = best_epoch(True), best_epoch(False)
    our_move, their_move = microseconds_to_move(to_device), microseconds_to_move(move_data_to_device)
    sharding = f"`shard` of 10 million indices on {RANKS} ranks"
    return [
        Row(f"{sharding}: an epoch", our_time, "`DistributedSampler`", their_time, "s", 2.0),
        Row(f"{sharding}: memory", our_memory, "`DistributedSampler`", their_memory, "MB", 2.0),
        Row("`to_device` of a dictionary of 20 tensors", our_move, "Lightning", their_move, "µs", 1.0),
    ]
