"""Lightning's strategies that shard the model."""

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from tests.lightning import parts
from torchferry.lightning import FerryStrategy

pytestmark = pytest.mark.slow


class Wide(parts.Line):
    def __init__(self, shard=None):
        super().__init__()
        self.line, self.shard = torch.nn.Linear(3, 4), shard

    def configure_model(self):
        if self.shard:
            self.shard(self.line, self.device_mesh)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def by_data(line, mesh):
    fully_shard(line, mesh=mesh["data_parallel"])


def by_tensor(line, mesh):
    parallelize_module(line, mesh["tensor_parallel"], ColwiseParallel(output_layouts=Replicate()))


class FSDPOnCPU(FSDPStrategy):
    """Lightning refuses its own class without a GPU, and torch needs to be told the device."""

    def _setup_model(self, model):
        options = {"device_id": self.root_device, "auto_wrap_policy": ModuleWrapPolicy([torch.nn.Linear])}
        return FullyShardedDataParallel(model, use_orig_params=True, **options)


def whole_batches(devices):
    """One batch for each epoch, so that the order of the rows makes no difference."""
    return torch.utils.data.DataLoader(parts.rows().dataset, batch_size=8 // devices)


@pytest.mark.filterwarnings("error:What rank 0")
@pytest.mark.parametrize(
    ("strategy", "shard", "replicas"),
    [
        pytest.param(
            lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
            by_data,
            2,
            marks=pytest.mark.min_torch("2.8"),
        ),
        (lambda: ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2), by_tensor, 1),
        (FSDPOnCPU, None, 2),
    ],
    ids=["FSDP2", "tensor parallel", "FSDP"],
)
def test_two_fits_leave_the_model_and_the_optimizer_of_one_device(strategy, shard, replicas):
    model, trainer = Wide(shard), parts.trainer(strategy=FerryStrategy.of(strategy()))
    reference, alone, weight = Wide(), parts.trainer(1), model.line.weight
    for epochs in (2, 3):
        trainer.fit_loop.max_epochs = alone.fit_loop.max_epochs = epochs
        trainer.fit(model, whole_batches(replicas))
        alone.fit(reference, whole_batches(1))
        assert (type(model.line), type(model.line.weight)) == (torch.nn.Linear, torch.nn.Parameter)
        assert model.line.weight is weight and trainer.global_step == epochs
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
        torch.testing.assert_close(*(each.optimizers[0].state_dict()["state"] for each in (trainer, alone)))
        torch.testing.assert_close(model(torch.ones(3)), reference(torch.ones(3)))


@pytest.mark.min_torch("2.8")
def test_a_notebook_needs_no_edit(monkeypatch):
    for module in ("fabric.utilities.imports", "pytorch.trainer.connectors.accelerator_connector"):
        monkeypatch.setattr(f"lightning.{module}._IS_INTERACTIVE", True)
    trainer = parts.trainer(strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1))
    trainer.fit(model := Wide(by_data), whole_batches(2))
    parts.trainer(1).fit(reference := Wide(), whole_batches(1))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_script_keeps_lightnings_own_launcher():
    assert "torchferry" not in type(parts.trainer(strategy=ModelParallelStrategy()).strategy.launcher).__module__


def test_fabric_returns_a_whole_model():
    def work(fabric, line):
        fabric.setup(line)
        return line

    strategy = L.fabric.strategies.ModelParallelStrategy(lambda line, mesh: by_data(line, mesh) or line, 2, 1)
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy=FerryStrategy.of(strategy))
    returned = fabric.launch(work, line := torch.nn.Linear(3, 4))
    assert type(returned) is torch.nn.Linear
    torch.testing.assert_close(returned.state_dict(), line.state_dict())


def test_what_would_not_come_back_whole_is_refused_before_any_rank_starts():
    with pytest.raises(ValueError, match="only rank 0's predictions"):
        parts.trainer(strategy=FerryStrategy.of(ModelParallelStrategy())).predict(Wide(), parts.rows())
    with pytest.raises(ValueError, match="use_orig_params=False"):
        parts.trainer(strategy=FerryStrategy.of(FSDPOnCPU(use_orig_params=False))).fit(Wide(), parts.rows())
    with pytest.raises(TypeError, match="takes an FSDPStrategy or a ModelParallelStrategy"):
        FerryStrategy.of(L.pytorch.strategies.DDPStrategy())
