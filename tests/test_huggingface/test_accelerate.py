"""`Accelerator` and `notebook_launcher`."""

import inspect
import os

import pytest
import torch
from accelerate import Accelerator, PartialState, notebook_launcher
from torch.utils.data import DataLoader

import torchferry
from tests.test_huggingface.parts import assert_same, weights
from tests.test_huggingface.test_crossing import launch, spawn


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(1, 1)


def fit(accelerator, model, batch_size=2):
    loader = DataLoader(torch.linspace(0, 1, 12)[:, None], batch_size)
    wrapped, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    for batch in loader:  # three batches, so the end of the loader has to cut an accumulation short
        with accelerator.accumulate(wrapped):
            accelerator.backward((wrapped(batch) - batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def make():
    return Accelerator(cpu=torch.cuda.is_available(), gradient_accumulation_steps=2)


def test_one_that_is_made_in_a_rank_sees_all_ranks():
    expected = fit(make(), linear(), 4)
    for result in launch(lambda: fit(make(), linear())):
        assert_same(result, expected)
    assert launch(lambda: (PartialState().process_index, PartialState().num_processes)) == [(0, 2), (1, 2)]


def test_one_that_crosses_is_set_up_for_its_rank():
    expected, accelerator = fit(make(), linear(), 4), make()
    for result in launch(fit, accelerator, linear()):
        assert_same(result, expected)
    assert launch(lambda: accelerator.is_main_process) == [True, False]
    assert accelerator.num_processes == 1


def test_a_model_that_was_prepared_before_trains_with_the_others():
    first, second = linear(), linear()
    for model in (first, second):
        fit(make(), model, 4)
    expected = fit(make(), first, 4)
    for result in launch(lambda: fit(make(), second)):
        assert_same(result, expected)


def test_what_was_prepared_for_one_process_is_refused():
    accelerator = make()
    loader = accelerator.prepare(DataLoader(range(4)))
    for culprit in (accelerator, loader):
        with pytest.raises(torchferry.CrossingError, match=r"call `accelerator.prepare` inside the launched function"):
            launch(print, culprit)


def test_one_from_a_drop_in_does_not_say_that_a_rank_is_alone(tmp_path):
    accelerator = make()
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=r"start the ranks with torchferry\.launch"):
        spawn(lambda: fit(accelerator, linear()), tmp_path)


def test_no_loader_is_split_twice():
    def work():
        accelerator, loader = make(), DataLoader(range(8), 2)
        prepared = accelerator.prepare(loader)
        ways = prepared, torchferry.shard(prepared), accelerator.prepare(torchferry.shard(loader))
        with pytest.raises(ValueError, match=r"would undo the options given to shard\(\)"):
            accelerator.prepare(torchferry.shard(loader, uneven="exact"))
        return [torch.cat(list(way)).tolist() for way in ways]

    assert launch(work) == [[[0, 1, 4, 5]] * 3, [[2, 3, 6, 7]] * 3]


def test_notebook_launcher_under_install(tmp_path):
    def work(name):
        accelerator = Accelerator()
        (tmp_path / f"{name}{accelerator.process_index}").write_text(
            f"{accelerator.num_processes} {accelerator.mixed_precision}"
        )
        return (step for step in ())

    signature = inspect.signature(notebook_launcher)
    make()
    with torchferry.install():
        assert inspect.signature(notebook_launcher) == signature
        assert notebook_launcher(work, ("rank",), num_processes=2, mixed_precision="bf16") is None
        notebook_launcher(lambda: (tmp_path / "alone").write_text(str(os.getpid())), num_processes=1)
        with pytest.raises(ZeroDivisionError):
            notebook_launcher(lambda: 1 / 0, num_processes=2)
    written = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert written == {"rank0": "2 bf16", "rank1": "2 bf16", "alone": str(os.getpid())}
    with pytest.raises(ValueError, match="should only be initialized inside your training function"):
        notebook_launcher(work, ("rank",), num_processes=2)
