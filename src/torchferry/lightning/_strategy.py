"""`FerryStrategy`, and how it takes the place of `ddp_spawn`.

Each of the four packages wants an instance of its own `DDPStrategy`, and a strategy is made before its Trainer. So a
`FerryStrategy` passes for any of them, and becomes one for real when it is handed its accelerator, whose class tells.
"""

from __future__ import annotations

import abc
import types
from typing import Any, TypeVar

from torchferry import _context
from torchferry._compat import lightning
from torchferry._compat.lightning import Package, Patch
from torchferry._sending import checked
from torchferry._util import objects
from torchferry.lightning._launcher import Launcher
from torchferry.lightning._unfreezing import FollowsUnfreezing

Strategy = TypeVar("Strategy")

_FINDS_UNUSED = "ferry_find_unused_parameters_true"
_SHARDING = ("strategies:FSDPStrategy", "strategies:ModelParallelStrategy")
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
        unsendable: What to do with an object that cannot cross. With "error", the ranks inherit it if forking the
            caller is safe. "fork" does so beside other threads too. "proxy" and "drop" leave it in the caller.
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

    @staticmethod
    def of(strategy: Strategy, *, unsendable: checked.Unsendable = "error") -> Strategy:
        """Has the ranks of an `FSDPStrategy` or a `ModelParallelStrategy` start through torchferry, and returns it.

        After `fit`, the caller has the whole model. In a notebook both strategies do this without being asked.
        """
        checked.check_unsendable(unsendable)
        package = Package.of(strategy)
        if package is None or not isinstance(strategy, tuple(package[name] for name in _SHARDING)):
            raise TypeError(f"FerryStrategy.of() takes an FSDPStrategy or a ModelParallelStrategy, not {strategy!r}")
        if not isinstance(strategy, _Joined):
            strategy.__class__ = _joined_class(type(strategy), package)
        vars(strategy)["unsendable"] = unsendable
        return strategy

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
    """The methods that a strategy gets once it knows which package it belongs to."""

    _package: Package
    _made_from: type
    #: Whether it stands in for `ddp_spawn`, and so must give the results that that would.
    replaces_ddp_spawn = False
    shards_model = False

    @property
    def merges_ranks(self: Any) -> bool:
        """Whether there are other ranks, and what they compute may be merged to give the results of one device."""
        return bool(self.world_size > 1 and not self.replaces_ddp_spawn)

    def _configure_launcher(self: Any) -> None:
        lightning.set_launcher(self, Launcher(self, self._package))

    def __reduce_ex__(self: Any, protocol: object) -> tuple[object, ...]:
        return _blank, (self._made_from, self._package), vars(self) if self._package.is_fabric else self.__getstate__()


class _JoinedToTrainer(_Joined, FollowsUnfreezing):
    #: The checkpoints that rank 0 wrote as it failed. Lightning's hooks run next in the caller, and must not overwrite
    #: those files, since the caller may lack some of that state.
    written_by_rank: tuple[str, ...] = ()

    def on_exception(self: Any, exception: BaseException) -> None:
        super().on_exception(exception)  # type: ignore[misc]
        # Lightning's advice on unused parameters names a strategy that would run the script again.
        advice = exception.args[0] if exception.args else None
        if not self.replaces_ddp_spawn and isinstance(advice, str) and "ddp_find_unused_parameters_true" in advice:
            advice = advice.replace("ddp_find_", "ferry_find_").replace("DDPStrategy(", "FerryStrategy(")
            exception.args = (advice, *exception.args[1:])

    def save_checkpoint(self: Any, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if filepath in self.written_by_rank:
            self.written_by_rank = tuple(path for path in self.written_by_rank if path != filepath)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)  # type: ignore[misc]


@objects.cached_by_class
def _joined_class(cls: type, package: Package) -> Any:
    """Returns a class that derives from `cls`, ours and the package's, so that a user's methods come first."""
    stock, ours = package["strategies:DDPStrategy"], _Joined if package.is_fabric else _JoinedToTrainer
    bases = (*(() if cls in (stock, FerryStrategy) else (cls,)), FerryStrategy, ours, stock)
    name = FerryStrategy.__name__ if cls is stock else cls.__name__
    body = {"__module__": FerryStrategy.__module__, "_package": package, "_made_from": cls}
    # A strategy that shards the model gets only the launcher, and none of DDP's methods.
    if issubclass(cls, tuple(package[each] for each in _SHARDING)):
        first = {key: vars(_Joined)[key] for key in ("_configure_launcher", "__reduce_ex__")}
        bases, body = (cls, _Joined), body | first | {"shards_model": True}
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(body))


def _blank(cls: type, package: Package) -> object:
    return object.__new__(_joined_class(cls, package))


def register(package: Package) -> None:
    registry = package["strategies:STRATEGY_REGISTRY" if package.is_fabric else "strategies:StrategyRegistry"]
    registry.register("ferry", FerryStrategy, "DDP whose ranks start through torchferry", override=True)
    description = "The same, for a model that leaves parameters out of some steps"
    registry.register(_FINDS_UNUSED, FerryStrategy, description, override=True, find_unused_parameters=True)
    package["strategies:DDPStrategy"].register(FerryStrategy)

    def joins(strategy: Any) -> bool:
        """Gives a sharding strategy our launcher in a notebook. Lightning refuses its own, which reruns a script."""
        if is_needed := lightning.is_interactive(package) and not isinstance(strategy, _Joined):
            FerryStrategy.of(strategy, unsendable=_context.process.unsendable)
            _Joined._configure_launcher(strategy)
        return is_needed

    for name in _SHARDING:
        lightning.take_over_launcher(package[name], setattr, joins)


def take_over_spawn(strategies: types.ModuleType, patch: Patch) -> None:
    """Makes `ddp_spawn` use our launcher, for `install`.

    Every way to ask for it ends in the one method patched here.
    """
    package = Package(strategies.__name__.removesuffix(".strategies"))

    def joins(strategy: Any) -> bool:
        # On several machines, Lightning's own launcher starts each one's share of the ranks.
        spawns = lightning.start_method(strategy) in ("spawn", "forkserver") and strategy.num_nodes == 1
        if spawns:
            strategy.__class__ = _joined_class(strategy.__class__, package)
            strategy.unsendable, strategy.replaces_ddp_spawn = _context.process.unsendable, True
            _Joined._configure_launcher(strategy)
        return spawns

    lightning.take_over_launcher(strategies.DDPStrategy, patch, joins)


def take_over_auto(module: types.ModuleType, patch: Patch) -> None:
    """Makes a notebook's default `ddp_spawn`, for `install`.

    Lightning forks only because it cannot send cells' code.
    """
    lightning.rename_chosen_strategy(module, patch, {"ddp_fork": "ddp_spawn"})


FerryStrategy.__module__ = __package__
