"""A model and steps that give the same weights in one process and in several."""

import os
import signal
import threading

import torch
from torch import nn

import torchferry
from tests.support import until

ROWS = torch.linspace(-1, 1, 16).view(8, 2)


def build():
    torch.manual_seed(0)
    model = torchferry.ddp(nn.Linear(2, 1).to(torchferry.device()))
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def steps(state, count, hook=lambda when, step: None):
    model, optimizer = state
    for step in range(count):
        hook("forward", step)
        rows = ROWS[torchferry.rank() :: torchferry.world_size()].to(torchferry.device())
        model(rows).square().mean().backward()
        hook("step", step)
        optimizer.step()
        optimizer.zero_grad()


def steps_taken(state):
    return int(next(iter(state[1].state.values()))["step"])


def assert_as_one_process(handle, count):
    steps(alone := build(), count)
    for rank in range(2):
        model, _ = state = handle.fetch(rank)
        assert steps_taken(state) == count
        torch.testing.assert_close(model.cpu().state_dict(), alone[0].state_dict())


def interrupt_once_there_is(path):
    """Returns the thread that will do it, to be joined."""
    thread = threading.Thread(target=lambda: until(path.exists) and os.kill(os.getpid(), signal.SIGINT))
    thread.start()
    return thread
