"""Finds out why a payload cannot cross.

    scan   makes a `Report` from
      walk     which takes the payload apart as the pickler does, and goes on past each failure,
      paths    which turns the pickler's way to an object into the expression that a user would type, and
      causes   which says why an object fails and how to mend it.

Only the report and the error are imported here: a payload that crosses must not pay for the rest.
"""

from torchferry._diagnosis.report import CrossingError, Entry, Report, Size

__all__ = ["CrossingError", "Entry", "Report", "Size", "explain"]


def explain(obj: object, *, name: str | None = None) -> Report:
    """Reports what would happen to `obj` as an argument of `launch`. It starts no process and changes nothing.

    Example:
        ```python
        report = torchferry.explain({"rows": (row for row in range(3))}, name="job")
        assert report.problems[0].path == "job['rows']"
        ```

    Args:
        obj: Any object. One that cannot cross is described in the report, and raises nothing.
        name: What the paths in the report start from. By default it is "obj".

    Raises:
        TypeError: `name` is not a string.
    """
    from torchferry._diagnosis import scan

    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not an instance of {type(name).__name__}")
    return scan.explain(obj, {name or "obj": obj})
