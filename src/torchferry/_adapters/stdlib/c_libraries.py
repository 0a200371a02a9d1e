"""ctypes: libraries, their functions, callbacks, and the types that ctypes makes on demand."""

import ctypes
import gc
import operator
import os
import sys
from typing import Any

from torchferry._adapters import held_files
from torchferry._adapters._parts import assignments, built, initialized, restore, state_of, with_state
from torchferry._compat import ctypes_objects, raw_memory
from torchferry._pickling import classes, names
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal
from torchferry._pickling.registry import adapter


def foreign_address(what: str) -> Refusal:
    return Refusal(
        "native-handle",
        f"It is {what}, which means nothing in another process.",
        "make the class that owns it `@torchferry.rebuildable`, or wrap the owner in `per_process` or `proxy`",
    )


@adapter("_ctypes.PyCArrayType", "_ctypes.PyCPointerType", "_ctypes.PyCFuncPtrType", in_forks=None)
def reduce_type(cls: Any, ctx: PackContext) -> Reduced:
    """Asks ctypes in the receiver for a type such as `c_int * 3`.

    ctypes checks arguments against the one class that it has cached, so a copy of the class would not pass.
    """
    base = cls.__base__
    if base is ctypes.Array and cls is cls._type_ * cls._length_:
        return operator.mul, (cls._type_, cls._length_)
    if base is ctypes_objects.Pointer and hasattr(cls, "_type_") and cls is ctypes.POINTER(cls._type_):
        return ctypes.POINTER, (cls._type_,)
    if base is ctypes_objects.Function and cls.__module__ == "ctypes" and hasattr(cls, "_argtypes_"):
        return ctypes_objects.function_type, (cls._restype_, cls._argtypes_, cls._flags_)
    return reduce_declared_type(cls, ctx)


@adapter("_ctypes.PyCStructType", "_ctypes.UnionType", "_ctypes.PyCSimpleType", in_forks=None)
def reduce_declared_type(cls: Any, ctx: PackContext) -> Reduced:
    """Reduces the class like any other, but finds its metaclass through a base, since that cannot be imported."""
    ours, other = ("__ctype_le__", "__ctype_be__")[:: 1 if sys.byteorder == "little" else -1]
    if vars(cls).get(other) is cls and getattr(cls, ours) is not cls:  # by value, it would lose its byte order
        return getattr, (getattr(cls, ours), other)
    reduced = classes.reduce_class(cls, ctx)
    if reduced is NotImplemented or type(cls).__module__ != ctypes.Array.__module__:
        return reduced
    make, arguments, *rest = reduced
    return make, tuple(Call(type, cls.__base__) if part is type(cls) else part for part in arguments), *rest


@adapter("ctypes.CDLL", in_forks=None)
def reduce_library(library: Any, ctx: PackContext) -> Reduced:
    if library is ctypes.pythonapi:
        return names.load, ("ctypes", "pythonapi")
    name, options = ctypes_objects.library_arguments(library)
    source = held_files.by_name(name) if name and os.sep in name else name
    ctx.note(library, "reopened", "The library is loaded again, and its global variables start afresh.")
    return with_state(library, state_of(library, ctypes_objects.LIBRARY_INTERNALS), _load, source, options)


def _load(cls: type, source: held_files.FileRef | str | None, options: dict[str, Any]) -> Any:
    name = source.checked() if isinstance(source, held_files.FileRef) else source
    return initialized(cls, ctypes.CDLL, name, **options)


@adapter("_ctypes.CFuncPtr", always=True, in_forks=None)
def reduce_function(function: Any, ctx: PackContext) -> Reduced:
    if name := next((name for name in ("memmove", "memset") if getattr(ctypes, name) is function), None):
        return names.load, ("ctypes", name)
    # ctypes does not take None for the other two, but for `restype` it means `void`.
    settings = {name: value for name in ("argtypes", "errcheck") if (value := getattr(function, name)) is not None}
    steps = *assignments(settings | {"restype": function.restype}), (restore, vars(function))
    library = _library_of(function)
    if library is not None and ctypes_objects.is_attribute_of(function, library):
        # The library's attributes lead back to the function. Among the arguments, they would be filled first.
        return built(operator.getitem, (library, vars(function)["__name__"]), *steps)
    parts = gc.get_referents(function)
    flags = next((p for p in parts if isinstance(p, tuple) and p and isinstance(p[0], tuple)), None)
    target = code_at(ctypes.c_void_p.from_buffer_copy(function).value, [*parts, *ctypes_objects.kept_by(function)])
    return built(make_function, (type(function), target, flags), *steps)


def _library_of(function: Any) -> ctypes.CDLL | None:
    return next((kept for kept in ctypes_objects.kept_by(function) if isinstance(kept, ctypes.CDLL)), None)


class _DlInfo(ctypes.Structure):
    """What `dladdr` fills in, as POSIX lays it down."""

    _fields_ = [
        ("path", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    ]


def code_at(address: int | None, kept: list[Any]) -> object:
    """Returns what a function pointer leads to: a Python callable, a function's name with its library, or None.

    `kept` holds the objects that the pointer keeps alive, among which a callback or the library may be found.
    """
    if not address:
        return None
    for thunk in kept:  # the machine code that ctypes writes for a callback
        if type(thunk).__name__ == "CThunkObject" and address in raw_memory.words(thunk):
            parts = gc.get_referents(thunk)
            return next(part for part in parts if callable(part) and not isinstance(part, type))
    symbol = _DlInfo()
    found = os.name == "posix" and ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(symbol))
    if found and symbol.name and symbol.address == address:
        return symbol.name.decode(), Call(_load, ctypes.CDLL, held_files.by_name(os.fsdecode(symbol.path)), {})
    # A function that a library picks to suit the processor has no name of its own at that address.
    for function in kept:
        if isinstance(function, ctypes_objects.Function) and "__name__" in vars(function):
            library = _library_of(function)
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
