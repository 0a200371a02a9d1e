"""What a call of a Trainer and a launch of Fabric have in common, on their way to the ranks that we start."""

import abc
import dataclasses
import os
from typing import Any

import torch

from torchferry._compat import lightning
from torchferry._devices import accelerator, rng
from torchferry._launch.local import pool
from torchferry._launch.task import Task
from torchferry._workers import process_state


@dataclasses.dataclass
class LightningCall(Task):
    package: lightning.Package
    strategy: Any
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @abc.abstractmethod
    def run_in_rank(self) -> Any: ...

    def run_in_ranks(self) -> list[Any]:
        """In the caller: starts the ranks, and returns what `run_in_rank` has returned in each."""
        strategy = self.strategy
        devices = list(strategy.parallel_devices)
        backend, timeout = lightning.group_settings(strategy)
        if strategy.process_group_backend is None and len(set(devices)) < len(devices):
            backend = accelerator.backend(devices[0], is_shared=True)
        # The devices travel by name, since a `torch.device` that names any GPU would arrive as the rank's own.
        self._device_names, self._random_state = list(map(str, devices)), rng.GlobalState.capture()
        if strategy.replaces_ddp_spawn:  # a program that was written for it expects no changes back, so gets no warning
            self.advice = None
        outcomes = pool.run(self, self.roots, devices, backend, unsendable=strategy.unsendable, group_timeout=timeout)
        # The caller takes rank 0's random state, or a second call would draw the same numbers again.
        outcomes[0][1].restore()
        return [result for result, _ in outcomes]

    def set_up(self) -> None:
        process_state.override_environment({name: "0" for name in ("NODE_RANK", "GROUP_RANK") if name in os.environ})
        self.strategy.parallel_devices[:] = map(torch.device, self._device_names)
        lightning.set_world_ranks(self.package, self.strategy)

    def run(self) -> tuple[Any, rng.GlobalState]:
        self._random_state.restore()
        return self.run_in_rank(), rng.GlobalState.capture()
