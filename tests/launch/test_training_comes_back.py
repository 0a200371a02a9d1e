"""With no option, the caller has what the ranks have trained, also after a failure. Nothing that worked raises."""

import gc
import os
import pickle
import signal
import sys
import threading
import time
import weakref

import pytest
import torch
from torch import nn

import torchferry
from tests.cluster.support import as_tasks
from tests.ranks.support import steps, steps_taken
from torchferry import WriteBackWarning, launch, rank

pytestmark = pytest.mark.filterwarnings("error::torchferry.FerryWarning")


def build():
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def train(state, count, hook=lambda when, step: None):
    steps((torchferry.ddp(state[0]), state[1]), count, hook)


def after(count):
    train(reference := build(), count)
    return reference[0].state_dict()


def assert_trained(state, count):
    assert steps_taken(state) == count
    torch.testing.assert_close(state[0].state_dict(), after(count))


def test_a_model_and_its_optimizer_come_back_from_launch_and_from_ranks():
    launch(train, state := build(), 2, nprocs=2)
    with torchferry.Ranks(2) as ranks:
        ranks.run(lambda: train(state, 3))
    assert_trained(state, 5)


def test_false_discards_the_training_without_a_word():
    launch(train, state := build(), 2, nprocs=2, write_back=False)
    torch.testing.assert_close(state[0].state_dict(), after(0))


def test_weights_that_no_rank_changes_are_not_written_to():
    model, _ = build()
    loss = model(torch.ones(2, requires_grad=True)).square().sum()
    launch(model, torch.ones(2), nprocs=2)
    loss.backward()  # which raises if a saved weight has a new version
    assert model.weight.grad is not None


def change_one_value_by_rank(model):
    model.weight.data[77, 5] = rank() + 1


def test_ranks_that_differ_in_one_value_leave_that_model_and_its_optimizer_alone():
    def work(shared, own):
        train(shared, 2)
        own[0](torch.ones(300)).sum().backward()
        own[1].step()
        change_one_value_by_rank(own[0])

    shared, large = build(), nn.Linear(300, 300)
    own, before = (large, torch.optim.Adam(large.parameters())), large.weight.detach().clone()
    with pytest.warns(WriteBackWarning, match=r"own\[0\]: The ranks ended with different weights"):
        launch(work, shared, own, nprocs=2)
    assert torch.equal(large.weight, before) and not own[1].state
    assert_trained(shared, 2)


def test_a_sweep_that_returns_its_models_gets_no_warning():
    def work(model):
        nn.init.constant_(model.weight, rank())
        return model.state_dict()

    model, _ = build()
    assert [each["weight"].sum() for each in launch(work, model, nprocs=2)] == [0, 2]
    torch.testing.assert_close(model.state_dict(), after(0))


def test_an_average_that_only_rank_0_keeps_comes_back():
    def work(state, average):
        train(state, 2)
        if rank() == 0:
            average.load_state_dict(state[0].state_dict())

    launch(work, build(), average := nn.Linear(2, 1), nprocs=2)
    torch.testing.assert_close(average.state_dict(), after(2))


def test_a_model_that_cannot_come_back_costs_a_warning_and_not_the_results():
    def work(model):
        model.weight.data.zero_()
        model.head = nn.Linear(1, 1)
        model.head.batches = (each for each in range(3))
        return "done"

    model, _ = build()
    with pytest.warns(WriteBackWarning, match="model: It cannot come back whole.*generator"):
        assert launch(work, model, nprocs=2) == ["done"] * 2
    torch.testing.assert_close(model.state_dict(), after(0))


def fail_in(ranks, when, step):
    def hook(now, at):
        if (now, at) == (when, step) and rank() in ranks:
            raise KeyError("typo")

    return hook


FAILURES = {
    "all ranks, before a step": ((0, 1), "step", 3),
    "rank 1, before a forward pass": ((1,), "forward", 3),
    "rank 0, while rank 1 takes the step": ((0,), "step", 4),
}


@pytest.mark.parametrize("case", FAILURES)
def test_an_exception_leaves_the_last_whole_step(case):
    ranks, when, count = FAILURES[case]
    with pytest.raises(KeyError, match="typo"):
        launch(train, state := build(), 9, fail_in(ranks, when, 3), nprocs=2)
    assert_trained(state, count)


@pytest.mark.parametrize("case", FAILURES)
def test_so_it_does_in_every_task_of_a_job(case):
    ranks, when, count = FAILURES[case]

    def script():
        with pytest.raises(KeyError, match="typo"):
            launch(train, state := build(), 9, fail_in(ranks, when, 3))
        launch(train, state, 1)
        return pickle.dumps(state)

    for state in as_tasks(script):
        assert_trained(pickle.loads(state), count + 1)


def test_ranks_that_stop_at_different_lines_keep_an_average_too_and_a_sweep_keeps_nothing():
    def work(state, average):
        for step in range(3):
            train(state, 1)
            fail_in([0], "saving", 2)("saving", step)
            average.load_state_dict(state[0].state_dict())
        torch.distributed.barrier()

    with pytest.raises(KeyError):
        launch(work, build(), average := nn.Linear(2, 1), nprocs=2)
    torch.testing.assert_close(average.state_dict(), after(2))

    def sweep(state):
        steps(state, 3)
        torch.distributed.barrier()
        raise KeyError

    with pytest.raises(KeyError) as raised:
        launch(sweep, state := build(), nprocs=2)
    assert "different weights" in raised.value.__notes__[-1] and not state[1].state


def test_an_exception_within_the_step_of_every_rank_says_so():
    class Failing(torch.optim.SGD):
        def step(self):
            raise MemoryError

    with pytest.raises(MemoryError) as raised:
        launch(train, (model := build()[0], Failing(model.parameters())), 1, nprocs=2)
    assert "middle of an optimizer's step" in raised.value.__notes__[-1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, lambda model: torch.jit.trace(model, torch.ones(2))])
def test_a_traced_model_comes_back(trace):
    model = trace(nn.Sequential(nn.Sequential(build()[0])))
    launch(train, (model, torch.optim.Adam(model.parameters(), lr=0.1)), 2, nprocs=2)
    torch.testing.assert_close(list(model.parameters()), list(after(2).values()))


def test_what_only_serves_a_rank_does_not_break_the_callers_model():
    def work(teacher):
        teacher.register_forward_hook(lambda module, rows, output: torch.distributed.all_reduce(output.detach()))
        teacher.to("meta")

    launch(work, teacher := build()[0], nprocs=2)
    assert teacher(torch.ones(2)) == build()[0](torch.ones(2))


@pytest.mark.parametrize("dying", [0, 1])
def test_a_rank_that_dies_leaves_the_weights_of_the_other(dying):
    def hook(when, step):
        if (when, step, rank()) == ("forward", 3, dying):
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(torchferry.RankError, match="SIGKILL"):
        launch(train, state := build(), 9, hook, nprocs=2)
    assert_trained(state, 3)


def test_so_does_a_result_that_cannot_be_sent_and_a_timeout():
    with pytest.raises(torchferry.CrossingError):
        launch(lambda state: train(state, 2) or (each for each in ()), state := build(), nprocs=2)
    with torchferry.Ranks(2) as ranks, pytest.raises(TimeoutError):
        ranks.run(int)
        ranks.run(lambda: train(state, 2) or time.sleep(60), timeout=3)
    assert_trained(state, 4)


@pytest.mark.min_torch("2.8")
def test_shards_come_back_after_an_exception():
    def work(model):
        torch.distributed.fsdp.fully_shard(model)
        model.weight.data.mul_(2)
        raise KeyError

    model = nn.Linear(2, 4)
    before = model.weight.detach().clone()
    with pytest.raises(KeyError):
        launch(work, model, nprocs=2)
    assert type(model) is nn.Linear and torch.equal(model.weight, 2 * before)


def by_columns(layer):
    from torch.distributed.tensor import init_device_mesh, parallel

    parallel.parallelize_module(layer, init_device_mesh("cpu", (2,)), parallel.ColwiseParallel())


@pytest.mark.min_torch("2.8")
@pytest.mark.parametrize("split", [lambda layer: torch.distributed.fsdp.fully_shard(layer), by_columns])
def test_a_rank_does_not_keep_the_whole_of_what_it_shards(split, start):
    def work(model):
        whole = weakref.ref(model[0].weight)
        split(model[0])
        model[0].weight.data.mul_(2)
        gc.collect()
        return whole() is None

    model = nn.Sequential(nn.Linear(2, 4))
    weight, before = weakref.ref(model[0].weight), model[0].weight.detach().clone()  # A fork has this frame too.
    assert launch(work, model, nprocs=2) == [True] * 2
    assert model[0].weight is weight() and torch.equal(weight(), 2 * before)


class Interrupted(torch.optim.SGD):
    """Ctrl-C comes when the third step has updated one of the two weights."""

    def step(self):
        self.param_groups[0]["count"] = count = self.param_groups[0].get("count", 0) + 1
        for weight in self.param_groups[0]["params"]:
            weight.data.fill_(count)
            if count == 3 and weight.dim() == 2:
                signal.pthread_kill(threading.get_ident(), signal.SIGINT)


def test_ctrl_c_in_a_job_lets_the_optimizer_finish():
    def script():
        model, _ = build()
        with pytest.raises(KeyboardInterrupt):
            launch(train, (model, Interrupted(model.parameters())), 9)
        return [each.tolist() for each in model.parameters()]

    assert as_tasks(script) == [[[[3, 3]], [3]]] * 2


def test_in_a_job_models_that_differ_raise_nothing():
    def script():
        with pytest.warns(WriteBackWarning, match="different weights"):
            launch(change_one_value_by_rank, model := nn.Linear(300, 300))
        return model.weight[77, 5].item() < 1, launch(lambda own: own.in_features, nn.Linear(rank() + 1, 1))

    assert as_tasks(script) == [(True, [1, 2])] * 2


def test_what_a_call_was_given_is_freed_without_a_garbage_collection():
    def step(model, _):
        model(torch.ones(2)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    def after_calls(ranks):
        model, handle = nn.Linear(2, 1), ranks.keep(list)
        given = [weakref.ref(each) for each in (model, model.weight, handle)]
        gc.disable()
        try:
            launch(step, model, None, nprocs=1, device="cpu")
            ranks.run(step, model, handle)
            del model, handle
            return [each() for each in given]
        finally:
            gc.enable()

    # A launch imports what earlier ranks have, and an import may leave its frames in a cycle. Which launch does so
    # depends on the earlier tests. So the first round that imports nothing is the one that counts.
    with torchferry.Ranks(1, device="cpu") as ranks:
        imported = None
        while imported != (imported := set(sys.modules)):
            found = after_calls(ranks)
        assert found == [None] * 3
