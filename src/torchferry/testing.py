"""For the tests of code whose objects must reach workers."""

from __future__ import annotations

from typing import TypeVar

from torchferry._diagnosis import CrossingError
from torchferry._launch.launch import launch

__all__ = ["DoesNotCross", "assert_crosses"]

T = TypeVar("T")


class DoesNotCross(CrossingError, AssertionError):
    """A test runner counts it as a failure, not as an error in the test."""


def assert_crosses(obj: T) -> T:
    """Sends `obj` to a real worker on the CPU and back, and returns the copy that arrives.

    If any leg fails, it raises an `AssertionError` that is also a `CrossingError`, with the report.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    try:
        copies: list[T] = launch(_send_back, obj, nprocs=1, device="cpu")
    except CrossingError as error:
        raise DoesNotCross(error.report) from error.__cause__
    return copies[0]


def _send_back(obj: T) -> T:
    return obj
