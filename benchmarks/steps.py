"""A training step under `parallel` and `torchferry run`, against hand-written DDP and against one device.

As a program, it takes one turn: `python -m benchmarks.steps WORK WAY PROCESSES` prints the seconds and the bytes.
"""

import itertools
import json
import os
import resource
import statistics
import subprocess
import sys

import psutil
import torch

import torchferry
from benchmarks import report
from benchmarks.models import WORKS
from benchmarks.works import timed
from torchferry._devices import accelerator

ONE, DDP, PARALLEL, RUN = "one", "ddp", "parallel", "run"


def train(build, device, wrap=lambda model: model, cut=lambda batch: batch):
    """The median seconds of a step, and the most memory that this process has added by training."""
    torch.manual_seed(0)
    model, batches, loss_of = build()
    before, batches = psutil.Process().memory_info().rss, itertools.cycle(batches)
    accelerator.move(model, device)
    model = wrap(model)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=_fuses(device))

    def step(*batch):
        optimizer.zero_grad()
        (loss := loss_of(model, *batch)).backward()
        optimizer.step()
        loss.item()  # an accelerator has only been given its work so far

    seconds = timed(step, lambda: [cut(each).to(device) for each in next(batches)], repeats=6, warm_ups=3)
    return statistics.median(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def _fuses(device):
    return device.type in ("cpu", "cuda", "xpu")


def train_with_ddp(build, nprocs, device):
    def in_rank():
        def wrap(model):
            return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

        return train(build, torchferry.device(), wrap, lambda batch: batch.chunk(nprocs)[torchferry.rank()])

    return [max(each) for each in zip(*torchferry.launch(in_rank, nprocs=nprocs, device=device), strict=True)]


def train_with_parallel(build, nprocs, device):
    own = torch.device(torch.device(device).type, None if device == "cpu" else 0)
    return train(build, own, lambda model: torchferry.parallel(model, nprocs=nprocs, device=device))


def turn(name, way, nprocs):
    """Each turn gets a new process, so that none inherits another's heap."""
    run = ["-m", "torchferry", "run", f"--nprocs={nprocs}", "--device=cpu"]
    run += ["--compile"] * WORKS[name].is_for_run_compile
    command = [sys.executable, *(run if way == RUN else ()), "-m", "benchmarks.steps", name, way, str(nprocs)]
    print(f"{name}: {way} on {nprocs}", file=sys.stderr)
    # `run` would leave the smallest of these whole, and they are there to show what splitting costs.
    printed = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1", "TORCHFERRY_SPLIT": "always"})
    return json.loads(printed.splitlines()[-1])


def rows_for(name, rounds):
    work = WORKS[name]
    ways, counts = ([DDP, RUN], [2]) if work.is_for_run_compile else ([DDP, PARALLEL, RUN], [2, 4])
    turns = [(ONE, 1), *((way, count) for count in counts for way in ways)]
    samples = torch.tensor([[turn(name, *each) for each in turns] for _ in range(rounds)], dtype=torch.float64)
    medians = dict(zip(turns, samples.quantile(0.5, 0).tolist(), strict=True))

    def row(title, count, at, scale, unit, limit):
        one, ddp = medians[ONE, 1][at] * scale, medians[DDP, count][at] * scale
        ours = [medians[way, count][at] * scale if way in ways else None for way in (PARALLEL, RUN)]
        return title, count, one, ddp, ours, unit, limit

    for count in counts:
        yield row(work.title, count, 0, 1000, "ms", work.limit if count == 2 else None)
    if work.memory_limit:
        yield row(f"{work.title}: memory", 2, 1, 2**-20, "MiB", work.memory_limit)


def measure(names, rounds):
    """The table, and the slower of torchferry's two ways in each of its rows."""
    rows = [row for name in names for row in rows_for(name, rounds)]
    slower = [report.Row(title, max(filter(None, ours)), "DDP", ddp, *rest) for title, _, _, ddp, ours, *rest in rows]
    return report.step_table(rows), slower


if __name__ == "__main__":
    name, way, nprocs = sys.argv[1:]
    ways = {DDP: train_with_ddp, PARALLEL: train_with_parallel}
    build = WORKS[name].build
    print(json.dumps(ways[way](build, int(nprocs), "cpu") if way in ways else train(build, torch.device("cpu"))))
