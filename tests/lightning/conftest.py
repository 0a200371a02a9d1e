import pytest


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(in_empty_folder):
    """A trainer writes its logs and checkpoints into the working folder."""
