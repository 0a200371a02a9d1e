"""`rowwise`: each process calls the user's function on its own rows."""

import os
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchferry
from tests.parallel.support import APART, Net, assert_splits, compare, kept_apart, on_two, own_rows, train
from tests.support import output_of, run_script

SCALE = 1.0
ROWS = torch.randn(7, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


class Softened(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x, slope)
        return torch.from_numpy(np.tanh(x.detach().numpy() * slope.detach().numpy()) * SCALE)

    @staticmethod
    def backward(ctx, gradient):
        x, slope = (each.detach().numpy() for each in ctx.saved_tensors)
        inner = gradient.numpy() * (1 - np.tanh(x * slope) ** 2) * SCALE
        return torch.from_numpy(inner * slope), torch.from_numpy((inner * x).sum(0))


softened = torchferry.rowwise(Softened.apply)


def net(function):
    slope = nn.Parameter(torch.randn(4))
    return Net(lambda self, x: function(self, self.lin(x)), lin=nn.Linear(4, 4), slope=slope).double()


@torchferry.rowwise
def process_of(x):
    return torch.full((len(x),), os.getpid())


@pytest.mark.parametrize("nprocs", [2, 3])
def test_numpy_code_runs_in_each_process_forward_and_backward(nprocs):
    # A batch of four rows is as long as the weight, which must still not be cut.
    model = net(lambda self, h: self.lin(softened(h, self.slope)))
    model = assert_splits(model, [ROWS], [ROWS[:4]], [ROWS], nprocs=nprocs)
    assert len(process_of(model(ROWS)).unique()) == nprocs
    assert process_of(ROWS).tolist() == [os.getpid()] * 7


def test_it_starts_a_split_and_follows_the_users_globals(monkeypatch):
    def loop(model):
        results = []
        for scale in (1.0, 3.0):
            monkeypatch.setitem(globals(), "SCALE", scale)
            results.append(train(model, [ROWS]))
        return results

    assert_splits(Net(lambda self, x: softened(x, self.slope), slope=nn.Parameter(ROWS[0].clone())), loop=loop)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -SCALE


def test_a_global_that_changes_between_the_forward_and_the_backward_pass(monkeypatch):
    def loop(model):
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        loss = model(ROWS).square().sum()
        monkeypatch.setitem(globals(), "SCALE", 3.0)
        return torch.autograd.grad(loss, model.lin.weight)

    _, [warning] = compare(net(lambda self, h: torchferry.rowwise(Reversed.apply)(h)), loop=loop)
    assert "reads a value that has changed since the call" in warning
    with pytest.raises(RuntimeError, match="has changed since the call"), warnings.catch_warnings():
        warnings.simplefilter("ignore", torchferry.NotSplitWarning)
        loop(on_two(net(lambda self, h: softened(h, self.slope))))


def test_it_follows_the_environment(monkeypatch):
    scale = torchferry.rowwise(lambda x: torch.full((len(x),), int(os.environ.get("SCALE", 0))))
    rows = on_two(nn.Linear(4, 4).double())(ROWS)
    for value in (0, 2, 3, 0):
        monkeypatch.setenv("SCALE", str(value)) if value else monkeypatch.delenv("SCALE", raising=False)
        assert own_rows(found := scale(rows)) == (4,) and found.tolist() == [value] * 7


class WithAMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (nn.Linear(4, 4).double() for _ in range(3))
        self.register_buffer("table", ROWS.clone())

    @torchferry.rowwise(shared="centres")
    def inner(self, x, table, centres, *, more, power=1):
        x = self.second(x) + more["offsets"][0]
        return {"scores": x @ table.T @ torch.cdist(centres, centres) ** power, "rest": (None, x.argmax(1), x)}

    def forward(self, x):
        return self.inner(self.first(x), self.table, centres=ROWS.sin(), more={"offsets": [x.cos()]}, power=2)


def test_methods_nested_values_buffers_and_shared_arguments():
    model = assert_splits(WithAMethod(), [ROWS], [ROWS])
    assert model.unused.weight.grad is None and own_rows(model(ROWS)["scores"]) == (4, 7)


def test_a_weight_that_only_a_replicas_rows_use_gets_its_gradient():
    @torchferry.rowwise
    def routed(x, is_chosen, weight):
        return torch.where(is_chosen[:, None], x * weight, x) if is_chosen.any() else x * 1

    assert_splits(net(lambda self, h: routed(h, torch.arange(7) == 6, self.slope)), [ROWS])


def test_hooks_tensors_in_a_closure_and_a_second_backward():
    def forward(self, h):
        scale = self.slope.exp()
        return torchferry.rowwise(lambda x: (x * scale).sin() * self.slope)(h)

    def loop(model):
        model.slope.register_hook(lambda gradient: gradient * 2)
        (loss := model(ROWS).sum()).backward(retain_graph=True)
        [gradient] = torch.autograd.grad(loss, model.lin.weight, create_graph=True)
        gradient.square().sum().backward()
        return [each.grad for each in model.parameters()]

    assert_splits(net(forward), loop=loop)


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpoints(is_reentrant):
    def forward(self, h):
        return checkpoint(lambda x: self.lin(softened(self.lin(x), self.slope)), h, use_reentrant=is_reentrant)

    assert_splits(net(forward), [ROWS], [ROWS])


def test_autocast():
    def loop(model):
        with torch.autocast("cpu"):
            return model(ROWS.float())

    product = torchferry.rowwise(lambda x, weight: x.float() @ weight)
    assert_splits(net(lambda self, h: product(h, self.lin.weight)).float(), loop=loop, tolerance=2e-2)


def fills(x, out):
    out.numpy()[:] = x.detach().numpy() * 2
    return x.sin()


GENERATOR, WEIGHTS = np.random.default_rng(0), list(range(7))


def needs_the_caller(x, caller=os.getpid()):  # noqa: B008
    if os.getpid() != caller:
        raise OSError("not here")
    return x.sin()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, _: x.sum(), "returns something that does not have the rows"),
        (lambda x, _: (x, len(x)), "returns something that does not have the rows"),
        (lambda x, _: x + torch.rand_like(x), "draws random numbers"),
        (lambda x, _: x + GENERATOR.random(0).sum(), "cannot be sent to the replicas"),
        (lambda x, table: x @ table.T @ torch.ones(7, 4, dtype=x.dtype), "has raised RuntimeError"),
        (lambda x, _: x + ROWS[: len(x)], "uses the variable `ROWS`"),
        (lambda x, _: torch.stack([row * w for row, w in zip(x, WEIGHTS)]), "uses the variable `WEIGHTS`"),  # noqa: B905
        (lambda x, _: needs_the_caller(x), "has raised OSError('not here') in a replica"),
        (lambda x, _: x[:, :2], "returns its argument or a view of it"),
        (lambda x, _: x + torch.rand(()) if len(x) != 4 else x * 1, "has raised NotRowwise"),
        (lambda x, _: torch.tensor([0.75 if len(x) != 4 else 0] * len(x)) + x[:, 0].long(), "has raised RuntimeError"),
        (fills, "writes to a tensor that is not split"),
    ],
)
def test_what_cannot_be_called_on_parts_is_called_whole_and_says_why(function, reason):
    def forward(self, h):
        return torchferry.rowwise(function)(h, table := torch.ones_like(ROWS)), table, h

    _, [warning] = compare(net(forward), [ROWS], [ROWS])
    assert f"because the rowwise function `{function.__name__}` {reason.partition('.')[0]}" in warning


def test_a_write_to_split_rows_and_the_callers_side_effects_last():
    model, seen = on_two(nn.Linear(4, 4).double()), []
    out = torch.empty_like(h := model(ROWS))
    torchferry.rowwise(lambda x, out: seen.append(len(x)) or fills(x, out))(h, out)
    assert seen == [4] and own_rows(out) == (4, 4) and out.equal(h * 2)


def test_without_exact_random_each_process_draws_its_own():
    noisy = torchferry.rowwise(torch.rand_like)
    model = on_two(net(lambda self, h: noisy(h)), exact_random=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torchferry.NotSplitWarning)
        draws = [(torch.manual_seed(0), model(ROWS))[1] for _ in range(2)]
    assert draws[0].equal(draws[1]) and len(draws[0].unique()) == 28 and own_rows(model(ROWS)) == (4, 4)


def test_errors():
    @torchferry.rowwise
    def checks(x):
        if x.isnan().any():
            raise ValueError("not a number")
        return x + 1

    model = on_two(net(lambda self, h: checks(h)))
    for row in (6, None, 0, 6):  # before it has a plan, and after
        if row is not None:
            with pytest.raises(ValueError, match="not a number"):
                model(ROWS.index_fill(0, torch.tensor(row), torch.nan)).sum().item()
        else:
            assert own_rows(model(ROWS)) == (4, 4)
    with pytest.raises(TypeError, match=r"shared names 'tabel', but fills\(\) has no such argument"):
        torchferry.rowwise(shared="tabel")(fills)
    with pytest.raises(TypeError, match="`apply` of an autograd Function"):
        torchferry.rowwise(Softened)


def test_a_replicas_copy_has_the_state_that_the_callers_has_at_each_call():
    class Counter:
        count = 0

    state, model = {}, on_two(nn.Linear(4, 4).double())

    @torchferry.rowwise
    def counts(x):
        state["calls"] += 1
        return torch.full_like(x, state["calls"] + Counter.count)

    for Counter.count in (0, 10, 0, 0):
        state["calls"] = 0
        assert [counts(model(ROWS)).unique().item() for _ in range(2)] == [Counter.count + 1, Counter.count + 2]


TRITON = """
    import os, torch, torchferry, triton, triton.language as tl

    @triton.jit
    def twice(value):
        return value * 2

    @triton.jit
    def kernel(source, target, WIDTH: tl.constexpr):
        at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        tl.store(target + at, twice(tl.load(source + at)))

    @torchferry.rowwise
    def doubled(x):
        kernel[(len(x),)](x, out := torch.empty_like(x), x.shape[1])
        return out, torch.full((len(x),), os.getpid())

    if os.environ["TRITON_INTERPRET"] == "1":  # the only way to run one without a GPU
        model = torchferry.parallel(torch.nn.Linear(4, 4), nprocs=2, device="cpu")
        out, processes = doubled(h := model(torch.randn(6, 4)))
        print(out.equal(h * 2) and len(processes.unique()) == 2)
    else:
        copy = torchferry.loads(torchferry.dumps(kernel))
        print(copy is not kernel and copy.cache_key == kernel.cache_key)
"""


@pytest.mark.slow
@kept_apart("triton")
@pytest.mark.parametrize("is_interpreted", ["1", "0"])
def test_a_triton_kernel(tmp_path, is_interpreted):
    environment = {"PYTHONPATH": str(APART), "TRITON_INTERPRET": is_interpreted, "PYTHONWARNINGS": "error:Some of"}
    assert output_of(run_script(tmp_path, TRITON, ferry=False, env=environment)) == "True\n"


@pytest.mark.parametrize("kind", [list, np.array, lambda lengths: {"lengths": [*map(torch.tensor, lengths)]}])
def test_an_item_for_each_row_that_is_no_tensor_is_not_given_to_the_wrong_rows(kind):
    @torchferry.rowwise
    def sums(x, lengths):
        lengths = lengths["lengths"] if isinstance(lengths, dict) else lengths
        return torch.stack([row[:length].sum() for row, length in zip(x, lengths, strict=False)])

    _, [warning] = compare(net(lambda self, h: sums(h, kind([1, 2, 3, 4, 4, 3, 1]))), [ROWS])
    assert "as long as the batch" in warning


class Noisy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * torch.rand_like(gradient))


def test_a_backward_pass_that_draws_and_a_write_to_a_buffer():
    _, [warning] = compare(net(lambda self, h: torchferry.rowwise(Noisy.apply)(h)), [ROWS], [ROWS])
    assert "backward pass of the rowwise function `Noisy.apply` draws random numbers" in warning
    model = net(lambda self, h: torchferry.rowwise(lambda x: x * self.calls.add_(1).item())(h))
    model.register_buffer("calls", torch.zeros(()))
    _, [warning] = compare(model, [ROWS], [ROWS])
    assert "writes to a tensor that is not split" in warning


@pytest.mark.parametrize("overwrites_result", [False, True])
def test_overwriting_what_the_function_has_saved_raises(overwrites_result):
    h = on_two(nn.Linear(4, 4).double())(ROWS)
    result = torchferry.rowwise(torch.exp if overwrites_result else torch.sin)(h)
    (result if overwrites_result else h).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_variable_that_contains_itself():
    settings = {"scale": 2.0}
    settings["all"] = [settings]
    scaled = torchferry.rowwise(lambda x: x * settings["scale"])
    assert not compare(net(lambda self, h: scaled(h)), [ROWS])[1]
    settings["all"].append(bytes(len(ROWS)))
    _, [warning] = compare(net(lambda self, h: scaled(h)), [ROWS])
    assert "uses the variable `settings`" in warning
