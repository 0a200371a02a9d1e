"""Tells the integrations that this process is a rank. Each is loaded only once its library has been imported."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable

from torchferry import _context
from torchferry._compat import import_hooks
from torchferry._util.user_warnings import warn

#: For each module of a library, our module whose `set_up_rank(module, undo, in_place)` makes it see the launch.
_INTEGRATIONS = dict.fromkeys(("accelerate.accelerator", "transformers.trainer"), "torchferry.huggingface._rank")


class PendingGroup:
    """Lets a library that needs a process group early get the launch's, so that it does not make one of its own."""

    #: Set while a rank runs the script's top level, before it has a group. Calling it joins the launch's group.
    join: Callable[[], object] | None = None


def warn_caller(message: str) -> None:
    """In a rank: warns in the process that called the launch, where the user's filters and handlers see it."""
    process = _context.process
    if process.parent is None or not process.launch_depth or _context.INSIDE_LAUNCH in os.environ:
        warn(message)
    else:
        process.parent.ask(process.ancestors[0], warn, (message,))


def modules() -> list[str]:
    """Imports the integrations that this process's ranks are likely to need, and names them for the template."""
    return [importlib.import_module(ours).__name__ for theirs, ours in _INTEGRATIONS.items() if theirs in sys.modules]


def become_rank(undo: contextlib.ExitStack, *, in_place: bool) -> None:
    """Has the libraries see the launch, now or whenever they are imported. Closing `undo` undoes that.

    Args:
        in_place: The call runs on the script's own objects, as under torchrun, so these are set up for the rank too.
    """

    def set_up(name: str) -> None:
        importlib.import_module(_INTEGRATIONS[name]).set_up_rank(sys.modules[name], undo, in_place)

    undo.callback(import_hooks.watch(_INTEGRATIONS, set_up))
