"""Finds out why a payload cannot cross.

Pickle says "cannot pickle '_thread.lock' object". It stops at the first failure, and does not say where the object is.
Trying each attribute in turn does not work: it blames what a `__getstate__` leaves out, and misses what a reducer adds.
So this package follows the pickler's own way through the payload, and translates that way into the user's names
afterwards.

    scan          has the `Diagnosis`, which makes a `Report` with the help of the next four
    walk          takes the payload apart as the pickler does, and goes on past each failure
    steps         lists the attributes, items and variables that lead from one object to another
    paths         turns the pickler's way to an object into the expression that a user would type
    causes        says why an object fails, and how to mend it
    unpack_path   finds the object at fault when it is the receiver that has failed
    plain_pickle  reports on plain `multiprocessing`, for `torchferry check --stock`

Only the report and the error are imported here, so that a payload that crosses does not pay for the rest.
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
    return scan.Diagnosis.on_trial(obj, {name or "obj": obj}).report()
