"""The one record that every rendering is made from. It holds only text and numbers, so it can always cross."""

from __future__ import annotations

import dataclasses
import pickle
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import RenderableType

    from torchferry._diagnosis.unpack_path import Trail


@dataclasses.dataclass(frozen=True)
class Entry:
    """An object that cannot cross, or that crosses changed."""

    __module__ = "torchferry"

    #: The expression that gives the object.
    path: str
    code: str
    #: What sort of object it is.
    kind: str
    reason: str
    fix: str = ""
    alternative: str = ""
    #: The file and line of the code to look at, if there is any.
    where: str = ""
    #: How many objects the entry stands for. `path` is that of the first.
    count: int = 1


@dataclasses.dataclass(frozen=True)
class Size:
    """About how many bytes a part of the payload takes, with those of its own parts that are large."""

    __module__ = "torchferry"

    path: str
    kind: str
    bytes: int
    parts: list[Size] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What stops a payload from crossing, what changes on the way, and what makes it large."""

    __module__ = "torchferry"

    problems: list[Entry] = dataclasses.field(default_factory=list)
    notes: list[Entry] = dataclasses.field(default_factory=list)
    sizes: list[Size] = dataclasses.field(default_factory=list)
    #: What is being tried, as it ends "can be ..." and "cannot be ...".
    action: str = "sent to the workers"

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def headline(self) -> str:
        count = sum(problem.count for problem in self.problems)
        if not count:
            return f"Everything can be {self.action}"
        return f"{count:,} object{'s' * (count > 1)} cannot be {self.action}"

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def to_json(self) -> str:
        import json

        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        from torchferry._diagnosis import rendering

        return rendering.as_text(self)

    __repr__ = __str__

    def __rich__(self) -> RenderableType:
        from torchferry._diagnosis import terminal

        return terminal.as_tree(self)

    def _repr_html_(self) -> str:
        from torchferry._diagnosis import rendering

        return rendering.as_html(self)


class CrossingError(pickle.PicklingError):
    """Some objects cannot cross. `report` names each, with the reason and a fix."""

    __module__ = "torchferry"
    #: After a failure to unpack: what lets the sender, which has the objects, find the path.
    _trail: Trail | None = None

    def __init__(self, report: Report | str = "") -> None:
        # DataLoader raises a worker's error again by calling its class with the traceback's text.
        super().__init__(report)
        self.report = report if isinstance(report, Report) else Report([Entry("", "unsupported", "", report)])

    def __str__(self) -> str:
        from torchferry._diagnosis import rendering

        given = self.args[0]
        return rendering.as_text(given, problems_only=True) if isinstance(given, Report) else str(given)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"
