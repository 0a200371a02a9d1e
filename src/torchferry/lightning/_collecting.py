"""Gives each list that the steps of an epoch have filled the outputs of all ranks, in the order of one device.

That happens before the hooks at the epoch's end, so that a metric which they compute covers all the data.
"""

import collections
import contextlib
import dataclasses
import itertools
import pickle
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchferry._compat import bytecode, lightning
from torchferry._data.gathering import by_step
from torchferry._pickling import code_refs
from torchferry._transport import collectives
from torchferry._util import objects
from torchferry.lightning import _outputs

#: The path of the model or a callback, its attribute, and within a dictionary of lists the key.
Place = tuple[Any, ...]
_OF_RANK = ("global_rank", "local_rank", "node_rank", "world_size")


@dataclasses.dataclass
class _Growth:
    #: A container's length before the first step, or a running total's value.
    start: Any
    #: Whether a step has made the container itself.
    is_new: bool = False
    #: How many elements each step has added.
    counts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)


@objects.cached_by_class
def _methods(cls: type) -> dict[str, types.CodeType]:
    own = [base for base in reversed(cls.__mro__) if lightning.Package.named_in(objects.module_of(base)) is None]
    members = {name: each for base in own if objects.package_of(base) != "torch" for name, each in vars(base).items()}
    return {name: each.__code__ for name, each in members.items() if type(each) is types.FunctionType}


@objects.cached_by_class
def _totals(cls: type) -> frozenset[str]:
    return frozenset().union(*map(bytecode.attributes_added_to, _methods(cls).values()))


@objects.cached_by_class
def _expects_one_rank(cls: type) -> bool:
    """Whether a hook names a file after the rank, say, or has Lightning add up what it has computed in each."""
    hooks = [code for name, code in _methods(cls).items() if name.endswith("_end") and "batch" not in name]
    constants = [{word for each in code.co_consts if type(each) is tuple for word in each} for code in hooks]
    return any(bytecode.uses_besides_zero(code, _OF_RANK) for code in hooks) or any(
        {"sync_dist", "reduce_fx"} <= words | code_refs.words(code)
        for words, code in zip(constants, hooks, strict=True)
    )


class Collected:
    """Follows one call of a trainer. A stage is "train", "evaluate" or "predict"."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        is_ours = trainer.world_size > 1 and not trainer.strategy.replaces_ddp_spawn
        self._is_on = is_ours and not _outputs.calls_collectives(trainer)
        self._grown: dict[str, dict[Place, _Growth]] = collections.defaultdict(dict)
        self._steps = collections.Counter[str]()
        #: The stages in which the ranks may be reading the same items, and those in which each reads one run of them.
        self.unsplit: set[str] = set()
        self.by_rank: set[str] = set()
        #: The paths of the attributes that have been merged.
        self.merged: set[str] = set()

    def _owners(self, stage: str) -> dict[str, Any]:
        """What training steps collect for no hook, such as a replay buffer, is meant to be each rank's own."""
        callbacks = {f"trainer.callbacks[{at}]": each for at, each in enumerate(self._trainer.callbacks)}
        owners = {"model": self._trainer.lightning_module} | callbacks if self._is_on else {}
        return {
            path: owner
            for path, owner in owners.items()
            if (methods := _methods(type(owner))) and (stage != "train" or "on_train_epoch_end" in methods)
            if not _expects_one_rank(type(owner))
        }

    def _values(self, stage: str) -> Iterator[tuple[Place, Any]]:
        for path, owner in self._owners(stage).items():
            for name, value in vars(owner).items():
                if type(value) is list or (stage != "train" and name in _totals(type(owner)) and _is_number(value)):
                    yield (path, name), value
                elif type(value) in (dict, collections.defaultdict):
                    if type(next(iter(value.values()), None)) is not list:
                        yield (path, name), value
                    else:
                        yield from (((path, name, key), each) for key, each in value.items() if type(each) is list)

    def _sizes(self, stage: str) -> dict[Place, Any]:
        return {place: _copy(each) if _is_number(each) else len(each) for place, each in self._values(stage)}

    def step(self, stage: str, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before, result = self._sizes(stage), run(*args, **kwargs)
        for place, value in self._values(stage):
            start = before.get(place, 0)
            if _is_number(value):
                self._grown[stage].setdefault(place, _Growth(start))
            elif len(value) != start:
                growth = self._grown[stage].setdefault(place, _Growth(start, place not in before))
                growth.counts[self._steps[stage]] = len(value) - start
        self._steps[stage] += 1
        return result

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        """Takes back what an evaluation step adds."""
        before = self._sizes("evaluate")
        yield
        for place, value in list(self._values("evaluate")):
            self._replace("evaluate", place, value, before.get(place, 0), [])

    def merge(self, stage: str) -> None:
        """It is one collective, which every rank enters."""
        grown, steps = self._grown.pop(stage, {}), self._steps.pop(stage, 0)
        if not self._is_on or stage in self.unsplit:
            return
        values = dict(self._values(stage))
        own = {place: _parts(values.get(place), growth, steps) for place, growth in grown.items()}
        try:
            by_rank = collectives.all_gather(own, {".".join(map(str, place)): each for place, each in own.items()})
        except pickle.PicklingError:  # which every rank raises. `_outputs` then warns of what is used up.
            return
        for place in sorted(dict.fromkeys(itertools.chain(*by_rank)), key=lambda at: self._first(stage, at, by_rank)):
            if len(parts := [part for each in by_rank if (part := each.get(place, [])) is not None]) < len(by_rank):
                continue
            is_new_key = len(place) == 3 and (place not in values or (place in grown and grown[place].is_new))
            value = self._new_list(stage, place) if is_new_key else values.get(place)
            start = grown[place].start if place in grown else value if _is_number(value) else len(value or ())
            new = list(itertools.chain(*(itertools.chain(*parts) if stage in self.by_rank else by_step(parts))))
            if value is not None and not (isinstance(value, dict) and len(dict(new)) < len(new)):
                self._replace(stage, place, value, start, new)
                self.merged.add(".".join(place[:2]))

    def _first(self, stage: str, place: Place, by_rank: list[dict[Place, Any]]) -> tuple[int, ...]:
        """Orders the places as one device would have met them."""
        filled = [(at, rank) for rank, own in enumerate(by_rank) for at, new in enumerate(own.get(place) or ()) if new]
        return min((each[::-1] if stage in self.by_rank else each for each in filled), default=())

    def _new_list(self, stage: str, place: Place) -> list[Any] | None:
        """The list under a key that the steps have added. The key goes to the end of its dictionary."""
        holder = getattr(self._owners(stage)[place[0]], place[1], None)
        return holder.setdefault(place[2], holder.pop(place[2], [])) if isinstance(holder, dict) else None

    def _replace(self, stage: str, place: Place, value: Any, start: Any, new: list[Any]) -> None:
        if _is_number(value):
            setattr(self._owners(stage)[place[0]], place[1], sum(new, start))
        elif isinstance(value, list):
            value[start:] = new
        else:
            for key in list(value)[start:]:
                del value[key]
            value.update(new)


def _is_number(value: object) -> bool:
    return type(value) in (int, float, torch.Tensor) or objects.comes_from(value, "numpy", "number", "ndarray")


def _copy(number: Any) -> Any:
    return number.detach().clone() if torch.is_tensor(number) else number + 0


def _parts(value: Any, growth: _Growth, steps: int) -> list[list[Any]] | None:
    """What each step has added. None if something has also been taken out, so that the steps cannot be told apart."""
    if _is_number(value):
        return (
            [[value - growth.start]]
            if getattr(growth.start, "shape", ()) in ((), getattr(value, "shape", ()))
            else None
        )
    is_whole = isinstance(value, (list, dict)) and len(value) == growth.start + growth.counts.total()
    if not is_whole or min(growth.counts.values(), default=0) < 0:
        return None
    added = itertools.islice(value.items() if isinstance(value, dict) else value, growth.start, None)
    return [list(itertools.islice(added, growth.counts[step])) for step in range(steps)]
