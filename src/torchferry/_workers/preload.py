"""Chooses what the template imports: the installed libraries that a worker would otherwise import itself."""

import functools
import pathlib
import sys
import types
from collections.abc import Iterable

from torchferry._compat import flags
from torchferry._pickling import names

#: What a worker that uses torch is likely to import. What is missing is skipped.
TORCH = ("torch", *flags.LATE_IMPORTS, "numpy.random", "torchferry._pickling.training", "torchferry._pickling.compiled")
#: Packages left to the workers, since they start runtimes that do not survive a fork.
FORK_UNSAFE = ("bitsandbytes", "cupy", "deepspeed", "horovod", "jax", "jaxlib", "mpi4py", "tensorflow")


def libraries(modules: Iterable[str]) -> list[str]:
    """The libraries among `modules`, and those that the user's own modules among them refer to."""
    found: list[str] = []
    waiting, seen = list(modules), set()
    while waiting:
        name = waiting.pop()
        module = sys.modules.get(name)
        if name in seen or module is None:
            continue
        seen.add(name)
        if names.is_users(name):
            used = filter(None, map(_module_of, list(vars(module).values())))
            waiting += (other for other in used if _imports(module, other))
        else:
            found.append(name)
    return sorted(found)


def _imports(module: types.ModuleType, name: str) -> bool:
    """A package has all its loaded submodules as attributes, whoever imported them."""
    package, _, child = name.rpartition(".")
    file = names.source_file(module)
    return package != module.__name__ or file is None or child.encode() in _source(file)


@functools.cache
def _source(file: str) -> bytes:
    try:
        return pathlib.Path(file).read_bytes()
    except OSError:
        return b""


def _module_of(value: object) -> str | None:
    cls = type(value)
    if issubclass(cls, types.ModuleType):
        name = object.__getattribute__(value, "__dict__").get("__name__")
    else:
        name = value.__module__ if cls is types.FunctionType or issubclass(cls, type) else cls.__module__
    return name if isinstance(name, str) else None
