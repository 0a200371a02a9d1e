"""The default process group, and DistributedDataParallel wrappers."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import torchferry
from tests.support import cross, cross_twice

pytestmark = pytest.mark.usefixtures("fork_and_template")


def gradient(model):
    model.zero_grad()
    model(torch.full((1, 1), 1.0 + 2 * torchferry.rank())).sum().backward()
    return model.module.weight.grad.item()


def wrapped(module, **options):
    model = DistributedDataParallel(module, **options)
    for _ in range(2):  # the second step rebuilds the buckets
        gradient(model)
    return model


def test_a_returned_wrapper_works_alone_and_joins_the_next_group(start):
    model = cross(torch.nn.Linear(1, 1), wrapped)
    assert type(model) is DistributedDataParallel and list(model.state_dict()) == ["module.weight", "module.bias"]
    assert gradient(model) == 1 and not dist.is_initialized()
    if start == "template":
        assert torchferry.launch(gradient, model, nprocs=2, device="cpu") == [2, 2]
        assert cross_twice(model, gradient) == 1


def test_a_wrapper_keeps_its_settings_its_hook_and_its_optimizer():
    def doubling(group, bucket):
        bucket.buffer().mul_(2)
        return allreduce_hook(group, bucket)

    def build(module):
        model = DistributedDataParallel(module, find_unused_parameters=True)
        model.register_comm_hook(dist.group.WORLD, doubling)
        gradient(model)
        return model, torch.optim.SGD(model.parameters(), lr=1)

    def step(model, optimizer):
        before = model.module.weight.item()
        gradient(model)
        optimizer.step()
        return round(before - model.module.weight.item(), 4), model.find_unused_parameters

    assert torchferry.launch(step, *cross(torch.nn.Linear(1, 1), build), nprocs=2, device="cpu") == [(4, True)] * 2


def test_the_default_group_stands_for_the_receivers(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def probe(group, model):
        dist.all_reduce(total := torch.ones(1), group=group)
        return total.item(), group is dist.group.WORLD is model.process_group, gradient(model)

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = wrapped(torch.nn.Linear(1, 1))
        assert torchferry.launch(probe, dist.group.WORLD, model, nprocs=2, device="cpu") == [(2, True, 2)] * 2
        assert gradient(model) == 1
        subgroup = dist.new_group([0])
        for obj in (subgroup, wrapped(torch.nn.Linear(1, 1), process_group=subgroup)):
            assert [problem.code for problem in torchferry.explain(obj).problems] == ["process-group"]
    finally:
        dist.destroy_process_group()
    assert cross(None, lambda _: dist.group.WORLD) is None


def test_a_wrapper_may_be_returned_after_its_group_is_destroyed():
    def train(module):
        model = wrapped(module)
        dist.destroy_process_group()
        return model

    assert gradient(cross(torch.nn.Linear(1, 1), train)) == 1
