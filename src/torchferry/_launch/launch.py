"""The public `launch`, which makes a `Ranks` for a single call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from typing_extensions import TypeVarTuple, Unpack

from torchferry._checks import report
from torchferry._launch.ranks import Ranks, call_once, check_function, writing_back
from torchferry._sending import checked
from torchferry._writeback.links import Scope

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = TypeVarTuple("Arguments")


def _explaining_keywords(launcher: Function) -> Function:
    """Has `launcher` explain how to pass a keyword to the launched function. Python's own error would not."""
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
    write_back: bool | None = None,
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
        write_back: By default the caller's modules, optimizers and schedulers end as rank 0's do, also after an
            exception or Ctrl-C, unless the ranks end with different weights. True takes rank 0's even then, and False
            discards the changes. That covers the objects among `args`, and those that `fn` reaches through a closure
            or a global. A `WriteBackWarning` names whatever else the ranks have changed.
        unsendable: What to do with an object that cannot cross. With "error", the ranks inherit it if forking the
            caller is safe. "fork" does so beside other threads too. "proxy" and "drop" leave it in the caller.
        timeout: The seconds that the ranks may run. After that, a `TimeoutError` shows where each one is.

    Raises:
        CrossingError: Something cannot be sent, or cannot be returned.
        RankError: A rank died, exited or left the others waiting. An exception in a rank is raised as itself.
    """
    check_function(fn, "launch")
    options: Any = {"nprocs": nprocs, "device": device, "backend": backend, "unsendable": unsendable}
    return run(fn, args, *writing_back(write_back), timeout=timeout, **options)


def run(
    fn: Callable[..., T], args: tuple[object, ...], scope: Scope | None, advice: report.Advice | None, **options: Any
) -> list[T]:
    """Does what `launch` does, for an integration that chooses what is written back and what the warnings say."""
    with Ranks(**options) as ranks:
        return call_once(ranks, fn, args, scope, advice)
