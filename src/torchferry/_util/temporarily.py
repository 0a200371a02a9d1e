"""Sets a context variable or some environment variables for the length of a block."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Puts back only these variables afterwards. `mock.patch.dict` would also undo what the block sets in others."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
