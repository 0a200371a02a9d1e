"""`torchferry run --nprocs`: applies `parallel` to each outermost module that is called, and sums up at exit."""

import atexit
import dataclasses
import functools
import os
import pathlib
import sys
import traceback
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchferry import _context
from torchferry._compat import compiler
from torchferry._devices import accelerator
from torchferry._launch import devices
from torchferry._parallel import module as splitting
from torchferry._parallel import one_device, registry, replica, report, summaries
from torchferry._parallel.calls import ModuleSettings
from torchferry._parallel.costs import Estimate
from torchferry._parallel.job import Job
from torchferry._parallel.peers import Devices
from torchferry._parallel.report import SplitReport
from torchferry._pickling.pack_context import Route
from torchferry._sending import checked
from torchferry._workers.template import warming


def _splits_always() -> bool:
    if (choice := os.environ.get("TORCHFERRY_SPLIT") or "auto") not in ("auto", "always"):
        raise ValueError(f'TORCHFERRY_SPLIT must be "auto" or "always", not {choice!r}')
    return choice == "always"


@functools.cache
def _compiled_call(name: str, exact_random: bool) -> Callable[..., Any]:
    """Returns a compiled caller for one class. The compiler gives up on code with many variants, so none is shared."""

    def call(usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return usual(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=name)
    return torch.compile(call, options={"fallback_random": exact_random})


class Automatic:
    """The state of one `torchferry run --nprocs`. It stands aside if the script turns out to have ranks of its own."""

    def __init__(
        self, nprocs: int | Job | None, device: str | None, *, exact_random: bool, compiles: bool, report: str | None
    ) -> None:
        self._job, self._exact_random = nprocs if isinstance(nprocs, Job) else None, exact_random
        self._devices = nprocs.devices.each if isinstance(nprocs, Job) else devices.choose(nprocs, device)[0]
        self._compiles, self._splits_always = compiles, _splits_always()
        #: The devices that the command was started with. The script may hide some of them from itself.
        self._visible = accelerator.visible(self._devices[0].type)
        self._pid, self._has_own_ranks = os.getpid(), False
        self._adopted: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        #: The settings for the layers that each function applies outside any module's call.
        self._functions: dict[types.CodeType, ModuleSettings] = {}
        self._report = None if report is None else pathlib.Path(report).absolute()
        if self._report is not None:
            self._report.touch()  # A wrong path must not show only after the run.

    def install(self) -> None:
        adoption = _context.process.state(registry.Adoption)
        adoption.compiles, adoption.job = self._compiles, self._job
        if _context.external_rank() is not None:
            self._leave_to_ranks()
        elif len(self._devices) > 1:
            splitting.install()
            one_device.show_one_device()
            adoption.adopt, adoption.adopt_weight = self._adopt, self._adopt_weight
            _context.process.state(checked.StartHook).before_start = self._before_start
            if self._job is None:
                warming.prepare(replica.__name__)
        elif self._compiles:
            splitting.install()
            adoption.adopt = self._adopt
        atexit.register(self._sum_up)

    def _adopt(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        if (id(module) in registry.PARALLEL and not self._compiles) or os.getpid() != self._pid:
            return forward
        if next(module.parameters(), None) is None:
            return forward
        if len(self._devices) > 1 and id(registry.inner(module)) not in self._adopted:
            self._make_parallel(registry.inner(module))
        if self._compiles and registry.inner(module) is module and not compiler.is_compiled_already(module, forward):
            return functools.partial(_compiled_call(type(module).__qualname__, self._exact_random), forward)
        return forward

    def _adopt_weight(self, weight: torch.Tensor) -> ModuleSettings | None:
        frame = report.innermost_frame()
        if frame is None or os.getpid() != self._pid or self._finds_a_group():
            return None
        if frame.f_code not in self._functions:
            name = summaries.variable_for(weight) or frame.f_code.co_name.replace("<module>", "the script")
            self._functions[frame.f_code] = ModuleSettings(
                lambda: None, self._beside, len(self._devices), self._exact_random, SplitReport(name), self._estimates()
            )
        return self._functions[frame.f_code]

    def _estimates(self) -> dict[Any, Estimate] | None:
        return None if self._splits_always else {}

    def _finds_a_group(self) -> bool:
        if has_group := _context.has_group() and torch.distributed.get_world_size() > 1:
            self._leave_to_ranks()
        return has_group

    def _make_parallel(self, module: nn.Module) -> None:
        if not self._finds_a_group() and not (registry.settings_of(module) or registry.owner_of(module)):
            self._adopted[id(module)] = module
            settings = registry.register(module, self._beside, len(self._devices), exact_random=self._exact_random)
            settings.estimates = self._estimates()

    def _beside(self, own: torch.device) -> Devices | None:
        """Chooses the replicas' devices. They see the script's under the same numbers, and then those it has hidden."""
        if self._job is not None:
            return self._job.beside(own)
        if self._visible is None or own.type != self._devices[0].type or len(set(self._devices)) == 1:
            return splitting.beside(self._devices, own)
        variable, at_start = self._visible
        _, now = accelerator.visible(own.type) or self._visible
        names = list(dict.fromkeys([*now, *at_start]))
        others = [each for index in range(len(names)) if (each := torch.device(own.type, index)) != own]
        variables = () if names == now else ((variable, ",".join(names)),)
        return Devices((own, *others[: len(self._devices) - 1]), variables)

    def _before_start(self, obj: object, route: Route, *_: object) -> None:
        modules = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
        if route is Route.LAUNCH or "torchferry._dropins.spawn" in modules:
            self._leave_to_ranks()

    def _leave_to_ranks(self) -> None:
        if not self._has_own_ranks and _context.rank() == 0:
            print("torchferry: this script has ranks of its own, so --nprocs leaves it to them.", file=sys.stderr)
        adoption = _context.process.state(registry.Adoption)
        self._has_own_ranks, adoption.adopt, adoption.adopt_weight = True, None, None
        for key in list(self._adopted):
            registry.forget(key)

    def _sum_up(self) -> None:
        if os.getpid() != self._pid:
            return
        found = summaries.summary()
        found = dataclasses.replace(found, processes=len(self._devices))
        if len(self._devices) > 1 and (found.models or not self._has_own_ranks):
            print(found, file=sys.stderr)
        if self._report is not None:
            self._report.write_text(f"{found.to_json()}\n", encoding="utf-8")
