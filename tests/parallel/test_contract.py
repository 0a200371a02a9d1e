"""The module stays the user's, the replicas follow it, and what cannot be split runs whole."""

import copy
import dataclasses
import io
import multiprocessing
import os
import pickle
import re
import signal
import sys
import threading
import time
import types

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchferry
from tests.parallel.support import Net, assert_splits, compare, split_calls, train
from tests.support import is_gone, until

ROWS = torch.linspace(-1, 1, 24).view(6, 4)
SCALE, SETTINGS = 1.0, types.ModuleType("settings_of_a_library")


def on_two(model):
    return torchferry.parallel(model, nprocs=2, device="cpu")


def net(function, **more):
    return Net(function, lin=nn.Linear(4, 4), **more)


def test_each_process_computes_its_own_rows_and_only_the_caller_prints(tmp_path, capfd):
    def forward(self, x):
        print("shape", tuple(x.shape))
        (tmp_path / str(os.getpid())).write_text(str(len(x.local)))
        return self.lin(x)

    on_two(net(forward))(torch.ones(5, 4))
    assert sorted(each.read_text() for each in tmp_path.iterdir()) == ["2", "3"]
    assert capfd.readouterr().out == "shape (5, 4)\n" and not torch.distributed.is_initialized()


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 2), lambda: nn.GRU(4, 2)], ids=["plain", "own __getstate__"])
def test_it_is_still_the_users_module(make):
    model = make()
    assert on_two(model) is model and model.state_dict().keys() == make().state_dict().keys()
    model(ROWS.view(1, 6, 4).transpose(0, 1))
    torch.save(model, file := io.BytesIO())
    assert b"torchferry" not in file.getvalue() + pickle.dumps(model)
    assert copy.deepcopy(model)._compiled_call_impl is None
    assert torchferry.parallel(model, nprocs=1)._compiled_call_impl is None


def test_replicas_follow_whatever_changes_between_calls(monkeypatch):
    def loop(model):
        factor, model.table = 1.0, np.ones(4)
        model.function = lambda self, x: (
            self.lin(x) * factor * SCALE * SETTINGS.gain + torch.tensor(self.table) + model.offset
        )
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        SETTINGS.gain = 1.0
        seen = [model(ROWS)]
        for change in (
            lambda: model.lin.weight.data.mul_(2),
            lambda: setattr(model.lin.bias, "data", torch.ones(4)),
            lambda: model.offset.add_(1),
            lambda: model.table.fill(3),
            lambda: globals().update(SCALE=2.0),
            lambda: setattr(SETTINGS, "gain", 5.0),
            lambda: setattr(model, "lin", nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))),
            model.eval,
        ):
            change()
            seen.append(model(ROWS))
        factor = 7.0
        with torch.autocast("cpu", torch.bfloat16):
            seen += model(ROWS), model(ROWS)
        return seen, model(ROWS).requires_grad, model.requires_grad_(False)(ROWS).requires_grad

    assert split_calls(assert_splits(net(None, offset=torch.zeros(4)), loop=loop)) == {"Net": 13}


def test_gradient_hooks_retained_graphs_and_second_derivatives():
    def loop(model):
        seen, x = [], ROWS.clone().requires_grad_()
        model.lin.weight.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
        model.lin.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
        loss = model(x).square().sum() + checkpoint(model, x * 2, use_reentrant=False).sum()
        [slope] = torch.autograd.grad(loss, x, create_graph=True)
        slope.square().sum().backward(retain_graph=True)
        loss.backward()
        (once := model(x).sum()).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            once.backward()
        return seen, x.grad

    assert_splits(net(lambda self, x: self.norm(self.lin(x).tanh()), norm=nn.LayerNorm(4)), loop=loop)


@dataclasses.dataclass
class Batch:
    rows: torch.Tensor
    name: str


def test_inputs_and_outputs_keep_their_classes_and_their_identity():
    def forward(self, batch):
        return (
            batch,
            Batch(h := self.lin(batch.rows), batch.name),
            h.max(1),
            torch.distributions.Normal(h, 1, validate_args=False),
            self.lin.bias,
        )

    model, batch = on_two(net(forward)), Batch(ROWS, "a")
    same, new, largest, normal, bias = model(batch)
    assert same is batch and batch.rows is ROWS and bias is model.lin.bias and split_calls(model) == {"Net": 1}
    torch.testing.assert_close([new.rows, largest.values, normal.mean], [h := model.lin(ROWS), h.amax(1), h])


def test_dropout_differs_by_row_repeats_with_the_seed_and_is_recomputed_alike():
    def masks():
        torch.manual_seed(1)
        (output := model(torch.ones(8, 4))).sum().backward()
        return output != 0

    model = on_two(
        Net(
            lambda self, x: checkpoint(self.body, x, use_reentrant=False),
            body=nn.Sequential(nn.Linear(4, 64), nn.Dropout()),
        )
    )
    first = masks()
    assert model.body[0].bias.grad.equal(first.sum(0) * 2.0)
    assert len(first.unique(dim=0)) == 8 and masks().equal(first)


def keeps(self, x):
    self.norm(x)
    self.last = self.lin(x)
    return self.last


def mixes_later(self, x):
    h = self.norm(self.lin(x))
    return h if self.norm.num_batches_tracked < 2 else h[:1] + h


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (mixes_later, r"`slice` needs all the rows at once, at test_contract.py:\d+: return h if"),
        (keeps, r"keeps an activation in `last`, at test_contract.py:\d+: self.last = "),
        (lambda self, x: self.lin(x) + self.lin.bias.data.mul_(0.5), "`mul_` changes a parameter in place"),
        (lambda self, x: self.lin(x) + x.detach().numpy().sum().item(), "splitting it raised RuntimeError"),
        (lambda self, x: self.lin(x) * (2 if os.getpid() == self.pid else 3), "a replica did not compute what"),
        (lambda self, x: self.lin(x) * torch.tensor(os.getpid() == self.pid), "a replica did not compute what"),
    ],
    ids=["mixes", "keeps", "writes", "numpy", "other number", "other tensor"],
)
def test_what_cannot_be_split_runs_whole_with_one_warning(forward, reason):
    model, [warning] = compare(net(forward, norm=nn.BatchNorm1d(4), pid=os.getpid()), *[[ROWS]] * 3)
    assert re.search(f"`Net` runs whole.*{reason}", warning) and "Net.lin" in split_calls(model)


def test_hooks_breakpoints_and_changed_arguments_get_whole_tensors(monkeypatch):
    def loop(model):
        seen, batch = [], {"x": ROWS.clone()}
        monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(sys._getframe(1).f_locals["x"].tolist()))
        model.a.register_forward_hook(lambda module, inputs, output: seen.append(output))
        model.b.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs))
        model(batch).sum().backward()
        return seen, batch

    def stops(self, x):
        breakpoint()
        return self.lin(x)

    def forward(self, batch):
        batch["y"] = self.c(batch["x"].mul_(2))
        return self.b(self.a(batch["y"]))

    _, [warning] = compare(Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=net(stops)), loop=loop)
    assert "backward hook" in warning
    _, [warning] = compare(
        net(lambda self, batch: batch.update(y=self.lin(batch["x"]))),
        loop=lambda model: (model(batch := {"x": ROWS}), batch),
    )
    assert "changes an object that it is given" in warning


def test_a_tensor_from_another_graph_gets_its_gradient():
    def loop(model):
        model.context = (source := torch.ones(4, requires_grad=True)) * 2
        model(ROWS).sum().backward()
        return source.grad

    assert (
        "neither an input nor one of its weights"
        in compare(net(lambda self, x: self.lin(x) * self.context), loop=loop)[1][0]
    )


def test_small_batches_lazy_layers_threads_and_what_cannot_be_sent():
    model = net(lambda self, x: self.lazy(self.lin(x)), lazy=nn.LazyLinear(2))
    assert_splits(model, *([ROWS[:count]] for count in (4, 1, 2, 3, 6, 0)), nprocs=3)
    model.unused, results = (n for n in ()), {}
    on_two(model)(ROWS)
    threads = [threading.Thread(target=lambda n=n: results.update({n: model(ROWS * n)})) for n in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    torch.testing.assert_close(results, {n: model.lazy(model.lin(ROWS * n)) for n in range(4)})
    assert split_calls(model) == {"Net": 4}


def test_an_error_in_a_replica_a_death_and_ctrl_c_leave_the_next_call_working():
    def forward(self, x, mishap=None):
        h = self.norm(self.lin(x))
        if mishap and multiprocessing.current_process().name == "Rank-0":
            mishap(self.caller)
        return h

    def loop(model):
        for error, mishap in (
            []
            if model._compiled_call_impl is None
            else [
                (ZeroDivisionError, lambda _: 1 / 0),
                (KeyboardInterrupt, lambda caller: (time.sleep(0.2), os.kill(caller, signal.SIGINT), time.sleep(0.2))),
                (torchferry.RankError, lambda _: os._exit(3)),
            ]
        ):
            with pytest.raises(error):
                model(ROWS, mishap)
        return train(model, [ROWS])

    assert_splits(net(forward, norm=nn.BatchNorm1d(4), caller=os.getpid()), loop=loop, nprocs=4)


def test_an_error_of_the_model_is_its_own():
    model = on_two(nn.Embedding(3, 2))
    for tokens in ([0, 0, 0, 9], [9, 0, 0, 0]):
        with pytest.raises(IndexError):
            model(torch.tensor(tokens))
    assert model(torch.zeros(4, dtype=torch.long)).shape == (4, 2) and split_calls(model) == {"Embedding": 1}


def test_a_replica_that_dies_before_the_backward_pass():
    model = torchferry.parallel(nn.Linear(4, 1), nprocs=4, device="cpu")
    loss = model(ROWS).sum()
    child, *_ = model._compiled_call_impl._mirror.replicas.ranks.processes().values()
    psutil.Process(child.worker.pid).kill()
    until(lambda: is_gone(child.worker.pid))
    with pytest.raises(torchferry.RankError, match="rank 1 was killed by SIGKILL"):
        loss.backward()
    model(ROWS).sum().backward()
    assert model.bias.grad.item() == 6 and split_calls(model) == {"Linear": 2}


def test_bad_input():
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not a function"):
        torchferry.parallel(train)
    with pytest.raises(ValueError, match="needs a GPU for each rank"):
        torchferry.parallel(nn.Linear(1, 1), nprocs=99, device="cuda")


def test_giving_up_is_not_silent_when_the_other_dimension_is_too_short():
    model, [warning] = compare(net(lambda self, x: self.lin(x).flip(0)), [torch.randn(6, 1, 4)])
    assert "`flip`" in warning and list(split_calls(model)) == ["Net.lin"]


def test_a_backward_pass_sees_the_weights_that_one_device_would():
    def loop(model):
        first = model(x := ROWS.clone().requires_grad_()).square().sum()
        model.lin.weight.data.mul_(3)
        earlier, model.lin = model.lin, nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 4))
        (first + model(x).sum()).backward()
        return x.grad, earlier.weight.grad

    assert_splits(net(lambda self, x: self.lin(x)), loop=loop)
