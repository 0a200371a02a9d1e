"""What each rank counts for its own batches: the values of `self.log` over an epoch, and torchmetrics' metrics."""

import contextlib
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from torchferry._compat import lightning
from torchferry._sending import collectives


def can_merge(trainer: Any) -> bool:
    """Whether the ranks may run a collective at an epoch's end to merge their values.

    They may not in place of `ddp_spawn`, whose results must stay, or if a rank without batches may skip that end.
    """
    owners = trainer.lightning_module, trainer.datamodule
    may_skip = any(getattr(owner, "allow_zero_length_dataloader_with_multiple_devices", False) for owner in owners)
    return trainer.strategy.merges_ranks and not may_skip


def merge_logged(trainer: Any, *, sums: bool) -> None:
    """Gives every rank each logged value over all batches of the epoch, also if it was not logged with `sync_dist`.

    Otherwise checkpoints are chosen by rank 0's share, and `ReduceLROnPlateau` gives each rank its own learning rate.
    It is one collective for all keys, so ranks that have logged different ones do not hang.
    """
    results = {}
    for key, result in lightning.logged_over_epoch(trainer).items():
        meta = result.meta
        if meta.sync.should and meta.is_mean_reduction:
            # `sync_dist` divides by the ranks' mean number of items, as an integer. Shares do not hold equal numbers.
            result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)
        is_from_share = "step" in meta.fx or "batch" in meta.fx  # what other hooks log does not come from a share
        if is_from_share and not (meta.sync.should or meta.sync.rank_zero_only) and (sums or not meta.is_sum_reduction):
            results[key] = result
    if not can_merge(trainer):
        return
    own = {key: (each.value.item(), int(getattr(each, "cumulated_batch_size", 0))) for key, each in results.items()}
    everyone = list(map(pickle.loads, collectives.all_gather_bytes(pickle.dumps(own))))
    for key, result in results.items():
        values, counts = zip(*(theirs[key] for theirs in everyone if key in theirs), strict=True)
        reduce = torch.max if result.meta.is_max_reduction else torch.min if result.meta.is_min_reduction else torch.sum
        merged = reduce(result.value.new_tensor(values))
        lightning.set_epoch_value(result, merged / sum(counts) if result.meta.is_mean_reduction else merged)


@contextlib.contextmanager
def uncounted(trainer: Any, metrics: Iterable[Any]) -> Iterator[None]:
    """Takes back what a step on padding adds to the epoch's logged values and to these metrics."""
    merged = can_merge(trainer)

    def counters() -> list[Any]:
        # A value that stays this rank's own would be NaN in a rank that has only padding.
        logged = [each for each in lightning.logged_over_epoch(trainer).values() if merged or each.meta.sync.should]
        return [*metrics, *logged]

    before = {id(each): _copy({n: getattr(each, n) for n in lightning.initial_states(each)}) for each in counters()}
    yield
    for each in counters():
        for name, value in (before.get(id(each)) or _copy(lightning.initial_states(each))).items():
            now = getattr(each, name)
            if isinstance(value, torch.Tensor):
                value = value.to(now.device)
            elif not value and lightning.adds_up(each):  # the ranks can join only lists of one type and shape
                value = [part[:0] for part in now[:1] if part.dim()]
            setattr(each, name, value)


def _copy(states: dict[str, Any]) -> dict[str, Any]:
    return {name: value.clone() if isinstance(value, torch.Tensor) else list(value) for name, value in states.items()}
