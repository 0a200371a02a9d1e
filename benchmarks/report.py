"""The benchmark's results as Markdown tables and as a plot."""

import importlib.metadata
import os
import pathlib
import platform
import re
from typing import NamedTuple

import psutil

ORANGE, GREY = "#d9541e", "#9aa5b1"


class Row(NamedTuple):
    """One figure of torchferry's, beside the figure that it is compared with."""

    work: str
    ours: float
    peer: str | None
    theirs: float
    unit: str
    #: The largest ratio of the two that the project allows itself. With no `peer`, `theirs` is only such an allowance.
    limit: float | None = None


def hardware():
    processor = re.search(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "lightning", "cloudpickle"))
    return (
        f"{len(os.sched_getaffinity(0))} cores ({processor[1] if processor else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux, Python {platform.python_version()}, {versions}"
    )


def _amount(value, unit):
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _ratio(ours, theirs):
    return f"{ours / theirs:.2g}" if ours < theirs / 10 else f"{ours / theirs:.2f}"


def misses(rows):
    """A line for each row that is above its limit. The limits are for contributors, so the tables leave them out."""
    return [
        f"{row.work}: {_ratio(row.ours, row.theirs)} of {row.peer or _amount(row.theirs, row.unit)}, "
        f"and the limit is {row.limit:g}"
        for row in rows
        if row.limit is not None and row.ours > row.limit * row.theirs
    ]


def _table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def table(rows, templates=None):
    """`templates` has the figure under `TORCHFERRY_FORK=0` for each work that has one, and adds a column."""
    lines, previous = [], None
    for work, ours, peer, theirs, unit, _ in rows:
        line = ["", ""] if work == previous else [work, _amount(ours, unit)]
        line += [peer, _amount(theirs, unit), _ratio(ours, theirs)] if peer else ["", "", ""]
        if templates is not None:
            line.append(f"{_amount(each, unit)} ({_ratio(each, theirs)})" if (each := templates.get(work)) else "")
        lines.append(line)
        previous = work
    head = ["Work", "torchferry", "Compared with", "Its figure", "Ratio"]
    return _table(head if templates is None else [*head, "Template"], lines)


def step_table(rows):
    lines, previous = [], None
    for title, count, one, ddp, ours, unit, _ in rows:
        cells = ["" if each is None else f"{_amount(each, unit)} ({each / ddp:.2f})" for each in ours]
        lead = ["", ""] if title == previous else [title, _amount(one, unit)]
        lines.append([*lead, str(count), _amount(ddp, unit), *cells])
        previous = title
    return _table(["Step", "One device", "Processes", "DDP", "`parallel`", "`run --nprocs`"], lines)


def write(page, block, text):
    begin, end = f"<!-- {block} -->", f"<!-- /{block} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(begin)
    page.write_text(f"{before}{begin}\n{text}\n{end}{rest.partition(end)[2]}", encoding="utf-8")


def plot(path, works):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 10), layout="constrained")
    for axes, (title, times) in zip(figure.subplots((len(works) + 1) // 2, 2).flat, works, strict=False):
        milliseconds = [1000 * seconds for seconds in times.values()]
        bars = axes.barh(list(times), milliseconds, color=[ORANGE if "torchferry" in way else GREY for way in times])
        axes.bar_label(bars, [_amount(value, "ms") for value in milliseconds], padding=3, fontsize=9)
        axes.set_title(title.replace("`", ""), fontsize=10, loc="left")
        axes.set(xlim=(0, 1.3 * max(milliseconds)), xticks=[])
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    save(figure, path)


def save(figure, path):
    """Writes an SVG file whose text stays text, and which is the same for the same figure."""
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torchferry"}):
        figure.savefig(path, metadata={"Date": None})
