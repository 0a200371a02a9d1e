"""The report as data, and its renderings.

    survey   makes a `Report` from
      walk       which takes the payload apart as the pickler does, and goes on past each failure,
      paths      which turns the pickler's way to an object into the expression that a user would type,
      causes     which says why an object fails and how to mend it, and
      sizes.

Only the record and the error are imported here: a payload that crosses must not pay for the rest.
"""

from __future__ import annotations

from torchferry._diagnosis.report import CrossingError, Entry, Report, Size

__all__ = ["CrossingError", "Entry", "Report", "Size", "explain"]


def explain(obj: object, *, name: str | None = None) -> Report:
    """What would happen to `obj` as an argument of `launch`. It starts no process and changes nothing.

    Paths in the report start from `name`, which is `obj` unless given.
    """
    from torchferry._diagnosis import scan

    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not an instance of {type(name).__name__}")
    return scan.explain(obj, {name or "obj": obj})
