import pytest
import torch
from torch import nn

import torchferry
from tests import leaks
from torchferry._parallel import replicas


@pytest.fixture(scope="module", autouse=True)
def _replicas():
    """One module keeps them up for a file's tests."""
    before = leaks.snapshot()
    models = [torchferry.parallel(nn.Linear(1, 1), nprocs=count, device="cpu") for count in (2, 3)]
    for model in models:
        model(torch.ones(6, 1))
    yield
    # A hook that keeps its own gradients is in a cycle that is never collected, as on one device, and keeps them up.
    for each in replicas.running():
        each._give_up("their tests have ended.")
    assert not leaks.since(before)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
