"""The mistakes of a loop that was written for one device: no `shard`, no DDP, and schedules that do not fit the ranks.

Each rank notes a few things as its optimizers step. The caller compares the notes, and names the cause.
"""

import dataclasses
import functools
import itertools
import re
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchferry import _context
from torchferry._checks import samples
from torchferry._compat import cpython, dataloader, distributed
from torchferry._data import gathering
from torchferry._data.batch_sampler import ShardedBatchSampler
from torchferry._data.loader_copy import AlreadySharded
from torchferry._devices import rng
from torchferry._graph import edges
from torchferry._state.inference import sources
from torchferry._util import collection, objects
from torchferry._util.user_warnings import warn
from torchferry._util.walk import Walk
from torchferry._writeback import links

_MOST_OPTIMIZERS, _MOST_WEIGHTS, _MOST_OBJECTS = 4, 16, 200
#: How torch's schedulers name their length.
_LENGTH = re.compile(r"total_steps|total_iters|T_max|T_0")
_SIZE_BY_SHARE = "Make the scheduler inside the function, and size it by len(torchferry.shard(loader))."
_SIZE_BY_TRAINER = "Let the trainer make the scheduler, or in Lightning size it by trainer.estimated_stepping_batches."
_NOT_AVERAGED = (
    "their gradients were not averaged. Inside the function, write `model = torchferry.ddp(model)`, call that wrapper "
    "and not the module, and have it hold every parameter that you train. Wrap it again after unfreezing a layer."
)


@dataclasses.dataclass
class OptimizerRecord:
    """Records what one optimizer has done in a rank. Its digests are equal in ranks that train one model."""

    shapes: int
    initial: int
    #: Of the gradients at the first step, and whenever other weights have them.
    gradients: int = 0
    #: At the first step, if the loop was then reading a loader: the tensors in its variables, the loader's dataset
    #: unless it is split by rank, and torch's seed.
    batch: int | None = None
    dataset: int | None = None
    seed: int = 0
    #: Whether a collective ran between any two steps.
    has_communicated: bool = False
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
    epochs: int


@dataclasses.dataclass
class _Followed:
    record: OptimizerRecord
    #: Nothing here keeps the optimizer alive, since the function may train one model after another.
    schedulers: list[weakref.ref[Any]]
    #: Samples some of its weights and lets go of them, now or when the optimizer is freed.
    finish: Callable[[], object]
    weights: list[nn.Parameter]
    have_gradients: list[bool] | None = None
    collectives: int = 0


class TrainerRun:
    #: Set by a framework's integration, if the trainer has run all the epochs that it was to.
    epochs = 0


class TrainingWatch:
    """Follows the first few optimizers that step in a rank while this context is entered."""

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on and _context.current().world_size > 1
        _context.process.state(TrainerRun).epochs = 0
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
            if not any(isinstance(each, nn.Parameter) for group in optimizer.param_groups for each in group["params"]):
                return  # it optimizes an input
            self._followed.append(followed := _follow(optimizer))
            self._by_optimizer[optimizer] = followed
        record, have_gradients = followed.record, [each.grad is not None for each in followed.weights]
        if have_gradients != followed.have_gradients:
            followed.have_gradients = have_gradients
            record.gradients = hash((record.gradients, _sample([each.grad for each in followed.weights])))
        if not record.has_communicated:
            before, followed.collectives = followed.collectives, distributed.collectives_entered()
            record.has_communicated = record.steps > 0 and followed.collectives != before
        rates = (rate for group in optimizer.param_groups if isinstance(rate := group.get("lr"), float))
        record.rates, record.steps = hash((record.rates, *rates)), record.steps + 1
        for schedule, reference in zip(followed.record.schedules, followed.schedulers, strict=True):
            schedule.done = getattr(reference(), "last_epoch", 0) + 1  # it steps after the optimizer

    def record(self) -> TrainingRecord:
        for each in self._followed:
            each.finish()
        records, passes = [each.record for each in self._followed], gathering.passes_begun() - self._earlier_passes
        return TrainingRecord(records, passes, _context.process.state(TrainerRun).epochs)


def _sample(tensors: Sequence[torch.Tensor | None]) -> int:
    return rng.derive([each is not None and samples.sample(each) for each in tensors])


def _follow(optimizer: Any) -> _Followed:
    weights = [each for group in optimizer.param_groups for each in group["params"] if isinstance(each, nn.Parameter)]
    shapes = rng.derive([tuple(each.shape) for each in weights])
    weights = samples.spread(weights, len(weights), _MOST_WEIGHTS)
    record, living = OptimizerRecord(shapes, _sample(weights), seed=torch.initial_seed()), collection.living()
    # A `for` loop keeps its iterator where nothing else shows it.
    for dataset, sampler in map(dataloader.sources_of, objects.instances(dataloader.LoaderIterator, living)):
        if dataset is not None and not _is_split(sampler):
            record.batch = _batch()
            if not isinstance(dataset, torch.utils.data.IterableDataset) and not _is_split(dataset):
                record.dataset = _describe_data(dataset, sampler)
    schedulers = objects.instances(torch.optim.lr_scheduler.LRScheduler, living)
    schedulers = [each for each in schedulers if vars(each).get("optimizer") is optimizer]
    record.schedules = [Schedule(type(each).__name__, _lengths(each)) for each in schedulers]

    def finish() -> None:
        record.final = _sample(weights)
        weights.clear()

    return _Followed(record, list(map(weakref.ref, schedulers)), weakref.finalize(optimizer, finish), weights)


def _describe_data(dataset: object, sampler: object) -> int:
    """With what they hold, since a rank may have been given a part of the data, or of the indices."""
    parts = [dataset, sampler, objects.attributes(sampler).get("sampler")]
    held = [list(objects.attributes(each).values()) for each in parts]
    return samples.digest([parts, held], links.Reader(links.Scope()))


def _is_split(sampler: object) -> bool:
    parts = sampler, *objects.attributes(sampler).values()
    knows_rank = any(dataloader.splits_by_rank(part) or None not in dataloader.stored_rank(part) for part in parts)
    return knows_rank or isinstance(sampler, (ShardedBatchSampler, AlreadySharded))


def _lengths(scheduler: Any) -> dict[str, int]:
    settings = {name: value for name, value in vars(scheduler).items() if _LENGTH.fullmatch(name)}
    for function in vars(scheduler).get("lr_lambdas", ()):
        if type(function) is functools.partial:
            settings |= function.keywords
        elif type(function) is types.FunctionType:
            settings |= edges.of_code(function)
    return {name: value for name, value in settings.items() if type(value) is int and "warm" not in name.lower()}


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


def _unfinished_schedules(record: OptimizerRecord, passes: int, size: int, fix: str) -> Iterator[str]:
    """One that is sized for the whole loader lacks just the steps that the other ranks have taken, without padding."""
    for schedule in record.schedules:
        steps_with_optimizer = schedule.done > record.steps / 2  # one that steps once an epoch fits any loader
        for name, length in schedule.lengths.items() if passes and steps_with_optimizer else ():
            lacking = length - schedule.done
            if lacking > 1 and 0 <= record.steps * (size - 1) - lacking + size - 1 <= (passes + 1) * (size - 1):
                yield (
                    f"The {schedule.name} stopped at step {schedule.done} of its schedule, which has {name}={length}. "
                    f"Unless training ended early, that is because each rank takes only one batch in {size}. {fix}"
                )


def _agree(records: Sequence[OptimizerRecord], field: str) -> bool:
    return len({getattr(each, field) for each in records}) == 1


def _read_the_same(records: Sequence[OptimizerRecord]) -> bool:
    """With one seed, ranks that read one dataset and hold different tensors have cut up the batches themselves."""
    if records[0].batch is not None and _agree(records, "batch"):
        return True
    return records[0].dataset is not None and _agree(records, "dataset") and not _agree(records, "seed")


def _cause_of_divergence(records: Sequence[OptimizerRecord], *, is_own_loop: bool) -> str | None:
    if not _agree(records, "initial"):  # they may each hold a part of one model, which they could not train in silence
        is_alone = records[0].steps > 1 and not any(each.has_communicated for each in records)
        return _NOT_AVERAGED if is_own_loop and is_alone and _agree(records, "shapes") else None
    if _agree(records, "final"):
        return None
    if not _agree(records, "gradients"):
        return _NOT_AVERAGED if is_own_loop else None
    if not _agree(records, "steps"):
        return "their optimizers took different numbers of steps. Skip a step in all ranks or in none."
    if not _agree(records, "rates"):
        return (
            "their learning rates differed. If a scheduler such as ReduceLROnPlateau steps on a loss, average that "
            "loss first, with torch.distributed.all_reduce or Lightning's sync_dist=True."
        )
    return None


def warn_of(by_rank: Sequence[TrainingRecord], *, is_own_loop: bool, is_one_model: bool) -> bool:
    """Returns whether it has said why the ranks' weights differ.

    Args:
        is_own_loop: False under a trainer, which splits the loader and wraps the model itself.
        is_one_model: Whether rank 0's weights are to stand for all. Ranks may also train a model each, on purpose.
    """
    is_one_model |= all(each.passes for each in by_rank)
    passes, fix = (by_rank[0].passes, _SIZE_BY_SHARE) if is_own_loop else (by_rank[0].epochs, _SIZE_BY_TRAINER)
    messages: list[str] = []
    cause = None
    for records in zip(*(each.optimizers for each in by_rank), strict=False):
        messages += _unfinished_schedules(records[0], passes, len(by_rank), fix)
        if is_own_loop and _agree(records, "final") and _read_the_same(records):
            messages.append(
                "Every rank trained on the same batches, so the ranks only repeated each other's work. Loop over "
                "torchferry.shard(loader) to give each rank its own."
            )
        if is_one_model and not cause:
            cause = _cause_of_divergence(records, is_own_loop=is_own_loop)
    messages += [f"The ranks ended with different weights, because {cause}"] if cause else []
    for message in dict.fromkeys(messages):
        warn(message)
    return bool(cause)
