"""`install`: routes the `spawn` and `forkserver` start methods, and the frameworks, through torchferry."""

from __future__ import annotations

import contextlib
import functools
import importlib
import multiprocessing.context
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchferry import _context
from torchferry._transport import checked
from torchferry._util import import_hooks
from torchferry._workers import channels, context, state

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
    "accelerate.launchers": "torchferry.huggingface._notebook:take_over",
}

_undo: contextlib.ExitStack | None = None
_MISSING = object()


class Installation:
    """What `install` returns. Call `undo`, or use it in a `with` statement."""

    def undo(self) -> None:
        uninstall()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *_: object) -> None:
        uninstall()


def install(*, unsendable: checked.Unsendable = "error") -> Installation:
    """Has `multiprocessing`, torch, Lightning and accelerate start their workers through torchferry.

    `fork` is left alone. Calling it again changes only `unsendable`.
    """
    global _undo
    checked.check_unsendable(unsendable)
    if _undo is None:
        _undo = contextlib.ExitStack()
        _take_over_multiprocessing()
        _undo.callback(import_hooks.watch(_TAKEOVERS, _take_over))
    _patch(_context.process, "unsendable", unsendable)
    _patch(state, "repeated_in_workers", [functools.partial(install, unsendable=unsendable)])
    return Installation()


def uninstall() -> None:
    """Undoes `install`. Workers that are running are not affected."""
    global _undo
    if _undo is not None:
        undo, _undo = _undo, None
        undo.close()


def _patch(owner: object, name: str, value: object) -> None:
    assert _undo is not None
    old = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    _undo.callback(lambda: delattr(owner, name) if old is _MISSING else setattr(owner, name, old))


def _take_over_multiprocessing() -> None:
    for method in {"spawn", "forkserver"}.intersection(multiprocessing.get_all_start_methods()):
        stock: Any = type(multiprocessing.get_context(method))
        _patch(stock.Process, "_Popen", staticmethod(context.start_process))
        for name, factory in vars(channels.Factories).items():
            if not name.startswith("_"):
                _patch(stock, name, factory)


def _take_over_spawn(module: ModuleType, patch: Patch) -> None:
    from torchferry._workers.spawn import spawn

    # torch's `spawn` looks this name up at each call, so it is taken over even where it was imported earlier.
    patch(sys.modules["torch.multiprocessing.spawn"], "start_processes", spawn)
    patch(module.multiprocessing, "start_processes", spawn)


def _take_over(name: str) -> None:
    module, _, function = _TAKEOVERS[name].partition(":")
    getattr(importlib.import_module(module), function)(sys.modules[name], _patch)
