"""A program cannot tell that it is split: its Python runs once, on the user's own module, with one autograd graph."""

import copy
import dataclasses
import gc
import io
import os
import pickle
import re
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchferry
from tests.parallel.support import Net, assert_splits, compare, on_two, own_rows, replicas_of, split_calls
from tests.support import is_gone, until

ROWS = torch.linspace(-1, 1, 24).view(6, 4)


def net(function, **more):
    return Net(function, lin=nn.Linear(4, 4), **more)


def test_the_python_runs_once_and_this_process_computes_only_its_rows(capfd):
    def forward(self, x):
        print(os.getpid(), tuple(x.shape), own_rows(h := self.lin(x)), tuple(h.shape))
        return h

    assert own_rows(on_two(net(forward))(torch.ones(5, 4)).exp()) == (3, 4)
    assert capfd.readouterr().out == f"{os.getpid()} (5, 4) (3, 4) (5, 4)\n" and not torch.distributed.is_initialized()


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 2), lambda: nn.GRU(4, 2)], ids=["plain", "own __getstate__"])
def test_it_is_still_the_users_module(make):
    model, x = make(), ROWS.view(6, 1, 4).expand(6, 3, 4)
    assert on_two(model) is model and vars(model).keys() == vars(make()).keys()
    first = lambda result: result[0] if isinstance(result, tuple) else result
    assert type(first(model(x))) is not torch.Tensor
    torch.save(model, file := io.BytesIO())
    assert b"torchferry" not in file.getvalue() + pickle.dumps(model)
    vars(by_hand := object.__new__(type(model))).update(vars(model))
    for each in (copy.deepcopy(model), copy.copy(model), by_hand, torchferry.parallel(model, nprocs=1)):
        assert type(first(each(x))) is torch.Tensor


def test_replicas_follow_a_weight_however_it_is_written():
    def loop(model):
        views = model.lin.weight.detach().numpy(), np.from_dlpack(model.lin.bias.detach())
        model.table, optimizer = np.ones(50_000, np.float32), torch.optim.Adam(model.parameters(), fused=True)
        seen = [model(ROWS)]
        for change in (
            lambda: model.lin.weight.data.mul_(2),
            lambda: views[0].__setitem__((3, 3), 5),
            lambda: views[1].flags.writeable and views[1].__setitem__(2, -3),  # it is read-only with torch 2.6
            lambda: model.table.__setitem__(12_345, 0),
            lambda: (seen[0].data.clone(), model(ROWS).sum().backward(), optimizer.step()),
            lambda: setattr(model.lin.bias, "data", torch.ones(4)),
            lambda: setattr(model, "lin", nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))),
            model.eval,
        ):
            change()
            seen.append(model(ROWS))
        with torch.autocast("cpu", torch.bfloat16):
            seen += model(ROWS), model(ROWS)
        return [each[:, 12_340:12_350] for each in seen]

    assert_splits(net(lambda self, x: self.lin(x).sum(1, keepdim=True) * torch.from_numpy(self.table)), loop=loop)


def test_a_backward_pass_sees_the_weights_that_one_device_would():
    def loop(model):
        first = model(x := ROWS.clone().requires_grad_()).square().sum()
        model.lin.weight.data.mul_(3)
        first.backward()
        return x.grad

    assert_splits(net(lambda self, x: self.lin(x)), loop=loop)


def test_replicas_follow_the_default_dtype():
    def loop(model):
        torch.set_default_dtype(torch.float64)
        try:
            return model(ROWS)
        finally:
            torch.set_default_dtype(torch.float32)

    assert_splits(net(lambda self, x: (self.lin(x) > 0).long() / 3 * 1e12 - 333_333_333_333), loop=loop)


def test_hooks_retained_graphs_and_second_derivatives():
    def loop(model):
        seen, x = [], ROWS.clone().requires_grad_()
        model.lin.weight.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
        model.lin.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.clone()))
        model.norm.register_full_backward_hook(lambda module, inputs, outputs: seen.extend(inputs))
        model.lin.register_forward_hook(lambda module, inputs, output: seen.append(output) or output.retain_grad())
        loss = model(x).square().sum() + checkpoint(model, x * 2, use_reentrant=False).sum()
        [slope] = torch.autograd.grad(loss, x, create_graph=True)
        slope.square().sum().backward(retain_graph=True)
        loss.backward()
        (once := model(x).sum()).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            once.backward()
        assert {type(each.grad) for each in (x, *model.parameters())} == {torch.Tensor}
        return seen, seen[0].grad, x.grad

    together, _ = compare(net(lambda self, x: self.norm(self.lin(x).tanh()), norm=nn.LayerNorm(4)), loop=loop)
    assert split_calls(together) == 3


def by_weights(model, function):
    return function(lambda weights, x: torch.func.functional_call(model, weights, (x,)).square().sum())


def forward_mode(model):
    with torch.autograd.forward_ad.dual_level():
        output = model(torch.autograd.forward_ad.make_dual(ROWS, ROWS.flip(0)))
        return tuple(torch.autograd.forward_ad.unpack_dual(output))


@pytest.mark.parametrize(
    "loop",
    [
        lambda model: torch.func.grad(lambda x: model(x).sum())(ROWS),
        lambda model: by_weights(model, torch.func.grad)(dict(model.named_parameters()), ROWS),
        lambda model: torch.vmap(by_weights(model, torch.func.grad), (None, 0))(
            dict(model.named_parameters()), ROWS.view(2, 3, 4)
        ),
        lambda model: torch.vmap(model)(ROWS.view(3, 2, 4)),
        lambda model: torch.vmap(torch.sin, 1)(model(ROWS)),
        lambda model: torch.func.jacrev(model)(ROWS),
        lambda model: torch.func.jacfwd(model)(ROWS),
        lambda model: torch.func.hessian(lambda x: model(x).sum())(ROWS),
        lambda model: torch.autograd.functional.jacobian(model, ROWS, vectorize=True),
        forward_mode,
    ],
    ids=["grad", "weights", "per sample", "vmap", "vmap after", "jacrev", "jacfwd", "hessian", "jacobian", "dual"],
)
def test_function_transforms(loop):
    assert split_calls(compare(net(lambda self, x: self.lin(self.lin(x).tanh()).sin()), loop=loop)[0])


@dataclasses.dataclass
class Batch:
    rows: torch.Tensor
    name: str


def test_inputs_and_outputs_keep_their_classes_and_their_identity():
    def forward(self, batch):
        assert batch.rows is ROWS
        return batch, Batch(h := self.lin(batch.rows), batch.name), h.max(1), torch.distributions.Normal(h, 1)

    model, batch = on_two(net(forward)), Batch(ROWS, "a")
    same, new, largest, normal = model(batch)
    assert same is batch and own_rows(new.rows) == (3, 4)
    torch.testing.assert_close([new.rows, largest.values, normal.mean], [h := model.lin(ROWS), h.amax(1), h])


def test_a_view_that_changes_its_shape_in_place_and_is_then_written_to():
    def forward(self, x):
        return self.lin(x).transpose_(1, 2).mul_(x[0, :, 0]), self.lin(x[:, :1]).squeeze_(1).relu_()

    assert_splits(net(forward), [torch.randn(6, 4, 4)])


def masks(model):
    torch.manual_seed(1)
    model.zero_grad()
    (output := model(torch.ones(8, 4))).sum().backward()
    return output != 0


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_draws_that_are_not_exact_differ_by_row_repeat_with_the_seed_and_are_recomputed_alike(is_reentrant):
    def forward(self, x):
        def block(h):
            return F.dropout(h)

        h = self.lin(x)
        output = checkpoint(block, h, use_reentrant=is_reentrant)
        h.data_ptr()  # the checkpoint finds its input whole, and must still draw as it did
        return output

    exact = Net(forward, lin=nn.Linear(4, 64))
    model = on_two(copy.deepcopy(exact), exact_random=False)
    with pytest.warns(torchferry.NotSplitWarning):
        first = masks(model)
    assert model.lin.bias.grad.equal(first.sum(0) * 2.0)
    assert len(first.unique(dim=0)) == 8 and masks(model).equal(first)
    assert not first.equal(same := masks(exact)) and exact.lin.bias.grad.equal(same.sum(0) * 2.0)


def test_a_generator_of_the_scripts_own_gives_one_devices_numbers():
    def loop(model):
        model.generator = torch.Generator().manual_seed(3)
        return model(ROWS), model.generator.get_state()

    compare(net(lambda self, x: torch.bernoulli(self.lin(x).sigmoid(), generator=self.generator)), loop=loop)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda h: h - h.median(0).values, "`median` needs all the rows at once"),
        (lambda h: h[:1] + h, "`slice` needs all the rows at once"),
        (lambda h: h + h.histc(4), "torchferry has no rule to split `histc`"),
        (lambda h: h + h.detach().numpy().sum().item(), "`numpy` needs the whole tensor in one device's memory"),
    ],
    ids=["mixes", "takes a row", "no rule", "numpy"],
)
def test_what_needs_all_the_rows_gets_them_with_one_warning_and_work_is_split_again(function, reason):
    model, [warning] = compare(net(lambda self, x: self.lin(function(self.lin(x)))), *[[ROWS]] * 3)
    assert re.fullmatch(
        rf"Some of the work of `Net` .*because {reason}, at test_contract.py:\d+: \(lambda h: .*", warning, re.S
    )
    assert ("@torchferry.rowwise" in warning) == ("numpy" in reason)
    assert own_rows(model(ROWS)) == (3, 4)


def test_the_warning_points_at_the_users_line_and_spares_what_costs_little():
    with pytest.warns(torchferry.NotSplitWarning, match="`flip`") as caught:
        on_two(net(lambda self, x: self.lin(x).flip(0)))(ROWS)
    assert caught[0].filename == __file__
    wide = Net(lambda self, x: self.lin(x)[:, 0].flip(0), lin=nn.Linear(4, 400))
    assert not compare(wide, loop=lambda model: model(ROWS).detach().numpy())[1]


def test_a_layer_without_a_rule_is_not_silent():
    _, [warning] = compare(nn.EmbeddingBag(5, 4), loop=lambda model: model(torch.ones(6, 1, dtype=torch.long)))
    assert "no rule to split `_embedding_bag`" in warning


def test_small_batches_lazy_layers_and_threads():
    model = net(lambda self, x: self.lazy(self.lin(x)), lazy=nn.LazyLinear(2))
    assert_splits(model, *([ROWS[:count]] for count in (4, 1, 2, 3, 6, 0)), nprocs=3)
    on_two(model)(ROWS)
    results = {}

    def work(n):
        for _ in range(20):
            results[n] = torch.autograd.grad(model(ROWS * n).square().sum(), model.lin.weight)

    threads = [threading.Thread(target=work, args=[n]) for n in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    loss = lambda n: model.lazy(model.lin(ROWS * n)).square().sum()
    torch.testing.assert_close(results, {n: torch.autograd.grad(loss(n), model.lin.weight) for n in range(4)})


def test_modules_on_different_numbers_of_processes_feed_each_other():
    def loop(model):
        other = torchferry.parallel(copy.deepcopy(model), nprocs=3 if model is not alone else 1, device="cpu")
        (output := other(model(ROWS)) * model(ROWS)).sum().backward()
        return output, model.weight.grad, other.weight.grad

    alone = nn.Linear(4, 4)
    torch.testing.assert_close(loop(on_two(copy.deepcopy(alone))), loop(alone))


def test_an_error_has_the_sizes_of_one_device():
    with pytest.raises(RuntimeError, match=r"\(6x4 and 3x2\)"):
        on_two(nn.Sequential(nn.Linear(4, 4), nn.Linear(3, 2)))(ROWS)


def test_whatever_records_operators_sees_all_of_them():
    model = on_two(nn.Linear(4, 4))
    with FlopCounterMode(display=False) as counter:
        model(ROWS)
    assert counter.get_total_flops() == 2 * 6 * 4 * 4
    recordings = [torch.jit.trace(model, ROWS, check_trace=False), torch.fx.symbolic_trace(model)]
    recordings.append(torch.export.export(model, (ROWS,)).module())
    assert split_calls(model) == 0
    for recorded in recordings:
        torch.testing.assert_close(recorded(ROWS), F.linear(ROWS, model.weight.detach(), model.bias.detach()))


def test_compiled_code_and_scripted_code_take_split_tensors():
    def loop(model):
        step = torch.compile(lambda x: model(x).square(), backend="aot_eager")
        loss = torch.compile(lambda y: (y * 2).sum(), backend="aot_eager")
        return torch.autograd.grad(
            loss(step(ROWS)) + torch.compile(model, backend="aot_eager")(ROWS).sum(), model.lin.bias
        )

    try:
        assert split_calls(compare(net(lambda self, x: torch.jit.script(nn.Tanh())(self.lin(x))), loop=loop)[0]) == 2
    finally:
        torch.compiler.reset()


def test_replicas_end_with_their_last_module_and_tensor():
    model = torchferry.parallel(nn.Linear(4, 4), nprocs=4, device="cpu")
    output, pids = model(ROWS).detach(), replicas_of(model).pids()
    del model
    gc.collect()
    assert output.sum().isfinite() and not any(map(is_gone, pids))
    del output
    gc.collect()
    until(lambda: all(map(is_gone, pids)))


def test_bad_input():
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not a function"):
        torchferry.parallel(net)
    with pytest.raises(ValueError, match="needs a GPU for each rank"):
        torchferry.parallel(nn.Linear(1, 1), nprocs=99, device="cuda")


@pytest.mark.parametrize(
    "layer", [nn.Identity(), nn.BatchNorm1d(4), nn.Dropout()], ids=lambda each: type(each).__name__
)
def test_a_step_leaves_no_tensor_to_the_garbage_collector(layer):
    """The collector counts objects and not bytes, so a cycle would keep the gradients of many steps."""
    model = on_two(nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 2)))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        for _ in range(2):
            (loss := model(ROWS).square().mean()).backward()
        optimizer.step()
        return loss.item(), model(ROWS).tolist()

    step()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step()
        step()
        gc.collect()
        assert not [each for each in gc.garbage if issubclass(type(each), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
