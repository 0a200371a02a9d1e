"""Save and restore the place of a share. The state holds plain values, and any rank can load rank 0's."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from torch.utils import data

from torchferry._data import caution, upstream
from torchferry._data.layout import Layout, Split
from torchferry._data.passes import Passes, Position

_KEYS = {"world_size", "rank", "seed", "epoch", "steps", "batches", "history", "own_state", "read"}


def save(passes: Passes) -> dict[str, Any]:
    position = passes.current or passes.next
    own_state, read = position.own_state, position.read
    if _worth_asking(passes):
        own_state = passes.layout.loader.state_dict()
        read = passes.reader.position if passes.current and passes.reader else 0
    elif passes.current:
        own_state, read = None, 0
    history = passes.history
    if passes.current and history and history[-1][0] == position.epoch:  # this very pass, cut short
        history = history[:-1]
    if position.steps and not all(getattr(each, "in_order", True) for each in passes.layout.loaders.values()):
        caution.warn("With in_order=False, a resumed pass may repeat or miss the batches that were being loaded.")
    return {
        "world_size": passes.seat.world_size,
        "rank": passes.seat.rank,
        "seed": passes.order.seed,
        "epoch": position.epoch,
        "steps": position.steps,
        "batches": _batches(passes.layout),
        "history": [list(entry) for entry in history],
        "own_state": own_state,
        "read": read,
    }


def _worth_asking(passes: Passes) -> bool:
    """Whether the loader has a state of its own that describes this place."""
    loader = passes.layout.loader
    if not (hasattr(type(loader), "state_dict") and hasattr(type(loader), "load_state_dict")):
        return False
    if passes.current:
        return not passes.padding
    # Between passes, only a stream with a state has anything to carry over. torchdata would start workers to answer.
    if passes.next.own_state is not None or not passes.has_ended:
        return False
    return not upstream.is_torchdata(loader) or (
        isinstance(loader.dataset, data.IterableDataset) and hasattr(loader.dataset, "state_dict")
    )


def _batches(layout: Layout) -> int | None:
    """The batches of a whole pass, where that is sure to be the same in every rank and epoch."""
    if layout.split is Split.INDICES and layout.dealers[0].is_stock():
        return len(layout.dealers[0].source)  # type: ignore[arg-type]
    return None


def load(passes: Passes, state: Mapping[str, Any]) -> None:
    seat, layout = passes.seat, passes.layout
    if not isinstance(state, Mapping) or not state.keys() >= _KEYS:
        raise ValueError("This is not the state of a sharded loader. Load what `shard(loader).state_dict()` returned.")
    if state["world_size"] != seat.world_size:
        raise ValueError(
            f"This state was saved at world size {state['world_size']}, and the world size is now {seat.world_size}, "
            "so the remaining batches would not be the same. Resume with as many ranks as before, or start the epoch "
            f"again with `set_epoch({state['epoch']})`."
        )
    if state["steps"] and None not in (state["batches"], now := _batches(layout)) and state["batches"] != now:
        raise ValueError(
            f"This state was saved in a pass of {state['batches']} batches, and this loader has {now}. Resume with the "
            f"same dataset and batch size, or start the epoch again with `set_epoch({state['epoch']})`."
        )
    own_state = state["own_state"] if hasattr(type(layout.loader), "load_state_dict") else None
    if own_state is not None and layout.split is Split.ALREADY and not layout.dealers and state["rank"] != seat.rank:
        raise ValueError(
            f"This state holds the place of rank {state['rank']} in a stream that splits itself, and this is rank "
            f"{seat.rank}. Save a state in every rank, and give each its own."
        )
    persistent = any(each.persistent_workers for each in layout.loaders.values())
    if persistent and not layout.dealers and own_state is None and state["epoch"] and state["steps"]:
        caution.warn(
            "Persistent workers carry a stream's random state from one epoch to the next, and new workers do not have "
            "it. If the stream shuffles, the resumed pass repeats some items and misses others."
        )
    read = state["read"] if own_state is not None else 0
    passes.order.chosen = state["seed"]
    passes.history = [(epoch, rounds) for epoch, rounds in state["history"]]
    passes.reader = None
    passes.set_epoch(state["epoch"])
    passes.next = Position(state["epoch"], state["steps"], own_state, read)
    replay(passes)


def replay(passes: Passes) -> None:
    """Bring a sampler that remembers its passes, by shuffling in place for one, to where it was. Loads no items."""
    layout = passes.layout
    layout.mirror.follow(reset=True)
    for epoch, rounds in passes.history:
        dealer = layout.dealers[0]
        for part in passes.counting_epochs():
            part.set_epoch(epoch)
        passes.order.begin(epoch)
        dealer.on_opening = None
        for _ in itertools.islice(dealer, rounds):
            pass
        if not layout.mirror.sampler_changed_itself():
            break
