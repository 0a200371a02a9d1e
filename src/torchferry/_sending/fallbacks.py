"""What `checked` does after a failure: has the culprits inherited or left behind if it may, or else explains them.

A payload that crosses never imports this.
"""

import contextlib
import dataclasses
import functools
import logging
import types
from collections.abc import Callable, Mapping

from torchferry import _context
from torchferry._diagnosis import CrossingError, Entry, Report, causes, scan, unpack_path
from torchferry._diagnosis.paths import Path
from torchferry._diagnosis.report import NOT_INHERITED, shown_path
from torchferry._diagnosis.scan import Diagnosis
from torchferry._diagnosis.walk import SEQUENCES
from torchferry._pickling import lossy, packing
from torchferry._pickling.pack_context import Route, identity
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
    diagnosis: Diagnosis, error: Exception | None, how: str, fork_obstacle: Callable[[bool], str | None] | None
) -> packing.Payload:
    """Packs the payload with its culprits inherited, or left behind as `how` allows. Or raises `CrossingError`.

    `error` is what pickling raised. Without one, the only culprits are objects whose own pickling loses state.
    """
    why_not = ""
    is_allowed = how == "fork" or (_context.may_fork() and (error is None or how == "error"))
    if fork_obstacle is not None and is_allowed:
        try:
            return _pack_for_a_fork(diagnosis, error, how == "fork", fork_obstacle)
        except inheriting.NotSafe as unsafe:
            why_not = str(unsafe)
    if error is None:
        _warn_of_losses(diagnosis)
        return packing.pack(diagnosis.obj, diagnosis.plan)
    if how in _LEAVING and (done := _leave_behind(diagnosis, error, how)):
        try:
            payload = packing.pack(diagnosis.obj, diagnosis.plan)
        except packing.NoRoom:
            raise
        except Exception as remaining:
            error = remaining
        else:
            _say_once(f'torchferry: unsendable="{how}" {done}')
            return payload
    # The report says all that the pickler's traceback would, and the latter may quote the user's values.
    report = diagnosis.refusal(error)
    if why_not:
        reason = f"The workers were not forked from the caller instead, because {why_not}."
        report.notes.append(Entry(report.problems[0].path, NOT_INHERITED, report.problems[0].kind, reason))
    raise CrossingError(report) from None


def _pack_for_a_fork(
    diagnosis: Diagnosis, error: Exception | None, is_asked_for: bool, obstacle: Callable[[bool], str | None]
) -> packing.Payload:
    obj, _, plan = diagnosis
    with diagnosis.walking() as walk:
        culprits = diagnosis.culprits(walk, error) if error else []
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


def _warn_of_losses(diagnosis: Diagnosis) -> None:
    with diagnosis.walking() as walk:
        codes = lossy.codes(doubtful=diagnosis.plan.route is Route.LAUNCH)
        for note in [note for note in scan.notes(walk) if note.code in codes][:_NAMED]:
            user_warnings.warn(f"`{shown_path(note.path)}` may not arrive whole. {note.reason} To be sure, {note.fix}.")


def explain(obj: object, route: Route, roots: Mapping[str, object], how: str) -> Report:
    """Returns the report on what `checked.pack` would do."""
    return _on_trial(obj, route, roots, how).report()


def _on_trial(obj: object, route: Route, roots: Mapping[str, object], how: str) -> Diagnosis:
    diagnosis = Diagnosis.on_trial(obj, roots, route)
    try:
        if how in _LEAVING:
            packing.check(obj, diagnosis.plan)
    except Exception as error:
        _leave_behind(diagnosis, error, how)
    return diagnosis


def with_path(error: CrossingError, obj: object, route: Route, roots: Mapping[str, object]) -> CrossingError:
    if error._ferry_locator is None:
        return error
    [entry] = error.report.problems
    # The payload may have changed since it was sent, and then the receiver's account is all there is.
    with contextlib.suppress(Exception):
        diagnosis = _on_trial(obj, route, roots, "drop")
        diagnosis.plan.tables = {} if route.starts else None  # as `checked.pack` has it
        entry = unpack_path.trace_back(entry, error._ferry_locator, diagnosis)
    explained = CrossingError(dataclasses.replace(error.report, problems=[entry], action="rebuilt in the worker"))
    explained.__cause__ = error.__cause__
    return explained


def _leave_behind(diagnosis: Diagnosis, error: Exception, how: str) -> str:
    """Gives the plan a substitute for each culprit that can have one. Returns a sentence on what was done."""
    stand_ins: dict[int, object] = {}
    left: dict[str, list[Path]] = {"proxied": [], "dropped": []}
    with diagnosis.walking() as walk:
        for culprit in diagnosis.culprits(walk, error):
            unit, code, is_dropped = culprit.unit, culprit.code, how == "drop"
            # A handle that a model holds itself. The model must cross, and a proxy of an address is of no use.
            if unit is None and code == "native-handle" and not culprit.path.must_cross():
                unit, is_dropped = culprit.path, True
            # The pickler asks no one about builtin containers.
            if unit is None or code == "too-deep" or type(unit.value) in (dict, *SEQUENCES):
                continue
            if id(unit.value) not in stand_ins and (is_dropped or code not in causes.NEVER_PROXIED):
                stand_ins[id(unit.value)] = _dropped(unit, how) if is_dropped else proxy(unit.value)
                left["dropped" if is_dropped else "proxied"].append(unit)
        methods = [each for each in walk.objects if type(each) is types.MethodType and id(each.__self__) in stand_ins]

    # Left to itself, a bound method would run its code in the worker, with the stand-in as `self`.
    for method in methods:
        stand_in = stand_ins[id(method.__self__)]
        stand_ins[id(method)] = stand_in if type(stand_in) is Dropped else _Method(stand_in, method.__name__)
    diagnosis.plan.substitutes = {key: (identity, (stand_in,)) for key, stand_in in stand_ins.items()}
    diagnosis.plan.held = methods
    return "; ".join(f"{verb} {_listed(paths)}" for verb, paths in left.items() if paths)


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
