"""`parallel`, with a device for each process where there are enough."""

import traceback

import pytest
import torch
from torch import nn

import torchferry
from tests.devices.support import device, module, on_device
from tests.parallel import support, test_layers

#: Their kernels are the same on every device. Each accelerator has its own for recurrent layers.
NAMES = [name for name in test_layers.CASES if not name.startswith(("lstm", "gru", "sparse"))]


def where():
    return device().type if module().device_count() > 1 else device()


@on_device
def test_layers_give_the_numbers_of_one_device():
    keeps_the_replica = torchferry.parallel(nn.Linear(1, 1).to(device()), nprocs=2, device=where())
    keeps_the_replica(torch.ones(2, 1, device=device()))
    torch.backends.cudnn.allow_tf32 = False
    failed = {}
    for name in NAMES:
        make, *inputs = test_layers.CASES[name]
        batch = [(each if torch.is_tensor(each) else torch.randn(each)).to(device()) for each in inputs]
        with torch.no_grad():
            model = make().to(device())
        try:
            support.assert_splits(model, batch, device=where())
        except Exception as error:
            failed[name] = "".join(traceback.format_exception(error, limit=-3))
    assert not failed, failed


@on_device
def test_a_replica_has_its_own_device_and_its_own_dropout():
    def forward(self, x):
        return self.body(x) + torch.zeros(1, device=self.named) * torch.rand(1, device=x.device)

    body = nn.Sequential(nn.Linear(4, 64), nn.Dropout())
    model = torchferry.parallel(support.Net(forward, body=body, named=str(device())), nprocs=2, device=where())
    with pytest.warns(torchferry.NotSplitWarning, match="its weights are on cpu"):
        torchferry.parallel(nn.Linear(1, 1), nprocs=2, device=where())(torch.ones(2, 1))
    output = model.to(device())(torch.ones(8, 4, device=device()))
    assert output.device == device() and len((output == 0).cpu().unique(dim=0)) == 8
    assert support.split_calls(model) == {"Net": 1}
    [child] = model._compiled_call_impl._mirror.replicas.ranks.devices
    assert child == device(min(1, module().device_count() - 1))
