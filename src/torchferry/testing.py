"""For the tests of code whose objects must reach workers."""

import contextvars
from typing import TypeVar

from torchferry import _context
from torchferry._diagnosis import CrossingError
from torchferry._launch.launch import launch

__all__ = ["DoesNotCross", "assert_crosses"]

T = TypeVar("T")


class DoesNotCross(CrossingError, AssertionError):
    """A `CrossingError` that is also an `AssertionError`, so that a test runner counts it as a failure."""


def assert_crosses(obj: T) -> T:
    """Sends `obj` to a real worker on the CPU and back, and returns the copy that arrives.

    The worker is never a fork of the caller, so the test holds on macOS and Windows, and after a GPU has been used.

    Example:
        ```python
        dataset = torch.utils.data.TensorDataset(torch.ones(8, 4))
        assert len(torchferry.testing.assert_crosses(dataset)) == len(dataset)
        ```

    Args:
        obj: Any object that the code under test would pass to `launch`.

    Raises:
        DoesNotCross: `obj` could not be sent, rebuilt or sent back. The error's `report` says why.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    (context := contextvars.copy_context()).run(_context.forks_allowed.set, False)
    try:
        copies: list[T] = context.run(lambda: launch(_send_back, obj, nprocs=1, device="cpu"))
    except CrossingError as error:
        raise DoesNotCross(error.report) from error.__cause__
    return copies[0]


def _send_back(obj: T) -> T:
    return obj
