"""Warns of step outputs that a hook uses up, and that `_collecting` could not merge over the ranks."""

import collections
import types
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from torchferry import _context
from torchferry._compat import distributed, lightning
from torchferry._graph import ownership
from torchferry._graph.edges import LinkWalk
from torchferry._launch.integrations import warn_caller
from torchferry._state.inference import usage
from torchferry._util import objects
from torchferry._writeback.links import Reader, Scope


def all_owners(trainer: Any) -> dict[str, Any]:
    """Returns the objects whose hooks Lightning calls, which are the model and the callbacks, by path."""
    callbacks = {f"trainer.callbacks[{at}]": each for at, each in enumerate(trainer.callbacks)}
    return {"model": trainer.lightning_module} | callbacks


def _owners(trainer: Any) -> dict[str, Any]:
    return {path: each for path, each in all_owners(trainer).items() if path == "model" or ownership.is_user_code(each)}


def calls_collectives(trainer: Any) -> bool:
    """Whether the user's code for the model, its layers or a callback joins the ranks' tensors itself."""
    classes = {type(each) for each in (*_owners(trainer).values(), *trainer.lightning_module.modules())}
    walk = LinkWalk({"": list(classes)}, Reader(Scope(skipped_modules=lightning.TRAINER_MODULES)).searched)
    functions = (obj for obj in walk if type(obj) is types.FunctionType and ownership.is_user_code(obj))
    return any(usage.calls_collective(each.__code__) for each in functions)


def _is_filled(value: Any, depth: int = 4) -> bool:
    """Whether a value is a list or a running total with something in it. The depth limit affects only a warning."""
    if isinstance(value, torch.Tensor):
        return not value.is_meta and bool(value.any())
    if objects.comes_from(value, "numpy", "ndarray"):
        return bool(value.size)
    if depth and (isinstance(value, dict) or (type(value) is list and {*map(type, value[:1])} == {list})):
        return any(_is_filled(each, depth - 1) for each in objects.elements(value))
    return type(value) in (list, set, collections.deque, int, float) and bool(value)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the value. For an object of the user's own class, such as an average meter, it yields the attributes."""
    if ownership.is_user_code(type(value)) and not isinstance(value, (torch.nn.Module, dict, list)):
        yield from ((f".{name}", each) for name, each in objects.attributes(value).items())
    else:
        yield "", value


class StepOutputs:
    """Notices a list or a total that the hooks at an epoch's end use up, without a word to the other ranks.

    One that is still full when the call ends is named by the write-back.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_on = _context.current().rank == 0 and trainer.strategy.merges_ranks
        self._full: list[str] = []
        self._named: set[str] = set()
        self._collectives = 0

    def _lists(self) -> Iterator[str]:
        """Yields the paths of the lists and totals that hold anything."""
        for path, owner in _owners(self._trainer).items() if self._is_on else ():
            for name, value in objects.attributes(owner).items():
                if name in usage.mentioned(type(owner)):
                    yield from (f"{path}.{name}{part}" for part, each in _parts(value) if _is_filled(each))

    def note(self, merged: Container[str]) -> None:
        """Notes which lists are full before the hooks run.

        The `merged` paths hold all ranks' batches, and are left out.
        """
        self._full = [path for path in self._lists() if path not in merged]
        self._collectives = distributed.collectives_entered()

    def check(self, stock: Callable[[], None]) -> None:
        """Warns of the lists that the hooks have emptied, and then goes on with Lightning's `stock` method."""
        used, self._full = sorted({*self._full} - {*self._lists()} - self._named), []
        logged = lightning.logged_over_epoch(self._trainer).values()
        is_synced = any(each.meta.sync.should and "epoch_end" in each.meta.fx for each in logged)
        # A checkpoint at the end of a training epoch runs collectives too.
        has_joined = distributed.collectives_entered() != self._collectives
        if used and not is_synced and not (has_joined and calls_collectives(self._trainer)):
            self._named.update(used)
            warn_caller(
                f"{', '.join(used)} held only one rank's batches at the end of the epoch, so what the hook computed "
                "from it covers only those. Log the value in the step, use a torchmetrics metric, or join the ranks' "
                "lists with self.all_gather()."
            )
        stock()
