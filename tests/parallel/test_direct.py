"""A split begins wherever a parallel module's weights are applied, and not only in its `forward`."""

import copy
import json
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchferry
from tests.parallel.support import assert_shared_out, on_two, own_rows, steps


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.randn(6, 4)), nn.Sequential(nn.Dropout(), nn.Linear(4, 6))
        self.filters, self.table = nn.Parameter(torch.randn(2, 1, 3)), nn.Parameter(torch.randn(9, 4))


USES = {
    "a submodule": lambda model, x: model.up(x[:, :4]),
    "forward itself": lambda model, x: model.up[1].forward(x[:, :4]),
    "matmul": lambda model, x: x @ model.down,
    "a view of the weight": lambda model, x: F.linear(x, model.down.T),
    "from the left": lambda model, x: torch.mm(model.down.T, x.T).T,
    "einsum": lambda model, x: torch.einsum("bi,ij->bj", x, model.down),
    "convolution": lambda model, x: F.conv1d(x[:, None], model.filters, padding="same"),
    "embedding": lambda model, x: F.embedding(x.argmax(1), model.table) @ model.down.T.exp(),
}


@pytest.mark.parametrize("name", USES)
def test_what_uses_the_weights_is_shared_out(name):
    def loop(model):
        return steps(model, lambda model: USES[name](model, torch.randn(8, 6, dtype=torch.float64)).sin().mean())

    assert_shared_out(lambda: Coder().double(), loop)


def test_under_autocast_and_for_what_is_added_later():
    model, x = on_two(Coder()), torch.randn(8, 6)
    model.up.append(nn.Sequential(nn.Linear(6, 2)))
    model.late = nn.Parameter(torch.randn(6, 3))
    with torch.autocast("cpu"):
        results = [x @ model.late, model.up[2][0](x)]
    assert [(own_rows(each), each.dtype) for each in results] == [((4, 3), torch.bfloat16), ((4, 2), torch.bfloat16)]


def test_other_tensors_copies_and_kernels_are_left_alone():
    model, x = on_two(Coder()), torch.randn(8, 6)
    results = [x @ x.T, x @ copy.deepcopy(model).down, model.down.T @ model.down, nn.Linear(6, 2)(x)]
    results.append(F.bilinear(x[:, :1], x[:, :3], model.filters))  # its kernel calls `bmm` itself
    results.append(torch.vmap(lambda row: row @ model.down)(x))
    (thread := threading.Thread(target=lambda: results.append(x @ model.down))).start()
    thread.join()
    torchferry.parallel(model, nprocs=1, device="cpu")
    results += x @ model.down, model.up(x[:, :4])
    assert [type(each) for each in results] == [torch.Tensor] * 9


def test_parameters_can_still_be_swapped_and_control_flow_still_runs():
    model, x = on_two(Coder()), torch.randn(8, 6)
    torch.utils.swap_tensors(model.down, nn.Parameter(torch.ones(6, 4)))
    torch.testing.assert_close(x @ model.down, x.sum(1, keepdim=True).expand(8, 4))
    assert torch.cond(x.abs().sum() > 0, torch.sin, torch.cos, [x]).equal(x.sin())


def test_a_summary_can_be_asked_for_and_begun_anew():
    torchferry.summary(reset=True)
    coder = on_two(Coder())
    coder.up(torch.randn(8, 4)).sum().backward()
    summary = torchferry.summary(reset=True)
    assert summary.models == [{"name": "coder", "split_calls": 1, "small_calls": 0}] and summary.shared > 0.5
    assert json.loads(summary.to_json())["seconds"] == summary.seconds and "split: coder, 1 call" in repr(summary)
    assert torchferry.summary().models == []


def test_a_weights_gradient_is_shared_out_although_the_graph_holds_no_split_tensor():
    def loop(model):
        return steps(model, lambda model: torch.zeros(32, 4).add_(model(torch.randn(32, 6))).square().mean())

    assert_shared_out(lambda: nn.Linear(6, 4), loop, tolerance=1e-5, warnings_about=["add_"])


def test_a_function_of_the_weights_can_be_traced():
    model, x = on_two(Coder()), torch.randn(8, 6)
    traced = torch.jit.trace(lambda x, weight: x @ weight, (x, model.down))
    torch.testing.assert_close(traced(x, model.down), x @ model.down.detach())
