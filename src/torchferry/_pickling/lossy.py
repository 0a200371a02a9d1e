"""Notices when a class's own pickling succeeds, and leaves state behind.

A class that drops a native handle usually saves its content instead, or keeps a path to open again. One that does
neither arrives with whatever its constructor makes, and nothing says so.
"""

import glob
import importlib.machinery
import itertools
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from torchferry._compat import cpython, raw_memory
from torchferry._compat.python_pickling import new_object
from torchferry._devices import rng
from torchferry._graph import code_refs, ownership, variables
from torchferry._pickling import registry
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, Route, filled
from torchferry._pickling.registry import Reducer
from torchferry._util import objects
from torchferry._util.walk import Walk

#: The codes of the notes on an object that is sure to arrive without some of its state, and on one that may.
LOSES_STATE, MAY_LOSE_STATE = "loses-state", "may-lose-state"

#: As CPython, pybind11 and Cython put it.
NATIVE_REFUSAL = re.compile("cannot pickle|cannot be pickled|no default __reduce__|for pickling")

#: The packages that are neither the user's nor a third party's.
STANDARD_PACKAGES = sys.stdlib_module_names | {"torchferry"}

_LOOKED_AT = 50
_REMOVING = ({"rmtree"}, {"rmdir"}, {"unlink"}, {"os", "remove"})


def reducer_for(cls: type, otherwise: Reducer | None) -> Reducer | None:
    if objects.package_of(cls) in STANDARD_PACKAGES and not ownership.is_user_code(cls):
        return otherwise
    if otherwise is None and _pickles_in_python(cls):
        return reduce_by_own_method
    if type(getattr(cls, "__del__", None)) is not types.FunctionType or not registry.inherits(cls, object):
        return otherwise

    def reduce_owner(obj: object, ctx: PackContext) -> Reduced:
        if name := _handle_in(obj):
            reason = f"`{name}` stands for native state of this process, which a copy does not have."
            _report(obj, ctx, reason, sure=True)
        reduced = otherwise(obj, ctx) if otherwise else NotImplemented
        if ctx.route is not Route.LAUNCH or not _removes_files(cls):
            return reduced
        ctx.note(obj, "renewed", "Its `__del__` may remove the caller's files, so it does not run for a rank's copy.")
        parts: Any = obj.__reduce_ex__(5) if reduced is NotImplemented else reduced
        return cpython.without_finalizer, parts[:2], *parts[2:]

    return reduce_owner


@objects.cached_by_class
def _removes_files(cls: Any) -> bool:
    """Whether `__del__`, or a method or a function that it names, mentions a way to remove a file."""

    def named(function: types.FunctionType) -> Iterator[object]:
        found = (getattr(cls, word, None) or function.__globals__.get(word) for word in words(function))
        return (each for each in found if type(each) is types.FunctionType)

    def words(function: types.FunctionType) -> frozenset[str]:
        return code_refs.words(function.__code__)

    return any(each <= words(function) for function in Walk({"": cls.__del__}, named) for each in _REMOVING)


def codes(*, doubtful: bool) -> tuple[str, ...]:
    return (LOSES_STATE, MAY_LOSE_STATE) if doubtful else (LOSES_STATE,)


def _pickles_in_python(cls: type) -> bool:
    return any(type(getattr(cls, name, None)) is types.FunctionType for name in registry.PICKLE_METHODS)


def _handle_in(obj: Any) -> str | None:
    """Names the integer attribute that the object's `__del__` gives back to native code."""
    finalizer = type(obj).__del__
    used = map(finalizer.__globals__.get, code_refs.global_names(finalizer.__code__))
    files = (ownership.source_file(value) or "" for value in used)
    is_native = any(file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)) for file in files)
    numbers = {name: value for name, value in objects.attributes(obj).items() if type(value) is int}
    mentioned = sorted(code_refs.words(finalizer.__code__) & numbers.keys())
    return next((name for name in mentioned if is_native or raw_memory.may_be_address(numbers[name])), None)


def reduce_by_own_method(obj: Any, ctx: PackContext) -> Reduced:
    cls = type(obj)
    try:
        reduced = obj.__reduce_ex__(5)
    except Exception:
        if not _only_calls_another_pickler(cls):
            raise
        return filled(new_object, (cls,), objects.set_attributes, objects.attribute_state(obj))
    if ctx.route.starts and type(reduced) is tuple and len(reduced) > 1:
        _check(obj, reduced, ctx)
    return reduced


def _only_calls_another_pickler(cls: type) -> bool:
    """Whether it is a wrapper such as gymnasium's `CloudpickleWrapper`, which is there to get its content across."""
    method = getattr(cls, "__getstate__", None)
    words = code_refs.words(method.__code__) if type(method) is types.FunctionType else frozenset()
    return "dumps" in words and bool(words & {"cloudpickle", "dill"})


def _check(obj: Any, reduced: tuple[Any, ...], ctx: PackContext) -> None:
    """Reports what `reduced` leaves out."""
    cls, own = type(obj), objects.attributes(obj)
    state = reduced[2] if len(reduced) > 2 else None
    arguments = reduced[1][1:] if reduced[0] is new_object else reduced[1]
    saved = [*arguments, *(objects.contents(state) if type(state) in (dict, tuple) else [state])]
    kept = {id(part) for value in saved for part in (value, *itertools.islice(objects.elements(value), len(own)))}
    dropped = {name: value for name, value in own.items() if id(value) not in kept and value is not None}
    if not dropped:
        return
    is_rebuilt = reduced[0] is not new_object or _has_own_setstate(cls)
    of_library = not ownership.is_user_code(cls)
    generator = next((name for name, value in dropped.items() if rng.is_generator(value)), None)
    if generator and is_rebuilt and of_library and len(dropped) * 2 > len(own):
        reason = f"Its own pickling makes a new one, without `{generator}` and {len(dropped) - 1} more attributes."
        return _report(obj, ctx, reason, sure=True)
    stored = set(map(id, own.values()))
    saves_more = any(value is not None and id(value) not in stored for value in saved)
    native = next((name for name, value in dropped.items() if _holds_native(value)), None) if not saves_more else None
    if native and is_rebuilt and not any(map(_is_location, _texts(saved))):
        reason = f"Its own pickling leaves out `{native}`, and so whatever that native object holds."
        _report(obj, ctx, reason, sure=of_library and hasattr(cls, "__len__"))
    elif not saves_more and (public := [name for name in dropped if name[0] != "_" or name == native]):
        ctx.note(obj, "left-behind", f"Its own pickling leaves out {', '.join(f'`{name}`' for name in public)}.")


def _report(obj: object, ctx: PackContext, reason: str, *, sure: bool) -> None:
    # What a worker has made for itself is better than a copy with parts missing.
    if ctx.route.starts and (ctx.is_optional or (sure and ctx.route is Route.LAUNCH)):
        raise Refusal(LOSES_STATE, reason, "")
    register = f"torchferry.register({type(obj).__name__}, reducer)"
    fix = f"build it in each worker with torchferry.per_process, or say how it crosses with {register}"
    ctx.note(obj, LOSES_STATE if sure else MAY_LOSE_STATE, reason, fix)


def _has_own_setstate(cls: type) -> bool:
    method = getattr(cls, "__setstate__", None)
    return type(method) is types.FunctionType and not objects.module_of(method).startswith("torch.")


def _holds_native(value: object) -> bool:
    """Whether it is, or directly holds, an address or an extension's object that nothing can copy."""
    inner = () if isinstance(value, variables.CODE) else objects.attributes(value).values()
    return any(map(_is_native, itertools.islice(itertools.chain([value], inner, objects.elements(value)), _LOOKED_AT)))


def _is_native(value: Any) -> bool:
    cls = type(value)
    if cls in objects.SCALARS or issubclass(cls, variables.CODE):
        return raw_memory.is_address(value)
    bases = [registry.type_name(base) for base in cls.__mro__]
    if {"_ctypes._Pointer", "ctypes.c_void_p", "builtins.PyCapsule", "builtins.SwigPyObject"}.intersection(bases):
        return True
    is_standard = bases[0].partition(".")[0] in sys.stdlib_module_names - {"builtins", "_hashlib"}
    is_python = _pickles_in_python(cls)
    if is_standard or is_python or cls in vars(types).values() or registry.find_registered(cls) or registry.find(cls):
        return False
    try:
        value.__reduce_ex__(5)
    except Exception as error:
        return isinstance(error, TypeError) and bool(NATIVE_REFUSAL.search(str(error)))
    return False


def _texts(saved: list[Any]) -> Iterator[str]:
    for value in saved:
        has_state = type(getattr(type(value), "__getstate__", None)) is types.FunctionType
        for part in variables.nearest(value.__getstate__() if has_state and not callable(value) else value):
            texts = (part, *itertools.islice(objects.elements(part), _LOOKED_AT), *objects.attributes(part).values())
            yield from (os.fspath(text) for text in texts if isinstance(text, (str, os.PathLike)))


def _is_location(text: str) -> bool:
    """Whether it names something to open again. Some libraries add their own extensions to a name."""
    is_name = 0 < len(text) < 4096 and "\0" not in text
    return is_name and ("://" in text or os.path.exists(text) or bool(glob.glob(f"{glob.escape(text)}.*")))
