"""Where modules, optimizers, batches and results are. One device is enough; with more, the ranks use them all."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import torchferry
from tests.cluster.support import as_tasks
from tests.devices.support import device, module, on_device
from tests.ranks import support
from tests.support import is_gone
from torchferry import launch
from torchferry._cli import doctor
from torchferry._devices import accelerator, rng

ROWS = torch.linspace(-1, 1, 48).view(24, 2)


@on_device
def test_each_rank_has_its_own_device_and_the_native_backend_after_the_caller_has_used_one():
    def work(ones, named):
        dist.all_reduce(ones)
        return dist.get_backend(), module().current_device(), ones.device.index, named.index, ones.item()

    count, native = module().device_count(), dist.get_default_backend_for_device(device())
    results = launch(work, torch.ones(1, device=device()), device())
    assert results == [(native, rank, rank, rank, count) for rank in range(count)]


@on_device
def test_the_device_is_chosen_before_unpacking():
    class Asks:
        def __reduce__(self):
            return module().current_device, ()

    last = module().device_count() - 1
    assert launch(lambda answer: answer, Asks(), nprocs=1, device=device(last)) == [last]


def fit(model, optimizer, loader):
    wrapped = torchferry.ddp(model)
    for batch in torchferry.shard(loader):
        optimizer.zero_grad()
        moved = torchferry.to_device({"rows": [batch]}, None if dist.is_initialized() else model.weight.device)
        wrapped(moved["rows"][0]).square().mean().backward()
        optimizer.step()
    return str(model.weight.device)


@pytest.mark.parametrize("is_at_home", [False, True], ids=["from the CPU", "from the device"])
@pytest.mark.parametrize("is_shared", [False, True], ids=["a device each", "two on one"])
@on_device
def test_a_used_optimizer_trains_on_and_all_comes_back_to_where_it_was(is_at_home, is_shared):
    home, count = device() if is_at_home else torch.device("cpu"), 2 if is_shared else min(2, module().device_count())
    model = nn.Linear(2, 1).to(home)
    parts = model, torch.optim.Adam(model.parameters(), lr=0.1)
    fit(*parts, [ROWS])
    alone = torchferry.loads(torchferry.dumps(parts))
    fit(*alone, DataLoader(ROWS, 4 * count))
    where = device() if is_shared else None
    used = launch(fit, *parts, DataLoader(ROWS, 4), nprocs=count, device=where, write_back=True)
    assert used == [str(device(0 if is_shared else rank)) for rank in range(count)]
    assert {model.weight.device, parts[1].state[model.weight]["exp_avg"].device} == {home}
    torch.testing.assert_close(model.weight.cpu(), alone[0].weight.cpu())
    assert accelerator.is_started() == is_at_home


@on_device
def test_ddp_moves_a_model_that_the_function_has_made_and_evaluates_with_rank_0s_buffers():
    def work():
        model = torchferry.ddp(nn.Sequential(nn.BatchNorm1d(2)))
        model(torchferry.to_device(ROWS + torchferry.rank())).sum().backward()
        return torchferry.gather([model[0].running_mean])

    first, second = launch(work, nprocs=2, device=device())[0]
    assert first.device == device() and first.tolist() == second.tolist()


@on_device
def test_many_tensors_are_private_copies():
    model = nn.ParameterList(torch.ones(4) for _ in range(300)).to(device())
    options = {"nprocs": 2, "device": device(), "write_back": False}
    totals = launch(lambda model: sum(p.data.add_(1).sum() for p in model).item(), model, **options)
    assert totals == [2400] * 2 and sum(parameter.sum() for parameter in model).item() == 1200


@on_device
def test_a_rehearsal_on_the_cpu_and_a_meta_model_after_the_caller_has_used_the_device():
    models = nn.Linear(1, 1).to(device()), nn.Linear(1, 1, device="meta")
    where = lambda *models: [model.weight.device.type for model in models]
    assert launch(where, *models, nprocs=1, device="cpu") == [["cpu", "meta"]]
    assert launch(where, *models, nprocs=1) == [[device().type, "meta"]]


def _check_gone(pids):
    return all(map(is_gone, pids))


@on_device
def test_results_reach_the_callers_device_once_the_ranks_have_freed_theirs():
    class AfterTheRanks:
        def __reduce__(self):
            return _check_gone, (self.pids,)

    def work():
        (check := AfterTheRanks()).pids = torchferry.gather([os.getpid()])
        return torch.ones(2, device=torchferry.device()), check

    torch.ones(1, device=device())
    assert [(ones.device, ones.tolist(), are_gone) for ones, are_gone in launch(work)] == [
        (device(), [1, 1], True)
    ] * module().device_count()


@on_device
def test_the_devices_generator_is_seeded_alike_and_a_share_makes_it_differ():
    def draw():
        def number():
            return torch.rand(1, device=torchferry.device()).item()

        return number(), [number() for _ in torchferry.shard([0, 1])], number()

    runs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append(launch(draw, nprocs=2, device=device()))
    (first, second), again, other = runs
    assert first[::2] == second[::2] and first[1] != second[1] and again == runs[0] != other


@on_device
def test_a_ranks_random_state_goes_through_a_caller_that_never_starts_the_device():
    def draw(state):
        torch.manual_seed(5)  # before the start, torch would put this off until after the state
        state.restore()
        return torch.rand(1, device=torchferry.device()).item(), rng.GlobalState.capture()

    drawn = []
    torch.manual_seed(0)
    for _ in range(2):
        number, state = launch(draw, rng.GlobalState.capture(), nprocs=1)[0]
        drawn.append(number)
        state.restore()
    assert not accelerator.is_started()
    torch.manual_seed(0)
    assert drawn == [torch.rand(1, device=device()).item() for _ in range(2)]


@on_device
def test_autocast_for_the_device_carries_over():
    with torch.autocast(device().type, torch.bfloat16):
        assert launch(lambda: torch.is_autocast_enabled(device().type), nprocs=1) == [True]


@on_device
def test_a_caller_that_has_used_the_device_is_not_forked():
    os.environ.pop("TORCHFERRY_FORK", None)
    assert launch(next, (n for n in [7]), nprocs=1) == [7]
    torch.ones(1, device=device())
    with pytest.raises(torchferry.CrossingError, match="already used an accelerator"):
        launch(next, (n for n in [7]), nprocs=1)


@on_device
def test_too_many_ranks_for_the_devices():
    count = module().device_count()
    with pytest.raises(ValueError, match=rf'{count} .* visible.*device="{device()}"'):
        launch(print, nprocs=count + 1)
    with pytest.raises(ValueError, match=f"There is no {device(count)}"):
        launch(print, device=device(count))


@on_device
def test_under_srun_a_model_visits_the_device_and_comes_back():
    def script():
        model = nn.Linear(2, 2)
        seen = launch(lambda model: str(nn.init.ones_(model.weight).device), model, device=device(), write_back=True)
        return seen, str(model.weight.device), model.weight.sum().item()

    assert as_tasks(script) == [([str(device())] * 2, "cpu", 4.0)] * 2


@on_device
def test_the_doctor_tries_the_device():
    found = {finding.name: finding for finding in doctor.examine()}
    assert not any(finding.failed for finding in found.values()), found
    assert str(device()) in found["all-reduce"].value and str(device()) in found["training"].value


@on_device
def test_kept_state_stays_on_the_device_through_a_failure():
    def fail(when, step):
        assert (step, torchferry.rank()) != (2, 0)

    with torchferry.Ranks(2, device=None if module().device_count() > 1 else device()) as ranks:
        state = ranks.keep(support.build)
        with pytest.raises(AssertionError):
            ranks.run(support.steps, state, 5, fail)
        ranks.run(support.steps, state, 2)
        assert ranks.run(lambda: state[0].weight.device == torchferry.device()) == [True, True]
        assert state.fetch(1)[0].weight.device == device()
        support.assert_as_one_process(state, 4)
        where = lambda item, model: model.weight.device == torchferry.device() == item[0].weight.device
        assert all(ranks.map(where, [[nn.Linear(1, 1)]] * 3, nn.Linear(1, 1)))
