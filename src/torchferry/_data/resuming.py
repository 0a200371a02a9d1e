"""Saves and restores the place of a share. The state holds plain values, and any rank can load rank 0's.

Checkpoints outlive this code. So only `_KEYS` are required, and a key that was added later has a default.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch.utils import data

from torchferry._compat import dataloader
from torchferry._data import streams
from torchferry._data.layout import LoaderLayout, Split
from torchferry._data.passes import Passes, PassPosition
from torchferry._util.user_warnings import warn

_KEYS = {"world_size", "rank", "seed", "epoch", "steps", "batches", "history", "own_state", "read"}


def save(passes: Passes) -> dict[str, Any]:
    position = passes.current or passes.next
    saved = dataclasses.replace(position, has_trained=passes.has_trained(position))
    reader = passes.reader if passes.current else None
    is_spent = reader is not None and reader.is_spent
    if _worth_asking(passes, mid_pass=passes.current is not None and not is_spent):
        saved.own_state = passes.layout.loader.state_dict()
        saved.read = None if is_spent else reader.position if reader else 0
    elif passes.current:
        saved.own_state, saved.read = None, 0
    history = passes.history if passes.current else passes.past()
    return vars(saved) | {
        "world_size": passes.spec.world_size,
        "rank": passes.spec.rank,
        "seed": passes.order.seed,
        "batches": _batches(passes.layout),
        "history": [list(entry) for entry in history],
        "by_library": passes.layout.divided is not None,
        "first": passes.order.first_batch if position.steps else None,
    }


def _worth_asking(passes: Passes, *, mid_pass: bool) -> bool:
    """Whether the loader has a state of its own that describes this place."""
    loader = passes.layout.loader
    if not (hasattr(type(loader), "state_dict") and hasattr(type(loader), "load_state_dict")):
        return False
    if mid_pass:
        return not passes.padding
    if not (passes.current or passes.has_ended):  # torchdata would start its workers to answer
        return False
    # At the end of a pass, only a stream with a state has anything to carry over.
    return not dataloader.is_torchdata(loader) or (
        isinstance(loader.dataset, data.IterableDataset) and hasattr(loader.dataset, "state_dict")
    )


def _batches(layout: LoaderLayout) -> int | None:
    """Returns the number of batches in a whole pass, if that is sure to be the same in every rank and epoch."""
    if layout.split is Split.INDICES and layout.samplers[0].is_standard():
        return len(layout.samplers[0].source)  # type: ignore[arg-type]
    return None


def is_by_library(state: object) -> bool:
    """Whether the state is of a stream that its library divided. An older release read all whole, and lacks the key."""
    return isinstance(state, Mapping) and bool(state.get("by_library"))


def load(passes: Passes, state: Mapping[str, Any]) -> None:
    spec, layout = passes.spec, passes.layout
    if not isinstance(state, Mapping) or not state.keys() >= _KEYS:
        raise ValueError("This is not the state of a sharded loader. Load what `shard(loader).state_dict()` returned.")
    if state["world_size"] != spec.world_size:
        raise ValueError(
            f"This state was saved at world size {state['world_size']}, and the world size is now {spec.world_size}, "
            "so the remaining batches would not be the same. Resume with as many ranks as before, or start the epoch "
            f"again with `set_epoch({state['epoch']})`."
        )
    if state["steps"] and None not in (state["batches"], now := _batches(layout)) and state["batches"] != now:
        raise ValueError(
            f"This state was saved in a pass of {state['batches']} batches, and this loader has {now}. Resume with the "
            f"same dataset and batch size, or start the epoch again with `set_epoch({state['epoch']})`."
        )
    own_state = state["own_state"] if hasattr(type(layout.loader), "load_state_dict") else None
    # The state of a loader over litdata's stream is the same in every rank.
    is_own = layout.may_be_uneven and not streams.is_litdata(getattr(layout.loader, "dataset", None))
    if own_state is not None and is_own and state["rank"] != spec.rank:
        raise ValueError(
            f"This state holds the place of rank {state['rank']} in a stream that splits itself, and this is rank "
            f"{spec.rank}. Save a state in every rank, and give each its own."
        )
    persistent = any(each.persistent_workers for each in layout.loaders.values())
    if own_state is None and state.get("first") is not None:
        passes.order.expected_first = state["epoch"], state["first"]
    elif persistent and not layout.samplers and own_state is None and state["epoch"] and state["steps"]:
        warn(
            "Persistent workers carry a stream's random state from one epoch to the next, and new workers do not have "
            "it. If the stream shuffles, the resumed pass repeats some items and misses others."
        )
    if state["steps"] and own_state is None and layout.copies.shares:
        warn(
            f"This state does not hold the order of {next(iter(layout.copies.shares))}, which was split earlier. "
            "Save and load the state of that loader, or the resumed pass may repeat some items and miss others."
        )
    passes.order.chosen = state["seed"]
    position = PassPosition(state["epoch"], state["steps"], own_state, state["read"] if own_state is not None else 0)
    position.tokens, position.has_trained = state.get("tokens"), state.get("has_trained", False)
    passes.order.first_batch = state.get("first")
    passes.go_to(position, [(epoch, rounds) for epoch, rounds in state["history"]])
    passes.set_epoch(position.epoch)
