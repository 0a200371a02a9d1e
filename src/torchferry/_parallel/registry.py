"""Which modules are parallel, and which submodules and parameters belong to them.

A module itself is not changed. It is looked up here by its id, so every copy of it is a plain module.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchferry import _context
from torchferry._compat import compiler, layer_hook
from torchferry._parallel.calls import ModuleSettings
from torchferry._parallel.job import Job
from torchferry._parallel.peers import Devices
from torchferry._parallel.report import SplitReport

#: The settings of each parallel module, by its id.
PARALLEL: dict[int, ModuleSettings] = {}
#: For each of their submodules and parameters, by id: the module that has it, its name there, and the parallel module's
#: id. A weak reference to a parameter would make `swap_tensors` refuse it, so `owner_of` checks that it is still there.
MEMBERS: dict[int, tuple[weakref.ref[nn.Module], str, int]] = {}


class Adoption:
    """How `torchferry run` makes modules parallel. Its functions are None without that command."""

    #: It gets each outermost call of a module, with the function that makes that call. It may make the module parallel,
    #: and returns the function to call.
    adopt: Callable[[nn.Module, Callable[..., Any]], Callable[..., Any]] | None = None
    #: It returns the settings for a layer that the script applies outside any module's call, given the layer's weight.
    adopt_weight: Callable[[torch.Tensor], ModuleSettings | None] | None = None
    #: Whether the function that `adopt` returns may be a compiled one.
    compiles = False
    #: The job's other processes, under `--nprocs all`. A module that the script makes parallel itself gets them too.
    job: Job | None = None


def install() -> None:
    nn.modules.module.register_module_module_registration_hook(_note_member)
    nn.modules.module.register_module_parameter_registration_hook(_note_member)


def inner(module: nn.Module) -> nn.Module:
    """Returns the module inside an `nn.DataParallel` or a compiled module, which is the one to share out."""
    wrapped = module.module if isinstance(module, nn.DataParallel) else compiler.original(module)
    return module if wrapped is None else inner(wrapped)


def register(
    module: nn.Module, devices_beside: Callable[[torch.device], Devices | None], processes: int, *, exact_random: bool
) -> ModuleSettings:
    forget(id(module))
    report = SplitReport(type(module).__name__)
    settings = ModuleSettings(weakref.ref(module), devices_beside, processes, exact_random, report)
    PARALLEL[id(module)] = settings
    weakref.finalize(module, forget, id(module)).atexit = False
    return settings


def add_members(module: nn.Module, root: int) -> None:
    """Has a call of any submodule, and a layer with any of the parameters, count as a call of the module `root`."""
    for holder in module.modules():
        for name, member in (*holder.named_children(), *holder.named_parameters(recurse=False)):
            MEMBERS[id(member)] = weakref.ref(holder), name, root
    layer_hook.switch(is_on=True)


def _note_member(holder: nn.Module, name: str, member: object) -> None:
    """Follows what is added to a module later, such as adapters."""
    layer_hook.switch(is_on=True)
    if (settings := PARALLEL.get(id(holder)) or owner_of(holder)) is not None and MEMBERS:
        MEMBERS[id(member)] = weakref.ref(holder), name, (root := id(settings.module()))
        if isinstance(member, nn.Module):
            add_members(member, root)


def owner_of(member: object) -> ModuleSettings | None:
    """Returns the settings of the parallel module that a submodule or a parameter belongs to."""
    if (entry := MEMBERS.get(id(member))) is None or (holder := entry[0]()) is None:
        return None
    return PARALLEL.get(entry[2]) if getattr(holder, entry[1], None) is member else None


def is_in_use() -> bool:
    """Whether there is a parallel module, or any module's call would make one."""
    return bool(PARALLEL) or _context.process.state(Adoption).adopt is not None


def settings_of(module: nn.Module) -> ModuleSettings | None:
    return PARALLEL.get(id(inner(module)))


def forget(key: int) -> None:
    if (settings := PARALLEL.pop(key, None)) is not None:
        # The replicas remember the module's calls. That cycle would keep their processes until a garbage collection.
        settings.replicas = None
        for member in [member for member, (*_, root) in list(MEMBERS.items()) if root == key]:
            MEMBERS.pop(member, None)
