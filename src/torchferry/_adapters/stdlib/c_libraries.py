"""ctypes: libraries, their functions, callbacks, and the types that ctypes makes on demand."""

from __future__ import annotations

import ctypes
import gc
import operator
import os
import sys
from typing import Any

from torchferry._adapters import held_files, raw_memory
from torchferry._pickling import classes, names
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal, filled
from torchferry._pickling.registry import adapter
from torchferry._util.objects import set_attributes

_Function: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]


def foreign_address(what: str) -> Refusal:
    return Refusal(
        "native-handle",
        f"It is {what}, which means nothing in another process.",
        "make the class that owns it `@torchferry.rebuildable`, or wrap the owner in `per_process` or `proxy`",
    )


@adapter("_ctypes.PyCArrayType", "_ctypes.PyCPointerType", "_ctypes.PyCFuncPtrType")
def reduce_type(cls: Any, ctx: PackContext) -> Reduced:
    """ctypes checks arguments against the one class that it has cached for `c_int * 3`, and a copy would not pass."""
    base = cls.__base__
    if base is ctypes.Array and cls is cls._type_ * cls._length_:
        return operator.mul, (cls._type_, cls._length_)
    if base is ctypes._Pointer and hasattr(cls, "_type_") and cls is ctypes.POINTER(cls._type_):
        return _pointer_type, (cls._type_,)
    if base is _Function and cls.__module__ == "ctypes" and hasattr(cls, "_argtypes_"):
        return _function_type, (cls._restype_, cls._argtypes_, cls._flags_)
    return reduce_declared_type(cls, ctx)


@adapter("_ctypes.PyCStructType", "_ctypes.UnionType", "_ctypes.PyCSimpleType")
def reduce_declared_type(cls: Any, ctx: PackContext) -> Reduced:
    """As any class, except that ctypes' metaclasses cannot be imported by name, and are found through a base."""
    ours, other = ("__ctype_le__", "__ctype_be__")[:: 1 if sys.byteorder == "little" else -1]
    if vars(cls).get(other) is cls and getattr(cls, ours) is not cls:  # by value, it would lose its byte order
        return getattr, (getattr(cls, ours), other)
    reduced = classes.reduce_class(cls, ctx)
    if reduced is NotImplemented or type(cls).__module__ != "_ctypes":
        return reduced
    make, arguments, *rest = reduced
    return make, tuple(Call(type, cls.__base__) if part is type(cls) else part for part in arguments), *rest


def _pointer_type(cls: Any) -> Any:
    return ctypes.POINTER(cls)


def _function_type(result: Any, arguments: tuple[Any, ...], flags: int) -> Any:
    private: Any = ctypes
    if flags & private._FUNCFLAG_PYTHONAPI:
        return ctypes.PYFUNCTYPE(result, *arguments)
    make = ctypes.CFUNCTYPE if flags & private._FUNCFLAG_CDECL else private.WINFUNCTYPE
    errno, last_error = flags & private._FUNCFLAG_USE_ERRNO, flags & private._FUNCFLAG_USE_LASTERROR
    return make(result, *arguments, use_errno=bool(errno), use_last_error=bool(last_error))


@adapter("ctypes.CDLL")
def reduce_library(library: Any, ctx: PackContext) -> Reduced:
    if library is ctypes.pythonapi:
        return names.load, ("ctypes", "pythonapi")
    name = library._name and os.fspath(library._name)
    source = held_files.by_name(name) if name and os.sep in name else name
    own = {key: value for key, value in vars(library).items() if key not in ("_FuncPtr", "_handle", "_name")}
    ctx.note(library, "reopened", "The library is loaded again, and its global variables start afresh.")
    return filled(_load, (type(library), source, library._FuncPtr._flags_), set_attributes, own)


def _load(cls: type, source: held_files.Pinned | str | None, flags: int = 0) -> Any:
    private: Any = ctypes
    library: Any = object.__new__(cls)
    ctypes.CDLL.__init__(
        library,
        source.checked() if isinstance(source, held_files.Pinned) else source,
        use_errno=bool(flags & private._FUNCFLAG_USE_ERRNO),
        use_last_error=bool(flags & private._FUNCFLAG_USE_LASTERROR),
    )
    return library


@adapter("_ctypes.CFuncPtr", always=True)
def reduce_function(function: Any, ctx: PackContext) -> Reduced:
    if name := next((name for name in ("memmove", "memset") if getattr(ctypes, name) is function), None):
        return names.load, ("ctypes", name)
    settings = {"argtypes": function.argtypes, "restype": function.restype, "errcheck": function.errcheck}
    state = settings, vars(function)
    library = next((kept for kept in kept_by(function) if isinstance(kept, ctypes.CDLL)), None)
    if library is not None and type(function) is library._FuncPtr and "__name__" in vars(function):
        # The library's attributes lead back to the function. Among the arguments, they would be filled first.
        return filled(_look_up, (library, vars(function)["__name__"]), _fill_function, state)
    parts = gc.get_referents(function)
    flags = next((p for p in parts if isinstance(p, tuple) and p and isinstance(p[0], tuple)), None)
    target = code_at(ctypes.c_void_p.from_buffer_copy(function).value, [*parts, *kept_by(function)])
    return filled(make_function, (type(function), target, flags), _fill_function, state)


def _look_up(library: Any, name: str) -> Any:
    return library[name]


def _fill_function(function: Any, state: Any) -> None:
    settings, own = state
    for name, value in settings.items():
        if value is not None or name == "restype":
            setattr(function, name, value)
    vars(function).update(own)


def kept_by(obj: Any) -> list[Any]:
    """All that a ctypes object keeps alive, which is whatever Python memory it may point to."""
    found: dict[int, Any] = {}
    pending = [obj]
    while pending:
        if id(part := pending.pop()) in found or part is None:
            continue
        found[id(part)] = part
        if isinstance(part, (dict, tuple, list)):
            pending += part.values() if isinstance(part, dict) else part
        elif isinstance(part, memoryview):
            pending.append(part.obj)
        elif isinstance(part, ctypes.Array.__base__):  # type: ignore[arg-type]
            pending += part._objects, part._b_base_, *getattr(part, "__dict__", {}).values()  # type: ignore[attr-defined]
    return list(found.values())


class _Symbol(ctypes.Structure):
    _fields_ = [
        ("path", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    ]


def code_at(address: int | None, kept: list[Any]) -> object:
    """What a function pointer stands for: a Python callable, or the name of a function in a library."""
    if not address:
        return None
    for thunk in kept:  # the machine code that ctypes writes for a callback
        if type(thunk).__name__ == "CThunkObject" and address in raw_memory.words(thunk):
            parts = gc.get_referents(thunk)
            return next(part for part in parts if callable(part) and not isinstance(part, type))
    symbol = _Symbol()
    found = os.name == "posix" and ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(symbol))
    if found and symbol.name and symbol.address == address:
        return symbol.name.decode(), Call(_load, ctypes.CDLL, held_files.by_name(os.fsdecode(symbol.path)))
    # A function that a library picks to suit the processor has no name of its own at that address.
    for function in kept:
        if isinstance(function, _Function) and "__name__" in vars(function):
            library = next((part for part in kept_by(function) if isinstance(part, ctypes.CDLL)), None)
            if library is not None and ctypes.c_void_p.from_buffer_copy(function).value == address:
                return function.__name__, library
    raise foreign_address("the address of a native function that has no name")


def make_function(cls: Any, target: object, flags: object = None) -> Any:
    if target is None:
        return cls()
    function = cls(target) if flags is None else cls(target, flags)
    if isinstance(target, tuple):  # so that it can cross again, even if its address has no name
        vars(function).setdefault("__name__", target[0])
    return function
