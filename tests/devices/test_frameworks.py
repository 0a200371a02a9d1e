"""Lightning and transformers on an accelerator."""

import datetime

import lightning as L
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs, PartialState
from accelerate.utils import DistributedType
from lightning.pytorch.accelerators import CPUAccelerator
from torch.utils.data import DataLoader

import torchferry
import torchferry.huggingface
from tests.devices.support import device, module, on_device, on_simulator
from tests.devices.test_runtime import minutes
from tests.lightning.parts import QUIET
from tests.test_huggingface import parts
from tests.test_huggingface.conftest import _fresh_accelerate  # noqa: F401
from torchferry.lightning import FerryStrategy

ROWS = torch.linspace(-1, 1, 32).view(16, 2)


class Simulated(CPUAccelerator):
    def setup_device(self, device):
        torch.sim.set_device(device)

    parse_devices = staticmethod(list)

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("sim", index) for index in devices]


class WithoutStreams(FerryStrategy):
    def determine_ddp_device_ids(self):
        """With any, Lightning asks for a CUDA stream."""


def trainer(indices, **options):
    is_simulated = device().type == "sim"
    strategy = (WithoutStreams if is_simulated else FerryStrategy)(parallel_devices=list(map(device, indices)))
    kind = Simulated() if is_simulated else device().type
    return L.Trainer(accelerator=kind, devices=sorted(set(indices)), strategy=strategy, **QUIET | options)


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.layer.weight.data.fill_(1), self.layer.bias.data.zero_()
        self.noise = []

    def forward(self, batch):
        return self.layer(batch.rows)

    def training_step(self, batch):
        assert batch.rows.device == self.device == torchferry.device()
        self.log("mean", batch.rows.mean(), on_step=False, on_epoch=True, batch_size=len(batch.rows))
        return self(batch).square().mean()

    def on_train_end(self):
        self.noise.append(torch.rand(1, device=self.device).item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


class Batch:
    def __init__(self, rows):
        self.rows = torch.stack(rows)


@pytest.mark.parametrize("is_shared", [False, True], ids=["a device each", "two on one"])
@on_device
def test_lightning_fits_twice_and_predicts_as_on_the_cpu(is_shared):
    indices = [0, 0] if is_shared else list(range(min(2, module().device_count())))
    model, alone, loader = Regression(), Regression(), DataLoader(ROWS, 4 // len(indices), collate_fn=Batch)
    for _ in range(2):
        (ferry := trainer(indices, max_epochs=1)).fit(model, loader)
        L.Trainer(accelerator="cpu", max_epochs=1, **QUIET).fit(alone, DataLoader(ROWS, 4, collate_fn=Batch))
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    assert ferry.callback_metrics["mean"].item() == pytest.approx(0, abs=1e-6) and len(set(model.noise)) == 2
    torch.testing.assert_close(torch.cat(ferry.predict(model, loader)).cpu(), model.layer(ROWS))


@on_simulator
def test_lightning_leaves_the_other_devices_alone():
    trainer([1], max_epochs=1).fit(Regression(), DataLoader(ROWS, 4, collate_fn=Batch))
    assert torch.sim.runtime.contexts <= {1}


@on_simulator
def test_accelerates_barrier_does_not_name_the_device_of_the_local_rank():
    def work():
        state, stock, given = PartialState(cpu=True), dist.barrier, []
        state.distributed_type = DistributedType.MULTI_GPU
        dist.barrier = lambda **options: given.append(options) or stock()
        state.wait_for_everyone()
        return given

    assert torchferry.launch(work, nprocs=2, device="sim:0")[1] == [{}]


def test_transformers_and_accelerate_can_raise_the_groups_timeout(tmp_path, fork_and_template):
    def longer(hours):
        return Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs(timeout=datetime.timedelta(hours=hours))])

    def after(make):
        return torchferry.launch(lambda: (make(), minutes())[1], nprocs=2, device="cpu")[0]

    arguments, accelerator = parts.arguments(tmp_path, ddp_timeout=7200), longer(3)
    assert after(lambda: longer(0.1)) == 30
    assert list(map(after, [lambda: arguments, lambda: accelerator, lambda: longer(4)])) == [120, 180, 240]


@pytest.mark.cuda
@on_device
def test_a_transformers_trainer_on_two_ranks_of_one_gpu(tmp_path):
    trainer = parts.trainer(tmp_path, use_cpu=False)
    torchferry.huggingface.train(trainer, nprocs=2, device=device())
    assert trainer.model.device == device()
    torch.testing.assert_close(
        trainer.model.state_dict(), parts.alone(tmp_path, use_cpu=False).model.state_dict(), atol=1e-3, rtol=1e-3
    )
