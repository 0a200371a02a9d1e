"""The values that `self.log` accumulates over an epoch, of which each rank has seen only its own batches."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist


def over_the_epoch(trainer: Any) -> dict[str, Any]:
    """Lightning's accumulators for the running stage, by key. Those that stand for a torchmetrics metric sync it."""
    results = (trainer._results or {}).items()
    return {key: each for key, each in results if each.is_tensor and each.meta.on_epoch and not each.has_reset}


def weigh_exactly(trainer: Any) -> None:
    """`sync_dist` divides by the ranks' mean number of items, as an integer. Shares do not hold equal numbers."""
    for result in over_the_epoch(trainer).values():
        if result.meta.is_mean_reduction and result.meta.sync.should:
            result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)


def can_be_merged(trainer: Any) -> bool:
    """`ddp_spawn` keeps its results, and a rank that may have no batch may skip the end of the epoch."""
    owners = trainer.lightning_module, trainer.datamodule
    may_skip = any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners)
    return trainer.world_size > 1 and not may_skip and not trainer.strategy._stands_in


def merge(trainer: Any, *, sums: bool) -> None:
    """Gives every rank the value over all batches, for what was logged without `sync_dist`.

    Otherwise checkpoints are chosen by rank 0's share, and `ReduceLROnPlateau` gives each rank its own learning rate.
    It is one collective for all keys, so ranks that have logged different ones do not hang.
    """
    results = {
        key: result
        for key, result in over_the_epoch(trainer).items()
        if ("step" in result.meta.fx or "batch" in result.meta.fx)  # what other hooks log does not come from a share
        and not (result.meta.sync.should or result.meta.sync.rank_zero_only)
        and (sums or not result.meta.is_sum_reduction)
    }
    own = {key: (each.value.item(), int(getattr(each, "cumulated_batch_size", 0))) for key, each in results.items()}
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    for key, result in results.items():
        values, counts = zip(*(theirs[key] for theirs in everyone if key in theirs), strict=True)
        meta, together = result.meta, result.value.new_tensor(values)
        merged = (
            together.max() if meta.is_max_reduction else together.min() if meta.is_min_reduction else together.sum()
        )
        # Only the cached answer is set: Lightning announces the end of an epoch twice.
        result._computed = merged / sum(counts) if meta.is_mean_reduction else merged
