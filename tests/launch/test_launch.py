import concurrent.futures
import dataclasses
import functools
import os
import threading
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchferry
from torchferry._devices import accelerator
from torchferry._launch import devices


def launch(*args, **options):
    return torchferry.launch(*args, **{"nprocs": 2, "device": "cpu"} | options)


def place():
    return torchferry.rank(), torchferry.local_rank(), torchferry.world_size(), torchferry.device().type


def total():
    value = torch.tensor(torchferry.rank() + 1)
    dist.all_reduce(value)
    return value.item()


def test_ranks_know_their_place_and_have_a_group():
    assert place() == (0, 0, 1, "cpu")
    assert launch(lambda: (place(), total()), nprocs=3) == [((rank, rank, 3, "cpu"), 6) for rank in range(3)]


def train(model, optimizer, schedule, rows):
    wrapped = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    for batch in rows.split(4):
        optimizer.zero_grad()
        (wrapped(batch[torchferry.rank() :: torchferry.world_size()]) - 1).square().mean().backward()
        optimizer.step()
        schedule.step()


def test_two_ranks_reach_the_weights_of_one_process(start):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    ours = model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 3))
    alone, rows, weight = torchferry.loads(torchferry.dumps(ours)), torch.rand(16, 3), model[0].weight
    before = weight.detach().clone()
    train(*alone, rows)
    launch(train, *ours, rows, write_back=True)
    torch.testing.assert_close(model.state_dict(), alone[0].state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], alone[1].state_dict()["state"])
    assert ours[2].last_epoch == 4 and model[0].weight is weight and weight in optimizer.state
    assert not torch.equal(weight, before)


def test_write_back_reaches_into_containers_objects_and_buffers_but_not_datasets():
    @dataclasses.dataclass
    class Parts:
        models: dict
        loose: torch.optim.Optimizer
        data: torch.utils.data.Dataset

        def run(self):
            self.models["lazy"](torch.ones(3))
            self.models["plain"].count += 1
            self.models["plain"].late = torch.ones(2)
            self.loose.param_groups[0]["params"][0].data.fill_(7)
            self.data.transform.bias.data.fill_(7)

    plain, data, loose = nn.Module(), torch.utils.data.Dataset(), nn.Parameter(torch.zeros(1))
    plain.register_buffer("count", torch.zeros(1), persistent=False)
    plain.register_buffer("late", None)
    data.transform = nn.Linear(1, 1)
    parts = Parts({"lazy": nn.LazyLinear(2), "plain": plain}, torch.optim.SGD([loose]), data)
    launch(parts.run, write_back=False)
    assert plain.count == 0
    launch(parts.run, write_back=True)
    assert (parts.models["lazy"].weight.shape, plain.count, plain.late.tolist(), loose) == ((2, 3), 1, [1, 1], 7)
    assert data.transform.bias != 7


def test_a_model_that_cannot_come_back_whole_is_left_alone_and_nothing_is_lost():
    def add_head(model):
        model.weight.data.zero_()
        model.head = nn.Linear(1, 1)
        model.head.batches = (batch for batch in range(3))
        return "done"

    model = nn.Linear(1, 1)
    before = model.weight.item()
    with pytest.raises(RuntimeError, match=r"(?s)cannot come back whole.*model\.head") as raised:
        launch(add_head, model, write_back=True)
    assert raised.value.results == ["done"] * 2 and "head.weight" in raised.value.states[0]
    assert (model.weight.item(), hasattr(model, "head")) == (before, False)


def test_write_back_warns_if_it_has_nothing_to_write_to():
    with pytest.warns(UserWarning, match="there are none"):
        launch(len, torch.ones(1), write_back=True)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, functools.partial, torch.no_grad()], ids=["bare", "partial", "decorated"]
)
def test_write_back_reaches_a_model_that_only_a_helper_has(wrap):
    head = nn.Linear(1, 1)

    @wrap
    def step(times):
        return step(times - 1) if times else head.eval().training

    launch(wrap(lambda: step(1)), write_back=True)
    assert not head.training


@dataclasses.dataclass(slots=True)
class Run:
    model: nn.Module

    def step(self):
        return self.model.eval().training


def behind_something(head):
    state, models, run = types.SimpleNamespace(net=head), {"heads": [head]}, Run(head)

    class Steps:
        def step(self):
            return head.eval().training

    steps = Steps()
    return {
        "state.net": lambda: state.net.eval().training,
        "models[...][...]": lambda: models["heads"][0].eval().training,
        "run.model": lambda: run.step(),
        "head": lambda: steps.step(),
    }


@pytest.mark.parametrize("path", behind_something(None))
def test_write_back_reaches_a_model_behind_an_attribute_or_in_a_container(path):
    launch(behind_something(head := nn.Linear(1, 1))[path], write_back=True)
    assert not head.training


def test_write_back_follows_only_what_is_used_of_the_users_module(tmp_path, monkeypatch):
    source = "import torch\nhead = torch.nn.Linear(1, 1)\nstep = lambda: head.weight.data.add_(1).item()\nrate = 0.5\n"
    (tmp_path / "own_steps.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    import own_steps

    own_steps.head.weight.data.fill_(3)
    assert launch(lambda: own_steps.step(), write_back=True) == [4, 4]
    assert launch(lambda body: own_steps.rate, nn.Linear(1, 1), write_back=True) == [0.5] * 2
    assert own_steps.head.weight.item() == 4


def test_write_back_warns_if_the_ranks_have_not_trained_together(recwarn):
    def step(model, wrap):
        wrapped = wrap(model)
        wrapped(torch.full((1,), torchferry.rank() + 1.0)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()

    with pytest.warns(UserWarning, match="ended with different weights"):
        launch(step, nn.Linear(1, 1), lambda model: model, write_back=True)
    launch(step, nn.Linear(1, 1), nn.parallel.DistributedDataParallel, write_back=True)
    assert not [each for each in recwarn if "write_back" in str(each.message)]


def test_modules_arrive_on_the_ranks_device_and_other_tensors_stay():
    def look(model, optimizer, rows):
        return model.weight.device.type, optimizer.param_groups[0]["params"][0].device.type, rows.device.type

    # Unlike a move to a GPU, one to "meta" makes new parameters unless they are swapped in.
    class Swapping(nn.Linear):
        def to(self, device):
            torch.__future__.set_swap_module_params_on_conversion(True)
            return super().to(device)

    model = Swapping(1, 1)
    assert launch(look, model, torch.optim.SGD(model.parameters()), torch.ones(1), device="meta", nprocs=1) == [
        ("meta", "meta", "cpu")
    ]


def test_results_may_be_large_and_can_be_resized():
    results = launch(lambda: (torch.full((20_000_000,), torchferry.rank(), dtype=torch.uint8), "x" * 5_000_000))
    assert [(tensor.max().item(), len(text)) for tensor, text in results] == [(0, 5_000_000), (1, 5_000_000)]
    assert len(results[0][0].resize_(30_000_000)) == 30_000_000


def test_the_function_may_make_groups_of_its_own_and_start_again_from_the_environment():
    def regroup():
        dist.barrier(dist.new_group([0, 1]))
        dist.destroy_process_group()
        dist.init_process_group("gloo")
        return total()

    assert launch(regroup) == [3, 3]


def test_eight_launches_at_once_from_threads_and_from_processes():
    def one(number):
        return launch(lambda: (number, total(), os.environ["MASTER_PORT"]))

    with (
        concurrent.futures.ThreadPoolExecutor(8) as threads,
        concurrent.futures.ProcessPoolExecutor(8, torchferry.get_context()) as processes,
    ):
        for executor in (threads, processes):
            outcomes = list(executor.map(one, range(8)))
            assert [[rank[:2] for rank in ranks] for ranks in outcomes] == [[(number, 3)] * 2 for number in range(8)]


def test_workers_outlive_the_thread_that_started_them():
    near, far = torchferry.get_context().Pipe()
    started = []
    thread = threading.Thread(
        target=lambda: started.append(torchferry.spawn(lambda _: far.send(far.recv()), join=False))
    )
    thread.start()
    thread.join()
    near.send("still here")
    assert near.recv() == "still here" and started[0].join()


@pytest.mark.slow
def test_launches_nest_up_to_a_limit():
    def descend(levels):
        return launch(descend, levels - 1, nprocs=1)[0] if levels else total()

    assert descend(3) == 1
    with pytest.raises(RuntimeError, match="nested 3 deep"):
        descend(4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nprocs": 0}, ValueError, "between 1 and 256"),
        ({"nprocs": 100_000}, ValueError, "between 1 and 256"),
        ({"nprocs": "2"}, TypeError, "whole number"),
        ({"device": "cuda:99"}, ValueError, "There is no cuda:99"),
        ({"backend": "carrier-pigeon"}, ValueError, "'carrier-pigeon' is not available"),
        ({"timeout": -1}, ValueError, "positive number"),
        ({"unsendable": "ignore"}, ValueError, "unsendable must be"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        launch(print, **options)


def test_gpus_are_dealt_out_and_too_few_are_counted(monkeypatch):
    """Only the count of GPUs is made up: choosing touches none."""

    def choose(nprocs, device, count):
        monkeypatch.setattr(accelerator, "kind", lambda: "cuda")
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        return devices.choose(nprocs, device)

    gpus = [torch.device("cuda", index) for index in range(2)]
    assert choose(None, None, 2)[0] == gpus
    assert choose(3, gpus[1], 2) == ([gpus[1]] * 3, "gloo")
    assert choose(None, None, 0) == ([torch.device("cpu")], "gloo")
    with pytest.raises(ValueError, match=r'1 GPU is visible.*nprocs=4, device="cuda:0"'):
        choose(4, None, 1)
    with pytest.raises(ValueError, match=r'0 GPUs are visible.*device="cpu"'):
        choose(2, "cuda", 0)
