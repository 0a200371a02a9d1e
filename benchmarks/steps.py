"""A training step under `parallel`, against DDP on the same two cores and against one of them alone."""

import itertools
import statistics

import torch
import torch.nn.functional as F
from torch import nn

import torchferry
from benchmarks.works import timed


def convolutional():
    widths, layers = (3, 64, 64, 128, 128), []
    for number, (before, after) in enumerate(itertools.pairwise(widths)):
        layers += nn.Conv2d(before, after, 3, 1 + number // 2, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))
    return model, torch.randn(128, 3, 32, 32), torch.randint(10, (128,))


def transformer():
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4))
    model = nn.Sequential(nn.Embedding(4096, 256), *layers, nn.Linear(256, 4096))
    return model, *torch.randint(4096, (2, 16, 128))


def step_time(model, inputs, targets):
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten()).backward()
        optimizer.step()

    return statistics.median(timed(step, repeats=5, warm_ups=2))


def with_ddp(model, *batch):
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return step_time(wrapped, *(each.chunk(2)[torchferry.rank()] for each in batch))


def one_round(build):
    model, *batch = build()
    ddp = max(torchferry.launch(lambda: with_ddp(*build()), nprocs=2, device="cpu"))
    alone = step_time(model, *batch)
    return step_time(torchferry.parallel(model, nprocs=2, device="cpu"), *batch), ddp, alone


def measure():
    threads, rows = torch.get_num_threads(), []
    torch.set_num_threads(1)
    for name, build in ("A convolutional network", convolutional), ("A transformer", transformer):
        ours, ddp, alone = map(statistics.median, zip(*(one_round(build) for _ in range(3)), strict=True))
        rows.append((f"{name}'s step under `parallel`, against DDP", ours, ddp, "s", 1.15))
        rows.append(("The same, against one process", ours, alone, "s", None))
    torch.set_num_threads(threads)
    return rows
