"""This process's rank and device, and the one object that holds torchferry's process-wide state."""

import _thread
import contextvars
import dataclasses
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
Unsendable = Literal["error", "proxy", "drop", "fork"]

#: Set during a launch under torchrun or `srun`. A program that the rank starts inherits their variables too.
INSIDE_LAUNCH = "TORCHFERRY_INSIDE_LAUNCH"
#: Slurm numbers the batch script and the shell of `salloc` from here up. Neither is a task of `srun`.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0


@dataclasses.dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    device: str | None = None

    def variables(self) -> dict[str, str]:
        """The same numbers, as torchrun would put them in the environment."""
        return {name.upper(): str(value) for name, value in vars(self).items() if name != "device"}


class ParentLink(Protocol):
    """A worker's connection to its parent. A request goes up from parent to parent until it reaches process `owner`."""

    def ask(self, owner: int, function: Callable[..., Any], args: tuple[object, ...]) -> Any: ...

    def tell(self, owner: int, function: Callable[..., Any], args: tuple[object, ...]) -> None: ...


class CallState:
    """The base of state that belongs to one launched call, and must not reach the next one in the same process."""


@dataclasses.dataclass
class Context:
    """All that torchferry remembers in a process. Each layer declares its part as a class, and asks `state` for it."""

    #: Set in a rank of a launch, and inherited by the workers that the rank starts.
    rank: RankInfo | None = None
    #: How many launches this process is inside.
    launch_depth: int = 0
    #: Set in a worker, and good in the processes that it forks as well.
    parent: ParentLink | None = None
    #: The ids of the processes above this one, its parent first.
    ancestors: tuple[int, ...] = ()
    #: Whether this worker was forked from its parent, and so has its modules as they were there.
    is_fork_of_caller: bool = False
    #: What the drop-ins do with an object that cannot cross. `install` sets it.
    unsendable: Unsendable = "error"
    _states: dict[type, Any] = dataclasses.field(default_factory=dict)

    def state(self, kind: type[T]) -> T:
        """This process's one instance of `kind`, which is made on first use."""
        state: T = self._states[kind] if kind in self._states else self._states.setdefault(kind, kind())
        return state

    def reset(self, base: type = CallState) -> None:
        """Forgets the parts that derive from `base`. A rank does this between calls."""
        self._states = {kind: state for kind, state in self._states.items() if not issubclass(kind, base)}


process = Context()


class HiddenThreads(set[int]):
    """The native ids of the threads that `start_hidden_thread` has running."""


def start_hidden_thread(function: Callable[..., object], *args: object) -> None:
    """Starts a thread that is unknown to `threading`, so that the user's code neither counts it nor waits for it."""

    def run() -> None:
        (hidden := process.state(HiddenThreads)).add(_thread.get_native_id())
        try:
            function(*args)
        finally:
            hidden.discard(_thread.get_native_id())

    _thread.start_new_thread(run, ())


def external_rank() -> RankInfo | None:
    """This process's rank if torchrun or `srun` started this very process, so that a launch must run in place.

    None inside a launch, and in a rank's workers and subprocesses. A launch there starts ranks of its own.
    """
    found = None if process.rank is not None else _from_environment()
    multiprocessing = sys.modules.get("multiprocessing")
    if found is None or multiprocessing is None or (parent := multiprocessing.parent_process()) is None:
        return found
    # torch's `elastic_launch` starts its ranks through multiprocessing too, but has no rank itself.
    mark = "TORCHELASTIC_RUN_ID" if is_torchrun() else "SLURM_PROCID"
    return None if mark in initial_environment(parent.pid) else found


def is_external() -> bool:
    """Whether torchrun or `srun` has started this process, so that every rank has run the script by itself."""
    return INSIDE_LAUNCH in os.environ or _from_environment() is not None


#: `assert_crosses` turns this off, since it tells what would fail without a fork.
forks_allowed = contextvars.ContextVar("forks_allowed", default=True)


def may_fork() -> bool:
    """Whether workers may be forks of the caller."""
    return forks_allowed.get() and os.environ.get("TORCHFERRY_FORK") != "0"


def is_torchrun() -> bool:
    return {"TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"} <= os.environ.keys()


def initial_environment(pid: int | None) -> Mapping[str, str]:
    """The environment that a process was started with, without what it has set since."""
    import psutil

    try:
        return psutil.Process(pid).environ()
    except psutil.Error:
        return os.environ


def _from_environment() -> RankInfo | None:
    if INSIDE_LAUNCH in os.environ:
        return None
    if is_torchrun():
        index, size = _number("RANK"), _number("WORLD_SIZE")
        return RankInfo(index, _number("LOCAL_RANK", default=index), size, _number("LOCAL_WORLD_SIZE", default=size))
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it runs once. So does the shell of `srun --pty`.
    in_step = {"SLURM_STEP_ID", "SLURM_STEPID", "SLURM_STEP_NUM_TASKS"} & os.environ.keys()
    if not in_step or "SLURM_PROCID" not in os.environ or "SLURM_PTY_PORT" in os.environ:
        return None
    size = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", default=1)
    if size == 1 or _number("SLURM_STEP_ID", "SLURM_STEPID") >= _SLURM_SPECIAL_STEPS:
        return None
    layout = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE") or str(size)
    tasks = [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", layout) for _ in range(int(times or 1))]
    index, node = _number("SLURM_PROCID"), min(_number("SLURM_NODEID"), len(tasks) - 1)
    return RankInfo(index, _number("SLURM_LOCALID", default=index), size, tasks[node])


def _number(*names: str, default: int = 0) -> int:
    for name in names:
        if name in os.environ:
            try:
                return int(os.environ[name]) & 0xFFFFFFFF  # some versions of Slurm print a special step with a sign
            except ValueError:
                raise ValueError(f"The variable {name} must be a whole number, not {os.environ[name]!r}") from None
    return default


def has_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def current(*, between_launches: bool = False) -> RankInfo:
    """The rank that a launch assigned, else the one in a group that the user made, else that of a lone process.

    Between launches, the ranks of torchrun or `srun` have no group. Each works alone, as a local launch's caller does.
    With `between_launches` they and their workers are told apart all the same, so that a script can have one save.
    """
    if process.rank is not None:
        return process.rank
    if has_group():
        dist = sys.modules["torch.distributed"]
        index, size = dist.get_rank(), dist.get_world_size()
        return RankInfo(index, _number("LOCAL_RANK", default=index), size, _number("LOCAL_WORLD_SIZE", default=size))
    return (between_launches and _from_environment()) or RankInfo()


def rank() -> int:
    """Returns this process's number among all ranks. Outside a launch it is 0, or what torchrun or `srun` gave it."""
    return current(between_launches=True).rank


def local_rank() -> int:
    """Returns this process's number among the ranks on its machine. Outside a launch it behaves as `rank` does."""
    return current(between_launches=True).local_rank


def world_size() -> int:
    """Returns the number of ranks. Outside a launch it is 1, or as many as torchrun or `srun` started."""
    return current(between_launches=True).world_size


def device() -> "torch.device":
    """Returns this rank's device. Outside a launch it returns torch's default device."""
    import torch

    name = current().device
    # Older versions of `torch.get_default_device` overlook `with torch.device(...)`.
    return torch.empty(0).device if name is None else torch.device(name)
