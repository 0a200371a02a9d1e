"""`FerryStrategy`, and how it takes the place of `ddp_spawn`.

Each of the four packages wants an instance of its own `DDPStrategy`, and a strategy is made before its Trainer. So a
`FerryStrategy` passes for any of them, and becomes one for real when it is handed its accelerator, whose class tells.
"""

from __future__ import annotations

import abc
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _context
from torchferry._compat.lightning import Package
from torchferry._data import to_device
from torchferry._transport import checked
from torchferry.lightning import _unfreezing
from torchferry.lightning._launcher import Launcher

#: What a Trainer or Fabric reads before it sets the accelerator, and the argument that each comes from.
_READ_EARLY = {
    "_accelerator": "accelerator",
    "_checkpoint_io": "checkpoint_io",
    "_precision": "precision",
    "_precision_plugin": "precision_plugin",
    "cluster_environment": "cluster_environment",
    "parallel_devices": "parallel_devices",
}


class FerryStrategy(abc.ABC):  # noqa: B024 (`__class__` can be changed only between classes with the same root)
    """DDP whose ranks start through torchferry, for the Trainer of either package and for Fabric.

    Args:
        unsendable: What to do with an object that cannot cross: "error", "proxy" or "drop".
        options: Those of `DDPStrategy`, such as `find_unused_parameters`, `timeout` and `process_group_backend`.
    """

    strategy_name = "ferry"

    def __init__(self, *, unsendable: checked.Unsendable = "error", **options: Any) -> None:
        checked.check_unsendable(unsendable)
        if options.pop("start_method", "spawn") not in ("spawn", "forkserver"):
            raise ValueError("FerryStrategy starts the ranks in its own way: leave out `start_method`.")
        self.unsendable = unsendable
        self._options = options
        vars(self).update({name: options.get(argument) for name, argument in _READ_EARLY.items()})

    @property
    def accelerator(self) -> Any:
        return vars(self)["_accelerator"]

    @accelerator.setter
    def accelerator(self, accelerator: Any) -> None:
        if "_options" in vars(self):
            package = Package.of(accelerator)
            if package is None:
                raise TypeError(f"The accelerator must be one of Lightning's, not a {type(accelerator).__name__}.")
            options = vars(self).pop("_options")
            for name in _READ_EARLY:
                del vars(self)[name]
            self.__class__ = _joined_class(type(self), package)
            package["strategies:DDPStrategy"].__init__(self, start_method="spawn", **options)
        self._accelerator = accelerator


class _Joined:
    """What a strategy has once it knows its package."""

    _package: Package
    _made_from: type
    #: Whether it stands in for `ddp_spawn`, and so must give the results that that would.
    replaces_ddp_spawn = False

    def _configure_launcher(self: Any) -> None:
        self._launcher = Launcher(self, self._package)

    def __reduce_ex__(self: Any, protocol: object) -> tuple[object, ...]:
        return _blank, (self._made_from, self._package), vars(self) if self._package.is_fabric else self.__getstate__()


class _JoinedToTrainer(_Joined):
    #: Checkpoints that rank 0 wrote as it failed. The caller's hooks run next, and have only the state before the call.
    _written_by_rank: tuple[str, ...] = ()

    def configure_ddp(self: Any) -> None:
        super().configure_ddp()  # type: ignore[misc]
        _unfreezing.note_frozen(self.model)

    def on_train_batch_start(self: Any, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_start(*args, **kwargs)  # type: ignore[misc]
        _unfreezing.follow(self)

    def on_exception(self: Any, exception: BaseException) -> None:
        super().on_exception(exception)  # type: ignore[misc]
        # Lightning's advice on unused parameters names a strategy that would run the script again.
        advice = exception.args[0] if exception.args else None
        if not self.replaces_ddp_spawn and isinstance(advice, str) and "ddp_find_unused_parameters_true" in advice:
            advice = advice.replace("ddp_find_", "ferry_find_").replace("DDPStrategy(", "FerryStrategy(")
            exception.args = (advice, *exception.args[1:])

    def batch_to_device(self: Any, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        model, device = self.lightning_module, device or self.root_device
        if model is not None and _moves_batches_itself(model, self._package):
            return model._apply_batch_transfer_handler(batch, device=device, dataloader_idx=dataloader_idx)
        batch = to_device(batch, device, non_blocking=device.type == "cuda")
        return batch if model is None else model._call_batch_hook("on_after_batch_transfer", batch, dataloader_idx)

    def save_checkpoint(self: Any, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if filepath in self._written_by_rank:
            self._written_by_rank = tuple(path for path in self._written_by_rank if path != filepath)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)  # type: ignore[misc]


def _moves_batches_itself(model: Any, package: Package) -> bool:
    usual = _usual_transfer(package)
    owners = [owner for owner in (model, getattr(model._trainer, "datamodule", None)) if owner is not None]
    return any(getattr(owner.transfer_batch_to_device, "__func__", None) is not usual for owner in owners)


@functools.cache
def _usual_transfer(package: Package) -> object:
    return package["core.hooks:DataHooks"].transfer_batch_to_device


@functools.cache
def _joined_class(cls: type, package: Package) -> Any:
    """`cls` with ours and the package's behind it, so that the methods of a user's subclass come first."""
    stock = package["strategies:DDPStrategy"]
    ours = _Joined if package.is_fabric else _JoinedToTrainer
    bases = (*(() if cls in (stock, FerryStrategy) else (cls,)), FerryStrategy, ours, stock)
    name = FerryStrategy.__name__ if cls is stock else cls.__name__
    body = {"__module__": FerryStrategy.__module__, "_package": package, "_made_from": cls}
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(body))


def _blank(cls: type, package: Package) -> object:
    return object.__new__(_joined_class(cls, package))


def register(package: Package) -> None:
    registry = package["strategies:STRATEGY_REGISTRY" if package.is_fabric else "strategies:StrategyRegistry"]
    registry.register("ferry", FerryStrategy, "DDP whose ranks start through torchferry", override=True)
    registry.register(
        "ferry_find_unused_parameters_true",
        FerryStrategy,
        "The same, for a model that leaves parameters out of some steps",
        override=True,
        find_unused_parameters=True,
    )
    package["strategies:DDPStrategy"].register(FerryStrategy)


Patch = Callable[[object, str, object], None]


def take_over_spawn(strategies: types.ModuleType, patch: Patch) -> None:
    """For `install`. Every way to ask for `ddp_spawn` ends in this one method."""
    package, stock = Package(strategies.__name__.removesuffix(".strategies")), strategies.DDPStrategy
    configure = stock._configure_launcher

    def configure_launcher(strategy: Any) -> None:
        # On several machines, Lightning's own launcher starts each one's share of the ranks.
        if strategy._start_method not in ("spawn", "forkserver") or strategy.num_nodes > 1:
            return configure(strategy)  # type: ignore[no-any-return]
        strategy.__class__ = _joined_class(strategy.__class__, package)
        strategy.unsendable, strategy.replaces_ddp_spawn = _context.process.unsendable, True
        _Joined._configure_launcher(strategy)

    patch(stock, "_configure_launcher", configure_launcher)


def take_over_auto(module: types.ModuleType, patch: Patch) -> None:
    """For `install`. A notebook gets `ddp_fork` only because `ddp_spawn` cannot send what its cells define."""
    connector = getattr(module, "_AcceleratorConnector", None) or module._Connector
    choose = connector._choose_strategy

    def choose_strategy(self: object) -> object:
        chosen = choose(self)
        return "ddp_spawn" if chosen == "ddp_fork" else chosen

    patch(connector, "_choose_strategy", choose_strategy)


FerryStrategy.__module__ = __package__
