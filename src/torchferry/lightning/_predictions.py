"""Brings the ranks' predictions together, as one device would have returned them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torchferry._compat import lightning
from torchferry._data import contents, track_indices
from torchferry._data.gathering import by_step
from torchferry._data.share import is_one_run
from torchferry._sending import collectives
from torchferry._util.user_warnings import warn
from torchferry.lightning._loader_rebuild import is_split


@dataclasses.dataclass(frozen=True)
class RankPredictions:
    """One rank's predictions, by loader."""

    outputs: list[list[Any]]
    #: The digests of each loader's batches, or None for a loader that is known to be split.
    inputs: list[list[object] | None]
    #: Whether each loader gives a rank one run of its batches, and not every Nth.
    are_runs: list[bool]


class Predictions:
    """Follows one `predict` in a rank."""

    def __init__(self, trainer: Any) -> None:
        self._loop = trainer.predict_loop
        self._inputs: dict[int, list[object]] = {}
        self._indices: dict[int, list[Any] | None] = {}

    def track(self, share: Any) -> Any:
        self._indices[id(share)] = track_indices(share)
        return share

    def indices(self, stock: Callable[[Any], Any], loader: Any) -> Any:
        found = self._indices.get(id(loader))
        return stock(loader) if found is None else found

    def note_input(self, batch: Any, batch_index: int, index: int, iterator: Any) -> None:
        """Takes the arguments of the loop's step. `index` is the loader's, and some steps read from `iterator`."""
        if not is_split(lightning.loaders_of(self._loop)[index]):
            self._inputs.setdefault(index, []).append(contents.digest([batch, iterator]))

    @contextlib.contextmanager
    def of_all_ranks(self) -> Iterator[None]:
        """While entered, the loop holds all ranks' predictions and indices. Entering it is a collective."""
        part, indices = self.part(), self._loop.epoch_batch_indices
        own = part, dataclasses.replace(part, outputs=indices if not self._loop.skip else part.outputs)
        parts, index_parts = zip(*collectives.all_gather(own, {"predictions": part.outputs}), strict=True)
        lightning.exchange_predictions(self._loop, join(list(parts)))
        self._loop.epoch_batch_indices = join(list(index_parts))
        try:
            yield
        finally:
            lightning.exchange_predictions(self._loop, part.outputs)
            self._loop.epoch_batch_indices = indices

    def part(self) -> RankPredictions:
        loaders, outputs = lightning.loaders_of(self._loop), lightning.exchange_predictions(self._loop, [])
        inputs = [None if is_split(each) else self._inputs.get(index, []) for index, each in enumerate(loaders)]
        # A rank that has no batch skips the loop, and would still hold the predictions of an earlier call.
        outputs = [[] for _ in loaders] if self._loop.skip else outputs
        return RankPredictions(outputs, inputs, list(map(is_one_run, loaders)))


def join(parts: list[RankPredictions]) -> list[list[Any]]:
    """Returns each loader's predictions in the order of one device, given the part of each rank."""
    joined = []
    for index, inputs in enumerate(parts[0].inputs):
        by_rank = [part.outputs[index] for part in parts]
        if inputs is not None:
            if all(part.inputs[index] == inputs and len(part.outputs[index]) == len(by_rank[0]) for part in parts):
                by_rank = by_rank[:1]  # every rank has read all of it
            else:
                warn(
                    f"The ranks read different batches from prediction loader {index}, which torchferry did not split, "
                    "so the one-device order is not known. The predictions are listed by step, and by rank within a "
                    "step. If it splits itself by rank, say so with `splits_by_rank = True` on it or its dataset."
                )
        joined.append(list(itertools.chain(*by_rank)) if parts[0].are_runs[index] else by_step(by_rank))
    return joined
