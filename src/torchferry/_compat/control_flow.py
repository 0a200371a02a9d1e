"""Finds the loops in a function's bytecode.

Offsets alone do not show them. Python 3.10 copies what follows a loop to each `break`, and from 3.12 on a handler lies
at the function's end and jumps back from there.
"""

import collections
import dis
import functools
from collections.abc import Iterable, Mapping
from types import CodeType

_NEVER_FALLS_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "RETURN_VALUE", "RETURN_CONST")
_RAISES = ("RAISE_VARARGS", "RERAISE")


def loop_around(code: CodeType, offset: int) -> frozenset[int]:
    """The offsets of the innermost loop that has this instruction. Empty if it is in none.

    Code from which the loop cannot go on, such as that just before a `break`, is not part of it.
    """
    return min((loop for loop in _loops(code) if offset in loop), key=len, default=frozenset())


@functools.lru_cache(256)
def _loops(code: CodeType) -> list[frozenset[int]]:
    """The natural loops: a jump closes one if every way to that jump leads through its target."""
    successors, predecessors = _successors(code), collections.defaultdict(list)
    for offset, targets in successors.items():
        for target in targets:
            predecessors[target].append(offset)
    loops, live = [], _reachable([0], successors, None)
    for header in {target for offset, targets in successors.items() for target in targets if target < offset}:
        dominated = live - _reachable([0], successors, header)
        if closing := dominated.intersection(predecessors[header]):
            loops.append(frozenset({header} | _reachable(closing, predecessors, header) & dominated))
    return loops


def _successors(code: CodeType) -> dict[int, list[int]]:
    """It includes the inline caches after an instruction, since a frame's `f_lasti` may point to one."""
    found = {offset: [offset + 2] for offset in range(0, len(code.co_code), 2)}
    for each in (bytecode := dis.Bytecode(code)):
        if each.opname.startswith(_NEVER_FALLS_THROUGH + _RAISES):
            found[each.offset].clear()
        if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
            found[each.offset].append(each.argval)
    for entry in getattr(bytecode, "exception_entries", ()):  # in Python 3.10, the start of a `try` is a jump
        for offset in range(entry.start, entry.end, 2):
            found[offset].append(entry.target)
    return found


def _reachable(starts: Iterable[int], edges: Mapping[int, list[int]], avoided: int | None) -> set[int]:
    found, pending = set(), list(starts)
    while pending:
        if (offset := pending.pop()) != avoided and offset not in found:
            found.add(offset)
            pending += edges.get(offset, ())
    return found
