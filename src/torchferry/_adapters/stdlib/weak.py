"""Weak references and weak containers.

The target crosses with the reference. In the sender it may be alive only thanks to an object that does not cross, so on
arrival the reference holds it through an `_Anchor`. The anchor lets go if the payload turns out to hold the target too.
"""

from __future__ import annotations

import gc
import types
import weakref
from typing import Any

from torchferry._adapters._parts import State, bare, covered, initialized, note, state_of, with_state
from torchferry._pickling import unpack_context
from torchferry._pickling.pack_context import PackContext, Reduced, filled
from torchferry._pickling.registry import adapter
from torchferry._util.objects import set_attributes


class _Anchor:
    """Poses as a callback, which is the one thing that a weak reference holds strongly."""

    __slots__ = ("targets",)

    def __init__(self, *targets: object) -> None:
        self.targets = targets
        state = unpack_context.current()
        if _Anchor not in state.prelude:
            anchors = state.prelude[_Anchor] = []
            state.afterwards.append(lambda: _let_go(anchors, state.root))
        state.prelude[_Anchor].append(self)

    def __call__(self, reference: object) -> None:
        pass


def _let_go(anchors: list[_Anchor], root: object) -> None:
    """Leaves in the anchors only the targets that `root` does not lead to."""
    sought = {id(target) for anchor in anchors for target in anchor.targets}
    seen: set[int] = set()
    level = [root]
    while level and sought:
        fresh = {id(obj): obj for obj in level if id(obj) not in seen}
        seen.update(fresh)
        sought.difference_update(fresh)
        # Code leads to all that the process has imported. A target that only code holds stays anchored.
        ends = (_Anchor, type, types.ModuleType, types.FunctionType)
        level = gc.get_referents(*(obj for obj in fresh.values() if not issubclass(type(obj), ends)))
    for anchor in anchors:
        anchor.targets = tuple(target for target in anchor.targets if id(target) in sought)
    anchors.clear()


class _Gone:
    """The target of a dead reference, for as long as it takes to make one."""

    def __call__(self) -> None:
        pass


@adapter("weakref.ReferenceType", "builtins.weakref")  # the second is its name in Python 3.10
def reduce_reference(reference: Any, ctx: PackContext) -> Reduced:
    if isinstance(reference, weakref.WeakMethod):  # its own workings are callbacks
        ctx.state(covered).update((id(reference), id(reference._func_ref)))  # type: ignore[attr-defined]
    if not isinstance(reference.__callback__, (_Anchor, types.NoneType)):
        note(ctx, reference, "left-behind", "Its callback stays behind, to run when the original target goes.")
    return with_state(reference, state_of(reference), _make_reference, weakref.ref.__call__(reference))


def _make_reference(cls: Any, target: object) -> object:
    if target is None:
        return weakref.ref.__new__(cls, _Gone())
    return weakref.ref.__new__(cls, target, _Anchor(target))


@adapter("torch.utils.weak.WeakIdRef")
def reduce_identity_reference(reference: Any, ctx: PackContext) -> Reduced:
    """It remembers the address of its target, so its constructor must run."""
    return _make_identity_reference, (type(reference), weakref.ref.__call__(reference))


def _make_identity_reference(cls: Any, target: object) -> object:
    return cls(_Gone()) if target is None else cls(target, _Anchor(target))


class _Unwrap:
    def __add__(self, target: object) -> object:
        return target


@adapter("weakref.ProxyType", "weakref.CallableProxyType", "builtins.weakproxy", "builtins.weakcallableproxy")
def reduce_proxy(proxy: Any, ctx: PackContext) -> Reduced:
    try:
        # A proxy hands its bare target to an operator. This way round, no code of the target's runs.
        return _make_proxy, (type(proxy).__radd__(proxy, _Unwrap()),)
    except ReferenceError:
        return _make_proxy, (None,)


def _make_proxy(target: object) -> object:
    return weakref.proxy(_Gone()) if target is None else weakref.proxy(target, _Anchor(target))


_CONTAINERS = (
    "_weakrefset.WeakSet",
    "weakref.WeakKeyDictionary",
    "weakref.WeakValueDictionary",
    "torch.utils.weak.WeakIdKeyDictionary",
)
_WORKINGS = ("data", "_remove", "_pending_removals", "_iterating", "_dirty_len", "_ferry_anchor")


@adapter(*_CONTAINERS)
def reduce_container(container: Any, ctx: PackContext) -> Reduced:
    cls = type(container)
    base: Any = next(base for base in cls.__mro__ if f"{base.__module__}.{base.__name__}" in _CONTAINERS)
    items = list(base.__iter__(container) if base is weakref.WeakSet else base.items(container))
    return filled(initialized, (cls, base), _fill_container, (base, state_of(container, _WORKINGS), items))


def _fill_container(container: Any, contents: tuple[Any, State, list[Any]]) -> None:
    base, state, items = contents
    set_attributes(container, state)
    if base is weakref.WeakSet:
        container._ferry_anchor = _Anchor(*items)
        base.update(container, items)
    else:
        container._ferry_anchor = _Anchor(*(pair[base is weakref.WeakValueDictionary] for pair in items))
        for key, value in items:
            base.__setitem__(container, key, value)


@adapter("weakref.finalize")
def reduce_finalizer(finalizer: Any, ctx: PackContext) -> Reduced:
    """One that is not in the registry is dead. Alive, it would delete the sender's files when the worker ends."""
    if finalizer.alive:
        ctx.note(finalizer, "left-behind", "The clean-up runs once, in the process that set it up.")
    return bare, (type(finalizer),)
