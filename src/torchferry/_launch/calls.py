"""The tasks behind `launch` and `Ranks`: calling a function, keeping its result, and fetching that."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from torchferry import _context
from torchferry._checks import report
from torchferry._devices import accelerator, rng
from torchferry._launch.keep import kept
from torchferry._launch.task import Task
from torchferry._sending import checked
from torchferry._writeback import placement
from torchferry._writeback.links import Scope


@dataclasses.dataclass(frozen=True)
class Modes:
    """The modes, such as `no_grad` and `autocast`, that `with` blocks around the call have switched on.

    torch keeps them for each thread, so a rank would not have them unless they were sent.
    """

    grad: bool
    inference: bool
    default_device: torch.device
    autocast: dict[str, torch.dtype]

    @classmethod
    def capture(cls) -> Modes:
        kinds = filter(torch.amp.is_autocast_available, filter(None, ("cpu", accelerator.kind())))
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_device(), autocast)

    def entered(self) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            if self.inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.grad))
            if self.default_device.type != "cpu":
                stack.enter_context(self.default_device)
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype))
            return stack.pop_all()


@dataclasses.dataclass
class FunctionTask(Task):
    """Calls `fn(*args)`, for `launch` and `Ranks.run`."""

    fn: Callable[..., Any]
    args: tuple[object, ...]
    #: The modules, optimizers and schedulers among the arguments.
    models: list[Any]
    modes: Modes
    scope: Scope | None
    seed: int
    advice: report.Advice | None
    is_own_loop: bool

    def named_roots(self) -> dict[str, object]:
        return checked.argument_roots(self.fn, self.args)

    def roots(self) -> dict[str, object]:
        return self.named_roots() | {"<models>": self.models}

    def set_up(self) -> None:
        placement.move(self.models, _context.device())

    def run(self) -> Any:
        rng.seed_all(self.seed)
        with self.modes.entered():
            return self.fn(*self.args)


@dataclasses.dataclass
class KeepTask(FunctionTask):
    """Calls `fn(*args)`, and keeps the result in the rank under `number`."""

    number: int = 0

    def to_send(self, result: object) -> None:
        kept.here().add(self.number, result)


@dataclasses.dataclass
class FetchTask(Task):
    """Returns a kept value. Every rank sends its shards of the value, and rank `sender` sends the rest."""

    number: int
    sender: int

    def run(self) -> object:
        return kept.here().values.get(self.number)

    def sends_result(self) -> bool:
        return _context.rank() == self.sender
