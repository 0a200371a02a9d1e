"""What `checked` does once something has failed. A payload that crosses never imports this."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

from torchferry._diagnosis import CrossingError, Report, scan, unpack_path
from torchferry._pickling import packing
from torchferry._pickling.pack_context import Route
from torchferry._transport import unsendable


@functools.lru_cache(64)
def _say_once(message: str) -> None:
    """A loader packs its dataset for each worker, in each epoch."""
    logging.getLogger("torchferry").warning("%s", message)


def pack_without_culprits(
    obj: object, roots: Mapping[str, object], plan: packing.Attempt, error: Exception, how: str, prefix: bytes
) -> packing.Payload:
    """Packs `obj`, whose pickling raised `error`, with what `how` allows left behind. Or raises `CrossingError`."""
    if how != "error" and (done := unsendable.leave_behind(obj, roots, plan, error, how)):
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
    raise CrossingError(scan.refusal(obj, roots, plan, error)) from None


def explain(obj: object, route: Route, roots: Mapping[str, object], how: str) -> Report:
    """The report on what `checked.pack` would do."""
    return scan.explain(obj, roots, _plan(obj, route, roots, how))


def _plan(obj: object, route: Route, roots: Mapping[str, object], how: str) -> packing.Attempt:
    plan = scan.trial(route)
    try:
        if how != "error":
            packing.check(obj, plan)
    except Exception as error:
        unsendable.leave_behind(obj, roots, plan, error, how)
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
        entry = unpack_path.trace_back(entry, error._ferry_locator, obj, _plan(obj, route, roots, "drop"), roots)
    explained = CrossingError(dataclasses.replace(error.report, problems=[entry], action="rebuilt in the worker"))
    explained.__cause__ = error.__cause__
    return explained
