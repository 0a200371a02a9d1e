"""One `fit`, `validate`, `test` or `predict`: out to the ranks, and back into the caller's trainer."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import types
from collections.abc import Callable
from typing import Any

from torchferry import _context
from torchferry._checks import mistakes, report
from torchferry._compat import lightning, sharding
from torchferry._pickling.remote import RemoteRef
from torchferry._sending import collectives
from torchferry._writeback import metrics
from torchferry._writeback.links import Scope
from torchferry.lightning import _predictions
from torchferry.lightning._loaders import TrainerLoaders


@dataclasses.dataclass
class TrainerCall:
    package: lightning.Package
    trainer: Any
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    callers_strategy: RemoteRef | None = None
    #: It is set only in a rank.
    loaders: TrainerLoaders | None = None

    def roots(self) -> dict[str, object]:
        """Returns the parts of the call, under the names of the parameters of `fit` and its siblings."""
        given = inspect.signature(self.function).bind(*self.args, **self.kwargs).arguments
        found = {"model": self.trainer.lightning_module}
        for name, value in given.items():
            if value is not None and name != "model":
                is_datamodule = isinstance(value, self.package["core:LightningDataModule"])
                found["datamodule" if is_datamodule else name] = value
        return found | {"trainer": self.trainer}

    def scope(self) -> Scope:
        framework = tuple(f"{name}." for name in lightning.PACKAGES)
        is_whole = not self.trainer.strategy.shards_model
        return Scope(everything=True, framework=framework, optional=lightning.OF_ONE_RANK, compares_ranks=is_whole)

    def advice(self) -> report.Advice | None:
        """Returns the advice for lost changes.

        A program written for `ddp_spawn` expects only weights back, so gets none.
        """
        return None if self.trainer.strategy.replaces_ddp_spawn else report.FOR_TRAINER

    def _metrics(self) -> dict[str, Any]:
        """Finds the user's metrics. It skips the Trainer's loops, where `self.log` keeps accumulators of that class."""
        trainer = self.trainer
        owners = {"model": trainer.lightning_module, "datamodule": trainer.datamodule, "callbacks": trainer.callbacks}
        scope = dataclasses.replace(self.scope(), skipped_modules=lightning.TRAINER_MODULES)
        return metrics.find(owners, scope)

    def send(self, run_in_ranks: Callable[[], list[Any]]) -> Any:
        trainer, self.callers_strategy = self.trainer, RemoteRef(self.trainer.strategy)
        if trainer.strategy.shards_model:
            self._check_sharded()
        with lightning.without_earlier_data(trainer):
            try:
                return self._result(run_in_ranks())
            finally:
                # The `__getstate__` of the module and of the strategy leave out the trainer and the wrapped optimizers.
                # Assigning the optimizers again has the strategy wrap them anew.
                trainer.lightning_module.trainer = trainer
                trainer.strategy.optimizers = trainer.strategy.optimizers

    def _check_sharded(self) -> None:
        if getattr(self.trainer.strategy, "kwargs", {}).get("use_orig_params") is False:
            raise ValueError("With use_orig_params=False, FSDP's model cannot come back whole. Leave that option out.")
        given = inspect.signature(self.function).bind(*self.args, **self.kwargs).arguments
        if self.trainer.state.fn == "predict" and given.get("return_predictions") is not False:
            raise ValueError(
                "A strategy that shards the model would return only rank 0's predictions. Write them with a "
                'BasePredictionWriter and pass return_predictions=False, or predict with strategy="ferry".'
            )

    def run_in_place(self) -> Any:
        result = self._run(TrainerLoaders(self.package, self.trainer, self._metrics))
        is_part = isinstance(result, _predictions.RankPredictions)
        return self._result(collectives.all_gather(result, {"predictions": result.outputs}) if is_part else [result])

    def _result(self, by_rank: list[Any]) -> Any:
        if not isinstance(by_rank[0], _predictions.RankPredictions):
            return by_rank[0]
        lightning.exchange_predictions(self.trainer.predict_loop, lists := _predictions.join(by_rank))
        return (lists[0] if len(lists) == 1 else lists) if any(lists) else None

    def _run(self, loaders: TrainerLoaders) -> Any:
        if self.trainer.strategy.shards_model:  # each forward pass is a collective, so Lightning's even split stays
            return self.function(*self.args, **self.kwargs)
        with loaders.installed():
            result = self.function(*self.args, **self.kwargs)
        if self.trainer.state.fn == "predict" and self.trainer.predict_loop.return_predictions:
            return loaders.predictions.part()
        return result

    def run_in_rank(self) -> Any:
        trainer, model, result = self.trainer, self.trainer.lightning_module, None
        metrics.count_once(self._metrics())
        loaders = self.loaders = TrainerLoaders(self.package, trainer, self._metrics)
        try:
            with lightning.finishing_for_tuner(self.package, trainer):
                result = self._run(loaders)
        except BaseException:
            if _context.rank() == 0:
                self._flush_and_save()
            raise
        metrics.merge(self._metrics())
        if trainer.state.fn == "fit" and not trainer.should_stop:
            _context.process.state(mistakes.TrainerRun).epochs = trainer.current_epoch
        if any(map(sharding.is_flattened, model.parameters())):
            sharding.unflatten(trainer.strategy.model, trainer.optimizers)
        if _context.rank() != 0:
            return result if isinstance(result, _predictions.RankPredictions) else None
        loaders.put_back()
        _forget_redirection(model)
        return result

    def end_after_failure(self) -> None:
        lightning.tear_down(self.trainer)
        if _context.rank() == 0 and self.loaders is not None:
            self.loaders.put_back()
            _forget_redirection(self.trainer.lightning_module)

    def _flush_and_save(self) -> None:
        """Closes the logs and saves a checkpoint as rank 0 fails.

        Lightning would do so in the caller, which has neither.
        """
        trainer = self.trainer
        for logger in trainer.loggers:
            with contextlib.suppress(Exception):
                logger.finalize("failed")
        for callback in () if trainer.strategy.shards_model else trainer.callbacks:
            if self.callers_strategy and isinstance(callback, self.package["callbacks:OnExceptionCheckpoint"]):
                with contextlib.suppress(Exception):
                    trainer.strategy.save_checkpoint(lightning.dump_checkpoint(trainer), callback.ckpt_path)
                    self.callers_strategy.post(_note_written, callback.ckpt_path)


def _note_written(strategy: Any, path: str) -> None:
    strategy.written_by_rank += (path,)


def _forget_redirection(model: Any) -> None:
    """Removes the `forward` that Lightning leaves on the instance after it has swapped it to run steps through DDP."""
    forward, cls = vars(model).get("forward"), model.__class__
    if isinstance(forward, types.MethodType) and forward.__self__ is model and forward.__func__ is cls.forward:
        del vars(model)["forward"]
