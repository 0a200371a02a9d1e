"""A training step on two torchrun nodes with a slow link: `torchferry run --nprocs all` against hand-written DDP.

The nodes are network namespaces, so this needs root. As a program, it is one rank, and rank 0 prints a step's seconds.
"""

import os
import statistics
import subprocess
import sys

import torch

from benchmarks import models, steps
from benchmarks.report import Row
from tests.cluster.network import Network

DELAY, ROUNDS = 0.001, 5


def turn(network, way):
    run = ["-m", "torchferry", "run", "--nprocs=all", "--device=cpu"] if way == steps.RUN else []
    options = {"env": os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "link0"}, "stdout": subprocess.PIPE}
    nodes = [network.torchrun(node, *run, "-m", "benchmarks.nodes", way, **options) for node in (0, 1)]
    return float(next(iter([each.communicate()[0] for each in nodes])).splitlines()[-1])


def measure():
    with Network(DELAY) as network:
        turns = [[turn(network, way) * 1000 for way in (steps.RUN, steps.DDP)] for _ in range(ROUNDS)]
    ours, ddp = map(statistics.median, zip(*turns, strict=True))
    return [Row("A GPT-2's step on two nodes that are 1 ms apart", ours, "DDP", ddp, "ms", 1.15)]


def train_with_ddp():
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()

    def wrap(model):
        return torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    found = steps.train(models.language, torch.device("cpu"), wrap, lambda batch: batch.chunk(2)[rank])
    torch.distributed.destroy_process_group()
    return found


if __name__ == "__main__":
    seconds, _ = train_with_ddp() if sys.argv[1] == steps.DDP else steps.train(models.language, torch.device("cpu"))
    print(seconds)
