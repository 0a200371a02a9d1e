"""torchmetrics' metrics in a trainer's call. Each rank counts its own batches, and the caller is to get the total."""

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
    """The metrics that these objects lead to, by path."""
    if "torchmetrics" not in sys.modules:
        return {}
    walk = LinkWalk(roots, Reader(scope).searched)
    return {walk.path(obj): obj for obj in walk if objects.comes_from(obj, "torchmetrics", "Metric")}


def count_once(metrics: Mapping[str, Any]) -> None:
    """What a metric has counted before the call has arrived in every rank, and `compute` would add those up."""
    for metric in metrics.values() if _context.rank() else ():
        if metric.update_called and lightning.adds_up(metric):
            metric.reset()


def merge(metrics: Mapping[str, Any]) -> None:
    """After the call: a metric that nobody has reset would otherwise come back knowing rank 0's batches alone."""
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
