"""The mistakes of a loop that was written for one device: no `shard`, no DDP, and schedules that do not fit the ranks.

Each rank notes a few things as its optimizers step. The caller compares the notes, and names the cause.
"""

import dataclasses
import functools
import gc
import itertools
import re
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchferry import _context
from torchferry._compat import cpython, dataloader
from torchferry._data import gathering
from torchferry._data.batch_sampler import ShardedBatchSampler
from torchferry._pickling import sources
from torchferry._util import objects, rng
from torchferry._util.user_warnings import warn
from torchferry._util.walk import Walk
from torchferry._writeback import digests, links

_MOST_OPTIMIZERS, _MOST_WEIGHTS, _MOST_OBJECTS = 4, 16, 200
#: How schedulers, and the functions that `LambdaLR` takes, name their length.
_LENGTH = re.compile(r"(?!.*warm).*(total|max|steps|iters)", re.IGNORECASE)


@dataclasses.dataclass
class OptimizerRecord:
    """The digests here are equal in ranks that train one model."""

    initial: int
    first_gradients: int
    #: Of the training loop's variables at the first step, if it was then reading a loader that is not a share.
    first_batch: int | None
    #: Of the learning rates at every step.
    rates: int = 0
    final: int | None = None
    steps: int = 0
    schedules: list["Schedule"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Schedule:
    name: str
    #: Its settings that may be its length.
    lengths: dict[str, int]
    done: int = 0


@dataclasses.dataclass
class TrainingRecord:
    optimizers: list[OptimizerRecord]
    #: How many passes over shares were begun.
    passes: int


@dataclasses.dataclass
class _Followed:
    record: OptimizerRecord
    #: Nothing here keeps the optimizer alive, since the function may train one model after another.
    schedulers: list[weakref.ref[Any]]
    #: Samples its weights, now or when the optimizer is freed.
    finish: Callable[[], object]


class TrainingWatch:
    """In a rank: follows the first few optimizers that step while it is entered."""

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on and _context.current().world_size > 1
        self._followed: list[_Followed] = []
        self._by_optimizer: weakref.WeakKeyDictionary[Any, _Followed] = weakref.WeakKeyDictionary()
        self._earlier_passes = gathering.passes_begun()

    def __enter__(self) -> "TrainingWatch":
        self._hook = register_optimizer_step_pre_hook(self._before_step) if self._is_on else None
        return self

    def __exit__(self, *_: object) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _before_step(self, optimizer: Any, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        if (followed := self._by_optimizer.get(optimizer)) is None:
            if len(self._followed) == _MOST_OPTIMIZERS:
                return
            self._followed.append(followed := _follow(optimizer))
            self._by_optimizer[optimizer] = followed
        rates = (rate for group in optimizer.param_groups if isinstance(rate := group.get("lr"), float))
        followed.record.rates = hash((followed.record.rates, *rates))
        followed.record.steps += 1
        for schedule, reference in zip(followed.record.schedules, followed.schedulers, strict=True):
            schedule.done = getattr(reference(), "last_epoch", 0) + 1  # it steps after the optimizer

    def record(self) -> TrainingRecord:
        for each in self._followed:
            each.finish()
        return TrainingRecord([each.record for each in self._followed], gathering.passes_begun() - self._earlier_passes)


def _sample(tensors: Sequence[torch.Tensor | None]) -> int:
    return rng.derive([each is not None and digests.sample(each) for each in tensors])


def _follow(optimizer: Any) -> _Followed:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    weights = digests.spread(weights, len(weights), _MOST_WEIGHTS)
    living = gc.get_objects()  # a `for` loop keeps its iterator where nothing else shows it
    samplers = map(dataloader.index_sampler, objects.instances(dataloader.LoaderIterator, living))
    is_whole = any(each is not None and not _is_split(each) for each in samplers)
    schedulers = objects.instances(torch.optim.lr_scheduler.LRScheduler, living)
    schedulers = [each for each in schedulers if vars(each).get("optimizer") is optimizer]
    record = OptimizerRecord(_sample(weights), _sample([each.grad for each in weights]), _batch() if is_whole else None)
    record.schedules = [Schedule(type(each).__name__, _lengths(each)) for each in schedulers]
    finish = weakref.finalize(optimizer, lambda: setattr(record, "final", _sample(weights)))
    return _Followed(record, list(map(weakref.ref, schedulers)), finish)


def _is_split(sampler: object) -> bool:
    parts = sampler, *objects.attributes(sampler).values()
    knows_rank = any(dataloader.splits_by_rank(part) or None not in dataloader.stored_rank(part) for part in parts)
    return knows_rank or isinstance(sampler, ShardedBatchSampler)


def _lengths(scheduler: Any) -> dict[str, int]:
    settings = dict(vars(scheduler))
    for function in settings.get("lr_lambdas", ()):
        if type(function) is functools.partial:
            settings |= function.keywords
        elif type(function) is types.FunctionType:
            settings |= links.code_parts(function)
    return {name: value for name, value in settings.items() if type(value) is int and _LENGTH.match(name)}


def _batch() -> int | None:
    """Describes the tensors in the running functions' variables, which is where a loop has its batch and its loss."""

    def parts(obj: Any) -> Iterator[Any]:
        is_batch = not issubclass(type(obj), (type, torch.utils.data.Dataset, torch.utils.data.DataLoader))
        is_batch &= not (callable(obj) or links.is_stateful(obj) or issubclass(type(obj), types.ModuleType))
        held = itertools.chain(objects.elements(obj), objects.attributes(obj).values()) if is_batch else ()
        return itertools.islice(held, _MOST_WEIGHTS)

    frames = [frame for frame in sources.user_frames() if frame.f_code.co_name != "<module>"]
    variables = {f"{at}.{k}": v for at, frame in enumerate(frames) for k, v in cpython.local_variables(frame).items()}
    tensors = list(filter(torch.is_tensor, itertools.islice(Walk(variables, parts), _MOST_OBJECTS)))
    return _sample(tensors) if tensors else None


def _unfinished_schedules(record: OptimizerRecord, passes: int, size: int) -> Iterator[str]:
    """One that is sized for the whole loader lacks just the steps that the other ranks have taken, without padding."""
    for schedule in record.schedules:
        steps_with_optimizer = schedule.done > record.steps / 2  # one that steps once an epoch fits any loader
        for name, length in schedule.lengths.items() if passes and steps_with_optimizer else ():
            lacking = length - schedule.done
            if lacking > 1 and abs(lacking - record.steps * (size - 1)) <= passes * (size - 1):
                yield (
                    f"The {schedule.name} stopped at step {schedule.done} of its schedule, which has {name}={length}. "
                    f"That fits the whole loader, and each rank takes one batch in {size}. Make the scheduler inside "
                    "the function, and size it by len(torchferry.shard(loader))."
                )


def warn_of(by_rank: Sequence[TrainingRecord], *, is_one_model: bool) -> bool:
    """Returns whether it has said why the ranks' weights differ.

    Args:
        is_one_model: Whether rank 0's weights are to stand for all. Ranks may also train a model each, on purpose.
    """
    is_one_model |= all(each.passes for each in by_rank)
    messages: list[str] = []
    causes = []
    for records in zip(*(each.optimizers for each in by_rank), strict=False):

        def agree(field: str, records: Sequence[OptimizerRecord] = records) -> bool:
            return len({getattr(each, field) for each in records}) == 1

        messages += _unfinished_schedules(records[0], by_rank[0].passes, len(by_rank))
        if not agree("initial"):  # each rank has a model of its own, or a part of one
            continue
        if records[0].first_batch is not None and agree("first_batch") and agree("final"):
            messages.append(
                "Every rank trained on the same batches, so the ranks only repeated each other's work. Loop over "
                "torchferry.shard(loader) to give each rank its own."
            )
        if agree("final") or not is_one_model:
            continue
        if not agree("first_gradients"):
            causes.append(
                "their gradients were not averaged. Inside the function, write `model = torchferry.ddp(model)`, call "
                "that wrapper and not the module, and have it hold every parameter that you train."
            )
        elif not agree("steps"):
            causes.append("their optimizers took different numbers of steps. Skip a step in all ranks or in none.")
        elif not agree("rates"):
            causes.append(
                "their learning rates differed. If a scheduler such as ReduceLROnPlateau steps on a loss, average "
                "that loss with torch.distributed.all_reduce first."
            )
    messages += (f"The ranks ended with different weights, because {cause}" for cause in causes[:1])
    for message in dict.fromkeys(messages):
        warn(message)
    return bool(causes)
