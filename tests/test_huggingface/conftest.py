import pytest
import torch

from tests.test_huggingface.parts import forget_accelerate


@pytest.fixture(autouse=True, scope="package")
def _one_thread():
    """On models this small, more threads only wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    forget_accelerate()
