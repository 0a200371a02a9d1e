"""The standard library's wrappers around functions, and the other parts of definitions that pickle gets wrong."""

from __future__ import annotations

import functools
import sys
import typing
from typing import Any

from torchferry._pickling import functions, names
from torchferry._pickling.pack_context import PackContext, Reduced, filled
from torchferry._pickling.registry import adapter


def _update(obj: object, attributes: dict[str, object]) -> None:
    vars(obj).update(attributes)


def _named(obj: Any, ctx: PackContext) -> Reduced | None:
    module, qualname = getattr(obj, "__module__", None), getattr(obj, "__qualname__", "")
    found = functions.by_name(obj, module, qualname, ctx)
    return (names.load, (module, qualname)) if found is NotImplemented else found


@adapter("functools._lru_cache_wrapper")
def reduce_cache(cached: Any, ctx: PackContext) -> Reduced:
    if found := _named(cached, ctx):
        return found
    if cached.cache_info().currsize:
        ctx.note(cached, "renewed", "The cache arrives empty.")
    options = cached.cache_parameters()
    attributes = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return filled(_make_cache, (cached.__wrapped__, options["maxsize"], options["typed"]), _update, attributes)


def _make_cache(function: Any, maxsize: int | None, typed: bool) -> object:
    return functools.lru_cache(maxsize, typed)(function)


@adapter("functools.cached_property")
def reduce_cached_property(cached: Any, ctx: PackContext) -> Reduced:
    attributes = {name: value for name, value in vars(cached).items() if name != "lock"}
    return filled(_make_cached_property, (type(cached),), _update, attributes)


def _make_cached_property(cls: Any) -> object:
    cached = cls.__new__(cls)
    functools.cached_property.__init__(cached, repr)
    return cached


_DISPATCHER = typing.cast(Any, functools.singledispatch(repr)).__code__


def reduce_dispatcher(function: Any, ctx: PackContext) -> Reduced:
    if function.__code__ is not _DISPATCHER:
        return NotImplemented
    return filled(functools.singledispatch, (function.__wrapped__,), _register_all, dict(function.registry))


def _register_all(function: Any, registry: dict[type, Any]) -> None:
    functools.update_wrapper(function, function.__wrapped__, updated=())  # it may have been unfilled until now
    for cls, implementation in registry.items():
        function.register(cls, implementation)


functions.wrappers["functools"] = reduce_dispatcher


@adapter("typing.NewType")
def reduce_new_type(new: Any, ctx: PackContext) -> Reduced:
    return _named(new, ctx) or filled(typing.NewType, (new.__qualname__, new.__supertype__), _update, vars(new))


@adapter(
    "dataclasses._MISSING_TYPE",
    "dataclasses._KW_ONLY_TYPE",
    "dataclasses._FIELD_BASE",
    "dataclasses._HAS_DEFAULT_FACTORY_CLASS",
)
def reduce_marker(marker: object, ctx: PackContext) -> Reduced:
    return _look_up(marker, [type(marker).__module__], ctx)


def reduce_sentinel(sentinel: object, ctx: PackContext) -> Reduced:
    """A bare `object()` means nothing but its identity, so one that a module holds must arrive as that module's."""
    return _look_up(sentinel, None, ctx)


def _sentinels(ctx: PackContext) -> dict[int, list[tuple[str, str]]]:
    found: dict[int, list[tuple[str, str]]] = {}
    for module_name, module in sys.modules.copy().items():
        if names.source_file(module) is not None:
            for name, value in list(object.__getattribute__(module, "__dict__").items()):
                if type(value) is object:
                    found.setdefault(id(value), []).append((module_name, name))
    return found


def _look_up(obj: object, modules: list[str] | None, ctx: PackContext) -> Reduced:
    if modules is None:
        places = ctx.state(_sentinels).get(id(obj), [])
    else:
        places = [
            (module, name) for module in modules for name, value in vars(sys.modules[module]).items() if value is obj
        ]
    known = ctx.state(names.Names)
    return next(((names.load, place) for place in places if known.by_name(obj, *place) is not None), NotImplemented)
