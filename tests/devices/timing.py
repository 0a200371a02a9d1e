"""Times launches and training steps on the accelerator, and prints them for `scripts/check-device`, as JSON."""

import functools
import gc
import importlib
import json
import statistics

import torch

import torchferry
from benchmarks import models, steps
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


#: Each model with the rows for one device, and its sizes. They take less than 16 GiB on a device, even with two on one.
LLAMA = {"vocab_size": 32_000, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16}
REAL = {
    "ResNet-50": (models.resnet, 32, {"pixels": 224, "num_labels": 1000}),
    "GPT-2": (models.gpt2, 4, {"length": 512}),
    "LoRA on a Llama of 330 million weights": (models.lora_llama, 4, {"length": 512, **LLAMA}),
}
TINY_LLAMA = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
TINY = {
    "A tiny ResNet": (models.resnet, 2, {"pixels": 16, "embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
    "A tiny GPT-2": (models.gpt2, 2, {"length": 4, "vocab_size": 32, "n_embd": 12, "n_layer": 1}),
    "LoRA on a tiny Llama": (models.lora_llama, 2, {"length": 4, **TINY_LLAMA}),
}


def with_autocast(make, rows, sizes):
    model, batches, loss_of = make(rows, **sizes)
    return model, batches, models.under_autocast(loss_of)


def step_row(make, rows, sizes, nprocs, device):
    """One device gets one process's rows, since the whole batch may not fit it."""
    whole, share = (functools.partial(with_autocast, make, each, sizes) for each in (rows * nprocs, rows))
    ways = [
        functools.partial(steps.train, share, torch.device(accelerator.kind(), 0)),
        functools.partial(steps.train_with_ddp, whole, nprocs, device),
        functools.partial(steps.train_with_parallel, whole, nprocs, device),
    ]
    times = []
    for way in ways:
        times.append(way()[0])
        gc.collect()
        getattr(accelerator.module(), "empty_cache", int)()
    speeds = [f"{count * rows / each:,.0f}" for count, each in zip((1, nprocs, nprocs), times, strict=True)]
    return [f"{nprocs} of {rows} rows", *speeds, f"{times[2] / times[1]:.2f}"]


if __name__ == "__main__":
    if is_simulated := not accelerator.count():
        importlib.import_module("tests.devices.simulator")
    kind, count = accelerator.kind(), accelerator.count()
    rows = {"kind": kind, "Devices": f"{count} of {accelerator.name(0)}"}
    for nprocs, device, where in (count, kind, "a device each"), (2, f"{kind}:0", "one device"):
        backend = devices.choose(nprocs, device)[1]
        rows[f"A launch of one DDP step: `nprocs={nprocs}`, {where}, {backend}"] = seconds(nprocs, device)
    nprocs, device = (count, kind) if count > 1 else (2, f"{kind}:0")
    works = TINY if is_simulated else REAL
    rows["steps"] = [[title, *step_row(*work, nprocs, device)] for title, work in works.items()]
    print(json.dumps(rows))
