"""`launch`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from typing_extensions import TypeVarTuple, Unpack

from torchferry import _context
from torchferry._devices import accelerator, rng
from torchferry._launch import devices, groups
from torchferry._launch.external import in_place
from torchferry._launch.local import ranks
from torchferry._launch.task import Task
from torchferry._transport import checked
from torchferry._writeback import placement, report
from torchferry._writeback.links import Scope

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = TypeVarTuple("Arguments")


@dataclasses.dataclass(frozen=True)
class Modes:
    """What `with` blocks around the call have switched on for the calling thread."""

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


def _explaining_keywords(launcher: Function) -> Function:
    """Python's own error for a keyword that is meant for the launched function would not say how to pass it."""
    own = inspect.signature(launcher).parameters.keys()

    @functools.wraps(launcher)
    def checked_launcher(*args: Any, **options: Any) -> Any:
        if unknown := [name for name in options if name not in own or name == "args"]:
            name, given = getattr(args[0] if args else None, "__name__", "fn"), "=..., ".join(unknown)
            raise TypeError(
                f"launch() got an unexpected keyword argument {unknown[0]!r}. If it is for the function, pass it by "
                f"position, or launch functools.partial({name}, {given}=...)."
            )
        return launcher(*args, **options)

    return cast(Function, checked_launcher)


@_explaining_keywords
def launch(
    fn: Callable[[Unpack[Arguments]], T],
    /,
    *args: Unpack[Arguments],
    nprocs: int | None = None,
    device: str | torch.device | None = None,
    backend: str | None = None,
    write_back: bool = False,
    unsendable: checked.Unsendable = "error",
    timeout: float | None = None,
) -> list[T]:
    """Calls `fn(*args)` in every rank, with the process group ready, and returns the results by rank.

    In a process that torchrun or `srun` has started as a rank, it calls `fn` there, and every rank gets all results.

    Args:
        fn: The function. Each rank gets a copy of it, and of what it uses.
        *args: Its arguments. The modules and optimizers among them are moved to the rank's device.
        nprocs: The number of ranks. By default, one for each visible GPU or other accelerator, else one.
        device: "cpu" or "cuda:0" puts all ranks on that device, to rehearse. By default each has its own GPU, if any.
        backend: The process group's backend. By default the accelerator's own, such as NCCL, if each rank has its own
            device, and otherwise gloo.
        write_back: Whether the caller's modules, optimizers and schedulers end as rank 0's do. That covers those
            among `args`, and those that `fn` reaches through a closure or a global. A `WriteBackWarning` names
            whatever else the ranks have changed.
        unsendable: What to do with an object that cannot cross. With "error", the ranks inherit it if forking the
            caller is safe. "fork" does so beside other threads too. "proxy" and "drop" leave it in the caller.
        timeout: The seconds that the ranks may run. After that, a `TimeoutError` shows where each one is.

    Raises:
        CrossingError: Something cannot be sent, or cannot be returned.
        RankError: A rank died, exited or left the others waiting. An exception in a rank is raised as itself.
    """
    if not callable(fn):
        raise TypeError(
            f"launch() takes a function and then its arguments, as in launch(train, model), not a {type(fn).__name__}"
        )
    scope = Scope() if write_back else None
    options: Any = {"nprocs": nprocs, "device": device, "backend": backend, "unsendable": unsendable}
    return run(fn, args, scope, report.FOR_FUNCTION, timeout=timeout, **options)


def run(
    fn: Callable[..., T],
    args: tuple[object, ...],
    scope: Scope | None,
    advice: report.Advice | None,
    *,
    nprocs: int | None = None,
    device: str | torch.device | None = None,
    backend: str | None = None,
    unsendable: checked.Unsendable = "error",
    timeout: float | None = None,
) -> list[T]:
    """`launch`, for an integration that has its own idea of what to write back, and what to say of the rest."""
    if timeout is not None and not (isinstance(timeout, (int, float)) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f'backend must be a name, such as "gloo" or "nccl", not {backend!r}')
    group_timeout, timeout = groups.timeout_for(timeout), None if timeout == math.inf else timeout
    checked.check_unsendable(unsendable)
    here = _context.external_rank()
    chosen, usual_backend = devices.choose(nprocs, device) if here is None else devices.of_node(here, nprocs, device)
    # Looking costs time in a large payload, and there is nothing to move where the machine has only CPUs.
    looks = scope is not None or here is not None or chosen[0].type != "cpu" or accelerator.is_started()
    models, seed = placement.find([fn, *args]) if looks else [], int(torch.randint(2**32, (), device="cpu"))
    task = FunctionTask(fn, args, models, Modes.capture(), scope, seed, advice, advice is report.FOR_FUNCTION)
    backend = backend or usual_backend
    if here is None:
        return ranks.run(
            task, task.named_roots, chosen, backend, unsendable=unsendable, timeout=timeout, group_timeout=group_timeout
        )
    return in_place.run(task, models, here, chosen[here.local_rank], backend, timeout, group_timeout)
