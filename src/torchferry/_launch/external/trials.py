"""Has the ranks of torchrun or `srun` train with one optuna trial.

Each process runs the whole script, and so has a study and a trial of its own. Left alone, each would draw other
hyperparameters for the same model, and one might prune while the others wait for it in a collective.
"""

import contextlib
import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from torchferry import _context
from torchferry._compat import distributed, third_party_objects
from torchferry._data.agreement import poll
from torchferry._util import collection, objects

#: What a trial has suggested so far, as text.
TrialOffer = dict[str, str]
#: The seconds that a rank waits for rank 0 to ask the same question, before it answers for all.
_WAIT_FOR_FIRST = 10.0


def running() -> list[Any]:
    """Returns this process's running trials, oldest first."""
    if (module := sys.modules.get("optuna.trial")) is None:
        return []
    found = objects.instances(module.Trial, collection.everything())
    states = (module.TrialState.RUNNING,)
    found = [each for each in found if each.number in {t.number for t in each.study.get_trials(False, states)}]
    return sorted(found, key=lambda each: each.datetime_start)


def offer(trial: Any) -> TrialOffer:
    return {name: repr(value) for name, value in trial.params.items()}


def check(by_rank: list[list[TrialOffer]]) -> None:
    """Raises if the ranks' trials have already suggested different values."""
    for offers in zip(*by_rank, strict=False):
        for name, value in offers[0].items():
            if any(value != each.get(name, value) for each in offers):
                raise ValueError(
                    f"optuna has suggested another {name!r} in each process, and the ranks must train with one. Ask "
                    "for it inside the launched function, or give the sampler a seed, as in TPESampler(seed=0)."
                )


@contextlib.contextmanager
def shared(trials: list[Any]) -> Iterator[None]:
    """In the block, one rank draws each suggestion and decides on pruning. Every study records the same."""
    with contextlib.ExitStack() as undo:
        for position, trial in enumerate(trials):
            store = dist.PrefixStore(f"trial/{position}", distributed.default_store())
            third_party_objects.intercept_suggestions(trial, functools.partial(_agreed, store), undo)
            trial.should_prune = functools.partial(_should_prune, store, trial.should_prune, itertools.count())
            undo.callback(delattr, trial, "should_prune")
        yield


def _should_prune(store: Any, ask: Callable[[], bool], questions: Iterator[int]) -> bool:
    return bool(_agreed(store, f"/prune/{next(questions)}", lambda: bool(ask())))


def _agreed(store: Any, key: str, answer: Callable[[], float]) -> float:
    """Returns the one answer for `key`. The first rank to ask gives it, and the others let rank 0 go first."""
    if _context.rank() != 0:
        poll(lambda: store.check([key]), _WAIT_FOR_FIRST)
    if store.add(f"{key}/asked", 1) == 1:
        store.set(key, json.dumps(answer()))
    return json.loads(store.get(key))  # type: ignore[no-any-return]
