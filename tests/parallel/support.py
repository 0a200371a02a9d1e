"""Runs the same loop on a model and on a parallel copy of it, and compares all that the loop can see."""

import copy
import pathlib
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import torchferry
from torchferry._parallel import registry, tensor

#: `scripts/environment` puts packages here that other libraries must not find. A test adds it to a worker's path.
APART = pathlib.Path(sys.prefix, "apart")


def kept_apart(package):
    return pytest.mark.skipif(not (APART / package).exists(), reason=f"scripts/environment has not installed {package}")


class Net(nn.Module):
    """A module of these layers, whose forward pass is `function(self, ...)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def on_two(model, **options):
    return torchferry.parallel(model, nprocs=2, device="cpu", **options)


def split_calls(model):
    """How many calls have shared out any work."""
    return registry.settings_of(model).report.calls


def replicas_of(model):
    return registry.settings_of(model).replicas


def own_rows(split):
    """The shape of what this process has of a tensor, which must be split."""
    assert tensor.is_split(split)
    return tuple(split._ferry_storage.local.shape)


def train(model, *batches, mode=True):
    """For each batch the outputs and all gradients, and at the end the weights and the buffers."""
    optimizer, seen = torch.optim.SGD(model.train(mode).parameters(), lr=0.01), []
    for batch in batches:
        args = tree_map_only(torch.Tensor, lambda each: each.clone().requires_grad_(each.is_floating_point()), batch)
        outputs = [each for each in tree_leaves(model(*args)) if torch.is_tensor(each)]
        optimizer.zero_grad()
        weights = lambda each: torch.linspace(1, 2, each.numel(), device=each.device).view(each.shape)
        sum((each.sin() * weights(each)).mean() for each in outputs if each.requires_grad).backward()
        leaves = [*model.parameters(), *filter(torch.is_tensor, tree_leaves(args))]
        seen.append([[each.detach().cpu() for each in outputs], [on_cpu(each.grad) for each in leaves]])
        optimizer.step()
    with torch.inference_mode():
        seen.append([each.cpu() for each in tree_leaves(model.eval()(*batches[0])) if torch.is_tensor(each)])
    return seen, [each.cpu() for each in model.state_dict().values()]


def on_cpu(gradient):
    return gradient if gradient is None else gradient.to("cpu", copy=True)


def compare(model, *batches, loop=train, nprocs=2, device="cpu", tolerance=None, **options):
    """Returns the parallel copy and the warnings about it."""
    alone, together = copy.deepcopy(model), torchferry.parallel(copy.deepcopy(model), nprocs=nprocs, device=device)
    torch.manual_seed(0)
    expected = loop(alone, *batches, **options), torch.rand(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", torchferry.FerryWarning)
        torch.manual_seed(0)
        actual = loop(together, *batches, **options), torch.rand(1)
    is_double = any(each.dtype is torch.float64 for each in model.parameters())
    tolerance = tolerance or (1e-7 if is_double else 2e-4)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return together, [str(each.message) for each in caught if issubclass(each.category, torchferry.FerryWarning)]


def assert_splits(model, *batches, **options):
    together, warned = compare(model, *batches, **options)
    assert not warned and split_calls(together), warned
    return together


def multiplications(function, *args):
    """The result, and the multiplications that this process has done for it, by torch's profiler."""

    def own(event):  # a split operator's event has the whole batch's shapes, and the real one is inside it
        return sum(map(own, event.cpu_children)) or (event.flops if event.name.endswith("mm") else 0)

    def of_convolutions(event):
        if (inner := sum(map(of_convolutions, event.cpu_children))) or event.name != "aten::convolution":
            return inner
        rows, weight = (torch.Size(each) for each in event.input_shapes[:2])
        return 2 * rows.numel() // rows[1] * weight.numel()

    with torch.profiler.profile(with_flops=True, record_shapes=True) as profile:
        result = function(*args)
    return result, sum(own(each) + of_convolutions(each) for each in profile.events() if each.cpu_parent is None)


def assert_shared_out(make, loop, *, nprocs=2, least=0.8, tolerance=1e-7, warnings_about=()):
    """`loop(model)` gives one device's results, and the replicas do at least `least` of their part of the products."""
    outcomes = []
    for count in (1, nprocs):
        torch.manual_seed(0)
        model = torchferry.parallel(make(), nprocs=count, device="cpu")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", torchferry.FerryWarning)
            outcomes.append((*multiplications(loop, model), torch.rand(1)))
    (expected, whole, draw), (actual, own, own_draw) = outcomes
    torch.testing.assert_close((actual, own_draw), (expected, draw), rtol=tolerance, atol=tolerance)
    warned = [str(each.message) for each in caught if issubclass(each.category, torchferry.FerryWarning)]
    assert all(any(word in each for word in warnings_about) for each in warned), warned
    assert least <= (1 - own / whole) / (1 - 1 / nprocs) <= 1.1, (own, whole)


def steps(model, loss_of, count=2):
    """The losses of a few steps, and the state after them."""
    optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=0.01), []
    for _ in range(count):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict()
