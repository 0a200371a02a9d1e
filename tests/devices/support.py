"""A device test runs in a process of its own, where the accelerator has not been touched."""

import functools
import importlib
import os

import pytest
import torch

from tests.support import in_worker
from torchferry._devices import accelerator

#: `scripts/check-device` sets this where it has found a real accelerator.
IS_REAL = os.environ.get("TORCHFERRY_TESTS_DEVICE", "sim") != "sim"


def _marked(test, is_simulated):
    run = in_worker(
        test, functools.partial(importlib.import_module, "tests.devices.simulator") if is_simulated else int
    )
    return pytest.mark.min_torch("2.10")(run) if is_simulated else run


def on_device(test):
    """For any accelerator, even one with a single device. Without a real one, the test gets the simulator."""
    return _marked(test, not IS_REAL)


def on_simulator(test):
    """For a test that needs two devices, or looks inside the runtime."""
    return _marked(test, True)


def device(index=0):
    return torch.device(accelerator.kind(), index)


def module():
    return torch.get_device_module(accelerator.kind())


def where():
    """The `device` for `parallel`: one for each process if there are enough, and otherwise the same for all."""
    return device().type if module().device_count() > 1 else device()
