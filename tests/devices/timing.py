"""Times launches on the accelerator, and prints the first rows of the table of `scripts/check-device` as JSON."""

import importlib
import json
import statistics

import torch

import torchferry
from benchmarks.works import timed
from torchferry._devices import accelerator
from torchferry._launch import devices


def ddp_step(model):
    model = torchferry.ddp(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(4, 32, device=torchferry.device())).sum().backward()
    optimizer.step()


def seconds(nprocs, device):
    def launch(model):
        torchferry.launch(ddp_step, model, nprocs=nprocs, device=device, write_back=True)

    first, *later = timed(launch, lambda: [torch.nn.Linear(32, 1)], repeats=6, warm_ups=0)
    return f"{first:.2f} s, then {statistics.median(later):.2f} s"


if __name__ == "__main__":
    if not accelerator.count():
        importlib.import_module("tests.devices.simulator")
    kind, count = accelerator.kind(), accelerator.count()
    rows = {"kind": kind, "Devices": f"{count} of {accelerator.name(0)}"}
    for nprocs, device, where in (count, kind, "a device each"), (2, f"{kind}:0", "one device"):
        backend = devices.choose(nprocs, device)[1]
        rows[f"A launch of one DDP step: `nprocs={nprocs}`, {where}, {backend}"] = seconds(nprocs, device)
    print(json.dumps(rows))
