"""`install`: routes the `spawn` and `forkserver` start methods, and the frameworks, through torchferry."""

import contextlib
import functools
import multiprocessing.context
import os
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchferry import _context
from torchferry._compat import import_hooks, processes
from torchferry._dropins import channels, context
from torchferry._sending import checked
from torchferry._workers import process_state
from torchferry._workers.template import warming

#: Sets an attribute until `uninstall`.
Patch = Callable[[object, str, object], None]

#: For each module: the "module:function" to call as `function(module, patch)`, once the user has imported it.
_TAKEOVERS = {
    "torch": f"{__name__}:_take_over_spawn",
    "lightning.pytorch.strategies": "torchferry.lightning._strategy:take_over_spawn",
    "lightning.fabric.strategies": "torchferry.lightning._strategy:take_over_spawn",
    "pytorch_lightning.strategies": "torchferry.lightning._strategy:take_over_spawn",
    "lightning_fabric.strategies": "torchferry.lightning._strategy:take_over_spawn",
    "lightning.pytorch.trainer.connectors.accelerator_connector": "torchferry.lightning._strategy:take_over_auto",
    "lightning.fabric.connector": "torchferry.lightning._strategy:take_over_auto",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "torchferry.lightning._strategy:take_over_auto",
    "lightning_fabric.connector": "torchferry.lightning._strategy:take_over_auto",
    "transformers.training_args": "torchferry.huggingface._arguments:take_over",
    "accelerate.launchers": "torchferry.huggingface._notebook:take_over",
}

#: With this variable, `torch.cuda.is_available()` does not start the driver, which would keep launches from forking.
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_MISSING = object()


class _Patches(contextlib.ExitStack):
    """The changes that `install` has made. Closing it undoes them."""

    installed = False

    def patch(self, owner: object, name: str, value: object) -> None:
        old = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        self.callback(lambda: delattr(owner, name) if old is _MISSING else setattr(owner, name, old))


class Installation(contextlib.AbstractContextManager["Installation"]):
    """What `install` returns. Call `undo`, or use it in a `with` statement."""

    def undo(self) -> None:
        uninstall()

    def __exit__(self, *_: object) -> None:
        uninstall()


def install(*, unsendable: _context.Unsendable = "error") -> Installation:
    """Has `multiprocessing`, torch, Lightning and accelerate start their workers through torchferry.

    It takes over the `spawn` and `forkserver` start methods, here and in the workers, and leaves `fork` alone. Once
    the program imports torch, it prepares for quick starts in the background. Calling it again changes only
    `unsendable`.

    Example:
        ```python
        with torchferry.install():
            torch.multiprocessing.spawn(lambda i: print(i), nprocs=2)
        ```

    Args:
        unsendable: What to do with an object that cannot be sent. With `"error"`, workers inherit it if forking this
            process is safe, and else `CrossingError` is raised. `"fork"` forks beside other threads too. `"proxy"`
            keeps it in the parent and runs calls to it there. `"drop"` sends a placeholder that raises on use.

    Returns:
        An object that calls `uninstall` from its `undo` method, or at the end of a `with` statement.

    Raises:
        ValueError: `unsendable` is none of those four.
    """
    checked.check_unsendable(unsendable)
    patches = _context.process.state(_Patches)
    if not patches.installed:
        patches.patch(patches, "installed", True)
        if _NVML_CHECK not in os.environ:
            os.environ[_NVML_CHECK] = "1"
            patches.callback(os.environ.pop, _NVML_CHECK, None)
        _take_over_multiprocessing(patches.patch)
        patches.callback(import_hooks.watch(_TAKEOVERS, lambda name: _take_over(name, patches.patch)))
        patches.callback(warming.follow_program())
    patches.patch(_context.process, "unsendable", unsendable)
    repeated = [functools.partial(install, unsendable=unsendable)]
    patches.patch(_context.process.state(process_state.ProcessChanges), "repeated_in_workers", repeated)
    return Installation()


def uninstall() -> None:
    """Undoes `install`, however often that was called. Without it, this does nothing.

    Workers that are running are not affected, nor are queues and pipes that exist already.

    Example:
        ```python
        torchferry.install()
        torchferry.uninstall()  # multiprocessing starts its own workers again
        ```
    """
    _context.process.state(_Patches).close()
    if storages := sys.modules.get("torchferry._pickling.storages"):  # importing it would import torch
        _context.process.state(storages.PoolReducer).unregister()


def _take_over_multiprocessing(patch: Patch) -> None:
    for method in {"spawn", "forkserver"}.intersection(multiprocessing.get_all_start_methods()):
        standard: Any = type(multiprocessing.get_context(method))
        processes.start_with(standard.Process, context.start_process, patch)
        for name, factory in vars(channels.ChannelFactories).items():
            if not name.startswith("_"):
                patch(standard, name, factory)


def _take_over_spawn(module: ModuleType, patch: Patch) -> None:
    from torchferry._dropins.spawn import spawn

    # torch's `spawn` looks this name up at each call, so it is taken over even where it was imported earlier.
    patch(sys.modules["torch.multiprocessing.spawn"], "start_processes", spawn)
    patch(module.multiprocessing, "start_processes", spawn)


def _take_over(name: str, patch: Patch) -> None:
    pkgutil.resolve_name(_TAKEOVERS[name])(sys.modules[name], patch)
