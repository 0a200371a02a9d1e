"""Runs the same loop on a model and on a parallel copy of it, and compares all that the loop can see."""

import copy
import warnings

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import torchferry
from torchferry._parallel import module, tensor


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
    return module.settings_of(model).report.calls


def replicas_of(model):
    return module.settings_of(model).replicas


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
