import pytest

import torchferry


@pytest.fixture
def ranks():
    with torchferry.Ranks(2, device="cpu") as ranks:
        yield ranks
