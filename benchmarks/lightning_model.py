import lightning
import torch


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(32, 1)

    def training_step(self, rows, _):
        return self.line(rows).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
