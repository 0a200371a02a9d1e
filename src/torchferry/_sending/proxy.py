"""`proxy`, a stand-in whose calls run in the process that owns the object."""

import enum
import functools
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torchferry import _context
from torchferry._adapters import trial
from torchferry._adapters.standins import SPECIAL
from torchferry._graph import digest
from torchferry._graph.variables import is_dunder
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, Route
from torchferry._pickling.registry import adapter
from torchferry._pickling.remote import RemoteRef
from torchferry._util import objects
from torchferry._util.user_warnings import warn

T = TypeVar("T")


def proxy(obj: T) -> T:
    """Returns a stand-in for `obj`, which stays in this process. Workers' calls to it run here, one at a time.

    Arguments, results and exceptions cross by value, and no gradient flows through a call. A result that cannot cross
    comes as a proxy too. The stand-in works only in this process and in its workers.

    Example:
        ```python
        seen = []
        torchferry.launch(lambda seen: seen.append(torchferry.rank()), torchferry.proxy(seen), nprocs=2, device="cpu")
        assert sorted(seen) == [0, 1]
        ```

    Args:
        obj: Any object. One that is a proxy already is returned as it is.
    """
    if isinstance(obj, Proxy):
        return obj
    proxies = _context.process.state(_LiveProxies).by_object
    if (stand_in := proxies.get(id(obj))) is None:
        cls = type(obj)
        special = tuple(name for name in SPECIAL if any(vars(base).get(name) for base in cls.__mro__[:-1]))
        stand_in = proxies[id(obj)] = _make(RemoteRef(_Target(obj)), cls.__name__, special)
    return cast("T", stand_in)


class _Target:
    """Runs a proxy's calls on the real object, in the process that owns it."""

    def __init__(self, obj: object) -> None:
        self.obj, self.lock = obj, threading.RLock()
        #: Proxies of its parts and results. A worker may use them for as long as it may use this one.
        self.parts: set[Proxy] = set()

    def part(self, value: object) -> object:
        stand_in: Any = proxy(value)
        if value is not self.obj:
            stand_in._ferry_ref.value.lock = self.lock
            self.parts.add(stand_in)
        return stand_in

    def sendable(self, value: object) -> object:
        """`value` if it can cross, and otherwise the same with proxies for what cannot."""
        if value is not self.obj and (_is_array(value) or trial.crosses(value, Route.CALL)):
            return value
        if type(value) in (tuple, list):
            return type(value)(map(self.sendable, value))  # type: ignore[call-arg, call-overload]
        return self.part(value)


class Proxy:
    __slots__ = ("__weakref__", "_ferry_methods", "_ferry_ref")
    _ferry_ref: RemoteRef
    _ferry_methods: set[str]
    _ferry_name: str
    _ferry_special: tuple[str, ...]

    def __getattr__(self, name: str) -> Any:
        # Pickle and `copy` probe for dunders, which must not reach the object.
        if is_dunder(name) or name.startswith("_ferry_"):
            raise AttributeError(name)
        ref = self._ferry_ref
        if _is_local(ref):
            return getattr(ref.value.obj, name)
        if name not in self._ferry_methods:
            is_method, value = ref.call(_read, name)
            if not is_method:
                if type(value) in _MUTATORS:
                    value = _writing_through(type(value))(value)
                    value.source = self, name
                return value
            self._ferry_methods.add(name)
        return functools.partial(_call, self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._ferry_methods.discard(name)
        _run(self, setattr, name, value)

    def __delattr__(self, name: str) -> None:
        self._ferry_methods.discard(name)
        _run(self, delattr, name)

    def __repr__(self) -> str:
        return f"<proxy of a {self._ferry_name} in process {self._ferry_ref.key[0]}>"

    def __copy__(self) -> "Proxy":
        return self

    def __deepcopy__(self, memo: object) -> "Proxy":
        return self

    def __reduce__(self) -> Reduced:
        raise TypeError(f"{self!r} cannot be pickled: only torchferry can send it, and only to that process's workers")


class _LiveProxies:
    def __init__(self) -> None:
        self.by_object: weakref.WeakValueDictionary[int, Proxy] = weakref.WeakValueDictionary()
        self.by_key: weakref.WeakValueDictionary[tuple[int, int], Proxy] = weakref.WeakValueDictionary()
        #: A message's sender cannot tell when its receiver has done with it.
        self.in_messages: set[Proxy] = set()


@functools.cache
def _class_with(class_name: str, special: tuple[str, ...]) -> type[Proxy]:
    """Only the special methods that the object has, so that `callable` and `Iterable` tell the truth of the proxy."""

    def passed_on(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: _call(self, name, *args, **kwargs)

    members = {"_ferry_name": class_name, "_ferry_special": special, **{name: passed_on(name) for name in special}}
    return type("Proxy", (Proxy,), {"__slots__": (), "__hash__": object.__hash__, **members})


def _make(ref: RemoteRef, name: str, special: tuple[str, ...]) -> Proxy:
    proxies = _context.process.state(_LiveProxies).by_key
    if (stand_in := proxies.get(ref.key)) is None:
        stand_in = proxies[ref.key] = _class_with(name, special)()
        object.__setattr__(stand_in, "_ferry_ref", ref)
        object.__setattr__(stand_in, "_ferry_methods", set())
    return stand_in


def _is_local(ref: RemoteRef) -> bool:
    return ref.is_here and ref.key[0] == os.getpid()


@adapter(f"{__name__}.Proxy")
def reduce_proxy(stand_in: Proxy, ctx: PackContext) -> Reduced:
    ref, route = stand_in._ferry_ref, ctx.route
    if route is Route.BYTES or (route.is_one_way and _is_local(ref)):
        reason = "It is a proxy, which works only in the workers of the process that made it"
        fix = "send the values that are needed from it, or make its class `torchferry.rebuildable`"
        raise Refusal("unsupported", f"{reason}, and cannot go {route.phrase}.", fix)
    ctx.keep(stand_in)
    if route is Route.MESSAGE and _is_local(ref):
        ctx.on_commit(functools.partial(_context.process.state(_LiveProxies).in_messages.add, stand_in))
    ctx.note(stand_in, "proxied", f"The {stand_in._ferry_name} stays in its process, and calls to it run there.")
    return _make, (ref, stand_in._ferry_name, stand_in._ferry_special)


def _call(stand_in: Proxy, name: str, /, *args: object, **kwargs: object) -> Any:
    if name == "__exit__" and not _is_local(stand_in._ferry_ref):
        args = (*args[:2], None)  # a traceback cannot cross
    return _run(stand_in, _invoke, name, *args, **kwargs)


def _invoke(obj: object, name: str, /, *args: object, **kwargs: object) -> Any:
    return SPECIAL[name](obj, *args, **kwargs) if name in SPECIAL else getattr(obj, name)(*args, **kwargs)


def _run(stand_in: Proxy, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    ref = stand_in._ferry_ref
    if _is_local(ref):
        with ref.value.lock:
            return function(ref.value.obj, *args, **kwargs)
    result, written = ref.call(_serve, function, args, kwargs)
    given = [*args, *kwargs.values()]
    for position, values in written.items():
        (given[position].data if _is_tensor(values) else given[position])[...] = values
    if _cuts_gradient(given, result):
        warn(
            f"A tensor that requires a gradient went through the proxy of a {stand_in._ferry_name}, and no gradient "
            "flows back. Make the class `torchferry.rebuildable`, or pass `tensor.detach()` if none should."
        )
    return result


def _cuts_gradient(given: list[Any], result: Any) -> bool:
    def tensors(value: Any) -> list[Any]:
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
        return list(filter(_is_tensor, parts))

    return (
        any(tensor.is_floating_point() for tensor in tensors(result))
        and any(tensor.requires_grad for value in given for tensor in tensors(value))
        and sys.modules["torch"].is_grad_enabled()
    )


def _serve(target: _Target, function: Callable[..., Any], args: Any, kwargs: dict[str, object]) -> tuple[object, Any]:
    """Also returns the arrays among the arguments that the call wrote to, as native code does with its outputs."""
    given = [_real(value) for value in (*args, *kwargs.values())]
    before = {position: _contents(value) for position, value in enumerate(given) if _is_array(value)}
    with target.lock:
        result = function(target.obj, *given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
        return target.sendable(result), {at: given[at] for at, old in before.items() if _contents(given[at]) != old}


def _real(value: Any) -> Any:
    return value._ferry_ref.value.obj if isinstance(value, Proxy) and _is_local(value._ferry_ref) else value


def _is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_array(value: Any) -> bool:
    if _is_tensor(value):
        return bool(value.layout is sys.modules["torch"].strided and not (value.is_quantized or value.is_meta))
    return "numpy" in sys.modules and type(value) is sys.modules["numpy"].ndarray and not value.dtype.hasobject


def _contents(array: Any) -> int | None:
    return digest.of(array.detach() if _is_tensor(array) else array)


def _read(target: _Target, name: str) -> tuple[bool, object]:
    """Whether an attribute is a method, and if not, what the worker gets for it."""
    with target.lock:
        value = getattr(target.obj, name)
    if inspect.isroutine(value):
        return True, None
    is_value = _is_array(value) or isinstance(value, (type, enum.Enum, os.PathLike, *_MUTATORS))
    if hasattr(value, "__dict__") and not is_value:  # `engine.config.gain = 2` must not land on a copy
        return False, target.part(value)
    return False, target.sendable(value)


_MUTATORS: dict[type, str] = {
    list: "append extend insert remove pop clear sort reverse __setitem__ __delitem__",
    dict: "update setdefault pop popitem clear __setitem__ __delitem__",
    set: "add discard remove clear update difference_update intersection_update symmetric_difference_update",
}


@objects.cached_by_class
def _writing_through(cls: Any) -> Any:
    """The class of a copy of a list, dict or set that is an attribute. It makes its changes to the original too."""

    def mutator(method: str) -> Callable[..., Any]:
        def mutate(self: Any, /, *args: object, **kwargs: object) -> Any:
            result, now = _run(self.source[0], _mutate, self.source[1], method, *args, **kwargs)
            cls.clear(self)
            cls.__init__(self, now)
            return result

        return mutate

    members: dict[str, object] = {method: mutator(method) for method in _MUTATORS[cls].split()}
    return type(cls.__name__, (cls,), members | {"__reduce_ex__": lambda self, protocol: (cls, (cls(self),))})


def _mutate(obj: object, name: str, method: str, /, *args: object, **kwargs: object) -> tuple[object, object]:
    container = getattr(obj, name)
    return getattr(container, method)(*args, **kwargs), container
