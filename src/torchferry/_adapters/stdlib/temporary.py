"""Temporary files and folders. One process deletes each: the one that made it, or that it is returned to."""

import weakref
from typing import Any

from torchferry._adapters._parts import do_nothing, initialized, note, state_of, uninitialized, with_state
from torchferry._compat import stdlib_objects
from torchferry._pickling.pack_context import PackContext, Reduced, Route
from torchferry._pickling.registry import adapter


@adapter("tempfile._TemporaryFileWrapper")
def reduce_named_file(wrapper: Any, ctx: PackContext) -> Reduced:
    hands_over = ctx.route is Route.RESULT and stdlib_objects.will_delete(wrapper)
    if hands_over:
        ctx.on_commit(lambda: stdlib_objects.disown(wrapper))
    ctx.keep(wrapper)
    state = state_of(wrapper, stdlib_objects.wrapper_internals(wrapper))
    return with_state(wrapper, state, initialized, *stdlib_objects.wrapper_arguments(wrapper, deletes=hands_over))


@adapter("tempfile.TemporaryDirectory")
def reduce_folder(folder: Any, ctx: PackContext) -> Reduced:
    ctx.keep(folder)
    state = state_of(folder)
    finalizer = state.pop(stdlib_objects.FOLDER_FINALIZER)
    if ctx.route is Route.RESULT and (cleanup := finalizer.peek()):
        ctx.on_commit(finalizer.detach)
        return with_state(folder, state, then=[(_take_over, *cleanup[1:])])
    reason = "All processes use the same folder. Only this one deletes it: elsewhere `cleanup` does nothing."
    note(ctx, folder, "shared", reason)
    state[stdlib_objects.FOLDER_FINALIZER] = uninitialized(weakref.finalize)
    return with_state(folder, state | {"cleanup": do_nothing})


def _take_over(folder: Any, function: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    setattr(folder, stdlib_objects.FOLDER_FINALIZER, weakref.finalize(folder, function, *args, **kwargs))
