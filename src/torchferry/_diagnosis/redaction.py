"""Keeps an object's values out of the exception messages that a report quotes."""

from __future__ import annotations

import collections
import itertools
import re
import types
from collections.abc import Iterator

from torchferry._diagnosis.steps import KEY, steps_from
from torchferry._diagnosis.walk import ATOMS

_SHORTEST_SECRET = 4
_LOOKED_AT = 10_000
_LONGEST_MESSAGE = 300


def headline(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = ""
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def without_values(message: str, obj: object) -> str:
    """`message` on one line, with `...` for each piece of text and each number that `obj` holds."""
    spellings = {spelling for value in itertools.islice(_values(obj), _LOOKED_AT) for spelling in _spellings(value)}
    kind, colon, text = message.partition(": ")
    for spelling in sorted(spellings, key=len, reverse=True):
        if len(spelling) >= _SHORTEST_SECRET and spelling in text:
            text = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", "...", text)
    text = " ".join(text.split())
    return kind + colon + (text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}...")


def _spellings(value: object) -> list[str]:
    if type(value) is str:
        return [value, repr(value[:1000])[1:-1]]
    if type(value) is bytes:
        return [value[:1000].decode(errors="replace"), repr(value[:1000])[2:-1]]
    return [repr(value)] if type(value) is float or (type(value) is int and value.bit_length() < 1000) else []


def _values(obj: object) -> Iterator[object]:
    waiting, seen = collections.deque([obj]), {id(obj): obj}
    while waiting:
        for step in steps_from(waiting.popleft(), bool):
            if step.shape == KEY or id(step.value) in seen:  # keys are names, and appear in paths anyway
                continue
            yield step.value
            if type(step.value) not in ATOMS and not issubclass(type(step.value), (type, types.ModuleType)):
                seen[id(step.value)] = step.value
                waiting.append(step.value)
