"""`ddp`. A case runs in two ranks, and a hang shows as the launch's timeout."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import torchferry
from torchferry import ddp, gather, rank, shard

pytestmark = pytest.mark.filterwarnings("error::torchferry.FerryWarning")
ROWS = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def run(step, model=None):
    return torchferry.launch(step, model or network(), nprocs=2, write_back=True, timeout=60)


def fit(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in shard(DataLoader(ROWS[: 8 * steps], 4)):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()


def outputs(model, batches):
    found = [model(rows).detach() for rows in shard(DataLoader(ROWS[: 4 * batches], 4), uneven="exact")]
    return torch.cat(gather(found))


def test_outside_a_rank_it_is_the_module_and_checks_its_arguments():
    model = network()
    assert ddp(model, find_unused_parameters=True) is model
    with pytest.raises(TypeError, match="unexpected keyword argument 'find_unused'"):
        ddp(model, find_unused=True)
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not a list"):
        ddp([model])


@pytest.mark.parametrize("options", [{}, {"static_graph": True}, {"gradient_as_bucket_view": True}], ids=str)
def test_it_trains_as_torchs_wrapper_does(options):
    def step(model):
        theirs = copy.deepcopy(model)
        fit(nn.parallel.DistributedDataParallel(theirs, **options))
        fit(ddp(model, **options))
        return theirs.state_dict()

    torch.testing.assert_close(run(step, model := network())[0], model.state_dict())


def more_without_sync(model):
    with model.no_sync():
        model(ROWS[rank() :: 2]).sum().backward()


def more_without_gradients(model):
    with torch.no_grad():
        for _ in range(2 - rank()):
            model(ROWS[rank() :: 2])


@pytest.mark.parametrize(
    ("steps", "more", "batches", "has_gradients"),
    [(3, id, 5, False), (1, id, 1, True), (2, more_without_sync, 4, False), (2, more_without_gradients, 3, True)],
)
def test_an_uneven_pass_gives_the_outputs_of_the_saved_model(steps, more, batches, has_gradients):
    def step(module):
        model = ddp(module)
        fit(model, steps)
        more(model)
        with torch.set_grad_enabled(has_gradients):
            first, saved = outputs(model.eval(), batches), copy.deepcopy(module)
        fit(model.train(), 2)
        module.eval()  # not through the wrapper
        return first, saved, outputs(model, batches)

    (first, saved, second), _ = run(step, model := network())
    torch.testing.assert_close(first, saved(ROWS[: 4 * batches]))
    torch.testing.assert_close(second, model(ROWS[: 4 * batches]))


def test_one_rank_may_evaluate_alone_and_gradients_of_inputs_need_no_other():
    def step(model):
        fit(model := ddp(model))
        if rank() == 1:
            rows = ROWS.clone().requires_grad_()
            torch.autograd.grad(model.eval()(rows).sum(), rows)
        fit(model.train())
        return model[1].running_mean

    torch.testing.assert_close(*run(step))


def test_training_in_eval_mode_averages_the_gradients():
    run(lambda model: fit(ddp(model).eval()), model := network())
    expected = network().eval()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for rows in ROWS.split(8):
        optimizer.zero_grad()
        expected(rows).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_it_can_be_compiled_and_joined():
    def step(module):
        fit(torch.compile(model := ddp(module), backend="eager"))
        compiled = module[1].running_mean.clone()
        with model.join():
            for _ in range(3 - rank()):
                model(ROWS + rank()).sum().backward()
        with torch.no_grad():
            return compiled, outputs(model.eval(), 3)

    first, second = run(step, model := network())
    torch.testing.assert_close(first, second)
    torch.testing.assert_close(first[1], model(ROWS[:12]))


def test_it_stands_in_for_its_module():
    def step(module):
        model = ddp(module)
        assert isinstance(model, nn.parallel.DistributedDataParallel) and ddp(model) is model
        assert list(model.state_dict()) == list(module.state_dict())
        assert dict(model.named_parameters()).keys() == dict(module.named_parameters()).keys()
        model.load_state_dict({name: torch.zeros_like(value) for name, value in module.state_dict().items()})
        assert not model[0].weight.any()
        holder = nn.ModuleDict({"inner": model})
        holder.load_state_dict({name: torch.ones_like(value) for name, value in holder.state_dict().items()})
        assert "inner.0.weight" in holder.state_dict() and model[0].weight.all()
        model.seen += 1
        assert (
            len(model) == len(list(model.children())) == 3 and model.double().float()[0].weight.dtype is torch.float32
        )
        torch.save(model, file := io.BytesIO())
        assert b"torchferry" not in file.getvalue() and type(copy.deepcopy(model)) is nn.Sequential
        assert copy.deepcopy(model).seen == 1 and not hasattr(model, "missing")
        assert ddp(frozen := nn.Linear(1, 1).requires_grad_(False)) is frozen
        dist.barrier()
        return model

    model = network()
    model.seen = 0
    returned = run(step, model)[0]
    assert model.seen == 1
    torch.testing.assert_close(returned.eval()(ROWS), model.eval()(ROWS))
    assert list(returned.state_dict()) == list(model.state_dict())


def test_buffers_that_are_too_large_for_one_key_of_the_store_arrive_too():
    class Queue(nn.Linear):
        def forward(self, rows):
            self.keys.add_(self.training * (1 + rank()))
            return super().forward(rows)

    def step(module):
        fit(model := ddp(module), 1)
        model.eval()
        return module.keys.unique().tolist()

    (model := Queue(3, 1)).register_buffer("keys", torch.zeros(5 << 20))
    assert run(step, model) == [[1]] * 2


def test_a_rank_that_cannot_get_rank_0s_buffers_says_so():
    def step(model):
        torchferry._ddp._WAIT_FOR_BUFFERS /= 100
        model = ddp(model)
        if rank() == 1:
            more_without_gradients(model)
            model.eval()

    with pytest.raises(torchferry.FerryWarning, match="Rank 1 evaluates with its own buffers"):
        run(step)


def test_a_compiled_model_can_be_wrapped():
    def step(model):
        return torchferry.ddp(torch.compile(model, backend="eager"))(torch.ones(1, 2)).shape

    assert torchferry.launch(step, torch.nn.Linear(2, 3), nprocs=2, device="cpu") == [(1, 3)] * 2
