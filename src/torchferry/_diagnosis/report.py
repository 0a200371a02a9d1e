"""The record of a diagnosis, and its renderings as text, as HTML and as a coloured tree.

The record holds only text and numbers, so it can always cross. Every process imports this file, so each rendering
imports its library only when it is used.
"""

import dataclasses
import functools
import io
import pickle
import re
from collections.abc import Iterator, Sequence
from typing import Any

#: The code of the note that says why the workers were not forked from the caller.
NOT_INHERITED = "not-inherited"
_NOTES = "Crosses, but changes"
_LONGEST_PATH = 400
#: So wide that it is the browser that folds the lines.
_UNFOLDED = 100_000
#: The classes keep a notebook from reading the text between two dollar signs as a formula.
_PAGE = '<pre class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap">{code}</pre>'


@dataclasses.dataclass(frozen=True)
class Entry:
    """An object that cannot cross, or that crosses changed.

    Attributes:
        path: The expression that gives the object.
        code: The short name of the problem or the change, such as "native-handle".
        kind: What sort of object it is.
        reason: Why it cannot cross, or how it changes.
        fix: What to do about it. `alternative` may hold a second way.
        where: The file and line of the code to look at, if there is any.
        count: How many objects the entry stands for. `path` is that of the first.
    """

    __module__ = "torchferry"

    path: str
    code: str
    kind: str
    reason: str
    fix: str = ""
    alternative: str = ""
    where: str = ""
    count: int = 1


@dataclasses.dataclass(frozen=True)
class Size:
    """About how many bytes a part of the payload takes, with those of its own parts that are large.

    Attributes:
        path: The expression that gives the part.
        kind: What sort of object it is.
        bytes: An estimate of its size.
        parts: Its own large parts.
    """

    __module__ = "torchferry"

    path: str
    kind: str
    bytes: int
    parts: list["Size"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What stops a payload from crossing, what changes on the way, and what makes it large.

    `explain` returns one, and a `CrossingError` carries one. It prints as text, `rich.print` draws it as a coloured
    tree, and a notebook shows it as HTML.

    Example:
        ```python
        for problem in torchferry.explain({"rows": (row for row in range(3))}).problems:
            print(problem.path, problem.reason, problem.fix)
        ```

    Attributes:
        problems: The objects that cannot cross.
        notes: The objects that cross, but not as exact copies.
        sizes: The large parts of the payload, largest first.
        action: What is being tried, as it ends "can be ..." and "cannot be ...".
    """

    __module__ = "torchferry"

    problems: list[Entry] = dataclasses.field(default_factory=list)
    notes: list[Entry] = dataclasses.field(default_factory=list)
    sizes: list[Size] = dataclasses.field(default_factory=list)
    action: str = "sent to the workers"

    @property
    def ok(self) -> bool:
        """Whether everything can cross."""
        return not self.problems

    @property
    def headline(self) -> str:
        """The verdict in one line."""
        count = sum(problem.count for problem in self.problems)
        if not count:
            return f"Everything can be {self.action}"
        return f"{count:,} {'objects' if count > 1 else 'object'} cannot be {self.action}"

    def to_dict(self) -> dict[str, Any]:
        """Returns `ok` and all the attributes, as plain dictionaries and lists."""
        return {"ok": self.ok, **dataclasses.asdict(self)}

    def to_json(self) -> str:
        """Returns `to_dict()` as JSON."""
        import json

        return json.dumps(self.to_dict(), indent=2)

    def __repr__(self) -> str:
        return _as_text(self)

    def __rich__(self) -> Any:
        return _as_tree(self)

    def _repr_html_(self) -> str:
        from rich.console import Console
        from rich.terminal_theme import DIMMED_MONOKAI  # Its colours can be read on a light and on a dark page.

        console = Console(file=io.StringIO(), record=True, force_jupyter=False, width=_UNFOLDED)
        console.print(self)
        return console.export_html(theme=DIMMED_MONOKAI, code_format=_PAGE, inline_styles=True)


class CrossingError(pickle.PicklingError):
    """Some objects cannot be sent to a worker, or cannot be rebuilt there.

    Example:
        ```python
        try:
            torchferry.dumps({"rows": (row for row in range(3))})
        except torchferry.CrossingError as error:
            print([problem.path for problem in error.report.problems])
        ```

    Attributes:
        report: The `Report` that names each object, with the reason and a fix.
    """

    __module__ = "torchferry"
    #: After a failure to unpack: what lets the sender, which has the objects, find the path.
    _ferry_locator: Any = None

    def __init__(self, report: Report | str = "") -> None:
        # DataLoader raises a worker's error again by calling its class with the traceback's text.
        super().__init__(report)
        self.report = report if isinstance(report, Report) else Report([Entry("", "unsupported", "", report)])

    def __str__(self) -> str:
        given = self.args[0]
        return _as_text(given, problems_only=True) if isinstance(given, Report) else str(given)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


def printable(text: str) -> str:
    """Spells out control characters, so that a name can neither send commands to a terminal nor forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shown_path(path: str) -> str:
    """Returns `path` for display. In a very long path, a step that repeats is shown once, with a count."""
    if len(path) > _LONGEST_PATH:
        path = re.sub(r"([.\[].{1,80}?)\1{9,}", lambda run: f"({run[1]} x {len(run[0]) // len(run[1]):,})", path)
    return printable(path)


def _heading(entry: Entry) -> tuple[str, str, str]:
    more = f", and {entry.count - 1:,} more like it" if entry.count > 1 else ""
    return shown_path(entry.path), printable(entry.kind) + more, f"[{printable(entry.code)}]"


def _details(entry: Entry) -> list[tuple[str, str]]:
    """Returns the lines under an entry's heading, each with its label."""
    where = "" if entry.where in entry.reason else entry.where
    lines = ("", entry.reason), ("see: ", where), ("fix: ", entry.fix), ("or:  ", entry.alternative)
    return [(label, printable(text)) for label, text in lines if text]


def in_units(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def _size_heading(report: Report) -> str:
    return f"Size: about {in_units(sum(size.bytes for size in report.sizes))}"


def _as_text(report: Report, *, problems_only: bool = False) -> str:
    blocks = [report.headline, *map(_entry_text, report.problems)]
    if problems_only:
        return "\n\n".join(blocks + [printable(note.reason) for note in report.notes if note.code == NOT_INHERITED])
    if report.notes:
        blocks += [f"{_NOTES}:", *map(_entry_text, report.notes)]
    if report.sizes:
        blocks += [_size_heading(report), "\n".join(_size_lines(report.sizes, 1))]
    return "\n\n".join(blocks)


def _entry_text(entry: Entry) -> str:
    heading = "    ".join(filter(None, _heading(entry)))
    return "\n".join([f"  {heading}", *(f"    {label}{text}" for label, text in _details(entry))])


def _size_lines(sizes: Sequence[Size], depth: int) -> Iterator[str]:
    for size in sizes:
        yield f"  {in_units(size.bytes):>7}{'  ' * depth}{shown_path(size.path)}    {printable(size.kind)}"
        yield from _size_lines(size.parts, depth + 1)


def _as_tree(report: Report) -> Any:
    """Returns the report for rich. It is built from `Text` objects, so that brackets are never read as markup."""
    from rich.console import Group
    from rich.text import Text
    from rich.tree import Tree

    line = functools.partial(Text.assemble, overflow="fold")

    def of_entries(title: str, entries: Sequence[Entry], colour: str) -> Tree:
        tree = Tree(Text(title, f"bold {colour}"), guide_style="dim")
        for entry in entries:
            path, kind, code = _heading(entry)
            heading = line((path, "bold"), f"  {kind}  ", (code, colour))
            tree.add(Group(heading, *(line((label, "green"), text) for label, text in _details(entry))))
        return tree

    def with_sizes(tree: Tree, sizes: Sequence[Size]) -> Tree:
        for size in sizes:
            label = line((in_units(size.bytes), "cyan"), f"  {shown_path(size.path)}  ", (printable(size.kind), "dim"))
            with_sizes(tree.add(label), size.parts)
        return tree

    trees = [of_entries(report.headline, report.problems, "green" if report.ok else "red")]
    if report.notes:
        trees.append(of_entries(_NOTES, report.notes, "yellow"))
    if report.sizes:
        trees.append(with_sizes(Tree(Text(_size_heading(report), "bold"), guide_style="dim"), report.sizes))
    return Group(*trees)
