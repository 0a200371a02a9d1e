"""Keeps a top level that runs again in a rank from undoing the settings that the caller has changed since.

A module may set `os.environ["PRECISION"] = "fp32"` as it is imported, and the script may then choose "bf16". The rank
starts with the caller's "bf16", and its own import of that module would go back to "fp32". Skipping such statements
does not work, since the rest of the top level may need their effect. So they run, and are undone at its end.
"""

import contextlib
import functools
import logging
import os
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torchferry._compat import flags
from torchferry._devices import rng
from torchferry._graph.variables import Variable
from torchferry._state.inference import per_rank
from torchferry._util.intercepting import intercept


@contextlib.contextmanager
def restoring(frames: Callable[[], list[types.FrameType]]) -> Iterator[None]:
    """Puts the process's settings back after the block. `frames` returns those of the top level, if one is running."""
    environment, torch_flags, filters = dict(os.environ), flags.capture(), list(warnings.filters)
    torch_flags.pop("get_num_threads", None)  # A rank has only its share of the cores, unless the user chooses.
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    levels = {logger: logger.level for logger in loggers if isinstance(logger, logging.Logger)}
    #: For each variable, the module and the line of the statement that has last set it.
    assigned: dict[str, tuple[str, int]] = {}

    def assign(function: Callable[..., None], name: Any, *value: Any) -> None:
        for frame in frames()[-1:]:
            assigned[os.fsdecode(name)] = Variable(frame.f_globals, "", None).module, frame.f_lineno
        function(name, *value)

    with contextlib.ExitStack() as undo:
        undo.callback(os.chdir, os.getcwd())
        undo.callback(functools.partial(rng.GlobalState.capture().restore, seed_device=False))
        intercept(os, "putenv", assign, undo)
        intercept(os, "unsetenv", assign, undo)
        intercept(os, "chdir", _change_directory, undo)
        yield
    for name in [name for name, place in assigned.items() if not per_rank.depends_on_rank(*place)]:
        os.environ.update({name: environment[name]}) if name in environment else os.environ.pop(name, None)
    flags.apply(torch_flags)
    for logger, level in levels.items():
        if logger.level != level:
            logger.setLevel(level)
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _change_directory(function: Callable[[Any], None], path: Any) -> None:
    """The rank starts where the caller is now, which may be the very folder that a relative path has led it to."""
    if isinstance(path, int) or os.path.isabs(path) or os.path.isdir(path):
        function(path)
