"""Temporary files and folders. One process deletes each: the one that made it, or that it is returned to."""

from __future__ import annotations

import sys
import tempfile
import weakref
from typing import Any

from torchferry._adapters._parts import State, answer_for, bare, do_nothing, note, state_of, with_state
from torchferry._pickling.pack_context import PackContext, Reduced, Route, filled
from torchferry._pickling.registry import adapter
from torchferry._util.objects import set_attributes

_Wrapper: Any = tempfile._TemporaryFileWrapper
_DELETES = ("delete", "delete_on_close") if sys.version_info >= (3, 12) else ("delete",)


@adapter("tempfile._TemporaryFileWrapper")
def reduce_named_file(wrapper: Any, ctx: PackContext) -> Reduced:
    answer_for(wrapper.file, ctx)
    closer = wrapper._closer
    hands_over = ctx.route is Route.RESULT and closer.delete and not closer.close_called
    if hands_over:
        ctx.on_commit(lambda: _disown(wrapper))
    ctx.keep(wrapper)
    deletes = [hands_over and getattr(closer, name) for name in _DELETES]
    # It caches the methods of its file, in closures that hold the closer.
    cached = [name for name, value in vars(wrapper).items() if getattr(value, "_closer", None) is closer]
    state = state_of(wrapper, ("_closer", "delete", *cached))
    return with_state(wrapper, state, _make_named_file, wrapper.file, wrapper.name, *deletes)


def _disown(wrapper: Any) -> None:
    wrapper._closer.delete = False


def _make_named_file(cls: type, file: object, name: str, *deletes: bool) -> object:
    wrapper = bare(cls)
    _Wrapper.__init__(wrapper, file, name, *deletes)
    return wrapper


@adapter("tempfile.TemporaryDirectory")
def reduce_folder(folder: Any, ctx: PackContext) -> Reduced:
    ctx.keep(folder)
    if ctx.route is Route.RESULT and (cleanup := folder._finalizer.peek()):
        ctx.on_commit(folder._finalizer.detach)
        return filled(bare, (type(folder),), _take_over, (state_of(folder, ["_finalizer"]), *cleanup[1:]))
    reason = "All processes use the same folder. Only this one deletes it: elsewhere `cleanup` does nothing."
    note(ctx, folder, "shared", reason)
    return with_state(folder, state_of(folder, _finalizer=bare(weakref.finalize), cleanup=do_nothing))


def _take_over(folder: Any, contents: tuple[State, Any, tuple[object, ...], dict[str, object]]) -> None:
    state, function, args, kwargs = contents
    set_attributes(folder, state)
    folder._finalizer = weakref.finalize(folder, function, *args, **kwargs)
