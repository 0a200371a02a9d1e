"""What Lightning calls to run `fit`, its siblings and Fabric's `launch`: in new ranks, or in place under torchrun."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchferry import _context
from torchferry._compat import lightning
from torchferry._devices import accelerator, rng
from torchferry._launch import groups
from torchferry._launch.external import settings
from torchferry._launch.local import pool
from torchferry._launch.task import Task
from torchferry._workers import process_state
from torchferry.lightning import _fabric, _trainer

Call = _fabric.FabricCall | _trainer.TrainerCall


class Launcher:
    """Starts the ranks. It does not derive from Lightning's spawning launcher, which may not return predictions."""

    is_interactive_compatible = True

    def __init__(self, strategy: Any, package: lightning.Package) -> None:
        self._strategy, self._package = strategy, package
        self._in_place = self._settle()

    def _settle(self) -> bool:
        """Fits the strategy's cluster settings to the job, and returns whether this process is a rank already."""
        strategy, local = self._strategy, self._package.fabric["plugins.environments:LightningEnvironment"]
        environment = strategy.cluster_environment
        if here := _context.external_rank():
            if strategy.num_nodes == 1 and strategy.num_processes == here.local_world_size:
                strategy.num_nodes = here.world_size // here.local_world_size
            if strategy.num_nodes * strategy.num_processes != here.world_size:
                raise ValueError(
                    f"Lightning was given devices={strategy.num_processes} and num_nodes={strategy.num_nodes}, but "
                    f"this job has {here.world_size} ranks, {here.local_world_size} on this machine. "
                    f"Pass devices={here.local_world_size}, or start the job with other numbers."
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
        call: Call
        if self._package.is_fabric:
            call = _fabric.FabricCall(self._package, self._strategy, function, args, kwargs)
        else:
            call = _trainer.TrainerCall(self._package, kwargs.pop("trainer"), function, args, kwargs)
        if not self._in_place:
            return call.send(lambda: self._run_in_ranks(call))
        self._strategy.cluster_environment.validate_settings(self._strategy.num_processes, self._strategy.num_nodes)
        groups.settle_at_exit()
        with _as_rank(self._strategy.root_device):
            return call.run_in_place()

    def kill(self, signum: int) -> None:
        """Does nothing. Lightning calls it in a rank that is told to end, but the caller ends the other ranks."""

    def _run_in_ranks(self, call: Call) -> list[Any]:
        strategy = self._strategy
        devices = list(strategy.parallel_devices)
        backend, timeout = lightning.group_settings(strategy)
        if strategy.process_group_backend is None and len(set(devices)) < len(devices):
            backend = accelerator.backend(devices[0], is_shared=True)
        task = _LightningTask(call, strategy, list(map(str, devices)), rng.GlobalState.capture())
        outcomes = pool.run(task, call.roots, devices, backend, unsendable=strategy.unsendable, group_timeout=timeout)
        # The caller takes rank 0's random state, or a second call would draw the same numbers again.
        outcomes[0][1].restore()
        return [result for result, _ in outcomes]


@contextlib.contextmanager
def _as_rank(device: torch.device) -> Iterator[None]:
    """Under torchrun or `srun`, sets the threads and `torchferry.device()` as they are in a rank that we start."""
    with contextlib.ExitStack() as stack:
        if here := _context.external_rank():
            stack.enter_context(settings.share_of_threads(settings.likely_sharers(here)))
            stack.callback(setattr, _context.process, "rank", None)
            _context.process.rank = dataclasses.replace(here, device=str(device))
        yield


@dataclasses.dataclass
class _LightningTask(Task):
    call: Call
    strategy: Any
    #: The devices travel by name, since a `torch.device` that names any GPU would arrive as the rank's own.
    devices: list[str]
    random_state: rng.GlobalState

    def __post_init__(self) -> None:
        self.scope, self.advice = self.call.scope(), self.call.advice()

    def roots(self) -> dict[str, object]:
        return self.call.roots()

    def set_up(self) -> None:
        process_state.override_environment({name: "0" for name in ("NODE_RANK", "GROUP_RANK") if name in os.environ})
        self.strategy.parallel_devices[:] = map(torch.device, self.devices)
        lightning.set_world_ranks(self.call.package, self.strategy)

    def end_after_failure(self) -> None:
        self.call.end_after_failure()

    def run(self) -> tuple[Any, rng.GlobalState]:
        self.random_state.restore()
        return self.call.run_in_rank(), rng.GlobalState.capture()
