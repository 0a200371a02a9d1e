"""A model that is too small to share out, under `torchferry run --nprocs 2` and under `python`.

As a program, it trains a policy network of reinforcement learning's size, and prints the seconds of a step.
"""

import statistics
import subprocess
import sys

import torch
from torch import nn

from benchmarks.report import Row
from benchmarks.works import timed

ROUNDS = 7


def step_seconds():
    policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
    optimizer, loss_of = torch.optim.Adam(policy.parameters()), nn.CrossEntropyLoss()
    states, actions = torch.randn(32, 4), torch.randint(2, (32,))

    def step():
        optimizer.zero_grad()
        loss_of(policy(states), actions).backward()
        optimizer.step()

    torch.set_num_threads(1)
    return statistics.median(timed(step, repeats=8000))


def measure():
    def turn(*launcher):
        command = [sys.executable, *launcher, "-m", "benchmarks.small_model"]
        return float(subprocess.run(command, capture_output=True, check=True).stdout) * 1e6

    turns = [(turn("-m", "torchferry", "run", "--nprocs=2", "--device=cpu"), turn()) for _ in range(ROUNDS)]
    ours, plain = map(statistics.median, zip(*turns, strict=True))
    return [Row("A toy model's step under `run --nprocs 2`", ours, "`python`", plain, "µs", 1.1)]


if __name__ == "__main__":
    print(step_seconds())
