"""Carries an exception to another process, as its own type wherever possible, and with its traceback.

Plain pickling loses the traceback and the cause. It also fails for many exceptions: those with an attribute that cannot
be pickled, and those whose `__init__` does not take their `args`. Such a failure must not hide the user's error. So
there are two fallbacks: a copy that is made without `__init__`, and a `RuntimeError` with the same text.
"""

import contextlib
import dataclasses
import traceback
from typing import Any

from torchferry._pickling import packing
from torchferry._pickling.pack_context import Call, Route
from torchferry._sending import checked
from torchferry._state.sender import attempt
from torchferry._util import tracebacks
from torchferry._util.objects import module_of

_LONGEST_CHAIN = 20


@dataclasses.dataclass(frozen=True)
class CapturedError:
    #: The exception packed whole, and then with only those parts that can be sent. The first that unpacks is used.
    candidates: list[bytes]
    #: The exception's type and message, as in the last line of a traceback.
    summary: str
    frames: tracebacks.Frames
    #: The exception before it, and whether that was given with `from`.
    earlier: "CapturedError | None"
    is_caused: bool

    @classmethod
    def capture(cls, error: BaseException, depth: int = 0) -> "CapturedError":
        before = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        earlier = cls.capture(before, depth + 1) if before is not None and depth < _LONGEST_CHAIN else None
        frames = tracebacks.frames_of(error.__traceback__)
        while len(frames) > 1 and frames[0][3].startswith("torchferry."):
            del frames[0]
        summary = "".join(traceback.format_exception_only(type(error), error)).strip()
        candidates = [data for data in (_try_pack(error), _try_pack(_stripped(error))) if data is not None]
        return cls(candidates, summary, frames, earlier, error.__cause__ is not None)

    @property
    def first(self) -> "CapturedError":
        """The exception at the start of the chain."""
        return self if self.earlier is None else self.earlier.first

    def rebuild(self) -> BaseException:
        error = self._unpack()
        # A frozen dataclass refuses to have attributes set, so this goes through the base class.
        if self.earlier is not None:
            BaseException.__setattr__(error, "__cause__" if self.is_caused else "__context__", self.earlier.rebuild())
        return error.with_traceback(tracebacks.rebuild(self.frames))

    def _unpack(self) -> BaseException:
        for data in self.candidates:
            with contextlib.suppress(Exception):
                if isinstance(error := checked.unpack(data), BaseException):
                    return error
        return RuntimeError(self.summary)


def _try_pack(value: object) -> bytes | None:
    with contextlib.suppress(Exception), contextlib.closing(packing.pack(value, attempt(Route.CALL))) as packed:
        return packed.data
    return None


def _stripped(error: BaseException) -> Call:
    """Returns a recipe for a copy of `error` in which a `repr` replaces each part that cannot be sent."""

    def sendable(value: object) -> object:
        if type(value) in (str, int, float) or _try_pack(value) is not None:
            return value
        return object.__repr__(value)

    return Call(_make, type(error), tuple(map(sendable, error.args)), {k: sendable(v) for k, v in vars(error).items()})


def _make(cls: Any, args: tuple[object, ...], attributes: dict[str, object]) -> BaseException:
    base: Any = next(base for base in cls.__mro__ if module_of(base) == "builtins")
    error: BaseException = base.__new__(cls, *args)
    base.__init__(error, *args)
    vars(error).update(attributes)
    return error
