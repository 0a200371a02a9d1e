"""Weak references and weak containers.

The target crosses with the reference. In the sender it may be alive only thanks to an object that does not cross, so on
arrival the reference holds it through a `_KeepAlive`, which lets go if the payload turns out to hold the target too.
"""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from torchferry._adapters._parts import built, initialized, note, noted_parts, restore, state_of, uninitialized
from torchferry._compat import stdlib_objects
from torchferry._graph import search
from torchferry._pickling import unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced
from torchferry._pickling.registry import adapter
from torchferry._util.objects import module_of


class _KeepAlive:
    """Holds targets strongly. It poses as a callback, which is the one thing that a weak reference holds strongly."""

    __slots__ = ("targets",)

    def __init__(self, *targets: object) -> None:
        self.targets = targets
        state = unpack_context.current()
        if _KeepAlive not in state.prelude:
            holders = state.prelude[_KeepAlive] = []
            state.afterwards.append(lambda: _let_go(holders, state.root))
        state.prelude[_KeepAlive].append(self)

    def __call__(self, reference: object) -> None:
        pass


def _let_go(holders: list[_KeepAlive], root: object) -> None:
    """Leaves in the holders only the targets that `root` does not lead to."""
    # The search does not enter code or modules, so a target that only those hold stays alive.
    held = search.Search(lambda cls: search.nothing if cls is _KeepAlive else None).add([root]).objects
    for holder in holders:
        holder.targets = tuple(target for target in holder.targets if id(target) not in held)
    holders.clear()


def _refer(make: Callable[..., object], target: object) -> object:
    """Returns the weak reference or proxy that `make` gives for `target`. That of None is dead."""
    return make(lambda: None) if target is None else make(target, _KeepAlive(target))  # the lambda dies at once


@adapter("weakref.ReferenceType", "builtins.weakref", in_forks=None)  # the second is its name in Python 3.10
def reduce_reference(reference: Any, ctx: PackContext) -> Reduced:
    if isinstance(reference, weakref.WeakMethod):  # its own internals are callbacks
        ctx.state(noted_parts).update((id(reference), id(stdlib_objects.function_reference(reference))))
    if not isinstance(reference.__callback__, (_KeepAlive, types.NoneType)):
        note(ctx, reference, "left-behind", "Its callback stays behind, to run when the original target goes.")
    make = functools.partial(weakref.ref.__new__, type(reference))
    return built(_refer, (make, weakref.ref.__call__(reference)), (restore, state_of(reference)))


@adapter("torch.utils.weak.WeakIdRef", in_forks=None)
def reduce_identity_reference(reference: Any, ctx: PackContext) -> Reduced:
    """Runs the reference's constructor again, since it stores the address of its target."""
    return _refer, (type(reference), weakref.ref.__call__(reference))


class _Unwrap:
    """Gets at the target of a weak proxy, which hands its target to the other operand of `+`."""

    def __add__(self, target: object) -> object:
        return target


@adapter(
    "weakref.ProxyType", "weakref.CallableProxyType", "builtins.weakproxy", "builtins.weakcallableproxy", in_forks=None
)
def reduce_proxy(proxy: Any, ctx: PackContext) -> Reduced:
    try:
        # A proxy hands its bare target to an operator. This way round, no code of the target's runs.
        return _refer, (weakref.proxy, type(proxy).__radd__(proxy, _Unwrap()))
    except ReferenceError:
        return _refer, (weakref.proxy, None)


_KEPT = "_ferry_keep_alive"
_CONTAINERS = (
    "_weakrefset.WeakSet",
    "weakref.WeakKeyDictionary",
    "weakref.WeakValueDictionary",
    "torch.utils.weak.WeakIdKeyDictionary",
)


@adapter(*_CONTAINERS, in_forks=None)
def reduce_container(container: Any, ctx: PackContext) -> Reduced:
    cls = type(container)
    base: Any = next(base for base in cls.__mro__ if f"{module_of(base)}.{base.__name__}" in _CONTAINERS)
    items = list(base.__iter__(container) if base is weakref.WeakSet else base.items(container))
    state = state_of(container, (*stdlib_objects.WEAK_CONTAINER_INTERNALS, _KEPT))
    return built(initialized, (cls, base), (restore, state), (_fill_container, base, items))


def _fill_container(container: Any, base: Any, items: list[Any]) -> None:
    if base is weakref.WeakSet:
        vars(container)[_KEPT] = _KeepAlive(*items)
        base.update(container, items)
    else:
        targets = (value if base is weakref.WeakValueDictionary else key for key, value in items)
        vars(container)[_KEPT] = _KeepAlive(*targets)
        for key, value in items:
            base.__setitem__(container, key, value)


@adapter("weakref.finalize", in_forks=None)
def reduce_finalizer(finalizer: Any, ctx: PackContext) -> Reduced:
    """Arrives as a dead finalizer. A live one would delete the sender's files when the worker ends."""
    if finalizer.alive:
        ctx.note(finalizer, "left-behind", "The clean-up runs once, in the process that set it up.")
    return uninitialized, (type(finalizer),)
