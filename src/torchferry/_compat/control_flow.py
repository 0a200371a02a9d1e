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
    """Returns the offsets of the innermost loop around this instruction, or an empty set if it is in none.

    A branch that ends the loop's text and leaves it, as with `break`, cannot be told from what follows the loop.
    """
    return min((loop for loop in _loops(code) if offset in loop), key=len, default=frozenset())


@functools.lru_cache(256)
def _loops(code: CodeType) -> list[frozenset[int]]:
    """Returns the offsets of each natural loop.

    A jump closes one if every way to that jump leads through its target.
    """
    successors, predecessors = _successors(code), collections.defaultdict(list)
    for offset, targets in successors.items():
        for target in targets:
            predecessors[target].append(offset)
    loops, live = [], _reachable([0], successors, None)
    lines = {offset: line for start, end, line in code.co_lines() if line for offset in range(start, end, 2)}
    for header in {target for offset, targets in successors.items() for target in targets if target < offset}:
        dominated = live - _reachable([0], successors, header)
        if closing := dominated.intersection(predecessors[header]):
            body = {header} | _reachable(closing, predecessors, header) & dominated
            spanned = [lines[offset] for offset in body if offset in lines]
            # A branch that leaves the loop never leads back, so only its lines show that it is inside.
            inner = range(min(spanned, default=0) + 1, max(spanned, default=0))
            loops.append(frozenset(body | {offset for offset in dominated if lines.get(offset, 0) in inner}))
    return loops


def _successors(code: CodeType) -> dict[int, list[int]]:
    """Maps each offset to those that may run next.

    The inline caches after an instruction are included, since a frame's `f_lasti` may point to one.
    """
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
