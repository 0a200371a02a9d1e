"""What `checked` does after a failure: has the culprits inherited or left behind if it may, or else explains them.

A payload that crosses never imports this.
"""

import contextlib
import dataclasses
import functools
import logging
import types
from collections.abc import Callable, Mapping
from typing import Any

from torchferry import _context
from torchferry._diagnosis import CrossingError, Entry, Report, causes, scan, unpack_path
from torchferry._diagnosis.paths import Path
from torchferry._diagnosis.report import NOT_INHERITED, shown_path
from torchferry._diagnosis.walk import SEQUENCES
from torchferry._pickling import lossy, packing
from torchferry._pickling.pack_context import Reduced, Route, identity
from torchferry._pickling.remote import RemoteRef
from torchferry._sending import forks, inheriting
from torchferry._sending.dropping import Dropped
from torchferry._sending.proxy import proxy
from torchferry._state import destination
from torchferry._util import user_warnings

_NAMED = 5
_LEAVING = ("proxy", "drop")


@functools.lru_cache(64)
def _say_once(message: str) -> None:
    """A loader packs its dataset for each worker, in each epoch."""
    logging.getLogger("torchferry").warning("%s", message)


def pack_without_culprits(
    obj: object,
    roots: Mapping[str, object],
    plan: packing.Attempt,
    error: Exception | None,
    how: str,
    prefix: bytes,
    fork_obstacle: Callable[[bool], str | None] | None,
) -> packing.Payload:
    """Packs `obj` with its culprits inherited, or left behind as `how` allows. Or raises `CrossingError`.

    `error` is what pickling raised. Without one, the only culprits are objects whose own pickling loses state.
    """
    why_not = ""
    is_allowed = how == "fork" or (_context.may_fork() and (error is None or how == "error"))
    if fork_obstacle is not None and is_allowed:
        try:
            return _pack_for_a_fork(obj, roots, plan, error, how == "fork", fork_obstacle)
        except inheriting.NotSafe as unsafe:
            why_not = str(unsafe)
    if error is None:
        _warn_of_losses(obj, roots, plan)
        return packing.pack(obj, plan, prefix)
    if how in _LEAVING and (done := _leave_behind(obj, roots, plan, error, how)):
        try:
            payload = packing.pack(obj, plan, prefix)
        except packing.NoRoom:
            raise
        except Exception as remaining:
            error = remaining
        else:
            _say_once(f'torchferry: unsendable="{how}" {done}')
            return payload
    # The report says all that the pickler's traceback would, and the latter may quote the user's values.
    report = scan.refusal(obj, roots, plan, error)
    if why_not:
        reason = f"The workers were not forked from the caller instead, because {why_not}."
        report.notes.append(Entry(report.problems[0].path, NOT_INHERITED, report.problems[0].kind, reason))
    raise CrossingError(report) from None


def _pack_for_a_fork(
    obj: object,
    roots: Mapping[str, object],
    plan: packing.Attempt,
    error: Exception | None,
    is_asked_for: bool,
    obstacle: Callable[[bool], str | None],
) -> packing.Payload:
    with scan.walking(obj, roots, plan) as walk:
        culprits = scan.culprits(obj, plan, walk, error) if error else []
        # A program that works under plain `spawn` must give the same results, so a mere doubt changes nothing there.
        culprits += scan.losses(walk, doubtful=is_asked_for or plan.route is Route.LAUNCH)
        inherited = inheriting.choose(culprits, plan.route)
    if not inherited:
        raise inheriting.NotSafe("")
    if reason := obstacle(is_asked_for):
        raise inheriting.NotSafe(reason)
    if plan.route is Route.LAUNCH:
        forks.Reached(obj, {}).check_ranks(is_only_call=destination.current() is None)
    try:
        ctx, stream = packing.trace(obj, dataclasses.replace(plan, inherited=inherited))
    except Exception:
        raise inheriting.NotSafe("the rest could not be sent even then") from None
    payload = packing.finish(ctx, stream)
    paths = _listed([culprit.path for culprit in culprits])
    logging.getLogger("torchferry").info("The workers are forks of this process, so that they inherit %s.", paths)
    return payload


def _warn_of_losses(obj: object, roots: Mapping[str, object], plan: packing.Attempt) -> None:
    with scan.walking(obj, roots, plan) as walk:
        codes = lossy.codes(doubtful=plan.route is Route.LAUNCH)
        for note in [note for note in scan.notes(walk) if note.code in codes][:_NAMED]:
            user_warnings.warn(f"`{shown_path(note.path)}` may not arrive whole. {note.reason} To be sure, {note.fix}.")


def explain(obj: object, route: Route, roots: Mapping[str, object], how: str) -> Report:
    """Returns the report on what `checked.pack` would do."""
    return scan.explain(obj, roots, _plan(obj, route, roots, how))


def _plan(obj: object, route: Route, roots: Mapping[str, object], how: str) -> packing.Attempt:
    plan = scan.trial(route)
    try:
        if how in _LEAVING:
            packing.check(obj, plan)
    except Exception as error:
        _leave_behind(obj, roots, plan, error, how)
    return plan


def unpacking_error(error: Exception, reader: Any, stream: bytes) -> CrossingError:
    entry, found = unpack_path.follow(error, reader, stream)
    failure = CrossingError(Report([entry], action="rebuilt on arrival"))
    failure._ferry_locator = found
    return failure


def with_path(error: CrossingError, obj: object, route: Route, roots: Mapping[str, object]) -> CrossingError:
    if error._ferry_locator is None:
        return error
    [entry] = error.report.problems
    # The payload may have changed since it was sent, and then the receiver's account is all there is.
    with contextlib.suppress(Exception):
        plan = _plan(obj, route, roots, "drop")
        plan.tables = {} if route.starts else None  # as `checked.pack` has it
        entry = unpack_path.trace_back(entry, error._ferry_locator, obj, plan, roots)
    explained = CrossingError(dataclasses.replace(error.report, problems=[entry], action="rebuilt in the worker"))
    explained.__cause__ = error.__cause__
    return explained


def _leave_behind(obj: object, roots: Mapping[str, object], plan: packing.Attempt, error: Exception, how: str) -> str:
    """Gives `plan` a substitute for each culprit that can have one. Returns a sentence on what was done."""
    stand_ins: dict[int, object] = {}
    left: dict[str, list[Path]] = {"proxied": [], "dropped": []}
    with scan.walking(obj, roots, plan) as walk:
        for culprit in scan.culprits(obj, plan, walk, error):
            unit, code = culprit.unit, culprit.code
            # The pickler asks no one about builtin containers.
            if code == "too-deep" or (unit is not None and type(unit.value) in (dict, *SEQUENCES)):
                continue
            if unit is None:
                # A handle that a model holds itself. The model must cross, and a proxy of an address is of no use.
                if code == "native-handle" and not culprit.path.must_cross():
                    stand_ins[id(culprit.path.value)] = _dropped(culprit.path, how)
                    left["dropped"].append(culprit.path)
            elif id(unit.value) in stand_ins:
                continue
            elif how == "drop":
                stand_ins[id(unit.value)] = _dropped(unit, how)
                left["dropped"].append(unit)
            elif code not in causes.NEVER_PROXIED:
                stand_ins[id(unit.value)] = proxy(unit.value)
                left["proxied"].append(unit)
        methods = [each for each in walk.objects if type(each) is types.MethodType and id(each.__self__) in stand_ins]

    substitutes: dict[int, Reduced] = {key: (identity, (stand_in,)) for key, stand_in in stand_ins.items()}
    # Left to itself, a bound method would run its code in the worker, with the stand-in as `self`.
    for method in methods:
        stand_in = stand_ins[id(method.__self__)]
        substitutes[id(method)] = _method_of, (stand_in, method.__name__)
    plan.substitutes, plan.held = substitutes, methods
    return "; ".join(f"{verb} {_listed(paths)}" for verb, paths in left.items() if paths)


def _method_of(stand_in: object, name: str) -> object:
    return stand_in if type(stand_in) is Dropped else _Method(stand_in, name)


class _Method:
    """A method of a proxy. It is looked up when called, since the parent may be out of reach while unpacking."""

    def __init__(self, stand_in: object, name: str) -> None:
        self.__self__, self.__name__ = stand_in, name

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return getattr(self.__self__, self.__name__)(*args, **kwargs)


def _dropped(path: Path, how: str) -> Dropped:
    if how == "drop":
        why = 'it cannot cross, and unsendable="drop" left it out.'
    else:
        why = "it is a raw handle, which cannot be proxied. Keep it in a small class whose methods use it."
    return Dropped(shown_path(str(path)), f"{why} torchferry.explain tells how to send it.", RemoteRef(path.value))


def _listed(paths: list[Path]) -> str:
    more = f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else ""
    return ", ".join(shown_path(str(path)) for path in paths[:_NAMED]) + more
