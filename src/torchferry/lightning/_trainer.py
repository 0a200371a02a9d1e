"""One `fit`, `validate`, `test` or `predict`: out to the ranks, and back into the caller's trainer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from torchferry import _context
from torchferry._compat.lightning import Package, loops_of
from torchferry._pickling.remote import RemoteRef
from torchferry._transport import checked
from torchferry.lightning import _metrics, _predictions
from torchferry.lightning._changes import Watch
from torchferry.lightning._loaders import TrainerLoaders
from torchferry.lightning._parcel import Delivery
from torchferry.lightning._twins import Chart, Twins

RunInRanks = Callable[[Callable[[], Any], checked.Roots], list[Any]]


@dataclasses.dataclass
class TrainerCall:
    package: Package
    trainer: Any
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def roots(self) -> dict[str, object]:
        """The parts of the call, under the names of the parameters of `fit` and its siblings."""
        given = inspect.signature(self.function).bind(*self.args, **self.kwargs).arguments
        found = {"model": self.trainer.lightning_module}
        for name, value in given.items():
            if value is not None and name != "model":
                is_datamodule = isinstance(value, self.package["core:LightningDataModule"])
                found["datamodule" if is_datamodule else name] = value
        return found | {"trainer": self.trainer}

    def send(self, run_in_ranks: RunInRanks) -> Any:
        trainer = self.trainer
        with _without_earlier_data(trainer):
            chart = Chart(self.roots())
            home = RemoteRef(chart)
            reports = run_in_ranks(functools.partial(self._run_in_rank, chart.links, home), self.roots)
            try:
                reports[0].delivery.hand_over(chart)
            finally:
                # The `__getstate__` of the module and of the strategy leave these out.
                trainer.lightning_module.trainer = trainer
                trainer.strategy.optimizers = trainer.strategy.optimizers
        return self._result([report.result for report in reports])

    def run_in_place(self) -> Any:
        result = self._run(TrainerLoaders(self.package, self.trainer))
        return self._result(
            _predictions.exchange(result) if isinstance(result, _predictions.RankPredictions) else [result]
        )

    def _result(self, by_rank: list[Any]) -> Any:
        if not isinstance(by_rank[0], _predictions.RankPredictions):
            return by_rank[0]
        self.trainer.predict_loop._predictions = lists = _predictions.join(by_rank)
        return (lists[0] if len(lists) == 1 else lists) if any(lists) else None

    def _run(self, loaders: TrainerLoaders) -> Any:
        with loaders.installed():
            result = self.function(*self.args, **self.kwargs)
        if self.trainer.state.fn == "predict" and self.trainer.predict_loop.return_predictions:
            return loaders.predictions.part()
        return result

    def _run_in_rank(self, links: bytes, chart: RemoteRef) -> _Report:
        trainer, model, result = self.trainer, self.trainer.lightning_module, None
        twins = Twins(links, self.roots()) if _context.rank() == 0 else None
        watch = None if twins is None else Watch(twins)
        _metrics.count_once(model)
        loaders = TrainerLoaders(self.package, trainer)
        try:
            result = self._run(loaders)
        except self.package["utilities.exceptions:_TunerExitException"]:  # how `lr_find` ends its `fit`
            self.package["trainer.call:_call_teardown_hook"](trainer)
            trainer._teardown()
            trainer.state.status, trainer.state.stage = type(trainer.state.status).FINISHED, None
        except BaseException:
            if twins:
                self._rescue(chart)
            raise
        _metrics.merge(model)
        if twins is None or watch is None:
            return _Report(result if isinstance(result, _predictions.RankPredictions) else None, None)
        loaders.put_back()
        _forget_redirection(model)
        return _Report(result, Delivery.of(*watch.changes(), twins, chart, optional=["_combined_loader"]))

    def _rescue(self, chart: RemoteRef) -> None:
        """Lightning runs its hooks for a failure in the caller, which has neither rank 0's logs nor its progress."""
        trainer = self.trainer
        for logger in trainer.loggers:
            with contextlib.suppress(Exception):
                logger.finalize("failed")
        for callback in trainer.callbacks:
            if isinstance(callback, self.package["callbacks:OnExceptionCheckpoint"]):
                with contextlib.suppress(Exception):
                    # `trainer.save_checkpoint` would wait for the other ranks.
                    checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
                    trainer.strategy.save_checkpoint(checkpoint, callback.ckpt_path)
                    chart.post(_note_written, callback.ckpt_path)


def _note_written(chart: Chart, path: str) -> None:
    chart.objects[0]["trainer"].strategy._written_by_rank += (path,)


@dataclasses.dataclass(frozen=True)
class _Report:
    result: Any
    delivery: Delivery | None


@contextlib.contextmanager
def _without_earlier_data(trainer: Any) -> Iterator[None]:
    """Every call replaces the loaders of the one before, so they need not cross. A failure puts them back."""
    earlier = [(loop, loop._combined_loader, loop._data_source.instance) for loop in loops_of(trainer)]
    for loop, _, _ in earlier:
        loop._combined_loader = loop._data_source.instance = None
    try:
        yield
    except BaseException:
        for loop, loader, source in earlier:
            loop._combined_loader, loop._data_source.instance = loader, source
        raise


def _forget_redirection(model: Any) -> None:
    """To run each step through DDP, Lightning swaps `forward`, and puts it back as an attribute of the instance."""
    forward, cls = vars(model).get("forward"), model.__class__
    if isinstance(forward, types.MethodType) and forward.__self__ is model and forward.__func__ is cls.forward:
        del vars(model)["forward"]
