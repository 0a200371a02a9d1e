"""One table of behaviour, over the four ways to reach ranks and the three ways in which they start.

A case is a caller's program. It gets `run(step, model)`, which calls `step(model)` in two ranks, writes back, and
returns rank 0's result.
"""

import collections
import copy
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import torchferry
from tests.cluster.support import as_tasks
from tests.support import STARTS
from torchferry._launch import supervisor


def with_launch(step, model):
    return torchferry.launch(step, model, nprocs=2, device="cpu", write_back=True)[0]


def on_each_start(way):
    """A new interpreter takes many seconds to import a trainer, so CI runs only one case that way."""
    marks = {"default": (), "template": (), "fresh": pytest.mark.slow}
    if way != "local":
        marks |= {"template": pytest.mark.slow, "fresh": pytest.mark.soak}
    return [pytest.param((way, start), id=f"{way}-{start}", marks=marks[start]) for start in STARTS]


@pytest.fixture(
    params=[
        *on_each_start("local"),
        pytest.param(("external", "default"), id="external"),
        *on_each_start("lightning"),
        *on_each_start("transformers"),
    ]
)
def path(request, in_empty_folder, monkeypatch):
    """Runs a case on one path. Ranks that `srun` has started are each a caller, so there the case runs in both."""
    way, start = request.param
    for name, value in STARTS[start].items():
        monkeypatch.setenv(name, value)
    if way == "external":
        return lambda case: as_tasks(lambda: case(with_launch))
    if way == "local":
        return lambda case: case(with_launch)
    from tests import test_behaviour_trainers as trainers

    request.addfinalizer(trainers.forget_accelerate)
    return lambda case: case(getattr(trainers, f"with_{way}"))


def line(weights=(1.0, 2.0, 3.0, 4.0)):
    model = nn.Linear(1, len(weights), bias=False)
    model.weight.data = torch.tensor(weights).unsqueeze(1)
    return model


def values(tensor):
    assert type(tensor) in (torch.Tensor, nn.Parameter)
    return tensor.flatten().tolist()


def test_weights_buffers_attributes_and_optimizer_state_come_back(path):
    def step(model):
        model(torch.tensor([[1.0], [3.0]]))[0, 0].backward()
        model.optimizer.step()
        model.schedule.step()
        model.seen += 1
        model.history.append("stepped")
        model.eval()

    def case(run):
        model = nn.Sequential(line(), nn.BatchNorm1d(4))
        model.seen, model.history, model.optimizer = 0, [], torch.optim.Adam(model.parameters())
        model.schedule = torch.optim.lr_scheduler.StepLR(model.optimizer, 1)
        alone, history, weight = copy.deepcopy(model), model.history, model[0].weight
        alone.schedule = torch.optim.lr_scheduler.StepLR(alone.optimizer, 1)
        for count in (1, 2):
            for each in (model, alone):
                each.train().zero_grad()
            run(step, model)
            step(alone)
            torch.testing.assert_close(model.state_dict(), alone.state_dict())
            torch.testing.assert_close(model.optimizer.state_dict()["state"], alone.optimizer.state_dict()["state"])
            assert (model.seen, history, model.training) == (count, ["stepped"] * count, False)
            assert model.schedule.get_last_lr() == alone.schedule.get_last_lr()
            assert model[0].weight is weight is model.optimizer.param_groups[0]["params"][0]

    path(case)


def test_changes_of_structure_come_back(path):
    def step(model):
        model.replaced.weight = nn.Parameter(torch.full((4, 1), 7.0))
        model.swapped = nn.ReLU()
        model.untied.weight = nn.Parameter(model.tied.weight.detach() + 1)
        model.doubled.double()
        model.empty.to_empty(device="cpu").weight.data.fill_(5)
        for held in (model.queue[0].weight, model.bare[0]):
            held.data.add_(1)

    def case(run):
        model = nn.ModuleDict({name: line() for name in ("replaced", "swapped", "tied", "untied", "doubled")})
        model.untied.weight, model.empty = model.tied.weight, line().to("meta")
        model.queue, model.bare = collections.deque([line()]), [nn.Parameter(torch.zeros(1))]
        run(step, model)
        assert (values(model.replaced.weight), type(model.swapped)) == ([7] * 4, nn.ReLU)
        assert (values(model.tied.weight), values(model.untied.weight)) == ([1, 2, 3, 4], [2, 3, 4, 5])
        assert (model.doubled.weight.dtype, values(model.empty.weight)) == (torch.float64, [5] * 4)
        assert (values(model.queue[0].weight), values(model.bare[0])) == ([2, 3, 4, 5], [1])

    path(case)


def test_a_model_in_a_closure_comes_back(path):
    def case(run):
        other = line()
        run(lambda _: other.weight.data.mul_(2).sum().item(), line())
        assert values(other.weight) == [2, 4, 6, 8]

    path(case)


@pytest.mark.min_torch("2.8")
def test_a_model_that_fsdp2_has_sharded_comes_back_plain_and_whole(path):
    def step(model):
        fully_shard(model)
        model.optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
        (model(torch.ones(1)) * torch.arange(5)).sum().backward()
        model.optimizer.step()
        model.zero_grad()
        return model.weight.detach() * 2

    def case(run):
        model = line((1.0, 2.0, 3.0, 4.0, 5.0))  # which two ranks cannot split evenly
        for expected in ([1, 1, 1, 1, 1], [1, 0, -1, -2, -3]):
            doubled = run(step, model)
            assert (type(model), values(model.weight), values(doubled / 2)) == (nn.Linear, expected, expected)
            assert values(model.optimizer.state[model.weight]["momentum_buffer"]) == [0, 1, 2, 3, 4]
            assert values(model(torch.ones(1))) == expected
            hooks = [name for name, table in vars(model).items() if name.endswith("hooks") and table]
            assert (hooks, vars(model.weight)) == ([], {})

    path(case)


def test_a_result_has_the_callers_own_class_and_may_hold_a_lock(path):
    def case(run):
        class Score:
            def __init__(self):
                self.lock, self.ranks = threading.Lock(), torchferry.world_size()

        score, gathered = run(lambda _: (Score(), torchferry.gather([Score()])), line())
        assert [(type(each), each.ranks, each.lock.locked()) for each in (score, *gathered)] == [(Score, 2, False)] * 3

    path(case)


def test_an_attribute_that_cannot_come_back_is_named_and_the_weights_do(path):
    def step(model):
        model.weight.data.zero_()
        model.batches = (batch for batch in range(3))

    def case(run):
        with pytest.warns(UserWarning, match=r"cannot be sent back(.|\n)*\.batches"):
            run(step, model := line())
        assert (values(model.weight), hasattr(model, "batches")) == ([0] * 4, False)

    path(case)


def test_an_exception_is_raised_as_itself_and_keeps_what_the_ranks_had_done(path):
    def step(model):
        model.weight.data.zero_()
        model.bias = nn.Parameter(torch.ones(4))
        dist.barrier()
        if torchferry.rank() == 1:
            raise FloatingPointError("diverged")
        dist.barrier()

    def case(run):
        with pytest.raises(FloatingPointError, match="diverged") as caught:
            run(step, model := line())
        assert caught.value.__notes__[0].startswith("Raised in rank 1.")
        assert (values(model.weight), values(model.bias)) == ([0] * 4, [1] * 4)

    path(case)


def test_a_rank_that_exits_is_blamed(path):
    def case(run):
        with pytest.raises(torchferry.RankError, match=r"rank 1 called sys.exit\(3\)"):
            run(lambda _: dist.barrier() if torchferry.rank() == 0 else sys.exit(3), line())

    path(case)


def test_a_hang_gets_one_warning_that_shows_each_rank(path, capfd):
    def step(_):
        if torchferry.rank() == 1:
            time.sleep(2)
        dist.barrier()

    def case(run):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(supervisor, "PATIENCE", 0.6)
            run(step, line())

    path(case)
    said = capfd.readouterr().err
    assert said.count("rank 0 waited 0.6 s in a collective") == 1
    assert "time.sleep(2)" in said


def test_an_interrupt_ends_the_ranks_and_keeps_what_they_had_done(path):
    def case(run):
        caller = os.getpid()

        def step(model):
            model.weight.data.zero_()
            dist.barrier()
            if os.getpid() == caller or torchferry.rank() == 0:
                time.sleep(1)  # let the caller settle: Python drops an interrupt that lands in a finalizer
                os.kill(caller, signal.SIGINT)
            time.sleep(600)

        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises((KeyboardInterrupt, SystemExit, torchferry.RankError)):  # Lightning exits
                run(step, model := line())
        finally:
            signal.signal(signal.SIGINT, before)
        assert values(model.weight) == [0, 0, 0, 0]
        assert run(lambda _: "again", model) == "again"

    path(case)
