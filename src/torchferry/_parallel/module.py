"""`parallel`, and the decision for each call: to split it, and along which dimension, or to run it whole."""

from __future__ import annotations

import dataclasses
import itertools
import os
import pickle
import traceback
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from torchferry._compat import dispatch
from torchferry._launch import devices, failures
from torchferry._parallel import attempt, replicas
from torchferry._parallel.mirror import Mirror, Transparent
from torchferry._parallel.sharded import Diverged, NotSplit, RowSplit, WritesRows, source_line
from torchferry._pickling import ownership
from torchferry._util.user_warnings import NotSplitWarning, warn

Model = TypeVar("Model", bound=nn.Module)

_MOST_CHOICES = 4
_WHOLE: Any = object()


def parallel(module: Model, *, nprocs: int | None = None, device: str | torch.device | None = None) -> Model:
    """Has each call of `module`, forward and backward, shared out by rows among several devices. Returns `module`.

    The script still runs once, with the whole batch, and gets the outputs, gradients and buffers of one device. A call
    whose rows depend on one another runs whole, with a `NotSplitWarning`, and its submodules are split instead.

    Example:
        ```python
        model = torchferry.parallel(model)
        loss_function(model(inputs), labels).backward()
        ```

    Args:
        module: It is changed in place. A copy or a pickle of it is a plain module.
        nprocs: The number of processes, this one included. By default, one for each visible GPU, else one.
        device: "cpu" or "cuda:0" puts all processes on that device. By default each has its own GPU, if any.

    Raises:
        TypeError: `module` is not a module.
        ValueError: There are fewer devices than `nprocs`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"parallel() takes a torch.nn.Module, not a {type(module).__name__}")
    install(module, devices.choose(nprocs, device)[0])
    return module


def install(module: nn.Module, chosen: list[torch.device]) -> SplitCalls | None:
    if isinstance(module, nn.DataParallel):
        module.device_ids = []  # it then only calls its module
        return install(module.module, chosen)
    for each in module.modules():
        if isinstance(vars(each).get(dispatch.CALL_OVERRIDE), SplitCalls):
            del vars(each)[dispatch.CALL_OVERRIDE]
    return SplitCalls(module, type(module).__name__, SplitReport(chosen)) if len(chosen) > 1 else None


@dataclasses.dataclass
class SplitReport:
    """What has become of one module that `parallel` was given, and of its submodules."""

    devices: list[torch.device]
    #: By the module's path.
    usage: dict[str, attempt.Usage] = dataclasses.field(default_factory=dict)
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _CallForm:
    """What is known of the calls that have one mode, and arguments of one form."""

    #: The ways to split them that have not failed, the one in use first.
    choices: list[attempt.Choice]
    #: Why the first has, and how many hooks the module had then. With fewer, it is tried again.
    reason: str | None = None
    hooks: int = 0
    #: Whether the choice in use has worked.
    has_split: bool = False


class SplitCalls(Transparent):
    """Takes a module's calls."""

    def __init__(self, module: nn.Module, path: str, report: SplitReport) -> None:
        self._module, self.path, self.report, self._pid = module, path, report, os.getpid()
        self._mirror: Mirror | None = None
        self._kinds: dict[object, _CallForm] = {}
        vars(module)[dispatch.CALL_OVERRIDE] = self

    def __reduce__(self) -> tuple[object, ...]:
        """For a module with a `__getstate__` of its own."""
        return type(None), ()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != self._pid or dispatch.is_intercepted():
            return dispatch.call_directly(self._module, args, kwargs)
        arguments = attempt.Arguments(args, kwargs)
        key = self._module.training, tuple(each.dim() for each in arguments.tensors), len(arguments.walk.objects)
        kind = self._kinds.get(key)
        if kind is None or (kind.reason and self._count_hooks() < kind.hooks):
            kind = self._kinds[key] = _CallForm(_choices_for(arguments.tensors))
        result, error = self._split(arguments, kind)
        if result is not _WHOLE:
            return result
        if not kind.choices and error is None:
            self._give_up(kind.reason)
        result = dispatch.call_directly(self._module, args, kwargs)
        if error is not None:  # since the whole call has not raised it, splitting has
            self._reject(kind, error, rest=True)
            self._give_up(kind.reason)
        return result

    def _split(self, arguments: attempt.Arguments, kind: _CallForm) -> tuple[Any, str | None]:
        """The result, or `_WHOLE` and possibly an error that running whole may or may not repeat."""
        choices, has_resent = kind.choices, False
        while choices:
            rows = arguments.tensors[choices[0].position].shape[choices[0].dim]
            if any(map(nn.parameter.is_lazy, itertools.chain(self._module.parameters(), self._module.buffers()))):
                break
            if rows < 2 or len(RowSplit.of(rows, len(self.report.devices)).counts) < 2:
                if kind.reason is None or kind.has_split:  # a short last batch, or a single prompt
                    break
                del choices[0]
                continue
            try:
                mirror = self._mirror_on(
                    {each.device for each in self._module.parameters()} or {arguments.tensors[0].device}
                )
                with mirror.replicas.lock:
                    usage = self.report.usage.setdefault(self.path, attempt.Usage())
                    result, kind.has_split = attempt.run(self._module, mirror, arguments, choices[0], usage), True
                    return result, None
            except replicas.ReplicaError as failure:
                if failure.has_died or not _may_be_our_doing(failure.error):
                    raise failure.error from None
                if has_resent:
                    return _WHOLE, _described(failure.error)
                has_resent = True
            except NotSplit as reason:
                if isinstance(reason, WritesRows) and not choices[0].is_generous:
                    choices[0].is_generous = True
                elif isinstance(reason, Diverged) and not has_resent:
                    has_resent = True
                else:
                    self._reject(kind, str(reason), rest=not reason.depends_on_dimension)
            except failures.RankError:
                raise
            except Exception as error:
                return _WHOLE, _described(error)
        return _WHOLE, None

    def _mirror_on(self, places: set[torch.device]) -> Mirror:
        [own, *others], wanted = places, self.report.devices[0].type
        if others or own.type != wanted:
            where = " and ".join(sorted(map(str, places)))
            raise NotSplit(f"its weights are on {where}, and must be on one {wanted} device")
        if self._mirror is None or self._mirror.replicas.device != own:
            self._mirror = Mirror(replicas.beside(own, self.report.devices))
        return self._mirror

    def _reject(self, kind: _CallForm, reason: str, *, rest: bool) -> None:
        kind.reason = reason if kind.has_split else kind.reason or reason
        kind.hooks, kind.has_split = self._count_hooks(), False
        del kind.choices[: None if rest else 1]

    def _count_hooks(self) -> int:
        modules = list(self._module.modules())
        return len(dispatch.forward_hooks(modules) + dispatch.backward_hooks(modules))

    def _give_up(self, reason: str | None) -> None:
        """Has the submodules split instead. A call without any batch gets no warning."""
        for path, child in _callable_children(self._module, self.path):
            if dispatch.CALL_OVERRIDE not in vars(child):
                SplitCalls(child, path, self.report)
        if reason is not None:
            is_first = not self.report.reasons
            self.report.reasons.setdefault(self.path, reason)
            if is_first:
                rest = "\nIts submodules are split where they can be." * bool([*_callable_children(self._module, "")])
                warn(f"`{self.path}` runs whole, on one device, because {reason}{rest}", NotSplitWarning)


def _choices_for(tensors: list[torch.Tensor]) -> list[attempt.Choice]:
    """The last dimension of a tensor of real numbers is taken to hold features."""
    found: dict[object, attempt.Choice] = {}
    for dim, (at, each) in itertools.product((0, 1), enumerate(tensors)):
        if each.dim() > dim + each.is_floating_point() and type(each) is not nn.Parameter:
            found.setdefault((dim, each.shape[dim]), attempt.Choice(at, dim))
    return list(found.values())[:_MOST_CHOICES]


def _callable_children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if getattr(child.forward, "__func__", None) is nn.Module.forward:  # such as a `ModuleList`
            yield from _callable_children(child, f"{path}.{name}")
        elif next(child.parameters(), None) is not None:
            yield f"{path}.{name}", child


def _may_be_our_doing(error: BaseException) -> bool:
    """Whether a replica may have raised this only because it lacks something that the caller has."""
    module = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1].f_globals["__name__"]
    lacks = (NotSplit, AttributeError, NameError, TypeError, ImportError, KeyError, ReferenceError, pickle.PickleError)
    return isinstance(error, lacks) or (
        module.partition(".")[0] != "torch"
        and not ownership.is_users(module)
        and not module.startswith("torchferry._parallel")
    )


def _described(error: BaseException) -> str:
    text = str(error).partition("\n")[0]
    return (
        f"splitting it raised {type(error).__name__}: {text}, at {source_line(traceback.walk_tb(error.__traceback__))}"
    )
