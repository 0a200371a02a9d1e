"""The private classes, flags and attributes of ctypes."""

import ctypes
import operator
import os
from typing import Any

_ctypes: Any = ctypes
Data: Any = ctypes.Array.__base__
Function: Any = _ctypes._CFuncPtr
Pointer: Any = _ctypes._Pointer
#: The attributes that a library's constructor makes.
LIBRARY_INTERNALS = ("_FuncPtr", "_handle", "_name")
owns_memory = operator.attrgetter("_b_needsfree_")


def _error_options(flags: int) -> dict[str, bool]:
    errno, last_error = flags & _ctypes._FUNCFLAG_USE_ERRNO, flags & _ctypes._FUNCFLAG_USE_LASTERROR
    return {"use_errno": bool(errno), "use_last_error": bool(last_error)}


def function_type(result: Any, arguments: tuple[Any, ...], flags: int) -> Any:
    if flags & _ctypes._FUNCFLAG_PYTHONAPI:
        return ctypes.PYFUNCTYPE(result, *arguments)
    make = ctypes.CFUNCTYPE if flags & _ctypes._FUNCFLAG_CDECL else _ctypes.WINFUNCTYPE
    return make(result, *arguments, **_error_options(flags))


def library_arguments(library: Any) -> tuple[str | None, dict[str, bool]]:
    """Returns the name and the options with which the library was loaded."""
    return library._name and os.fspath(library._name), _error_options(library._FuncPtr._flags_)


def is_attribute_of(function: Any, library: Any) -> bool:
    """Whether `function` came from `library.name` or `library[name]`."""
    return type(function) is library._FuncPtr and "__name__" in vars(function)


def kept_by(obj: Any) -> list[Any]:
    """Returns all that a ctypes object keeps alive, which includes any Python memory that it may point to."""
    found: dict[int, Any] = {}
    pending = [obj]
    while pending:  # `Walk` would leave out bytes and other scalars, and a pointer may lead to one of those
        if id(part := pending.pop()) in found or part is None:
            continue
        found[id(part)] = part
        if isinstance(part, (dict, tuple, list)):
            pending += part.values() if isinstance(part, dict) else part
        elif isinstance(part, memoryview):
            pending.append(part.obj)
        elif isinstance(part, Data):
            pending += part._objects, part._b_base_, *getattr(part, "__dict__", {}).values()
    return list(found.values())
