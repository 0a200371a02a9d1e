"""Memory, and how time grows with the payload and the ranks. Run with `python -m benchmarks.growth`."""

import statistics
import subprocess
import sys
import time

import psutil
import torch

import torchferry
from benchmarks.works import GIB, read_tensors, tensors, timed


def proportional_set(payload):
    read_tensors(payload)
    torch.distributed.barrier()
    size = psutil.Process().memory_full_info().pss
    torch.distributed.barrier()  # a rank that left would hand its share of the pages to the others
    return size


def gibibytes_in_eight_ranks(payload):
    return sum(torchferry.launch(proportional_set, payload, nprocs=8, device="cpu")) / GIB


def launch(payload, nprocs=2):
    torchferry.launch(read_tensors, payload, nprocs=nprocs, device="cpu")


def seconds(count, size):
    payload = tensors(count, size)
    return statistics.median(timed(launch, lambda: (payload,), repeats=3, warm_ups=0))


def parents_seconds(nprocs):
    payload, samples = tensors(10_000, GIB // 10_000), []
    for _ in range(3):
        began = time.process_time()
        launch(payload, nprocs)
        samples.append(time.process_time() - began)
    return statistics.median(samples)


def milliseconds_to_import():
    program = "import time; began = time.perf_counter(); import torchferry; print(time.perf_counter() - began)"
    return 1000 * statistics.median(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(9))


def measure():
    """Rows of (work, ours, what it is compared with, unit, the largest ratio allowed)."""
    idle = gibibytes_in_eight_ranks([])
    added = gibibytes_in_eight_ranks(tensors(128, GIB // 128)) - idle
    # Linear growth gives 1, and quadratic 10 or 8. The margin is for caches and the allocator.
    many, few = (seconds(count, 64) / count * 1e6 for count in (100_000, 10_000))
    large, small = (seconds(128 * size, GIB // 128) / size for size in (8, 1))
    return [
        ("Memory that 8 ranks add by reading a payload, against its size", added, 1.0, "GiB", 1.2),
        ("Time for each of 100,000 tensors, against 10,000", many, few, "µs", 1.5),
        ("Time for each of 8 GiB, against 1 GiB", large, small, "s", 1.5),
        ("The parent's processor time for 8 ranks, against 1", parents_seconds(8), parents_seconds(1), "s", 1.25),
        ("`import torchferry`, against 50 ms", milliseconds_to_import(), 50.0, "ms", 1.0),
    ]


if __name__ == "__main__":
    for row in measure():
        print(*row)
