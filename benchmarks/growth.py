"""How time and memory grow with the payload and the ranks."""

import functools
import os
import statistics
import subprocess
import sys
import time
import unittest.mock

import torch

import torchferry
from benchmarks.memory import MIB, proportional_set
from benchmarks.report import Row
from benchmarks.ways import WAYS
from benchmarks.works import GIB, objects, read_objects, read_tensors, tensors, timed

#: For each payload: how to make it so many times as large, and how a rank reads it.
PAYLOADS = {
    "0.8 GiB of tensors": (lambda times: tensors(100 * times, GIB // 125), read_tensors),
    "2,400 small tensors": (lambda times: tensors(2400 * times, 1024), read_tensors),
    "500,000 objects": (lambda times: objects(500_000 * times), read_objects),
}
#: Linear growth gives 1, and quadratic 4 or more. The margin is for caches and the allocator.
LINEAR = 1.5
SCALED = "ten times that for a tenth of the data"


def launch(*call, nprocs=2):
    return torchferry.launch(*call, nprocs=nprocs, device="cpu")


def seconds(read, make, nprocs=2):
    samples = timed(functools.partial(launch, read, nprocs=nprocs), lambda: (make(),), repeats=3)
    return statistics.median(samples)


def memory_after_reading(read, payload, caller):
    read(payload)
    torch.distributed.barrier()
    size = proportional_set(caller, with_root=False) if torchferry.rank() == 0 else None
    torch.distributed.barrier()  # a rank that left would hand its share of the pages to the others
    return size


def mebibytes(read, payload, nprocs=2):
    return launch(memory_after_reading, read, payload, os.getpid(), nprocs=nprocs)[0] / MIB


def by_payload():
    idle = mebibytes(len, [])
    for name, (make, read) in PAYLOADS.items():
        small, large = (seconds(read, functools.partial(make, times)) for times in (1, 10))
        yield Row(f"A launch with 10 times {name}", large * 1000, SCALED, 10 * small * 1000, "ms", LINEAR)
        small, large = (mebibytes(read, make(times)) - idle for times in (1, 10))
        yield Row(f"Memory for 10 times {name}", large, SCALED, 10 * small, "MiB", LINEAR)


def by_ranks():
    times = {nprocs: seconds(len, list, nprocs) / nprocs * 1000 for nprocs in (2, 8, 32)}
    sizes = {nprocs: mebibytes(len, [], nprocs) / nprocs for nprocs in times}
    for nprocs in (8, 32):
        yield Row(f"Time for each rank, of {nprocs}", times[nprocs], "each of 2", times[2], "ms", LINEAR)
        yield Row(f"Memory for each rank, of {nprocs}", sizes[nprocs], "each of 2", sizes[2], "MiB", LINEAR)
    added = mebibytes(read_tensors, tensors(128, GIB // 128), 8) - mebibytes(len, [], 8)
    yield Row("Memory that 8 ranks add by reading 1 GiB", added, "one copy", GIB / MIB, "MiB", 1.2)
    payload = tensors(10_000, GIB // 10_000)
    starts = {"forks": ("1", "torchferry"), "ranks from the template": ("0", "torchferry"), "bare forks": ("1", "fork")}
    for start, (may_fork, way) in starts.items():
        with unittest.mock.patch.dict(os.environ, TORCHFERRY_FORK=may_fork):
            turns = [[parents_seconds(way, payload, nprocs) for nprocs in (8, 1)] for _ in range(5)]
        many, one = map(statistics.median, zip(*turns, strict=True))
        limit = 1.25 if way == "torchferry" else None
        yield Row(f"The caller's processor time for 8 {start}", many, "that for 1", one, "s", limit)


def parents_seconds(way, payload, nprocs):
    began = time.process_time()
    WAYS[way](len, payload, nprocs=nprocs)  # A bare fork would hang if it computed on the caller's threads.
    return time.process_time() - began


def milliseconds(program, *launcher, repeats):
    """The median of the seconds that a program prints."""
    command = [sys.executable, *launcher, "-c", program]
    lines = [line for _ in range(repeats) for line in subprocess.check_output(command, text=True).splitlines()]
    return 1000 * statistics.median(float(line.removeprefix("took ")) for line in lines if line.startswith("took "))


def import_and_exit():
    importing = "import time; at = time.perf_counter(); import torchferry; print('took', time.perf_counter() - at)"
    yield Row("`import torchferry`", milliseconds(importing, repeats=9), None, 50.0, "ms", 1.0)
    exiting = """if True:
        import atexit, os, time, torch, torchferry
        atexit.register(lambda: os.write(1, f"took {time.perf_counter() - at}\\n".encode()))
        torchferry.launch(lambda: torch.distributed.all_reduce(torch.ones(1)), device="cpu")
        at = time.perf_counter()
    """
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    pause = milliseconds(exiting, *torchrun, "--no-python", sys.executable, repeats=3)
    yield Row("The wait at exit under torchrun", pause, None, 50.0, "ms", 1.0)


def measure():
    return [*by_payload(), *by_ranks(), *import_and_exit()]
