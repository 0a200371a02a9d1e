"""`torchferry doctor`: each check gives a fact about this machine, with advice if something is wrong."""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import shutil
import sys
import time
from collections.abc import Callable, Iterator

import psutil
import torch
import torch.distributed as dist
from rich.console import Console
from rich.text import Text

from torchferry import _context
from torchferry._ddp import ddp
from torchferry._devices import accelerator
from torchferry._diagnosis.report import in_units
from torchferry._launch.launch import launch
from torchferry._version import VERSION
from torchferry._workers import threads
from torchferry._workers.template import client

_LIBRARIES = ("cloudpickle", "numpy", "lightning", "pytorch-lightning", "transformers", "accelerate")
_ENOUGH_DESCRIPTORS = 4096
_ENOUGH_SHARED_MEMORY = 10**9
_SECONDS = 60
# The advice for an all-reduce that fails.
_ON_NCCL = "Run again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 cures it, the GPUs cannot reach each other directly."
_ON_GLOO = "The ranks meet on the loopback interface. Check that it is up, and that no firewall blocks it."


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    value: str
    advice: str = ""
    #: Whether it stops launches from working.
    failed: bool = False


def main(options: argparse.Namespace) -> int:
    findings, console = [], Console(soft_wrap=True)
    for finding in examine():
        findings.append(finding)
        if not options.json:  # as they come, so that a slow all-reduce does not hold back the rest
            mark = ("warn ", "yellow") if finding.advice else ("ok   ", "green")
            mark = ("FAIL ", "bold red") if finding.failed else mark
            console.print(Text.assemble(mark, (f"{finding.name:15}", "bold"), finding.value))
            if finding.advice:
                console.print(Text(f"{'':20}{finding.advice}", "yellow"))
    ok = not any(finding.failed for finding in findings)
    if options.json:
        print(json.dumps({"ok": ok, "findings": list(map(dataclasses.asdict, findings))}, indent=2))
    return 0 if ok else 1


def examine() -> Iterator[Check]:
    gpus = accelerator.count()
    checks: dict[str, Callable[[], tuple[str, str]]] = {
        "versions": versions,
        "GPUs": lambda: devices(gpus),
        "cores": lambda: cores(max(2, gpus)),
        "descriptors": descriptors,
        "shared memory": shared_memory,
        "start": start_path,
        "all-reduce": lambda: all_reduce(gpus),
        **({"training": lambda: training(gpus)} if gpus else {}),
    }
    on_group = _ON_NCCL if gpus > 1 else _ON_GLOO
    for name, check in checks.items():
        try:
            yield Check(name, *check())
        except Exception as error:
            advice = on_group if name == "all-reduce" and not isinstance(error, ValueError) else ""
            yield Check(name, f"{type(error).__name__}: {error}", advice, failed=True)


def versions() -> tuple[str, str]:
    found = [f"torchferry {VERSION}", f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found), ""


def devices(gpus: int) -> tuple[str, str]:
    if gpus:
        versions = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
        runtime = next((f"{name} {version}" for name, version in versions.items() if version), accelerator.kind())
        backend = accelerator.backend(accelerator.current(), is_shared=False)
        is_slow = gpus > 1 and not accelerator.has_native_backend(backend)
        listed = ", ".join(map(accelerator.name, range(gpus)))
        advice = "This torch has no backend for them, so ranks use gloo." if is_slow else ""
        return f"{gpus}: {listed} ({runtime})", advice
    if accelerator.kind() is None:
        has_driver = shutil.which("nvidia-smi") is not None
        advice = "There is an NVIDIA driver. Install a CUDA build." if has_driver else ""
        return "none: this torch is built for the CPU", advice
    for variable, visible in accelerator.visibility(os.environ).items():
        return "none", f"{variable} is {visible!r}. Unset it, or name GPUs that exist."
    return "none", "If the machine has one, check the driver with nvidia-smi. In Docker, pass --gpus all."


def cores(ranks: int) -> tuple[str, str]:
    usable, chosen = threads.usable_cores(), os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    each = int(chosen) if chosen.isdigit() else threads.threads_for(ranks)
    value = f"{usable} usable of {os.cpu_count()}; {each} thread{'' if each == 1 else 's'} for each of {ranks} ranks"
    if chosen and each > threads.threads_for(ranks):
        return value, f"OMP_NUM_THREADS={each} has the ranks compete for cores. Unset it, and they are divided."
    return value, "There are fewer cores than ranks, so ranks will take turns." if usable < ranks else ""


def descriptors() -> tuple[str, str]:
    if sys.platform == "win32":
        return "no limit", ""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return "no limit", ""
    most = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    how = (
        f"Raise it with `ulimit -n {most}`." if most > soft else "Raise the hard limit, in Docker with --ulimit nofile."
    )
    advice = f"Each tensor that a loader's worker sends takes one while it lives. {how}"
    return f"at most {soft:,} open", advice if soft < _ENOUGH_DESCRIPTORS else ""


def shared_memory(folder: str = "/dev/shm") -> tuple[str, str]:
    memory = f"{in_units(psutil.virtual_memory().available)} of memory available"
    if not os.path.isdir(folder):
        return f"no {folder}; {memory}", ""
    usage = shutil.disk_usage(folder)
    advice = "The batches of a loader's workers need it, and so may NCCL. In Docker, pass --shm-size=8g."
    value = f"{in_units(usage.free)} free of {in_units(usage.total)} in {folder}; {memory}"
    return value, advice if usage.free < _ENOUGH_SHARED_MEMORY else ""


def start_path() -> tuple[str, str]:
    if client.start_path() == "template":
        if _context.may_fork():
            return "default: ranks are forks of the caller, or of a template once the caller has used a GPU", ""
        return "template: workers are forked from a process that has imported torch", ""
    chosen = sys.platform == "linux" and os.environ.get("TORCHFERRY_START") == "fresh"
    return "fresh: each worker is a new interpreter", "Unset TORCHFERRY_START for faster starts." if chosen else ""


def all_reduce(gpus: int) -> tuple[str, str]:
    began, kind = time.perf_counter(), accelerator.kind()
    # The two ranks share a lone GPU. Otherwise each gets its own, or the CPU.
    device = f"{kind}:0" if gpus == 1 and kind and accelerator.can_choose(kind) else None
    totals, backends, used = zip(*launch(_add_up, nprocs=2, device=device, timeout=_SECONDS), strict=True)
    if totals != (3, 3):
        raise RuntimeError(f"1 + 2 gave {totals[0]} in one rank and {totals[1]} in the other")
    where, seconds = " and ".join(dict.fromkeys(used)), time.perf_counter() - began
    return f"right, on {where} over {backends[0]}, in {seconds:.1f} s", ""


def _add_up() -> tuple[float, str, str]:
    total = torch.tensor(_context.rank() + 1.0, device=_context.device())
    dist.all_reduce(total)
    return total.item(), str(dist.get_backend()), str(_context.device())


def training(gpus: int) -> tuple[str, str]:
    """One step on every device and over its own backend, after this process has used one, beside the CPU's result."""
    began, home = time.perf_counter(), accelerator.current()
    model, expected = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
    expected.load_state_dict(model.state_dict())
    _step(expected, [(gpus + 1) / 2] * 2)  # the mean of the ranks' inputs
    backend, *_ = launch(_step, model.to(home), None, device=home.type, write_back=True, timeout=_SECONDS)
    if model.weight.device != home or not torch.allclose(model.weight.cpu(), expected.weight, atol=1e-3):
        raise RuntimeError(f"the weights came back as {model.weight!r}, and the CPU gives {expected.weight!r}")
    ranks, seconds = f"{gpus} rank{'s' if gpus > 1 else ''}", time.perf_counter() - began
    return f"right, on {ranks} over {backend} and back to {home}, in {seconds:.1f} s", ""


def _step(model: torch.nn.Linear, inputs: list[float] | None) -> str:
    rows = torch.tensor(inputs or [_context.rank() + 1.0] * 2, device=model.weight.device)
    (wrapped := ddp(model) if _context.current().world_size > 1 else model)(rows).sum().backward()
    torch.optim.SGD(wrapped.parameters(), lr=0.1).step()
    return str(dist.get_backend()) if dist.is_initialized() else ""
