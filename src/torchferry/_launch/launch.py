"""`launch`."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import random
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from torchferry import _context
from torchferry._data import to_device
from torchferry._launch import devices, in_place, stateful, writing_back
from torchferry._launch.events import Outcome
from torchferry._launch.external import session
from torchferry._launch.local import ranks
from torchferry._transport import checked

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Modes:
    """What `with` blocks around the call have switched on for the calling thread."""

    grad: bool
    inference: bool
    default_device: torch.device
    autocast: dict[str, torch.dtype]

    @classmethod
    def capture(cls) -> Modes:
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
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


@dataclasses.dataclass(frozen=True)
class Job(Generic[T]):
    fn: Callable[..., T]
    args: tuple[object, ...]
    #: The modules, optimizers and schedulers among the arguments.
    stateful: list[Any]
    write_back: bool
    seed: int
    modes: Modes

    def __call__(self) -> Outcome:
        if self.stateful:
            stateful.move(self.stateful, _context.device())
        seed_all(self.seed)
        with self.modes.entered():
            result = self.fn(*self.args)
        if not self.write_back:
            return Outcome(result, None)
        states = stateful.save(self.stateful)  # in every rank: a `state_dict` may be a collective
        return Outcome(
            result, to_device(states, "cpu") if _context.rank() == 0 else None, writing_back.fingerprint(self.stateful)
        )


def seed_all(seed: int) -> None:
    random.seed(seed)
    if torch.backends.cuda.is_built() or _context.device().type != "cpu":
        torch.manual_seed(seed)
    else:  # that one takes milliseconds, to record a stack for each kind of accelerator
        torch.default_generator.manual_seed(seed)
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy.random").seed(seed)


def launch(
    fn: Callable[..., T],
    /,
    *args: Any,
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
        nprocs: The number of ranks. By default, one for each visible GPU, else one.
        device: "cpu" or "cuda:0" puts all ranks on that device, to rehearse. By default each has its own GPU, if any.
        backend: The process group's backend. By default NCCL with a GPU for each rank, else gloo.
        write_back: Whether to load rank 0's final state into the modules, optimizers and schedulers among `args`.
        unsendable: What to do with an object that cannot cross: "error", "proxy" or "drop".
        timeout: The seconds that the ranks may run. After that, a `TimeoutError` shows where each one is.

    Raises:
        CrossingError: Something cannot be sent, or cannot be returned.
        RankError: A rank died, exited or left the others waiting. An exception in a rank is raised as itself.
    """
    if not callable(fn):
        raise TypeError(
            f"launch() takes a function and then its arguments, as in launch(train, model), not a {type(fn).__name__}"
        )
    if timeout is not None and not (isinstance(timeout, (int, float)) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    here = _context.external_rank()
    held = stateful.find([fn, *args]) if write_back or here is not None else []
    if write_back:
        writing_back.check_reach(fn, held)
    if here is not None:
        checked.check_unsendable(unsendable)
        own, usual_backend = session.choose(here, nprocs, device)
        outcomes = _launch_in_place(fn, args, held, here, own, backend or usual_backend, write_back, timeout)
    else:
        places, usual_backend = devices.choose(nprocs, device)
        # Looking costs time in a large payload, and there is nothing to move where the machine has only CPUs.
        if not write_back and (places[0].type != "cpu" or torch.cuda.is_initialized()):
            held = stateful.find([fn, *args])
        seed = int(torch.randint(2**32, (), device="cpu"))
        outcomes = ranks.run_ranks(
            Job(fn, args, held, write_back, seed, Modes.capture()),
            lambda: checked.argument_roots(fn, args),
            devices=places,
            backend=backend or usual_backend,
            unsendable=unsendable,
            timeout=timeout,
        )
    results = [outcome.result for outcome in outcomes]
    if write_back:
        writing_back.load(held, outcomes[0].state, results)
        writing_back.check_alike([outcome.fingerprint for outcome in outcomes])
    return results


def _launch_in_place(
    fn: Callable[..., T],
    args: tuple[object, ...],
    held: list[Any],
    here: _context.RankInfo,
    device: torch.device,
    backend: str,
    write_back: bool,
    timeout: float | None,
) -> list[Outcome]:
    states = b""
    offer = int(torch.randint(2**32, (), device="cpu")), in_place.outline(held)
    with session.assembled(here, device, backend, offer=offer, timeout=timeout) as team:
        seeds, outlines = zip(*team.offers, strict=True)

        def call() -> Outcome:
            nonlocal states
            if len(set(outlines)) == 1:  # otherwise the script has given its ranks different models on purpose
                in_place.start_alike(held)
            outcome = Job(fn, args, held, write_back, seeds[0], Modes.capture())()
            states = team.twins.pack(Outcome(None, outcome.state))
            return outcome._replace(state=None)

        with in_place.random_state_kept(), in_place.borrowed(held, write_back=write_back):
            outcomes = team.run(call)
        if write_back:
            outcomes[0] = outcomes[0]._replace(state=team.from_first(states).state)
    return outcomes
