"""The interpreter's own start and shutdown. tests/compat/test_cpython.py fails when one of these names moves."""

import atexit
import contextlib
import gc
import importlib
import inspect
import io
import logging
import pathlib
import runpy
import subprocess
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from torchferry._compat import bytecode
from torchferry._util import collection, objects

#: The modules whose frames lie between a lookup in `os.environ` and the code that asked for it.
ENVIRON_MODULES = ("os", "collections.abc", "_collections_abc")
#: In Python 3.10, `pathlib` calls the functions of `os` and `io` through a class that holds them.
PATHLIB_ACCESSORS = [vars(pathlib)["_NormalAccessor"]] if sys.version_info < (3, 11) else []
#: `signal.getsignal` tries to turn each handler into an enum, which takes ten times as long as this does.
signal_handler: Callable[[int], object] = importlib.import_module("_signal").getsignal


def level_names() -> dict[int, str]:
    """Returns the name of each of logging's levels. Python 3.10 has no public way to list them."""
    return logging._levelToName.copy()


def open_aliases() -> list[tuple[object, str]]:
    """Returns the other names under which the standard library holds `open`, each with its owner."""
    import bz2
    import tarfile

    return [(bz2, "_builtin_open"), (tarfile, "bltn_open"), *((owner, "open") for owner in PATHLIB_ACCESSORS)]


def interpreter_flags() -> list[str]:
    """Returns this interpreter's `-O`, `-B`, `-X` and the like, but no `-W`. Warning filters are sent separately."""
    given: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [flag for flag in given if not flag.startswith("-W")]


def base_executable() -> str:
    return str(sys._base_executable)  # type: ignore[attr-defined]


def run_as_main(module: str, *, alter_argv: bool) -> None:
    """Runs a module as `python -m` does. The public `run_module` would take `__main__` away again at the end."""
    runpy._run_module_as_main(module, alter_argv)  # type: ignore[attr-defined]


def local_variables(frame: types.FrameType) -> dict[str, Any]:
    """Returns the variables of a running function."""
    if {"locals", "vars", "exec"}.intersection(bytecode.globals_read(frame.f_code)):
        return {}  # asking would change the dictionary that the function has got from these
    found = dict(values := frame.f_locals)
    # Before Python 3.13 that is a snapshot, which the frame keeps. It would stop `del model` from freeing the model.
    if type(values) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and frame.f_trace is None:
        values.clear()
    return found


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def skip_finalizers_at_exit() -> None:
    """Keeps every `weakref.finalize` that exists now from running when this process exits."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def forget_exit_handlers() -> None:
    """Removes the exit handlers, and keeps every `weakref.finalize` that exists now from running in this process."""
    atexit._clear()
    # A finalizer that is not in the registry is dead. The old registry is kept, or freeing it would copy many pages.
    finalize: Any = weakref.finalize
    finalize._ferry_inherited = finalize._registry, vars(finalize).get("_ferry_inherited")
    finalize._registry = {}
    finalize._registered_with_atexit = False


def without_finalizer(make: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    """Returns `make(*arguments)`, a new instance whose `__del__` will never run. Nothing else may hold it.

    CPython finalizes an object only once. So it is dropped while its class has a `__del__` that just keeps it alive.
    """
    held = [make(*arguments)]
    if (owner := next((base for base in type(held[0]).__mro__ if "__del__" in vars(base)), None)) is None:
        return held.pop()  # Its class is arriving too, and has no methods yet.
    usual, key = vars(owner)["__del__"], id(held[0])
    type.__setattr__(owner, "__del__", lambda self: held.append(self) if id(self) == key else usual(self))
    try:
        held.pop()
    finally:
        type.__setattr__(owner, "__del__", usual)
    return held.pop()


def flush_open_files() -> None:
    """Writes out what open files still hold, as the interpreter does when it frees them."""
    # This is quick, since the objects that a worker inherits are frozen and not listed.
    files = objects.instances(io.IOBase.__base__, gc.get_objects())
    files = [file for file in files if not collection.is_inherited(file)]
    # Text goes to the layer below it, and a compressor ends its stream, before the buffers beneath are written.
    for file in sorted(files, key=_layer):
        with contextlib.suppress(Exception):
            if file.writable():
                file.close() if objects.module_of(type(file)) in ("gzip", "bz2", "lzma") else file.flush()


def _layer(file: object) -> int:
    return 0 if isinstance(file, io.TextIOBase) else 2 if objects.module_of(type(file)) == "_io" else 1
