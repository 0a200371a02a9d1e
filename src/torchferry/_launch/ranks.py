"""The public `Ranks`. It checks the arguments, makes a task, and hands that to `LocalRanks` or `RanksInPlace`."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from torchferry import _context
from torchferry._checks import report
from torchferry._devices import accelerator
from torchferry._launch import calls, devices, groups, table
from torchferry._launch.external.pool import RanksInPlace
from torchferry._launch.keep import handles
from torchferry._launch.local.pool import LocalRanks
from torchferry._launch.map import runner, scheduler
from torchferry._launch.task import Task
from torchferry._pickling.pack_context import Refusal
from torchferry._sending import checked
from torchferry._writeback import placement
from torchferry._writeback.links import Scope

T = TypeVar("T")
_HANDLE_NUMBERS = itertools.count()


class Ranks:
    """Ranks that stay up between calls, and can keep values such as a model.

    They start with the first call. An exception or an interrupt ends a call, and leaves the ranks and their values.

    Example:
        ```python
        with torchferry.Ranks(nprocs=2) as ranks:
            model = ranks.keep(torch.nn.Linear, 4, 1)
            sizes = ranks.run(lambda model: model.in_features, model)
            weights = model.fetch().state_dict()
        ```

    Args:
        nprocs: The number of ranks. By default, one for each visible GPU or other accelerator, else one.
        device: "cpu" or "cuda:0" puts all ranks on that device, to rehearse. By default each has its own GPU, if any.
        backend: The process group's backend, as for `launch`.
        unsendable: What to do with an object that cannot cross, as for `launch`. Only the first call can fork.
        timeout: The seconds that each call may run, and in `map` each item.
    """

    __module__ = "torchferry"

    def __init__(
        self,
        nprocs: int | None = None,
        *,
        device: str | torch.device | None = None,
        backend: str | None = None,
        unsendable: checked.Unsendable = "error",
        timeout: float | None = None,
    ) -> None:
        self._limits = groups.TimeLimits.of(timeout)
        if backend is not None and not isinstance(backend, str):
            raise TypeError(f'backend must be a name, such as "gloo" or "nccl", not {backend!r}')
        checked.check_unsendable(unsendable)
        self._ranks: LocalRanks | RanksInPlace
        if (here := _context.external_rank()) is None:
            chosen, usual = devices.choose(nprocs, device)
            self._ranks = LocalRanks(chosen, backend or usual, unsendable)
        else:
            chosen, usual = devices.of_node(here, nprocs, device)
            self._ranks = RanksInPlace(here, chosen, backend or usual)
        self._access = self._ranks.access
        self._finalizer = weakref.finalize(self, self._access.when_free, self._access.close)

    def run(
        self, fn: Callable[..., T], /, *args: Any, write_back: bool | None = None, timeout: float | None = None
    ) -> list[T]:
        """Calls `fn(*args)` in every rank, as `launch` does, and returns the results by rank.

        Args:
            fn: The function. The ranks get it, and the globals that it uses, as they are now.
            *args: Its arguments. A handle arrives as the rank's kept value, and anything else as a copy.
            write_back: Whether the caller's modules, optimizers and schedulers end as rank 0's do, as for `launch`.
            timeout: The seconds that this call may run, in place of the limit that the ranks were given.

        Raises:
            CrossingError: Something cannot be sent, or cannot be returned.
            RankError: A rank died or left the others waiting, or a kept value is lost. An exception in a rank is
                raised as itself, and its `debug()` opens the frame that failed.
        """
        check_function(fn, "run")
        limits = self._limits if timeout is None else groups.TimeLimits.of(timeout)
        return self._call(self._task(calls.FunctionTask, fn, args, *writing_back(write_back)), limits)

    def keep(self, fn: Callable[..., T], /, *args: Any) -> handles.Handle[T]:
        """Calls `fn(*args)` in every rank, leaves each result in its rank, and returns one handle for them all."""
        check_function(fn, "keep")
        return self._keep(calls.KeepTask, fn, args, report.FOR_FUNCTION)

    def map(self, fn: Callable[..., T], items: Iterable[Any], /, *args: Any) -> Iterator[T]:
        """Returns an iterator over `fn(item, *args)` for each item, in order. Each item runs in one rank.

        `fn` and `args` are sent now, and once. Each item starts from them as they are now, whatever the items before
        did to them. Only kept values carry state between items. `items` is read as the iterator is, and may be endless.
        """
        check_function(fn, "map")
        source = iter(items)
        if isinstance(self._ranks, RanksInPlace):
            return self._ranks.map(self.run, fn, source, args)
        work = scheduler.Mapping(self._ranks, self._keep(runner.MapTask, fn, args, None), source, self._limits.call)
        return itertools.chain.from_iterable(work.chunks_of_results(operator.length_hint(items)))

    def close(self) -> None:
        """Ends the ranks. It may be called again, and happens by itself when the caller ends or drops this object."""
        if self._finalizer.alive:
            with self._access:
                self._finalizer()

    def __enter__(self) -> Ranks:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return table.as_text(self._ranks.rows()) if self._finalizer.alive else "<torchferry.Ranks, closed>"

    def _repr_html_(self) -> str | None:
        return table.as_html(self._ranks.rows()) if self._finalizer.alive else None

    def __reduce__(self) -> Any:
        raise Refusal("unsupported", "It is a Ranks, which only the process that made it can call.", "pass its handles")

    def _task(self, kind: Any, fn: Any, args: tuple[object, ...], scope: Scope | None, advice: Any, *more: Any) -> Any:
        # The models are listed so that a rank can move them to its device. Searching a large payload for them takes
        # time, so it is skipped if the ranks are on the CPU and no model can be anywhere else.
        is_on_cpu = isinstance(self._ranks, LocalRanks) and self._ranks.devices[0].type == "cpu"
        needs_no_move = is_on_cpu and (scope is None or scope.is_default) and not accelerator.is_started()
        models = [] if needs_no_move else placement.find([fn, *args])
        seed = int(torch.randint(2**32, (), device="cpu"))
        is_own_loop = advice in (report.FOR_FUNCTION, report.DISCARDING)
        return kind(fn, args, models, calls.Modes.capture(), scope, seed, advice, is_own_loop, *more)

    def _call(self, task: Task, limits: groups.TimeLimits, *, is_last: bool = False) -> list[Any]:
        with self._access:
            return self._ranks.call(task, task.named_roots, limits, is_last=is_last)

    def _keep(self, kind: Any, fn: Any, args: tuple[object, ...], advice: Any) -> handles.Handle[Any]:
        number = next(_HANDLE_NUMBERS)
        record = self._ranks.records[number] = handles.KeptRecord(number, self._ranks.destination)
        handle = handles.make(record, functools.partial(self._fetch, record))
        release = functools.partial(self._ranks.release, [number])
        weakref.finalize(handle, self._access.when_free, release).atexit = False
        try:
            self._call(self._task(kind, fn, args, None, advice, number), self._limits)
        except BaseException:
            del handle  # The traceback would keep the handle alive, and with it what some ranks have kept.
            raise
        if isinstance(self._ranks, LocalRanks):
            record.homes = dict(self._ranks.children.by_rank)
            record.held = [child.held for child in record.homes.values()]
        return handle

    def _fetch(self, record: handles.KeptRecord, rank: int) -> Any:
        if not isinstance(rank, int) or not 0 <= rank < self._ranks.size:
            raise ValueError(f"rank must be a whole number from 0 to {self._ranks.size - 1}, not {rank!r}")
        with self._access:
            self._ranks.catch_up()
            record.check(rank)
        try:
            return self._call(calls.FetchTask(record.number, rank), self._limits)[rank]
        except RuntimeError:
            record.check()  # The value may have needed the shards of a rank that has died.
            raise


def writing_back(write_back: bool | None) -> tuple[Scope | None, report.Advice]:
    """Returns what the `write_back` argument has written back, and what is said about the other changes."""
    if write_back is None or write_back:
        return Scope(is_default=write_back is None), report.FOR_FUNCTION
    return None, report.DISCARDING


def check_function(fn: object, name: str) -> None:
    if not callable(fn) and not isinstance(fn, handles.Handle):
        example = "map(score, texts, model)" if name == "map" else f"{name}(train, model)"
        raise TypeError(f"{name}() takes a function and then its arguments, as in {example}, not a {type(fn).__name__}")


def call_once(
    ranks: Ranks, fn: Callable[..., T], args: tuple[object, ...], scope: Scope | None, advice: report.Advice | None
) -> list[T]:
    """Makes the only call of `ranks`. They exit with it, so their devices' memory is free when the results arrive."""
    return ranks._call(ranks._task(calls.FunctionTask, fn, args, scope, advice), ranks._limits, is_last=True)
