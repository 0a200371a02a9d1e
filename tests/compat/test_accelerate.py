"""Each wrapper around a private name of accelerate, in one process."""

import functools
import inspect

import pytest
import torch
from accelerate import Accelerator, PartialState, launchers
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

import torchferry
from torchferry._compat import accelerate


@pytest.fixture(autouse=True)
def _fresh_state():
    def clear():
        for name in ("PartialState", "AcceleratorState", "GradientState"):
            accelerate.shared_state(name).clear()

    clear()  # a test of another file may have built a Trainer
    yield
    clear()


def test_the_shared_state_is_that_of_every_instance():
    state = PartialState(cpu=True)
    assert vars(state) is accelerate.shared_state("PartialState")
    assert accelerate.is_for_cpu(vars(state))
    accelerate.shared_state("PartialState").clear()
    assert not state.initialized


def test_a_state_is_made_with_the_precision_of_another():
    other = dict(vars(Accelerator(cpu=True, mixed_precision="bf16").state))
    accelerate.reset_unless_precision("bf16")
    assert accelerate.shared_state("AcceleratorState")
    accelerate.reset_unless_precision("no")
    assert Accelerator(cpu=True, mixed_precision="no").mixed_precision == "no"
    assert accelerate.accelerator_state_like(other).mixed_precision == "bf16"
    assert vars(accelerate.accelerator_state_like({})) is accelerate.shared_state("AcceleratorState")


@pytest.mark.parametrize("kind", ["model", "optimizer", "scheduler", "loader"])
def test_what_was_prepared_is_noticed_and_forgotten(kind):
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    kinds = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": DataLoader(range(2))}
    prepared = accelerator.prepare(kinds[kind])
    assert accelerate.has_prepared(vars(accelerator))
    accelerate.forget_prepared(vars(accelerator))
    assert not any(prepared in value for value in vars(accelerator).values() if isinstance(value, list))


@pytest.mark.min_version("accelerate", "1.11", "1.10 prepares it again anyway")
def test_a_model_is_prepared_again_only_once_it_is_unmarked():
    model = Accelerator(cpu=True).prepare(torch.nn.Linear(1, 1))
    AcceleratorState._reset_state(reset_partial_state=True)
    later = Accelerator(cpu=True, mixed_precision="bf16")
    assert "forward" not in vars(later.prepare(model))
    assert [accelerate.unmark(model), accelerate.unmark(model)] == [True, False]
    assert "forward" in vars(later.prepare(model))  # which now casts


def test_the_launcher_is_redirected_until_uninstall():
    launcher = launchers.notebook_launcher
    code, signature = launcher.__code__, inspect.signature(launcher)
    with torchferry.install():
        assert launcher.__code__ is not code
        assert inspect.signature(launcher) == signature
    assert launcher.__code__ is code


def decorated(launcher):
    return functools.wraps(launcher)(lambda *args, **kwargs: launcher(*args, **kwargs))


def with_other_parameters(launcher):
    return eval("lambda function, workers: None", vars(launchers))


@pytest.mark.parametrize("change", [decorated, with_other_parameters])
def test_a_launcher_that_is_not_as_expected_is_left_alone(change, monkeypatch):
    monkeypatch.setattr(launchers, "notebook_launcher", launcher := change(launchers.notebook_launcher))
    code = launcher.__code__
    with pytest.warns(UserWarning, match=r"install\(\) leaves it alone"), torchferry.install():
        assert launcher.__code__ is code
