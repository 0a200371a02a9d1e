"""Under torchrun and srun, where every rank has built its own trainer and nothing crosses."""

import pickle
import sys

import pytest
import torch
from accelerate import Accelerator, PartialState
from torch.utils.data import DataLoader
from transformers import Trainer

import torchferry
from tests.cluster.support import ROOT, as_tasks, torchrun
from tests.test_huggingface import parts, test_accelerate
from tests.test_huggingface.parts import assert_same
from torchferry.huggingface import train

SCRIPT = """
import pathlib, sys, torch, torchferry.huggingface
from tests.test_huggingface import parts

folder = pathlib.Path(sys.argv[1])
for use_cpu in (False, True):  # on CPUs, only the second makes accelerate see the other rank by itself
    trainer = parts.trainer(folder, model=parts.t5, use_cpu=use_cpu)
    torchferry.huggingface.train(trainer)
    torch.save(trainer.model.state_dict(), folder / f"{use_cpu}{torchferry.rank()}.pt")
"""


def in_tasks(script):
    """As bytes, since a shared tensor would not outlive its task."""
    return map(pickle.loads, as_tasks(lambda: pickle.dumps(script())))


@pytest.mark.slow
def test_train_under_torchrun(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    [(code, output)] = torchrun(tmp_path / "script.py", tmp_path, nodes=1, ranks=2, env=variables)
    assert code == 0, output
    reference, saved = parts.alone(tmp_path, model=parts.t5), list(tmp_path.glob("*.pt"))
    assert len(saved) == 4
    for path in saved:
        assert_same(torch.load(path), reference.model)


@pytest.mark.slow
def test_train_twice_as_tasks_of_srun(tmp_path):
    def script():
        trainer = parts.trainer(tmp_path)
        steps = [train(trainer).global_step for _ in range(2)]
        loss = trainer.evaluate(parts.examples(4))["eval_loss"]
        return steps, loss, parts.weights(trainer.model), trainer.optimizer.state_dict()["state"]

    reference = parts.alone(tmp_path)
    reference.train()
    for steps, loss, weights, moments in in_tasks(script):
        assert steps == [6, 6] and loss == pytest.approx(reference.evaluate(parts.examples(4))["eval_loss"], rel=1e-4)
        assert_same(weights, reference.model)
        assert_same(moments, reference.optimizer.state_dict()["state"])


def test_an_accelerator_that_the_script_made():
    def script():
        accelerator = test_accelerate.make()
        results = torchferry.launch(test_accelerate.fit, accelerator, test_accelerate.linear(), device="cpu")
        early = accelerator.prepare(DataLoader(range(4)))
        with pytest.raises(RuntimeError, match=r"call `accelerator\.prepare` inside the launched function"):
            torchferry.launch(lambda: list(early), device="cpu")
        return results, accelerator.num_processes, len(list(early))

    expected = test_accelerate.fit(test_accelerate.make(), test_accelerate.linear(), 4)
    for results, afterwards, batches in in_tasks(script):
        assert (afterwards, batches) == (1, 4)
        assert_same(results[1], expected)


def test_the_classes_are_patched_only_while_the_launch_lasts():
    def methods():
        return [Trainer.__init__, PartialState.__init__, Accelerator.prepare_model, Accelerator.prepare_data_loader]

    def script():
        def patched():
            return [now is not then for now, then in zip(methods(), before, strict=True)]

        before, hooks = methods(), list(sys.meta_path)
        during = torchferry.launch(patched, device="cpu")[0]
        after_success = patched()
        with pytest.raises(ZeroDivisionError):
            torchferry.launch(lambda: 1 / 0, device="cpu")
        return during, after_success, patched(), sys.meta_path == hooks

    assert list(in_tasks(script)) == [([True] * 4, [False] * 4, [False] * 4, True)] * 2
