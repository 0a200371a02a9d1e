"""Gives each list that the steps of an epoch have filled the outputs of all ranks, in the order of one device.

That happens before the hooks at the epoch's end, so that a metric which they compute covers all the data. An object is
merged whole or not at all: a total of all ranks, divided by the count of one, would be wrong by the number of ranks.
"""

import collections
import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torchferry._compat import lightning
from torchferry._sending import collectives
from torchferry.lightning import _outputs
from torchferry.lightning._growth import GrowingState, Step
from torchferry.lightning._hook_code import usage_of

#: A prediction writer that uses one of these names may give each process a file of its own.
_OF_PROCESS = {"get_rank", "rank", "getpid", "uuid4", "RANK", "LOCAL_RANK"}


class Collected:
    """Follows one call of a trainer. A stage is "train", "evaluate" or "predict"."""

    def __init__(self, trainer: Any, metrics: Callable[[], dict[str, Any]]) -> None:
        self._trainer, self._metrics = trainer, metrics
        self._is_on = trainer.strategy.merges_ranks and not _outputs.calls_collectives(trainer)
        self._states: dict[str, dict[str, GrowingState]] = {}
        #: The number of steps so far in this epoch, by stage and loader.
        self._steps: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        self._until_hooks_end = contextlib.ExitStack()
        #: `unsplit` has the stages in which the ranks may be reading the same items. `by_rank` has those in which each
        #: rank reads one unbroken run of them.
        self.unsplit: set[str] = set()
        self.by_rank: set[str] = set()
        #: The paths of the attributes that have been merged.
        self.merged: set[str] = set()

    def _states_of(self, stage: str) -> dict[str, GrowingState]:
        """Returns the objects that are followed in this stage, by path.

        What training steps collect for no hook, such as a replay buffer, is left out. It is meant to differ by rank.
        """
        if stage not in self._states:
            states = self._states[stage] = {}
            for path, owner in _outputs.all_owners(self._trainer).items() if self._is_on else ():
                usage = usage_of(type(owner))
                if usage and not usage.expects_one_rank and (stage != "train" or usage.used_after_training):
                    states[path] = GrowingState(owner, usage, usage.used_after_training if stage == "train" else None)
        return self._states[stage]

    def _next_step(self, stage: str, loader: int) -> Step:
        self._steps[stage][loader] += 1
        step, rank = self._steps[stage][loader], self._trainer.global_rank
        return (loader, rank, step) if stage in self.by_rank else (loader, step, rank)

    def step(self, stage: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = {state: state.marks() for state in self._states_of(stage).values()}
        result = run(*args, **kwargs)
        step = self._next_step(stage, 0 if stage == "train" else lightning.loader_of_step(*args, **kwargs))
        for state, marks in before.items():
            state.note_step(step, marks)
        return result

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Takes back what an evaluation step adds, for a batch that is padding."""
        before = {state: state.marks() for state in self._states_of("evaluate").values()}
        yield
        for state, marks in before.items():
            state.go_back(marks)

    def merge(self, stage: str) -> None:
        """Gives the objects all ranks' additions of this epoch. It runs collectives, so every rank must call it."""
        states = self._states_of(stage)
        del self._states[stage]
        self._steps[stage].clear()
        if not self._is_on or stage in self.unsplit:
            return
        own = {path: state.additions() for path, state in states.items()}
        if not any(map(len, collectives.all_gather_bytes(b"+" if any(own.values()) else b""))):
            return  # sending objects takes tens of milliseconds, and most epochs have collected nothing
        updated = {path for path, metric in self._metrics().items() if metric.update_called}
        try:
            by_rank, updated_by_rank = zip(*collectives.all_gather((own, updated), dict(own)), strict=True)
        # Every rank raises this error, so all leave here. `_outputs` then warns of each list that a hook uses up.
        except pickle.PicklingError:
            return
        for path, state in states.items():
            additions = [each.get(path, {}) for each in by_rank]
            self.merged |= {f"{path}.{name}" for name in state.merge(additions)}
        # A metric that no step has updated gets the merged lists in every rank, and would count them once for each.
        for path, metric in self._metrics().items() if self.merged and stage != "predict" else ():
            if not any(path in each for each in updated_by_rank):
                self._until_hooks_end.enter_context(mock.patch.object(metric, "distributed_available_fn", bool))

    def end_hooks(self) -> None:
        self._until_hooks_end.close()
        self.merged.clear()

    def has_writer_for_all(self) -> bool:
        """Whether a `BasePredictionWriter` writes at the epoch's end, and none expects to write one rank's part."""
        writers = [each for each in self._trainer.callbacks if lightning.writes_on_epoch(each)]
        usages = list(filter(None, map(usage_of, map(type, writers))))
        is_by_rank = any(each.expects_one_rank or each.used_at_end & _OF_PROCESS for each in usages)
        return self._is_on and bool(usages) and not is_by_rank
