"""The benchmark's results as Markdown tables and as a plot."""

import importlib.metadata
import os
import pathlib
import platform
import re

import psutil

MISSED = "**missed**"


def hardware():
    processor = re.search(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "lightning", "cloudpickle"))
    return (
        f"{len(os.sched_getaffinity(0))} cores ({processor[1] if processor else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Linux, Python {platform.python_version()}, {versions}"
    )


def _amount(value, unit):
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _verdict(ours, theirs, limit):
    ratio = f"{ours / theirs:.2g}" if ours < theirs / 10 else f"{ours / theirs:.2f}"
    return [ratio, "" if limit is None else f"{limit:g}" + (f", {MISSED}" if ours > limit * theirs else "")]


def _table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def tables(rows, others):
    """`rows` name their peer, and `others` say in their title what they are compared with."""
    first, previous = [], None
    for title, ours, template, peer, theirs, unit, limit in rows:
        lead = ["", ""] if title == previous else [title, _amount(ours, unit)]
        beside = f"{_amount(template, unit)} ({_verdict(template, theirs, None)[0]})" if template else ""
        first.append([*lead, peer, _amount(theirs, unit), *_verdict(ours, theirs, limit), beside])
        previous = title
    second = [
        [title, _amount(ours, unit), _amount(theirs, unit), *_verdict(ours, theirs, limit)]
        for title, ours, theirs, unit, limit in others
    ]
    parts = [
        f"Measured on {hardware()}.",
        first and _table(["Work, on 2 ranks", "torchferry", "Peer", "Its time", "Ratio", "At most", "Template"], first),
        second and _table(["Work", "torchferry", "Against", "Ratio", "At most"], second),
    ]
    return "\n\n".join(filter(None, parts))


def step_table(rows):
    lines, previous = [], None
    for title, count, one, ddp, ours, unit, limit in rows:
        cells = ["" if each is None else f"{_amount(each, unit)} ({each / ddp:.2f})" for each in ours]
        lead = ["", ""] if title == previous else [title, _amount(one, unit)]
        lines.append([*lead, str(count), _amount(ddp, unit), *cells, _verdict(max(filter(None, ours)), ddp, limit)[1]])
        previous = title
    head = ["Step", "One device", "Processes", "DDP", "`parallel`", "`run --nprocs`", "At most"]
    return f"Measured on {hardware()}.\n\n{_table(head, lines)}"


def write(page, block, text):
    begin, end = f"<!-- {block} -->", f"<!-- /{block} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(begin)
    page.write_text(f"{before}{begin}\n{text}\n{end}{rest.partition(end)[2]}", encoding="utf-8")


def plot(path, works):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 10), layout="constrained")
    for axes, (title, times) in zip(figure.subplots((len(works) + 1) // 2, 2).flat, works, strict=False):
        milliseconds = [1000 * seconds for seconds in times.values()]
        bars = axes.barh(
            list(times), milliseconds, color=["#d9541e" if "torchferry" in way else "#9aa5b1" for way in times]
        )
        axes.bar_label(bars, [_amount(value, "ms") for value in milliseconds], padding=3, fontsize=9)
        axes.set_title(title.replace("`", ""), fontsize=10, loc="left")
        axes.set(xlim=(0, 1.3 * max(milliseconds)), xticks=[])
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torchferry"}):
        figure.savefig(path, metadata={"Date": None})
