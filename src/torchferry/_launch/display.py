"""Shows a rank's IPython displays and plots in the caller's cell, and hides all but rank 0's progress bars.

A rank has no connection to the notebook, so IPython's `display` would print only a `repr` there. It is replaced with a
function that renders the object in the rank, and has the caller display the result.
"""

import builtins
import contextlib
import functools
import importlib
import io
import os
import sys
from typing import Any

from torchferry import _context
from torchferry._compat import import_hooks

_FUNCTIONS, _INLINE = "IPython.core.display_functions", "matplotlib_inline.backend_inline"


def has_cells() -> bool:
    """Returns whether this process is a notebook's kernel."""
    return hasattr(getattr(sys.modules.get("IPython"), "get_ipython", bool)(), "kernel")


def set_up_rank(rank: int, *, in_notebook: bool) -> None:
    if rank != 0:
        import_hooks.watch(["tqdm.std"], _hide_bars)
    if in_notebook:
        vars(builtins)["display"] = display
        import_hooks.watch([_FUNCTIONS, "IPython.display", _INLINE], _redirect)


def show_open_figures() -> None:
    """Shows matplotlib's open figures, as a notebook does at the end of a cell."""
    if _INLINE in sys.modules and sys.modules[_INLINE].display is display:
        sys.modules[_INLINE].show()


class _Discarding(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


def _hide_bars(module: str) -> None:
    """Has tqdm draw to nowhere. A bar that was disabled would stop counting, and some code reads the count."""
    bar = sys.modules[module].tqdm
    original = bar.__init__

    @functools.wraps(original)
    def hidden(self: Any, *args: Any, **options: Any) -> None:
        if len(args) < 5 and options.get("file") in (None, sys.stdout, sys.stderr):
            options["file"] = _Discarding()
        original(self, *args, **options)

    bar.__init__ = hidden


def _redirect(module: str) -> None:
    for name, function in ("display", display), ("clear_output", clear_output):
        if name in vars(sys.modules[module]):
            setattr(sys.modules[module], name, function)


@functools.cache
def _formatter() -> Any:
    formatter = importlib.import_module("IPython.core.formatters").DisplayFormatter()
    as_png = functools.partial(importlib.import_module("IPython.core.pylabtools").print_figure, base64=True)
    formatter.formatters["image/png"].for_type("matplotlib.figure.Figure", as_png)
    return formatter


def display(*objects: Any, raw: bool = False, metadata: Any = None, display_id: Any = None, **options: Any) -> Any:
    """Takes the place of IPython's `display`. The object is rendered in the rank, so it need not be pickled."""
    display_id = os.urandom(16).hex() if display_id is True else display_id
    kinds = {name: options.pop(name, None) for name in ("include", "exclude")}
    for obj in objects:
        data, own = (obj, {}) if raw else _formatter().format(obj, **kinds)
        if data:
            _in_caller("display", data, raw=True, metadata=own | (metadata or {}), display_id=display_id, **options)
    return importlib.import_module(_FUNCTIONS).DisplayHandle(display_id) if display_id else None


def clear_output(wait: bool = False) -> None:
    _in_caller("clear_output", wait)


def _in_caller(name: str, *args: object, **options: object) -> None:
    with contextlib.suppress(AttributeError):
        sys.stdout.flush()
    assert _context.process.parent is not None
    _context.process.parent.tell(_context.process.ancestors[0], _call, (name, args, options))


def _call(name: str, args: tuple[object, ...], options: dict[str, object]) -> None:
    getattr(importlib.import_module("IPython.display"), name)(*args, **options)
