"""Warnings that point at the user's line."""

from __future__ import annotations

import inspect
import warnings


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("torchferry._data"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
