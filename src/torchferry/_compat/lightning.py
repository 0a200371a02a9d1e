"""The private names of Lightning and torchmetrics. tests/compat/test_lightning.py fails when one of them moves."""

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from torchferry._util import intercepting, objects

Patch = Callable[[object, str, object], None]

#: Attributes that belong to one rank: its loaders, and its part of a device mesh.
OF_ONE_RANK = frozenset({"_combined_loader", "_device_mesh"})
#: Lightning's packages, each with the Fabric that it is built on.
PACKAGES = {
    "lightning.pytorch": "lightning.fabric",
    "lightning.fabric": "lightning.fabric",
    "pytorch_lightning": "lightning_fabric",
    "lightning_fabric": "lightning_fabric",
}
#: Where the trainer and its loops are.
TRAINER_MODULES = tuple(f"{name}.{part}." for name in PACKAGES for part in ("trainer", "loops"))
#: Where Fabric itself is, whose strategy belongs to one process.
FABRIC_MODULES = tuple(f"{name}.{part}" for name in set(PACKAGES.values()) for part in ("fabric", "strategies."))


@dataclasses.dataclass(frozen=True)
class Package:
    """Lightning comes as four packages with the same layout and separate classes. This finds names in one of them."""

    name: str

    @classmethod
    def named_in(cls, module: str) -> "Package | None":
        return next((cls(name) for name in PACKAGES if module.startswith(f"{name}.")), None)

    @classmethod
    def of(cls, obj: object) -> "Package | None":
        """Returns the Lightning package of the object's nearest base class that comes from one, or None."""
        return next(filter(None, (cls.named_in(objects.module_of(base)) for base in type(obj).__mro__)), None)

    @property
    def fabric(self) -> "Package":
        return Package(PACKAGES[self.name])

    @property
    def is_fabric(self) -> bool:
        return self == self.fabric

    def __getitem__(self, path: str) -> Any:
        """Returns the object that "module:name" names in this package."""
        module, _, name = path.partition(":")
        return getattr(importlib.import_module(f"{self.name}.{module}"), name)


def intercept(undo: contextlib.ExitStack, trainer: Any, **wrappers: Callable[..., Any]) -> None:
    """Has the trainer call each wrapper in place of one of its methods, until `undo` is closed.

    A wrapper gets the original method as its first argument. The table below names the keywords.
    """
    loops = {"validate": trainer.validate_loop, "test": trainer.test_loop}
    evaluation = loops.get(trainer.state.fn.value, trainer.fit_loop.epoch_loop.val_loop)
    methods = {
        "prepare_loader": (trainer._data_connector, "_prepare_dataloader"),
        "end_epoch": (trainer._logger_connector, "epoch_end_reached"),
        "after_epoch_hooks": (trainer._logger_connector, "on_epoch_end"),
        "evaluate": (evaluation, "_evaluation_step"),
        "train_batch": (trainer.fit_loop.epoch_loop, "advance"),
        "predict_batch": (trainer.predict_loop, "_predict_step"),
        "end_predicting": (trainer.predict_loop, "on_run_end"),
        "predict_all": (trainer.predict_loop, "run"),
        "batch_indices": (trainer.predict_loop, "_get_batch_indices"),
    }
    for key, wrapper in wrappers.items():
        intercepting.intercept(*methods[key], wrapper, undo)


def loader_of_step(batch: object, batch_idx: int, dataloader_idx: int, *args: object, **kwargs: object) -> int:
    """Returns the loader's index, given the arguments of a loop's method for an evaluation or a prediction step."""
    return dataloader_idx


def may_split_loaders(trainer: Any) -> bool:
    return bool(trainer._accelerator_connector.use_distributed_sampler)


def loops_of(trainer: Any) -> list[Any]:
    fit = trainer.fit_loop
    return [fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]


def loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def evaluation_position(package: Package, trainer: Any) -> tuple[Any, int]:
    """Returns the loader of the running evaluation step, and the step's number in that loader, from 1.

    Returns (None, 0) if the step combines batches of several loaders.
    """
    loop = trainer._evaluation_loop
    combined, iterator = loop._combined_loader, loop._combined_loader._iterator
    if combined._mode != "sequential" or iterator._iterator_idx >= len(combined.flattened):
        return None, 0
    # A step that takes `dataloader_iter` has yet to fetch its batch.
    ahead = isinstance(loop._data_fetcher, package["loops.fetchers:_DataLoaderIterDataFetcher"])
    return combined.flattened[iterator._iterator_idx], iterator._idx + ahead


def exchange_loaders(trainer: Any, exchange: Callable[[Any], Any]) -> None:
    """After a call: ends each loop's pass, and has it hold `exchange(loader)` in place of each of its loaders."""
    for loop in loops_of(trainer):
        if (combined := loop._combined_loader) is None:
            continue
        states = combined._state_dicts() if loop is trainer.fit_loop else []
        combined.reset()
        combined.flattened = list(map(exchange, combined.flattened))
        source = loop._data_source
        if combined is source.instance:  # the user's own, which the next call will use again
            combined = loop._combined_loader = objects.duplicate(combined)
        # Data that only a hook's loader holds would have to be sent to the caller just for this.
        held = set(map(id, vars(source.instance).values())) if source.is_module() else None
        if held and not all({id(each), id(getattr(each, "dataset", each))} & held for each in combined.flattened):
            combined.flattened = [None] * len(combined.flattened)
        if states:
            combined._state_dicts = states.copy  # for `save_checkpoint`


def recording_indices(package: Package, loader: Any) -> Any:
    """Returns a copy of the loader, with the batch sampler that tells a prediction writer its indices."""
    wrapper = package["overrides.distributed:_IndexBatchSamplerWrapper"]
    return objects.duplicate(loader, batch_sampler=wrapper(loader.batch_sampler))


def writes_on_epoch(callback: Any) -> bool:
    is_writer = any(base.__name__ == "BasePredictionWriter" for base in type(callback).__mro__)
    return is_writer and callback.interval.on_epoch


def exchange_predictions(loop: Any, predictions: list[list[Any]]) -> list[list[Any]]:
    """Gives the prediction loop these predictions, listed by loader, and returns those that it had."""
    before: list[list[Any]] = loop._predictions
    loop._predictions = predictions
    return before


def constructor_record(part: object) -> dict[str, Any]:
    """Returns the keyword arguments that Lightning saw a loader or a batch sampler being made with."""
    return objects.namespace(part).get("__pl_saved_kwargs", {})  # type: ignore[no-any-return]


def unwrap_ddp(strategy: Any) -> None:
    """Takes the DDP wrapper off the strategy's model, with the hooks that would go on averaging its gradients."""
    strategy.model._remove_autograd_hooks()
    strategy.model = strategy.model.module


def group_settings(strategy: Any) -> tuple[str, Any]:
    """Returns the backend and the timeout of the process group that the strategy would make."""
    return strategy._get_process_group_backend(), strategy._timeout


def set_world_ranks(package: Package, strategy: Any) -> None:
    (strategy._set_world_ranks if package.is_fabric else strategy.set_world_ranks)()


def is_interactive(package: Package) -> bool:
    return bool(package.fabric["utilities.imports:_IS_INTERACTIVE"])


def set_launcher(strategy: Any, launcher: object) -> None:
    strategy._launcher = launcher


def take_over_launcher(stock: Any, patch: Patch, ours: Callable[[Any], bool]) -> None:
    """Has each strategy of the class `stock` call `ours(strategy)`, and make its own launcher only if that is false."""
    configure = stock._configure_launcher
    patch(stock, "_configure_launcher", lambda strategy: ours(strategy) or configure(strategy))


def start_method(strategy: Any) -> str:
    return str(strategy._start_method)


def rename_chosen_strategy(module: Any, patch: Patch, names: dict[str, str]) -> None:
    """Changes what `strategy="auto"` means to the connector in this module."""
    connector = getattr(module, "_AcceleratorConnector", None) or module._Connector
    choose = connector._choose_strategy
    patch(connector, "_choose_strategy", lambda self: names.get(chosen := choose(self), chosen))


def dump_checkpoint(trainer: Any) -> dict[str, Any]:
    """Returns what `save_checkpoint` would write. That method itself would wait for the other ranks."""
    return trainer._checkpoint_connector.dump_checkpoint(False)  # type: ignore[no-any-return]


@contextlib.contextmanager
def finishing_for_tuner(package: Package, trainer: Any) -> Iterator[None]:
    """Ends a `fit` that `lr_find` stops with an exception. Lightning's own handler is outside the launched function."""
    try:
        yield
    except package["utilities.exceptions:_TunerExitException"]:
        package["trainer.call:_call_teardown_hook"](trainer)
        trainer._teardown()
        trainer.state.status, trainer.state.stage = type(trainer.state.status).FINISHED, None


@contextlib.contextmanager
def without_earlier_data(trainer: Any) -> Iterator[None]:
    """Takes the last call's loaders off the trainer, so that they need not cross. A failure puts them back."""
    earlier = [(loop, loop._combined_loader, loop._data_source.instance) for loop in loops_of(trainer)]
    for loop, _, _ in earlier:
        loop._combined_loader = loop._data_source.instance = None
    try:
        yield
    except BaseException:
        for loop, loader, source in earlier:
            loop._combined_loader, loop._data_source.instance = loader, source
        raise


def is_bare_launch(package: Package, function: object) -> bool:
    """Whether this is what Fabric runs when `launch` is given no function."""
    return function is package["fabric:_do_nothing"]


def intercept_fabric_loaders(fabric: Any, set_up: Callable[..., Any]) -> None:
    """From now on Fabric calls `set_up(fabric, its own method, loader, use_distributed_sampler, move_to_device)`."""
    stock = functools.partial(type(fabric)._setup_dataloader, fabric)
    fabric._setup_dataloader = functools.partial(set_up, fabric, stock)


def moving_module(package: Package) -> Any:
    """Returns the module whose `move_data_to_device` moves the batches of Fabric's loaders, or those of a Trainer.

    A Trainer does not call it for a module or a data module that has its own `transfer_batch_to_device`.
    """
    return importlib.import_module(f"{package.name}.{'wrappers' if package.is_fabric else 'core.hooks'}")


def with_distributed_sampler(fabric: Any, loader: Any, options: dict[str, Any]) -> Any:
    """Splits a loader as Fabric does, by calling its constructor again with a sampler that has these options."""
    sampler = fabric._get_distributed_sampler(loader, **fabric.strategy.distributed_sampler_kwargs | options)
    return (package := Package.of(fabric)) and package["utilities.data:_update_dataloader"](loader, sampler)


def logged_over_epoch(trainer: Any) -> dict[str, Any]:
    """Returns the accumulators of `self.log` for the running stage, by key.

    Those of torchmetrics' metrics are left out, since they sync themselves.
    """
    results = (trainer._results or {}).items()
    return {key: each for key, each in results if each.is_tensor and each.meta.on_epoch and not each.has_reset}


def set_epoch_value(accumulator: Any, value: Any) -> None:
    """Sets an accumulator's cached value, and not its sums, since Lightning announces the end of an epoch twice."""
    accumulator._computed = value


def initial_states(metric: Any) -> dict[str, Any]:
    """Returns the attributes in which a metric or an accumulator counts, with the values that `reset` gives them."""
    return dict(metric._defaults)


def adds_up(metric: Any) -> bool:
    """Whether `compute` will merge the ranks' states, in a way that leaves them fit for further updates."""
    reductions = metric._reductions.values()
    return bool(metric.sync_on_compute and reductions and all(reductions) and not metric._is_synced)


def keep_synced(metric: Any, updates: int) -> None:
    """After `metric.sync()`: makes the states of all ranks its own, as if it had had all these updates itself."""
    for name, default in metric._defaults.items():
        if isinstance(default, list) and not isinstance(merged := getattr(metric, name), list):
            setattr(metric, name, [merged])
    metric._is_synced, metric._cache, metric._computed, metric._update_count = False, None, None, updates


def tear_down(trainer: Any) -> None:
    """Cleans up after a run that was cut short: unwraps the model, moves it to the CPU, and closes the loaders."""
    trainer._teardown()
