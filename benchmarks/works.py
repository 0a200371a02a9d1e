"""The works. `python -m benchmarks.works NAME WAY` times one in this process, and prints its samples as JSON."""

import importlib
import json
import logging
import subprocess
import sys
import time
import types
import warnings

import torch

from benchmarks.ways import WAYS

GIB = 1 << 30


def timed(action, make=tuple, *, repeats, warm_ups=1):
    """Seconds for `action(*make())`. Each run gets new objects: torch moves a tensor to shared memory only once."""
    samples = []
    for _ in range(warm_ups + repeats):
        arguments = make()
        began = time.perf_counter()
        action(*arguments)
        samples.append(time.perf_counter() - began)
        del arguments
    return samples[warm_ups:]


def ddp_step(model):
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(4, 32)).sum().backward()
    optimizer.step()


def read_tensors(tensors):
    assert all(tensor.sum() == tensor.numel() for tensor in tensors)


def read_objects(objects):
    assert sum(item.number for item in objects) == len(objects) * (len(objects) - 1) // 2


def tensors(count, size):
    return [torch.ones(size // 4) for _ in range(count)]


def objects(count):
    return [types.SimpleNamespace(number=number, name="item") for number in range(count)]


def first_launch(way):
    if way == "the imports alone":
        program = "import gc, os; gc.disable(); import torch, torch._dynamo; os._exit(0)"
        return timed(lambda: subprocess.check_call([sys.executable, "-c", program]), repeats=1, warm_ups=0)
    return timed(WAYS[way], lambda: (ddp_step, torch.nn.Linear(32, 1)), repeats=1, warm_ups=0)


def launch_after_work(way):
    until = time.monotonic() + 5
    while time.monotonic() < until:  # it keeps one core busy
        pass
    return first_launch(way)


def repeated_launch(way):
    importlib.import_module("torch._dynamo")  # as any earlier optimizer would have; it is what makes `fork` the floor

    slow = way == "spawn"
    return timed(WAYS[way], lambda: (ddp_step, torch.nn.Linear(32, 1)), repeats=1 if slow else 15, warm_ups=not slow)


def repeated_fit(way):
    import lightning

    from benchmarks.lightning_model import Regressor

    if way == "torchferry":
        importlib.import_module("torchferry.lightning")
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")

    def fit():
        lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ferry" if way == "torchferry" else way,
            max_steps=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Regressor(), torch.utils.data.DataLoader(torch.ones(8, 32), batch_size=4))

    return timed(fit, repeats=1 if way == "ddp_spawn" else 7, warm_ups=0 if way == "ddp_spawn" else 2)


def large_tensors(way):
    return timed(WAYS[way], lambda: (read_tensors, tensors(128, GIB // 128)), repeats=3)


def same_tensors(way):
    """The forkserver has by then moved the caller's tensors to shared memory, where a rank's writes change them."""
    if way.endswith(", first time"):
        return large_tensors(way.removesuffix(", first time"))
    same = tensors(128, GIB // 128)
    return timed(WAYS[way], lambda: (read_tensors, same), repeats=3)


def small_tensors(way):
    return timed(WAYS[way], lambda: (read_tensors, tensors(240, 1024)), repeats=15)


def small_objects(way):
    same = objects(500_000)
    return timed(WAYS[way], lambda: (read_objects, same), repeats=3)


def loader_epoch(way):
    if way == "torchferry":
        import torchferry

        context = torchferry.get_context()
    else:
        context = torch.multiprocessing.get_context({"default forkserver": "forkserver"}.get(way, way))
    loader = torch.utils.data.DataLoader(list(range(64)), batch_size=8, num_workers=2, multiprocessing_context=context)
    return timed(lambda: list(loader), repeats=1 if way == "default forkserver" else 60)


def plain_dumps(way):
    dumps = importlib.import_module(way).dumps
    data = [{"id": number, "name": f"row {number}", "box": (0.5, 1.5, number)} for number in range(200_000)]
    return timed(lambda: dumps(data), repeats=9)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Not all that the ranks did has come back")  # nor does it with the peers
    if sys.argv[2] in ("fork", "ddp_fork"):
        torch.set_num_threads(1)  # a fork of a process that has computed on several threads hangs
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
