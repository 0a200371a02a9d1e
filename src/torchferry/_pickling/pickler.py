"""Picks the reducer for each object, and drives the C pickler with it."""

import abc
import contextlib
import copyreg
import functools
import io
import pickle
import threading
import types
import typing
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import cloudpickle

from torchferry import _context
from torchferry._compat.processes import REDUCERS
from torchferry._compat.python_pickling import PythonPickler
from torchferry._pickling import bulk, classes, functions, instances, lossy, registry
from torchferry._pickling.pack_context import Call, PackContext, Reduced, Refusal, Route
from torchferry._pickling.registry import Reducer
from torchferry._util.objects import SCALARS, module_of, package_of

PROTOCOL = 5
#: How deep containers and attribute dictionaries may nest.
MAX_DEPTH = 100_000
_LEVELS_PER_THREAD = 100
_STORAGE = "torch.storage.UntypedStorage"
_BUFFERS = (_STORAGE, "numpy.ndarray", "builtins.bytearray")

_CODE: dict[type, Reducer] = {
    types.FunctionType: functions.reduce_function,
    types.BuiltinFunctionType: functions.reduce_builtin,
    types.CodeType: functions.reduce_code,
}

# The parts of code that cloudpickle copies exactly. Its other reducers change the meaning of files and views.
_FROM_CLOUDPICKLE = (
    *(classmethod, staticmethod, property, abc.abstractclassmethod, abc.abstractstaticmethod, abc.abstractproperty),
    *(types.CellType, types.GetSetDescriptorType, types.MappingProxyType, types.MethodType, typing.TypeVar),
)


def reducer_for(cls: type, route: Route) -> Reducer | None:
    """Returns the reducer for instances of `cls`, or None where plain pickling is right."""
    if issubclass(cls, type) and cls not in copyreg.dispatch_table:
        return registry.find(cls) or classes.reduce_class
    if found := registry.find_registered(cls) or _CODE.get(cls):
        return found
    if cls in copyreg.dispatch_table:
        return registry.without_context(copyreg.dispatch_table[cls])
    if issubclass(cls, types.ModuleType):
        return lambda module, ctx: ctx.program.reduce_module(module)
    if found := registry.find(cls):
        return found
    if cls in _FROM_CLOUDPICKLE:
        return registry.without_context(cloudpickle.Pickler.dispatch_table[cls])
    # Libraries register pipes, sockets and shared arrays with `multiprocessing`. Its reducers for builtins and
    # functools are there to serve old protocols, and drop attributes.
    if route is not Route.BYTES and cls in REDUCERS and module_of(cls) not in ("builtins", "functools"):
        return registry.without_context(REDUCERS[cls])
    return lossy.reducer_for(cls, instances.reducer_for(cls))


_fixed_reducer_for = functools.cache(reducer_for)


def _cached_reducer_for(cls: type, route: Route) -> Reducer | None:
    """For code and for torchferry's own records, only `register` can change the answer."""
    is_fixed = cls is type or cls in _CODE or module_of(cls).startswith("torchferry._")
    is_fixed = is_fixed and not _context.process.state(registry.Registrations) and cls not in copyreg.dispatch_table
    return (_fixed_reducer_for if is_fixed else reducer_for)(cls, route)


def overrider(ctx: PackContext) -> Callable[[object], Reduced]:
    """The pickler's `reducer_override`. It runs for each object but the builtin values and containers."""
    reducers: dict[type, Reducer | None] = {}

    def reduce(obj: object) -> Reduced:
        try:
            reducer = reducers[type(obj)]
        except KeyError:
            reducer = reducers[type(obj)] = _cached_reducer_for(type(obj), ctx.route)
        return NotImplemented if reducer is None else reducer(obj, ctx)

    def reduce_or_substitute(obj: object) -> Reduced:
        return ctx.substitutes.get(id(obj)) or reduce(obj)

    return reduce_or_substitute if ctx.substitutes else reduce


class Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], ctx: PackContext) -> None:
        self.reducer_override = overrider(ctx)  # type: ignore[method-assign]
        super().__init__(file, PROTOCOL)


class BulkPickler(Pickler):
    """Leaves long containers to `bulk`, or raises `bulk.NotPlain`. `tables` has those that are encoded already."""

    def __init__(self, file: IO[bytes], ctx: PackContext, tables: dict[int, bulk.Table]) -> None:
        super().__init__(file, ctx)
        self._ctx, self._tables = ctx, tables
        self._added: dict[int, Call] = {}

    def persistent_id(self, obj: Any) -> Call | None:
        if type(obj) not in bulk.CONTAINERS or len(obj) < bulk.SHORTEST:
            return None
        if type(obj) is list and package_of(type(obj[0])) == "torchferry":  # These are a large package's variables.
            return None
        if id(obj) not in self._tables:
            self._tables[id(obj)] = bulk.Table(obj, lambda cls: reducer_for(cls, self._ctx.route) is None)
        if id(obj) not in self._added:
            self._added[id(obj)] = self._tables[id(obj)].add_to(self._ctx)
        return self._added[id(obj)]

    def check_identities(self) -> None:
        if self._added:
            bulk.check_apart((self._tables[key] for key in self._added), self.memo.copy(), self._ctx.substitutes)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Reduced:
        raise pickle.PicklingError


class Pickled(NamedTuple):
    """Arrives as the object that `dumps_plain` was given."""

    data: bytes

    def __reduce__(self) -> Reduced:
        return pickle.loads, (self.data,)


def dumps_plain(obj: object) -> bytes | None:
    """For plain `pickle.loads`. None unless it has only builtin values and containers."""
    with contextlib.suppress(pickle.PicklingError, RecursionError):
        _PlainPickler(stream := io.BytesIO(), PROTOCOL).dump(obj)
        return stream.getvalue()
    return None


def inherited_id(ctx: PackContext, obj: Any) -> int | None:
    """The `persistent_id` for a receiver that is to be a fork of this process, and so needs only an object's id.

    Native code may have the address of any buffer, so those are inherited too, and cost no copy.
    """
    if type(obj) in SCALARS:
        return None
    if id(obj) not in ctx.inherited and (name := registry.type_name(type(obj))) in _BUFFERS:
        is_shared = name == _STORAGE and (ctx.shares_tensors or obj.is_shared() or obj.device.type != "cpu")
        if not is_shared and not (name == "numpy.ndarray" and obj.dtype.hasobject):
            ctx.inherited[id(obj)] = obj
    return id(obj) if id(obj) in ctx.inherited else None


class DeepPickler(PythonPickler):  # type: ignore[misc]
    """For what is nested too deep for the C pickler. It moves to a new thread, with a new stack, as it descends.

    Raising the recursion limit instead would affect every thread, and turn a runaway `__getattr__` into a crash.
    """

    def __init__(self, file: IO[bytes], ctx: PackContext, enter: Callable[[], Any]) -> None:
        super().__init__(file, PROTOCOL)
        self.reducer_override = overrider(ctx)
        self._enter = enter
        #: The objects that it is inside. After a failure, they are the way to the fault.
        self.stack: list[object] = []

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        self.stack.append(obj)
        if len(self.stack) > MAX_DEPTH:
            reason = f"It is nested more than {MAX_DEPTH:,} levels deep."
            raise Refusal("too-deep", reason, "keep the links of the chain in a list")
        if len(self.stack) % _LEVELS_PER_THREAD:
            PythonPickler.save(self, obj, save_persistent_id)
        else:
            self._save_in_thread(obj)
        self.stack.pop()

    def _save_in_thread(self, obj: object) -> None:
        errors: list[BaseException] = []

        def save() -> None:
            try:
                with self._enter():
                    PythonPickler.save(self, obj)
            except BaseException as error:
                errors.append(error.with_traceback(None))

        thread = threading.Thread(target=save, daemon=True)
        thread.start()
        thread.join()
        if errors:
            raise errors.pop()
