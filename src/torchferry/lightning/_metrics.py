"""The sums inside torchmetrics' metrics, which each rank keeps for its own batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from torchferry import _context
from torchferry._util import objects
from torchferry.lightning import _logged


def _metrics_in(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if objects.comes_from(module, "torchmetrics", "Metric")]


def _adds_up(metric: Any) -> bool:
    """Whether it merges the ranks' states for `compute`, in a way that leaves them fit for further updates."""
    return bool(metric.sync_on_compute and metric._reductions and all(metric._reductions.values()))


def count_once(model: torch.nn.Module) -> None:
    """What a metric has counted before the call has arrived in every rank, and `compute` would add those up."""
    for metric in _metrics_in(model) if _context.rank() else ():
        if metric.update_called and _adds_up(metric):
            metric.reset()


def merge(model: torch.nn.Module) -> None:
    """After the call: a metric that nobody has reset would otherwise come back knowing rank 0's batches alone."""
    metrics = [metric for metric in _metrics_in(model) if _adds_up(metric) and not metric._is_synced]
    if not metrics or _context.world_size() == 1:
        return
    counts = torch.tensor([metric._update_count for metric in metrics], device=_context.device())
    dist.all_reduce(counts)
    for metric, count in zip(metrics, counts.tolist(), strict=True):
        if count:
            home = metric.device
            metric.to(_context.device()).sync()  # NCCL takes no tensor that is on the CPU
            for name, default in metric._defaults.items():
                if isinstance(default, list) and not isinstance(merged := getattr(metric, name), list):
                    setattr(metric, name, [merged])
            metric._is_synced, metric._cache, metric._computed, metric._update_count = False, None, None, count
            metric.to(home)


@contextlib.contextmanager
def uncounted(trainer: Any) -> Iterator[None]:
    """Takes back what a step adds to the epoch's logged values and to the module's metrics."""

    merged = _logged.can_be_merged(trainer)

    def counters() -> list[Any]:
        # A value that stays this rank's own would be NaN in a rank that has only padding.
        logged = [each for each in _logged.over_the_epoch(trainer).values() if merged or each.meta.sync.should]
        return [*_metrics_in(trainer.lightning_module), *logged]

    before = {id(each): _copy({name: getattr(each, name) for name in each._defaults}) for each in counters()}
    yield
    for each in counters():
        for name, value in (before.get(id(each)) or _copy(each._defaults)).items():
            now = getattr(each, name)
            setattr(each, name, value.to(now.device) if isinstance(value, torch.Tensor) else value)


def _copy(states: dict[str, Any]) -> dict[str, Any]:
    return {name: value.clone() if isinstance(value, torch.Tensor) else list(value) for name, value in states.items()}
