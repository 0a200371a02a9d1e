"""Merges torchmetrics' metrics in a trainer's call.

Each rank counts its own batches, so writing back rank 0's metric would give the caller only a part of the total.
"""

import json
import sys
from collections.abc import Mapping
from typing import Any

from torchferry import _context
from torchferry._compat import lightning
from torchferry._graph.edges import LinkWalk
from torchferry._sending import collectives
from torchferry._util import objects
from torchferry._writeback.links import Reader, Scope


def find(roots: Mapping[str, object], scope: Scope) -> dict[str, Any]:
    """Returns the metrics that `roots` lead to, by path."""
    if "torchmetrics" not in sys.modules:
        return {}
    walk = LinkWalk(roots, Reader(scope).searched)
    return {walk.path(obj): obj for obj in walk if objects.comes_from(obj, "torchmetrics", "Metric")}


def count_once(metrics: Mapping[str, Any]) -> None:
    """Before the call: resets the metrics in every rank but 0.

    What a metric had counted in the caller has arrived in every rank, so `compute` would count it once for each.
    """
    for metric in metrics.values() if _context.rank() else ():
        if metric.update_called and lightning.adds_up(metric):
            metric.reset()


def merge(metrics: Mapping[str, Any]) -> None:
    """After the call: gives each metric that has not been reset the states of all ranks. It is a collective."""
    if _context.world_size() == 1:
        return
    own = {path: metric.update_count for path, metric in metrics.items() if lightning.adds_up(metric)}
    by_rank = [json.loads(bytes(each)) for each in collectives.all_gather_bytes(json.dumps(own).encode())]
    for path in sorted(set(own).intersection(*by_rank)):  # some rank may have made one that the others lack
        if count := sum(counts[path] for counts in by_rank):
            device = (metric := metrics[path]).device
            metric.to(_context.device()).sync()  # NCCL takes no tensor that is on the CPU
            lightning.keep_synced(metric, count)
            metric.to(device)
