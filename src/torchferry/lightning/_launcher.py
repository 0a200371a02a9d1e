"""What Lightning calls to run `fit`, its siblings and Fabric's `launch`: in new ranks, or in place under an engine."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchferry import _context
from torchferry._compat.lightning import Package
from torchferry._launch import groups
from torchferry._launch.external import settings
from torchferry._launch.local import ranks
from torchferry._transport import checked
from torchferry._workers import state
from torchferry.lightning import _fabric, _preloading, _randomness, _trainer


class Launcher:
    """It does not derive from Lightning's spawning launcher, which may not return predictions."""

    is_interactive_compatible = True

    def __init__(self, strategy: Any, package: Package) -> None:
        self._strategy, self._package = strategy, package
        self._in_place = self._settle()

    def _settle(self) -> bool:
        """Whether this process is a rank already."""
        strategy, local = self._strategy, self._package.fabric["plugins.environments:LightningEnvironment"]
        environment = strategy.cluster_environment
        if place := _context.external_rank():
            if strategy.num_nodes == 1 and strategy.num_processes == place.local_world_size:
                strategy.num_nodes = place.world_size // place.local_world_size
            if strategy.num_nodes * strategy.num_processes != place.world_size:
                raise ValueError(
                    f"Lightning was given devices={strategy.num_processes} and num_nodes={strategy.num_nodes}, but "
                    f"this job has {place.world_size} ranks, {place.local_world_size} on this machine. "
                    f"Pass devices={place.local_world_size}, or start the job with other numbers."
                )
            return True
        if not isinstance(environment, local):
            # A Slurm batch script has the variables of many tasks, and runs once.
            is_slurm = isinstance(environment, self._package.fabric["plugins.environments:SLURMEnvironment"])
            if not is_slurm and environment.creates_processes_externally and environment.world_size() > 1:
                return True
            strategy.cluster_environment = local()
        if strategy.num_nodes > 1:
            raise ValueError(
                f"num_nodes={strategy.num_nodes} needs a rank on each machine. Start the script with torchrun or srun."
            )
        return False

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call: _fabric.FabricCall | _trainer.TrainerCall
        if self._package.is_fabric:
            call = _fabric.FabricCall(self._package, function, args, kwargs)
        else:
            call = _trainer.TrainerCall(self._package, kwargs.pop("trainer"), function, args, kwargs)
        if not self._in_place:
            return call.send(self._run_in_ranks)
        self._strategy.cluster_environment.validate_settings(self._strategy.num_processes, self._strategy.num_nodes)
        groups.settle_at_exit()
        with _as_rank(self._strategy.root_device):
            return call.run_in_place()

    def kill(self, signum: int) -> None:
        """Lightning asks this of a rank that is told to end. The parent ends the others."""

    def _run_in_ranks(self, work: Callable[[], Any], roots: checked.Roots) -> list[Any]:
        strategy = self._strategy
        devices = list(strategy.parallel_devices)
        backend = strategy._get_process_group_backend()
        if strategy.process_group_backend is None and len(set(devices)) < len(devices):
            backend = "gloo"  # NCCL refuses two ranks on one GPU
        _preloading.before_launch(self._package)
        job = _Job(work, strategy, self._package, list(map(str, devices)), _randomness.capture())
        outcomes = ranks.run_ranks(
            job,
            roots,
            devices=devices,
            backend=backend,
            unsendable=strategy.unsendable,
            group_timeout=strategy._timeout,
        )
        _randomness.restore(outcomes[0].random)  # or a second call would draw the same numbers again
        _preloading.remember(outcomes[0].imported)
        return [outcome.value for outcome in outcomes]


@contextlib.contextmanager
def _as_rank(device: torch.device) -> Iterator[None]:
    """Under an engine: the threads, and the answer of `torchferry.device()`, are as in a rank that we start."""
    with contextlib.ExitStack() as stack:
        if place := _context.external_rank():
            stack.enter_context(settings.share_of_threads(settings.likely_sharers(place)))
            stack.callback(setattr, _context.process, "rank", None)
            _context.process.rank = dataclasses.replace(place, device=str(device))
        yield


@dataclasses.dataclass(frozen=True)
class _Outcome:
    value: Any
    random: _randomness.State
    imported: list[str]


@dataclasses.dataclass(frozen=True)
class _Job:
    work: Callable[[], Any]
    strategy: Any
    package: Package
    #: By name, since a `torch.device` that names any GPU arrives as the rank's own.
    devices: list[str]
    random: _randomness.State

    def __call__(self) -> _Outcome:
        strategy, imported = self.strategy, _preloading.watch()
        state.override_environment({name: "0" for name in ("NODE_RANK", "GROUP_RANK") if name in os.environ})
        strategy.parallel_devices[:] = map(torch.device, self.devices)
        (strategy._set_world_ranks if self.package.is_fabric else strategy.set_world_ranks)()
        _randomness.restore(self.random)
        value = self.work()
        return _Outcome(value, _randomness.capture(), imported())
