"""A cache for functions of a class."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Bounded, since a notebook makes new classes without end. mypy does not take a class for hashable."""
    return functools.lru_cache(maxsize=1024)(function)
