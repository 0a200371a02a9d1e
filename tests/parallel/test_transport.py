"""The ways in which tensors travel between processes on the CPU."""

import os

import pytest
import torch
from torch import nn

import torchferry
from tests.parallel import programs, support
from tests.support import alone
from torchferry._parallel import group, replicas, shared_memory
from torchferry._pickling import memory_file

has_shared_memory = pytest.mark.skipif(not memory_file.IN_MEMORY, reason="needs files in memory")


@alone
def test_gloo_serves_where_there_are_no_files_in_memory():
    group.backend_for = lambda _: "gloo"
    keeps_the_replicas = torchferry.parallel(nn.Linear(1, 1), nprocs=3, device="cpu")
    keeps_the_replicas(torch.ones(3, 1))
    assert type(support.replicas_of(keeps_the_replicas).group) is group.Group
    assert sum(programs.check(seed, torch.device("cpu"), "cpu", nprocs=3) for seed in range(30)) > 60


@has_shared_memory
@alone
def test_shared_memory_is_used_again_even_if_no_value_is_read():
    replicas._MOST_SHARED_BYTES = 1 << 20
    model = support.on_two(nn.Linear(1 << 10, 1))
    with torch.no_grad():
        outputs = [model(torch.full((128, 1 << 10), float(step))) for step in range(40)]
        expected = [model.weight.sum() * step + model.bias for step in range(40)]
    used = support.replicas_of(model).group
    assert type(used) is shared_memory.SharedMemoryGroup and os.fstat(used._fd).st_size < 2 << 20
    torch.testing.assert_close([each[-1] for each in outputs], expected, rtol=1e-3, atol=1e-3)
