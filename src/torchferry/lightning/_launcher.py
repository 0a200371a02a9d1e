"""What Lightning calls to run `fit`, its siblings and Fabric's `launch`: in new ranks, or in place under torchrun."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from torchferry import _context
from torchferry._compat import lightning
from torchferry._launch import groups
from torchferry._launch.external import settings
from torchferry.lightning._fabric import FabricCall
from torchferry.lightning._trainer import TrainerCall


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
        strategy, call_class = self._strategy, FabricCall if self._package.is_fabric else TrainerCall
        call = call_class(self._package, strategy, function, args, kwargs)
        if not self._in_place:
            return call.send()
        strategy.cluster_environment.validate_settings(strategy.num_processes, strategy.num_nodes)
        groups.settle_at_exit()
        with contextlib.ExitStack() as undo:
            # Under torchrun or `srun`, the threads and `torchferry.device()` are set as in a rank that we start.
            if here := _context.external_rank():
                undo.enter_context(settings.share_of_threads(settings.likely_sharers(here)))
                undo.callback(setattr, _context.process, "rank", None)
                _context.process.rank = dataclasses.replace(here, device=str(strategy.root_device))
            return call.run_in_place()

    def kill(self, signum: int) -> None:
        """Does nothing. Lightning calls it in a rank that is told to end, but the caller ends the other ranks."""
