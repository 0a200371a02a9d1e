"""A model and a trainer for the tests to vary."""

import lightning as L
import torch
from torch.utils.data import DataLoader

import torchferry.lightning  # noqa: F401

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.line = torch.nn.Linear(3, 1)

    def forward(self, rows):
        return self.line(rows)

    def training_step(self, rows, _):
        loss = (self(rows) - 1).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


def trainer(devices=2, package=L, **options):
    usual = {"accelerator": "cpu", "max_epochs": 1, "strategy": "auto" if devices == 1 else "ferry"}
    return package.Trainer(devices=devices, **(QUIET | usual | options))


def rows(devices=2, count=8):
    """A loader whose steps hold the same rows on any number of devices."""
    return DataLoader(torch.rand(count, 3, generator=torch.Generator().manual_seed(1)), batch_size=4 // devices)


def everyones(value):
    gathered = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, value)
    return gathered
