"""Finds the object that a receiver failed to unpack. The receiver has only bytes, and the sender only objects.

An unpickler's memo shows how far it got. Reading the stream's opcodes, without running them, tells which object it
was making there: "the third that `Reader` makes, of five". That is the `Trail`. The sender pickles the payload again
and finds the same object in its pickler's memo. Nothing is unpacked twice, and a payload that crosses pays nothing.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import traceback
from collections.abc import Mapping
from typing import Any

from torchferry._diagnosis import causes, opcodes, owners, places, redaction, scan
from torchferry._diagnosis.paths import Paths
from torchferry._diagnosis.report import Entry
from torchferry._pickling import namespaces, packing, pickler
from torchferry._pickling.pack_context import Refusal

_CALLERS = ("torchferry._transport.checked", "torchferry._pickling.unpacking")
_FIX = "make it in the worker, or mend the code that rebuilds it: its `__setstate__`, or what its `__reduce__` names"


@dataclasses.dataclass(frozen=True)
class Trail:
    maker: str
    #: Which of the objects of that maker it is, and how many there are.
    position: int
    count: int


def follow(error: Exception, reader: Any, stream: bytes) -> tuple[Entry, Trail | None]:
    """In the receiver: what is known of the failure here. `reader` is the unpickler that raised `error`."""
    memo = reader.memo.copy()
    reading = opcodes.read(stream, len(memo))
    suspect = _suspect(error, memo, reading)
    while suspect is not None and suspect.number is None:
        suspect = suspect.holder
    if suspect is None:
        return _entry(error, None), None
    alike = reading.made_by(suspect.maker)
    obj = memo.get(suspect.number)
    kind = causes.kind_of(obj) if suspect.number in memo else suspect.maker
    return dataclasses.replace(_entry(error, obj), kind=kind), Trail(suspect.maker, alike.index(suspect), len(alike))


def _suspect(error: Exception, memo: dict[int, object], reading: opcodes.Reading) -> opcodes.Made | None:
    """Between one entry of the memo and the next, several objects may be filled, and then one made."""
    in_hand = reading.in_hand
    making = [made for made in in_hand if made.number == len(memo)]
    if making and len(in_hand) == 1:
        return making[0]
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    frame = next((frame for frame in frames if frame.f_globals.get("__name__") not in _CALLERS), None)
    if frame is None:
        filled = [made for made in in_hand if hasattr(type(memo.get(made.number or -1)), "__setstate__")]
    else:  # what is being filled is the first argument of `__setstate__`, of a state setter, and of `__hash__`
        first = [frame.f_locals.get(name) for name in frame.f_code.co_varnames[: min(1, frame.f_code.co_argcount)]]
        numbers = (n for n, obj in memo.items() if first and obj is first[0] and not issubclass(type(obj), type))
        filled = [made for number in numbers if type(made := reading.memo[number]) is opcodes.Made]
    return next(iter(filled or making or in_hand), None)


def _entry(error: Exception, obj: object) -> Entry:
    if isinstance(error, Refusal):
        return Entry("", error.code, "", error.reason, error.fix)
    reason = f"Rebuilding it raised {redaction.without_values(redaction.headline(error), obj)}"
    return Entry("", "unpack-failed", "", reason, _FIX, where=places.of_error(error))


def trace_back(entry: Entry, trail: Trail, obj: object, plan: packing.Attempt, roots: Mapping[str, object]) -> Entry:
    """In the sender: `entry` with the path filled in. If the payload has changed since, it stays as it is."""
    packing.trace(obj, plan)[0].close()  # for the plan to learn the depth, and which globals to leave out
    stream, memo = _pickle_again(obj, plan)
    alike = opcodes.read(stream).made_by(trail.maker)
    made = alike[trail.position] if len(alike) == trail.count else None
    with scan.walking(obj, roots, plan, optional=True) as walk:
        # What a reducer made for that pickler is not in the walk, which had its own made.
        while made is not None and (made.number is None or id(memo[made.number]) not in walk.numbers):
            made = made.holder
        if made is None or made.number is None:
            return entry
        number = walk.numbers[id(memo[made.number])]
        path = owners.whole_file(Paths(walk, [number]).of(number))
    variable, defined = causes.variable_of(path)
    return dataclasses.replace(
        entry,
        path=str(path),
        kind=causes.kind_of(path.value),
        reason=redaction.without_values(entry.reason, path.value) + variable,
        where=entry.where or defined,
    )


def _pickle_again(obj: object, plan: packing.Attempt) -> tuple[bytes, dict[int, object]]:
    """The stream that `Attempt.dump` writes, and the objects of its memo by number."""
    stream = io.BytesIO()
    with contextlib.closing(plan.begin()) as ctx, packing.reducing(ctx):
        enter = functools.partial(packing.reducing, ctx)
        writer: Any = pickler.DeepPickler(stream, ctx, enter) if plan.deep else pickler.Pickler(stream, ctx)
        spaces, shares = ctx.state(namespaces.Namespaces), ctx.shares_tensors
        for part, part_shares in ((spaces.edited_modules(), False), (obj, shares)):
            ctx.shares_tensors = part_shares
            writer.dump(part)
            ctx.shares_tensors = False
            while batch := spaces.take_optional():
                writer.dump(batch)
            if part is not obj:
                spaces.offer_ambient()
    return stream.getvalue(), dict(writer.memo.copy().values())
