"""Reports what plain `multiprocessing` would refuse or silently change, under `spawn` or `forkserver`.

Every fix here works without torchferry. The walk is the same; only the way of taking objects apart differs.
"""

import dataclasses
import itertools
import logging
import pickle
import sys
import traceback
import types
import weakref
from collections.abc import Mapping
from typing import Any

from torchferry._compat import caches, processes
from torchferry._compat import diagnosis as compat
from torchferry._diagnosis import causes, places, scan
from torchferry._diagnosis.paths import Path, is_installed
from torchferry._diagnosis.report import Entry, Report
from torchferry._diagnosis.walk import PickleWalk
from torchferry._graph import ownership
from torchferry._pickling import names
from torchferry._pickling.pack_context import PackContext, Reduced, Refusal, Route, Use
from torchferry._pickling.registry import inherits, type_name
from torchferry._state import reachable
from torchferry._state.namespaces import Namespaces
from torchferry._util.objects import module_of

#: What an object reduces to when none of its parts matter.
_WHOLE = tuple, ()
_LOCK = "unsupported", "It is a lock among the threads of this process.", "make a new one"
_FILE = "unsupported", "It is an open file.", "open it from its path"
_THREAD = "running-thread", "It belongs to a thread of this process.", "make a new one"
#: Types that only torchferry's adapters can send, each with the code, the reason, and what the worker should do.
_FAMILIAR = {
    "_thread.lock": _LOCK,
    "_thread.RLock": _LOCK,
    "_thread._local": _THREAD,
    "_thread._ThreadHandle": _THREAD,
    "_queue.SimpleQueue": _THREAD,
    "_io._IOBase": _FILE,
    "mmap.mmap": _FILE,
    "h5py._hl.base.HLObject": ("unsupported", "It is part of an open HDF5 file.", "open the file from its path"),
    "sqlite3.Connection": ("connection", "It is an open database.", "connect to it"),
    "builtins.module": ("unsupported", "It is a module.", "import it"),
    type_name(weakref.ref): ("unsupported", "It is a weak reference.", "make a new one"),
}


def explain(obj: object, roots: Mapping[str, object]) -> Report:
    with scan.Diagnosis.on_trial(obj, roots, Route.PROCESS).walking(plain=_reduce) as walk:
        problems = scan.problems(scan.named(walk, walk.failures), _describe)
        if walk.ctx.state(Namespaces).script is None and _runs_main_again():
            problems.append(_no_main_guard())
        problems += _too_deep(walk)
        return Report(problems, _merged(scan.notes(walk)), scan.sizes(walk), "sent by plain multiprocessing")


def _runs_main_again() -> bool:
    """Whether a worker of plain `multiprocessing` would run the main script again."""
    main = vars(sys.modules["__main__"])
    return "__file__" in main and getattr(main.get("__spec__"), "name", "").rpartition(".")[2] != "__main__"


def _too_deep(walk: PickleWalk) -> list[Entry]:
    """Returns a problem if the payload is nested too deep for pickle.

    The limit differs with the version of Python, so this pickles tuples that are nested as deep as the payload.
    """
    chain = walk.chain(len(walk.objects) - 1) if walk.objects else []
    nested: object = None
    for _ in chain:
        nested = (nested,)
    try:
        pickle.dumps(nested)
    except RecursionError:
        refusal = Refusal("too-deep", "It is nested too deep for pickle.", "keep the links of the chain in a list")
        return scan.problems(scan.named(walk, {chain[0]: refusal}), _describe)
    return []


def _merged(notes: list[Entry]) -> list[Entry]:
    """Returns one entry for each kind of change. Every weight of a model would otherwise have its own."""
    merged: dict[tuple[str, str], Entry] = {}
    for note in notes:
        first = merged.get(key := (note.code, note.reason))
        merged[key] = dataclasses.replace(first, count=first.count + note.count) if first else note
    return list(merged.values())


def _reduce(obj: Any, ctx: PackContext) -> Reduced:
    """Takes `obj` apart as plain `multiprocessing` would, but without side effects, and notes what it would lose."""
    cls = type(obj)
    if issubclass(cls, type) or cls in (types.FunctionType, caches.Cache):
        _check_name(obj, ctx)
        return NotImplemented
    if compat.is_fork_only(obj):
        raise Refusal(
            "fork-only",
            "It was made by the fork context, and only a forked process can inherit it.",
            "make it with the context that starts the process, as in `context.Lock()`",
        )
    if issubclass(cls, logging.Logger) and obj.handlers:
        ctx.note(obj, "left-behind", "It arrives without its handlers and its level.", "set them in the worker")
    for library, reduce in (("torch", _reduce_torch), ("numpy", _reduce_numpy)):
        if library in sys.modules and (reduced := reduce(obj, sys.modules[library], ctx)) is not None:
            return reduced
    theirs = processes.REDUCERS.get(cls)
    return theirs(obj) if theirs else NotImplemented


def _check_name(obj: Any, ctx: PackContext) -> None:
    """Refuses a class or a function that a new process would not find by its name, which is how pickle sends it."""
    module, name = module_of(obj), obj.__qualname__
    what = "class" if isinstance(obj, type) else "function"
    move = f"define the {what} at the top level of a module"
    if name.endswith("<lambda>"):
        reason = "A lambda has no name that the worker could import."
    elif "<locals>" in name:
        reason = f"It is defined inside `{name.rpartition('.<locals>')[0]}`, where the worker cannot import it."
    elif module == "builtins":
        return
    elif not names.holds(sys.modules.get(module), name, obj):
        reason, move = f"`{module}.{name}` is not this {what}.", f"{move}, once, under its own name"
    elif module in ownership.MAIN_NAMES:
        script = ctx.state(Namespaces).script
        if script is not None and name.partition(".")[0] in script.top_level:
            return _note_globals(obj, ctx)
        if script is None and _runs_main_again():
            return
        reason = "The worker does not run the code that defines it."
        move = f'{move}, above any `if __name__ == "__main__":`'
    elif not ctx.state(names.Names).importable(module):
        reason, move = f"The worker cannot import its module, `{module}`.", f"{move} that is on `sys.path`"
    else:
        return
    if getattr(obj, "__closure__", None):
        move += ", and bind the variables that it captures with functools.partial"
    raise Refusal("not-importable", reason, move)


def _note_globals(code: object, ctx: PackContext) -> None:
    """Notes each global that `code` uses, and that has another value in the worker than here."""
    ctx.state(reachable.Reach).used_inside(code, "__main__", "", Use.LIKELY)
    for entry in ctx.program.take_optional():
        for name in scan.named_values([entry]):
            reason = (
                f"The guarded block sets `{name}` or may change it. The worker has only what the top level makes of it."
            )
            ctx.note(entry, "left-behind", reason, "pass it as an argument")


def _reduce_torch(obj: Any, torch: Any, ctx: PackContext) -> Reduced | None:
    """Stands in for torch's own reducers, which would move the tensors into shared memory."""
    cls = type(obj)
    if cls in (torch.Tensor, torch.nn.Parameter):
        if obj.requires_grad and not obj.is_leaf:
            reason = "It is part of an autograd graph, which torch refuses."
            raise Refusal("unsupported", reason, "send `.detach()` of it")
        has = {"`.grad`": obj.grad is not None, "hooks": compat.has_hooks(obj), "Python attributes": vars(obj)}
        for what in filter(has.get, has):
            ctx.note(obj, "left-behind", f"It arrives without its {what}.", "set them again in the worker")
        if obj.layout is not torch.strided or obj.is_nested:
            return _WHOLE
        if obj.device.type == "cpu" and obj.numel() and not obj.is_shared():
            reason = "It is moved to shared memory. Unlike after a fork, a write by one process is seen by all."
            ctx.note(obj, "shared", reason, "clone it in the worker before writing to it")
        return tuple, (obj.untyped_storage(),)
    if issubclass(cls, torch.UntypedStorage):
        return _WHOLE
    if issubclass(cls, torch.optim.Optimizer) and inherits(cls, torch.optim.Optimizer):
        kept = obj.__getstate__()
        lost = [n for n, value in vars(obj).items() if n not in kept and (n[0] != "_" or ("hooks" in n and value))]
        if lost := [name for name in lost if name != "step"]:
            reason = f"It arrives without its attributes {', '.join(lost)}."
            ctx.note(obj, "left-behind", reason, "build the optimizer in the worker")
    return None


def _reduce_numpy(obj: Any, numpy: Any, ctx: PackContext) -> Reduced | None:
    cls = type(obj)
    if not issubclass(cls, numpy.ndarray) or not inherits(cls, numpy.ndarray) or obj.dtype.hasobject:
        return None
    if issubclass(cls, numpy.memmap):
        reason = "Its contents are copied in full, and the copy is no longer tied to the file."
        ctx.note(obj, "detached", reason, "send the file's path, and map it in the worker")
    elif cls is not numpy.ndarray and getattr(obj, "__dict__", None):
        reason = "It arrives without its Python attributes."
        ctx.note(obj, "left-behind", reason, "give its class a `__reduce__` that keeps them")
    ctx.arena.add(obj, 0, obj.nbytes)  # only to count its size, since this arena is never written
    return tuple, (cls,)


def _describe(culprit: causes.Culprit) -> Entry:
    """Returns the entry for `culprit`, with a fix that needs no torchferry."""
    entry = causes.describe(culprit, Route.MESSAGE)  # a route with no proxies to offer
    obj = culprit.obj
    if isinstance(culprit.error, Refusal):
        return entry
    if familiar := causes.by_class(_FAMILIAR, obj):
        code, reason, instead = familiar
        return dataclasses.replace(entry, code=code, reason=reason, fix=_lazily(culprit.path, instead), where="")
    if type(obj) is types.GeneratorType or "torchferry" not in entry.fix:
        return entry
    return dataclasses.replace(entry, fix=_lazily(culprit.path, "make a new one"))


def _lazily(path: Path, instead: str) -> str:
    """Returns a fix that leaves out the nearest attribute on `path` that belongs to a class of the user's."""
    for link, holder in itertools.pairwise(path.upwards()):
        cls = type(holder.value)
        if link.step.after.startswith(".") and not link.step.variable and not is_installed(cls):
            where, instead = places.of_code(cls), instead if link is path else "make a new one"
            leave_out = f"have `{cls.__name__}.__getstate__`{where and f' ({where})'} leave out `{link.step.key}`"
            return f"{leave_out}, and {instead} on first use in the worker"
    return f"leave it out, and {instead} in the worker"


def _no_main_guard() -> Entry:
    main = vars(sys.modules["__main__"])
    lines = [line for frame, line in traceback.walk_stack(sys._getframe()) if frame.f_globals is main]
    return Entry(
        "__main__",
        "no-main-guard",
        "script",
        "The worker runs the script again, and would start a process of its own.",
        'move the code that starts processes under `if __name__ == "__main__":`',
        where=places.place(main["__file__"], lines[-1]) if lines else "",
    )
