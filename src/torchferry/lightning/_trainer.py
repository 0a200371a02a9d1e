"""One `fit`, `validate`, `test` or `predict`: out to the ranks, and back into the caller's trainer."""

import contextlib
import dataclasses
import inspect
import types
from typing import Any

from torchferry import _context
from torchferry._checks import mistakes, report
from torchferry._compat import lightning, sharding
from torchferry._pickling.remote import RemoteRef
from torchferry._sending import collectives
from torchferry._writeback import metrics
from torchferry._writeback.links import Scope
from torchferry.lightning import _predictions
from torchferry.lightning._call import LightningCall
from torchferry.lightning._loaders import TrainerLoaders

_SCOPE = Scope(
    everything=True, framework=tuple(f"{name}." for name in lightning.PACKAGES), optional=lightning.OF_ONE_RANK
)


@dataclasses.dataclass
class TrainerCall(LightningCall):
    advice = report.FOR_TRAINER
    callers_strategy: RemoteRef | None = None
    #: It is set only in a rank.
    loaders: TrainerLoaders | None = None

    def __post_init__(self) -> None:
        self.trainer = self.kwargs.pop("trainer")

    def _arguments(self) -> dict[str, Any]:
        return inspect.signature(self.function).bind(*self.args, **self.kwargs).arguments

    def roots(self) -> dict[str, object]:
        """Returns the parts of the call, under the names of the parameters of `fit` and its siblings."""
        found = {"model": self.trainer.lightning_module}
        for name, value in self._arguments().items():
            if value is not None and name != "model":
                is_datamodule = isinstance(value, self.package["core:LightningDataModule"])
                found["datamodule" if is_datamodule else name] = value
        return found | {"trainer": self.trainer}

    def _metrics(self) -> dict[str, Any]:
        """Finds the user's metrics. It skips the Trainer's loops, where `self.log` keeps accumulators of that class."""
        trainer = self.trainer
        owners = {"model": trainer.lightning_module, "datamodule": trainer.datamodule, "callbacks": trainer.callbacks}
        return metrics.find(owners, dataclasses.replace(_SCOPE, skipped_modules=lightning.TRAINER_MODULES))

    def send(self) -> Any:
        trainer, self.callers_strategy = self.trainer, RemoteRef(self.strategy)
        self.scope = dataclasses.replace(_SCOPE, compares_ranks=not self.strategy.shards_model)
        if self.strategy.shards_model:
            self._check_sharded()
        with lightning.without_earlier_data(trainer):
            try:
                return self._result(self.run_in_ranks())
            finally:
                # The `__getstate__` of the module and of the strategy leave out the trainer and the wrapped optimizers.
                # Assigning the optimizers again has the strategy wrap them anew.
                trainer.lightning_module.trainer = trainer
                trainer.strategy.optimizers = trainer.strategy.optimizers

    def _check_sharded(self) -> None:
        if getattr(self.strategy, "kwargs", {}).get("use_orig_params") is False:
            raise ValueError("With use_orig_params=False, FSDP's model cannot come back whole. Leave that option out.")
        if self.trainer.state.fn == "predict" and self._arguments().get("return_predictions") is not False:
            raise ValueError(
                "A strategy that shards the model would return only rank 0's predictions. Write them with a "
                'BasePredictionWriter and pass return_predictions=False, or predict with strategy="ferry".'
            )

    def run_in_place(self) -> Any:
        result = self._run()
        is_part = isinstance(result, _predictions.RankPredictions)
        return self._result(collectives.all_gather(result, {"predictions": result.outputs}) if is_part else [result])

    def _result(self, by_rank: list[Any]) -> Any:
        if not isinstance(by_rank[0], _predictions.RankPredictions):
            return by_rank[0]
        lightning.exchange_predictions(self.trainer.predict_loop, lists := _predictions.join(by_rank))
        return (lists[0] if len(lists) == 1 else lists) if any(lists) else None

    def _run(self) -> Any:
        self.loaders = TrainerLoaders(self.package, self.trainer, self._metrics)
        if self.strategy.shards_model:  # each forward pass is a collective, so Lightning's even split stays
            return self.function(*self.args, **self.kwargs)
        with self.loaders.installed():
            result = self.function(*self.args, **self.kwargs)
        if self.trainer.state.fn == "predict" and self.trainer.predict_loop.return_predictions:
            return self.loaders.predictions.part()
        return result

    def run_in_rank(self) -> Any:
        trainer, model, result = self.trainer, self.trainer.lightning_module, None
        metrics.count_once(self._metrics())
        try:
            with lightning.finishing_for_tuner(self.package, trainer):
                result = self._run()
        except BaseException:
            if _context.rank() == 0:
                self._flush_and_save()
            raise
        metrics.merge(self._metrics())
        if trainer.state.fn == "fit" and not trainer.should_stop:
            _context.process.state(mistakes.TrainerRun).epochs = trainer.current_epoch
        if any(map(sharding.is_flattened, model.parameters())):
            sharding.unflatten(trainer.strategy.model, trainer.optimizers)
        self._leave_for_caller()
        return result if _context.rank() == 0 or isinstance(result, _predictions.RankPredictions) else None

    def end_after_failure(self) -> None:
        lightning.tear_down(self.trainer)
        self._leave_for_caller()

    def _leave_for_caller(self) -> None:
        """Takes off what the call has put on rank 0's objects, so that they are fit to be written back."""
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
