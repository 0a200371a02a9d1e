import gc

import pytest
import torch
from torch import nn

import torchferry


@pytest.fixture(scope="module", autouse=True)
def _replicas():
    """One module keeps them up for a file's tests."""
    models = [torchferry.parallel(nn.Linear(1, 1), nprocs=count, device="cpu") for count in (2, 3)]
    for model in models:
        model(torch.ones(6, 1))
    yield
    del model, models[:]
    gc.collect()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
