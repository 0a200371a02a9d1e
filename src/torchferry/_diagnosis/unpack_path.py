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
from collections.abc import Mapping
from typing import Any

from torchferry._diagnosis import causes, places, scan
from torchferry._diagnosis.paths import Paths
from torchferry._diagnosis.report import Entry
from torchferry._pickling import packing, unpack_context
from torchferry._pickling.pack_context import Refusal

_MAKE = ("REDUCE", "NEWOBJ", "NEWOBJ_EX")
_FILL = ("BUILD", "APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS")
_CALLERS = ("torchferry._sending.checked", "torchferry._pickling.unpacking")
_FIX = "make it in the worker, or mend the code that rebuilds it: its `__setstate__`, or what its `__reduce__` names"


@dataclasses.dataclass(frozen=True)
class Locator:
    maker: str
    #: Which of the objects of that maker it is, and how many there are.
    position: int
    count: int
    #: A fork of the sender knows the object's id there. Its payload is not the one that the sender would make again.
    sender_id: int | None = None


@dataclasses.dataclass(eq=False, slots=True)
class _Made:
    """An object of the stream."""

    #: What is imported or called to make it. Empty for builtin containers.
    maker: str = ""
    #: Its place in the memo, if it has one.
    number: int | None = None
    holder: "_Made | None" = None


@dataclasses.dataclass
class _ParsedStream:
    #: The objects of the memo, in order. Text is there as itself.
    memo: list[Any] = dataclasses.field(default_factory=list)
    #: The objects that are filled or made while the memo has the length asked for.
    in_progress: list[_Made] = dataclasses.field(default_factory=list)

    def made_by(self, maker: str) -> list[_Made]:
        return [made for made in self.memo if type(made) is _Made and made.maker == maker]


def _parse(stream: bytes, memo_length: int = -1) -> _ParsedStream:
    """Reads a pickle stream without running it: which objects it makes, by calling what, and inside which others."""
    parsed, file = _ParsedStream(), io.BytesIO(stream)
    memo, stack, marks = parsed.memo, list[Any](), list[int]()
    while file.tell() < len(stream):  # it is several pickles, with one memo
        for opcode, argument, _ in pickletools.genops(file):
            name, wants = opcode.name, opcode.stack_before
            if name == "MEMOIZE":
                if type(stack[-1]) is _Made:
                    stack[-1].number = len(memo)
                memo.append(stack[-1])
            elif name in ("BINGET", "LONG_BINGET"):  # a copy, since whatever takes it is not its first holder
                earlier = memo[argument]  # type: ignore[index]
                stack.append(_Made(earlier.maker) if type(earlier) is _Made else earlier)
            elif name == "MARK":
                marks.append(len(stack))
            elif name == "POP" and len(stack) > 1:  # the result of a state setter, above the object that it filled
                _hold(stack[-2], [stack.pop()])
            else:
                marked = pickletools.markobject in wants
                start = marks.pop() - wants.index(pickletools.markobject) if marked else len(stack) - len(wants)
                taken, stack[start:] = stack[start:], []
                result = _result(name, taken, argument)
                _hold(result, taken)
                stack += [result] * len(opcode.stack_after)
                if len(memo) == memo_length and type(result) is _Made and result.maker:
                    parsed.in_progress.append(result)
    return parsed


def _hold(holder: object, parts: list[object]) -> None:
    for part in parts:
        if type(part) is _Made and type(holder) is _Made and part is not holder:
            part.holder = holder


def _result(name: str, taken: list[Any], argument: object) -> object:
    if name in _FILL:
        return taken[0]
    if name == "STACK_GLOBAL":
        return _Made(".".join(taken))
    if name in _MAKE:
        return _Made(f"{getattr(taken[0], 'maker', '')}()")
    if "UNICODE" in name:
        return argument
    return _Made() if taken or name.startswith("EMPTY") else None


def follow(error: Exception, reader: Any, stream: bytes) -> tuple[Entry, Locator | None]:
    """In the receiver: what is known of the failure here. `reader` is the unpickler that raised `error`."""
    memo = reader.memo.copy()
    parsed = _parse(stream, len(memo))
    suspect = _suspect(error, memo, parsed)
    while suspect is not None and suspect.number is None:
        suspect = suspect.holder
    if suspect is None:
        return _entry(error, None), None
    alike = parsed.made_by(suspect.maker)
    obj = memo.get(suspect.number)
    kind = causes.kind_of(obj) if suspect.number in memo else suspect.maker
    locator = Locator(suspect.maker, alike.index(suspect), len(alike), _sender_id(suspect, memo))
    return dataclasses.replace(_entry(error, obj), kind=kind), locator


def _sender_id(made: _Made | None, memo: dict[int, object]) -> int | None:
    ctx = unpack_context.current()
    while made is not None and id(memo.get(made.number or -1)) not in ctx.renewed:
        made = made.holder
    return ctx.renewing if ctx.renewing or made is None else ctx.renewed[id(memo[made.number or -1])]


def _suspect(error: Exception, memo: dict[int, object], parsed: _ParsedStream) -> _Made | None:
    """Between one entry of the memo and the next, several objects may be filled, and then one made."""
    in_progress = parsed.in_progress
    making = [made for made in in_progress if made.number == len(memo)]
    if making and len(in_progress) == 1:
        return making[0]
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    frame = next((frame for frame in frames if frame.f_globals.get("__name__") not in _CALLERS), None)
    if frame is None:
        filled = [made for made in in_progress if hasattr(type(memo.get(made.number or -1)), "__setstate__")]
    else:  # what is being filled is the first argument of `__setstate__`, of a state setter, and of `__hash__`
        first = [frame.f_locals.get(name) for name in frame.f_code.co_varnames[: min(1, frame.f_code.co_argcount)]]
        numbers = (n for n, obj in memo.items() if first and obj is first[0] and not issubclass(type(obj), type))
        filled = [made for number in numbers if type(made := parsed.memo[number]) is _Made]
    return next(iter(filled or making or in_progress), None)


def _entry(error: Exception, obj: object) -> Entry:
    if isinstance(error, Refusal):
        return Entry("", error.code, "", error.reason, error.fix)
    reason = f"Rebuilding it raised {causes.quoted(error, obj)}"
    return Entry("", "unpack-failed", "", reason, _FIX, where=places.of_error(error))


def trace_back(entry: Entry, at: Locator, obj: object, plan: packing.Attempt, roots: Mapping[str, object]) -> Entry:
    """In the sender: `entry` with the path filled in. If the payload has changed since, it stays as it is."""
    packing.check(obj, plan)  # for the plan to learn the depth, and which globals to leave out
    stream, memo = _pickle_again(obj, plan)
    alike = _parse(stream).made_by(at.maker)
    made = alike[at.position] if len(alike) == at.count else None
    with scan.walking(obj, roots, plan, optional=True) as walk:
        # What a reducer made for that pickler is not in the walk, which had its own made.
        while made is not None and (made.number is None or id(memo[made.number]) not in walk.numbers):
            made = made.holder
        key = at.sender_id or (made and made.number is not None and id(memo[made.number]))
        if (number := walk.numbers.get(key or 0)) is None:
            return entry
        path = Paths(walk, [number]).of(number).whole_file()
    variable, defined = causes.variable_of(path)
    return dataclasses.replace(
        entry,
        path=str(path),
        kind=causes.kind_of(path.value),
        reason=causes.without_values(entry.reason, path.value) + variable,
        where=entry.where or defined,
    )


def _pickle_again(obj: object, plan: packing.Attempt) -> tuple[bytes, dict[int, object]]:
    """The stream that `Attempt.dump` writes, and the objects of its memo by number."""
    stream = io.BytesIO()
    with contextlib.closing(plan.begin()) as ctx:
        plan.write(obj, ctx, writer := plan.pickler(stream, ctx))
    return stream.getvalue(), dict(writer.memo.copy().values())
