"""Finds the object that a receiver failed to unpack. The receiver has only bytes, and the sender only objects.

An unpickler's memo shows how far it got. Reading the stream's opcodes, without running them, tells which object it
was making there: "the third that `Reader` makes, of five". That is the `Locator`. The sender pickles the payload
again and finds that object in its pickler's memo. Nothing is unpacked twice, and a payload that crosses pays nothing.
"""

import contextlib
import dataclasses
import io
import pickletools
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchferry._diagnosis import causes, places, scan
from torchferry._diagnosis.paths import Paths
from torchferry._diagnosis.report import CrossingError, Entry, Report
from torchferry._pickling import packing, unpack_context
from torchferry._pickling.pack_context import Refusal

_MAKE = ("REDUCE", "NEWOBJ", "NEWOBJ_EX")
_FILL = ("BUILD", "APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS")
_CALLERS = ("torchferry._sending.checked", "torchferry._pickling.unpacking")
_FIX = "make it in the worker, or mend the code that rebuilds it: its `__setstate__`, or what its `__reduce__` names"


class Locator(NamedTuple):
    maker: str
    #: Which of the objects of that maker it is, and how many there are.
    position: int
    total: int
    #: A fork of the sender knows the object's id there. Its payload is not the one that the sender would make again.
    sender_id: int | None


@dataclasses.dataclass(eq=False, slots=True)
class _Made:
    """An object of the stream."""

    #: What is imported or called to make it. Empty for builtin values and containers.
    maker: str = ""
    #: What its opcode says, which for a string is the text.
    value: Any = None
    #: Its place in the memo, or -1.
    number: int = -1
    holder: "_Made | None" = None

    def upwards(self) -> Iterator["_Made"]:
        made: _Made | None = self
        while made is not None:
            yield made
            made = made.holder


def _parse(stream: bytes, memo_length: int = -1) -> tuple[list[_Made], list[_Made]]:
    """Reads a pickle stream without running it: which objects it makes, by calling what, and inside which others.

    Returns the objects of the memo, and those that are filled or made while the memo has `memo_length` entries.
    """
    memo, in_progress, stack = list[_Made](), list[_Made](), list[_Made]()
    file, marks = io.BytesIO(stream), list[int]()
    while file.tell() < len(stream):  # it is several pickles, with one memo
        for opcode, argument, _ in pickletools.genops(file):
            name, wants = opcode.name, opcode.stack_before
            if name == "MEMOIZE":
                stack[-1].number = len(memo)
                memo.append(stack[-1])
            elif name in ("BINGET", "LONG_BINGET"):  # a copy, since whatever takes it is not its first holder
                earlier = memo[argument]  # type: ignore[index]
                stack.append(_Made(earlier.maker, earlier.value))
            elif name == "MARK":
                marks.append(len(stack))
            elif name == "POP" and len(stack) > 1:  # the result of a state setter, above the object that it filled
                stack[-1].holder = stack[-2]
                stack.pop()
            else:
                marked = pickletools.markobject in wants
                start = marks.pop() - wants.index(pickletools.markobject) if marked else len(stack) - len(wants)
                taken, stack[start:] = stack[start:], []
                result = taken.pop(0) if name in _FILL else _Made(_maker(name, taken), argument)
                for part in taken:
                    part.holder = result
                stack += [result] * len(opcode.stack_after)
                if len(memo) == memo_length and result.maker:
                    in_progress.append(result)
    return memo, in_progress


def _maker(opcode: str, taken: list[_Made]) -> str:
    if opcode == "STACK_GLOBAL":
        return ".".join(part.value for part in taken)
    return f"{taken[0].maker}()" if opcode in _MAKE else ""


def _made_by(maker: str, parsed: list[_Made]) -> list[_Made]:
    return [made for made in parsed if made.maker == maker and made.value is None]


def follow(error: Exception, reader: Any, stream: bytes) -> CrossingError:
    """In the receiver: what is known of the failure here. `reader` is the unpickler that raised `error`."""
    memo = reader.memo.copy()
    parsed, in_progress = _parse(stream, len(memo))
    suspect = _suspect(error, memo, parsed, in_progress)
    holders = [made for made in suspect.upwards() if made.number >= 0] if suspect else []
    obj, kind, locator = None, "", None
    if holders:
        made, ctx = holders[0], unpack_context.current()
        obj, alike = memo.get(made.number), _made_by(made.maker, parsed)
        kind = causes.kind_of(obj) if made.number in memo else made.maker
        renewed = filter(None, (ctx.renewed.get(id(memo.get(each.number))) for each in holders))
        locator = Locator(made.maker, alike.index(made), len(alike), ctx.renewing or next(renewed, None))
    if isinstance(error, Refusal):
        entry = Entry("", error.code, kind, error.reason, error.fix)
    else:
        reason = f"Rebuilding it raised {causes.quoted(error, obj)}"
        entry = Entry("", "unpack-failed", kind, reason, _FIX, where=places.of_error(error))
    failure = CrossingError(Report([entry], action="rebuilt on arrival"))
    failure._ferry_locator = locator
    return failure


def _suspect(error: Exception, memo: dict[int, object], parsed: list[_Made], in_progress: list[_Made]) -> _Made | None:
    """Between one entry of the memo and the next, several objects may be filled, and then one made."""
    making = [made for made in in_progress if made.number == len(memo)]
    if making and len(in_progress) == 1:
        return making[0]
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    frame = next((frame for frame in frames if frame.f_globals.get("__name__") not in _CALLERS), None)
    if frame is None:
        filled = [made for made in in_progress if hasattr(type(memo.get(made.number)), "__setstate__")]
    else:  # what is being filled is the first argument of `__setstate__`, of a state setter, and of `__hash__`
        first = [frame.f_locals.get(name) for name in frame.f_code.co_varnames[: min(1, frame.f_code.co_argcount)]]
        numbers = (n for n, obj in memo.items() if first and obj is first[0] and not issubclass(type(obj), type))
        filled = [parsed[number] for number in numbers if parsed[number].value is None]
    return next(iter(filled or making or in_progress), None)


def trace_back(entry: Entry, at: Locator, diagnosis: scan.Diagnosis) -> Entry:
    """In the sender: `entry` with the path filled in. If the payload has changed since, it stays as it is."""
    obj, _, plan = diagnosis
    packing.check(obj, plan)  # for the plan to learn the depth, and which globals to leave out
    with contextlib.closing(plan.begin()) as ctx:
        plan.write(obj, ctx, writer := plan.pickler(stream := io.BytesIO(), ctx))
    memo, alike = dict(writer.memo.copy().values()), _made_by(at.maker, _parse(stream.getvalue())[0])
    holders = alike[at.position].upwards() if len(alike) == at.total else ()
    keys = [at.sender_id] if at.sender_id else [id(memo[made.number]) for made in holders if made.number >= 0]
    with diagnosis.walking(optional=True) as walk:
        # What a reducer made for that pickler is not in the walk, which had its own made.
        if (number := next((walk.numbers[key] for key in keys if key in walk.numbers), None)) is None:
            return entry
        path = Paths(walk, [number]).of(number).whole_file()
    reason = causes.without_values(entry.reason, path.value)
    return causes.entry_at(path, entry.code, reason, entry.fix, where=entry.where)
