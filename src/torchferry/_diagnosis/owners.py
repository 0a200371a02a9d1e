"""Finds the object that a native handle belongs to. A raw pointer is of no use without the class that uses it."""

import io
import sys
import types

from torchferry._diagnosis.paths import Path
from torchferry._diagnosis.steps import own_dict
from torchferry._diagnosis.walk import REST
from torchferry._pickling import names
from torchferry._pickling.registry import type_name

_RAW = frozenset({"_ctypes._CData", "builtins.PyCapsule", "_cffi_backend._CDataBase"})
#: What the worker is there to run. Left in the parent, it would run in the parent and train nothing.
_MUST_CROSS = frozenset(
    {"torch.nn.modules.module.Module", "torch.optim.optimizer.Optimizer", "multiprocessing.process.BaseProcess"}
)
_OPERATORS = ("__call__", "__getitem__", "__iter__", "__next__")
_CODE = (type, types.FunctionType, types.ModuleType)


def is_one_of(obj: object, type_names: frozenset[str]) -> bool:
    return not type_names.isdisjoint(map(type_name, type(obj).__mro__))


def is_raw(obj: object) -> bool:
    return is_one_of(obj, _RAW)


def must_cross(path: Path) -> bool:
    """Whether leaving it behind would defeat the launch. `self` is the object whose method was launched."""
    launched = path.parent is None and path.step.after in ("self", "fn", REST)
    if launched or is_one_of(path.value, _MUST_CROSS) or issubclass(type(path.value), _CODE):
        return True
    # So would leaving an experiment that holds the model. A mere reference back up to the model is another matter.
    held = [value for value in own_dict(path.value).values() if is_one_of(value, _MUST_CROSS)]
    return any(all(value is not above.value for above in path.upwards()) for value in held)


def whole_file(path: Path) -> Path:
    """`job.log` for `job.log.buffer.raw`: to its user, the layers of an open file are one object."""
    while path.parent is not None and issubclass(type(path.value), io.IOBase) and path.step.after.startswith("."):
        holder = type(path.parent.value)
        if _package(holder) not in sys.stdlib_module_names or not hasattr(holder, "__exit__"):
            break
        path = path.parent
    return path


def outermost(path: Path) -> Path:
    """The object that a library's users know, where it keeps the one at `path` privately inside that."""
    while path.parent is not None and not must_cross(path.parent) and _is_internal(path, path.parent):
        path = path.parent
    return path


def owner_of(handle: Path) -> Path | None:
    """The nearest object, from `handle` upwards, that has methods to call. None if there is no such thing."""
    for path in handle.upwards():
        if must_cross(path):
            break
        if _has_methods(path.value, itself=path is handle):
            return outermost(path)
    return None


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _has_methods(obj: object, *, itself: bool) -> bool:
    # The standard library's containers and wrappers only hold what they are given.
    bases = [base for base in type(obj).__mro__ if _package(base) not in sys.stdlib_module_names]
    if itself and not is_raw(obj):
        bases = list(type(obj).__mro__[:-1])
    return any(
        (callable(member) or type(member) is property) and (not name.startswith("_") or name in _OPERATORS)
        for base in bases
        for name, member in vars(base).items()
    )


def is_installed(cls: type) -> bool:
    """Whether `cls` is a library's, which the user cannot edit."""
    return sys.modules.get(cls.__module__) is not None and not names.is_users(cls.__module__)


def _is_internal(part: Path, holder: Path) -> bool:
    inner, outer = type(part.value), type(holder.value)
    return (
        part.step.after.startswith("._")
        and is_installed(outer)
        and _package(inner) in map(_package, outer.__mro__[:-1])
    )
