"""`check --stock`, held against what plain multiprocessing really does."""

import json
import logging
import multiprocessing
import multiprocessing.reduction
import pickle
import sqlite3
import threading

import h5py
import numpy as np
import pytest
import torch
from torch import nn

from tests.diagnosis.test_check import check, found
from tests.diagnosis.things import Holder, raw_pointer, running
from tests.support import run_script
from torchferry._diagnosis import plain_pickle


def explain(job):
    report = plain_pickle.explain(job, {"job": job})
    assert "torchferry" not in str(report).replace(__file__, "")
    return report


def problems(report):
    return [problem for problem in report.problems if problem.code != "no-main-guard"]  # about pytest's own script


def local_class():
    class Local:
        pass

    return Local


def test_it_blames_exactly_what_the_plain_pickler_refuses(tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as store, open(__file__) as file:
        database = sqlite3.connect(":memory:")
        parts = [lambda: 1, local_class(), threading.Lock(), threading.local(), file, store, database, np, running()]
        parts += [
            raw_pointer(),
            torch.ones(1, requires_grad=True) * 2,
            multiprocessing.get_context("fork").Lock(),
        ]
        refused = len(parts)
        parts += [local_class, nn.Linear(1, 1), np.ones(3), logging.getLogger("a"), range(3), "a".upper, type(None)]
        for number, part in enumerate(parts):
            report = explain(Holder(part=part))
            assert [problem.path for problem in problems(report)] == ["job.part"] * (number < refused), part
            assert all(problem.fix for problem in report.problems)
            if number < refused:
                with pytest.raises((TypeError, AttributeError, ValueError, RuntimeError, pickle.PicklingError)):
                    multiprocessing.reduction.ForkingPickler.dumps(part)
            else:
                multiprocessing.reduction.ForkingPickler.dumps(part)
        database.close()


def test_depth_is_a_problem_for_the_plain_pickler():
    job = None
    for _ in range(100_000 // 3):
        job = [[[job]]]
    assert [problem.code for problem in problems(explain(job))] == ["too-deep"]


class Lookahead(torch.optim.SGD):
    pass


def test_silent_changes_are_notes(tmp_path):
    model = nn.Linear(1, 1)
    model(torch.ones(1)).backward()
    model.bias.register_hook(torch.neg)
    model.bias.no_decay = True
    optimizer = Lookahead(model.parameters())
    optimizer.period = 5
    logger = logging.getLogger(f"{__name__}.silent")
    logger.addHandler(logging.NullHandler())
    job = Holder(model=model, optimizer=optimizer, logger=logger, rows=np.memmap(tmp_path / "rows", mode="w+", shape=9))
    report = explain(job)
    assert not problems(report)
    assert not model.weight.is_shared()
    notes = {(note.path, note.count): note.reason for note in report.notes if "`.grad`" in note.reason}
    assert notes == {("job.model.weight", 2): "It arrives without its `.grad`."}
    said = {(note.path, word) for note in report.notes for word in note.reason.rstrip(".").split()}
    assert said >= {
        ("job.model.weight", "shared"),
        ("job.model.bias", "hooks"),
        ("job.model.bias", "attributes"),
        ("job.optimizer", "period"),
        ("job.logger", "handlers"),
        ("job.rows", "copied"),
    }


BROKEN = """
    import multiprocessing

    def scaled(factor):
        return lambda x: factor * x

    def work(job):
        print(job["scale"](2), job["shift"](2))

    if __name__ == "__main__":
        def shift(x):
            return x + 1

        job = {"scale": scaled(3), "shift": shift}
        multiprocessing.get_context("spawn").Process(target=work, args=(job,)).start()
"""
MENDED = """
    import functools, multiprocessing

    def scale(factor, x):
        return factor * x

    def shift(x):
        return x + 1

    def work(job):
        print(job["scale"](2), job["shift"](2))

    if __name__ == "__main__":
        job = {"scale": functools.partial(scale, 3), "shift": shift}
        multiprocessing.get_context("spawn").Process(target=work, args=(job,)).start()
"""


def test_the_fix_for_code_that_is_not_importable(tmp_path):
    done = check(tmp_path, BROKEN, "--stock", "--json")
    assert done.returncode == 1
    assert found(done) == [("job['scale']", "not-importable"), ("job['shift']", "not-importable")]
    scale, shift = (problem["fix"] for problem in json.loads(done.stdout)["problems"])
    assert ("functools.partial" in scale, "top level" in shift) == (True, True)
    assert check(tmp_path, MENDED, "--stock").returncode == 0
    assert run_script(tmp_path, MENDED, ferry=False).stdout == "6 3\n"


def test_the_fix_for_a_missing_guard(tmp_path):
    source = "import multiprocessing\n{}multiprocessing.get_context('spawn').Process(target=print, args=(1,)).start()"
    assert found(check(tmp_path, source.format(""), "--stock", "--json")) == [("__main__", "no-main-guard")]
    guarded = source.format('if __name__ == "__main__":\n    ')
    assert check(tmp_path, guarded, "--stock").returncode == 0
    assert run_script(tmp_path, guarded, ferry=False).stdout == "1\n"


def test_a_global_that_the_guarded_block_sets(tmp_path):
    source = """
        import multiprocessing
        SCALE, UNUSED = 1, 1

        def work(lock):
            print(SCALE)

        if __name__ == "__main__":
            SCALE = UNUSED = 3
            multiprocessing.Process(target=work, args=(multiprocessing.Lock(),)).start()
    """
    done = check(tmp_path, source, "--stock", "--json")
    assert (found(done), found(done, "notes")) == ([], [("SCALE", "left-behind")])


def test_a_loader_that_forks_today(tmp_path):
    source = """
        import h5py, torch

        class Rows(torch.utils.data.Dataset):
            def __init__(self):
                self.file = h5py.File("rows.h5", "w")

            def __len__(self):
                return 1

        if __name__ == "__main__":
            list(torch.utils.data.DataLoader(Rows(), num_workers=2))
    """
    done = check(tmp_path, source, "--stock", "--json")
    assert found(done) == [("dataset.file", "unsupported")]
    assert "have `Rows.__getstate__` (script.py:4) leave out `file`" in done.stdout


@pytest.mark.slow
def test_the_wrappers_of_torch_and_lightning_are_looked_through(tmp_path):
    source = """
        import lightning

        class Model(lightning.LightningModule):
            training_step = configure_optimizers = print

        if __name__ == "__main__":
            model = Model()
            model.activation = lambda x: x
            lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", logger=False).fit(model, [1])
    """
    assert found(check(tmp_path, source, "--stock", "--json")) == [("model.activation", "not-importable")]
