"""Reads a pickle stream without running it: which objects it makes, by calling what, and inside which others."""

from __future__ import annotations

import dataclasses
import io
import pickletools
from typing import Any

_MAKE = ("REDUCE", "NEWOBJ", "NEWOBJ_EX")
_FILL = ("BUILD", "APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS")


@dataclasses.dataclass(eq=False, slots=True)
class Made:
    """An object of the stream."""

    #: What is imported or called to make it. Empty for builtin containers.
    maker: str = ""
    #: Its place in the memo, if it has one.
    number: int | None = None
    holder: Made | None = None


@dataclasses.dataclass
class Reading:
    #: The objects of the memo, in order. Text is there as itself.
    memo: list[Any] = dataclasses.field(default_factory=list)
    #: The objects that are filled or made while the memo has the length asked for.
    in_hand: list[Made] = dataclasses.field(default_factory=list)

    def made_by(self, maker: str) -> list[Made]:
        return [made for made in self.memo if type(made) is Made and made.maker == maker]


def read(stream: bytes, memo_length: int = -1) -> Reading:
    reading, file = Reading(), io.BytesIO(stream)
    memo, stack, marks = reading.memo, list[Any](), list[int]()
    while file.tell() < len(stream):  # it is several pickles, with one memo
        for opcode, argument, _ in pickletools.genops(file):
            name, wants = opcode.name, opcode.stack_before
            if name == "MEMOIZE":
                if type(stack[-1]) is Made:
                    stack[-1].number = len(memo)
                memo.append(stack[-1])
            elif name in ("BINGET", "LONG_BINGET"):  # a copy, since whatever takes it is not its first holder
                earlier = memo[argument]  # type: ignore[index]
                stack.append(Made(earlier.maker) if type(earlier) is Made else earlier)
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
                if len(memo) == memo_length and type(result) is Made and result.maker:
                    reading.in_hand.append(result)
    return reading


def _hold(holder: object, parts: list[object]) -> None:
    for part in parts:
        if type(part) is Made and type(holder) is Made and part is not holder:
            part.holder = holder


def _result(name: str, taken: list[Any], argument: object) -> object:
    if name in _FILL:
        return taken[0]
    if name == "STACK_GLOBAL":
        return Made(".".join(taken))
    if name in _MAKE:
        return Made(f"{getattr(taken[0], 'maker', '')}()")
    if "UNICODE" in name:
        return argument
    return Made() if taken or name.startswith("EMPTY") else None
