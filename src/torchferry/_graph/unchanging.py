"""Has an object read only once, while a launch goes through the same graph several times."""

import contextlib
import contextvars
import functools
from typing import Any, cast

from torchferry._util.objects import Function
from torchferry._util.temporarily import setting

#: By the function and the id of the object: the answer, and the object, which must not give up its id.
_ANSWERS: contextvars.ContextVar[dict[tuple[object, int], Any] | None] = contextvars.ContextVar("read", default=None)


def block() -> contextlib.AbstractContextManager[None]:
    """Returns a block in which none of the user's code changes the objects."""
    return setting(_ANSWERS, {})


def once(read: Function) -> Function:
    """Inside a `block`, the decorated function gives the same answer again for the same first argument."""

    @functools.wraps(read)
    def remembering(obj: object, *args: object) -> object:
        if (answers := _ANSWERS.get()) is None:
            return read(obj, *args)
        if (key := (read, id(obj))) not in answers:
            answers[key] = read(obj, *args), obj
        return answers[key][0]

    return cast(Function, remembering)
