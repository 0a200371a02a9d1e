"""A report as a coloured tree. All of it is built from `Text`, in which brackets are never markup."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Group
from rich.text import Text
from rich.tree import Tree

from torchferry._diagnosis import rendering
from torchferry._diagnosis.rendering import printable, shown_path
from torchferry._diagnosis.report import Entry, Report, Size


def as_tree(report: Report) -> Group:
    trees = [_entries(report.headline, report.problems, "green" if report.ok else "red")]
    if report.notes:
        trees.append(_entries(rendering.NOTES, report.notes, "yellow"))
    if report.sizes:
        trees.append(_sizes(Tree(Text(rendering.size_heading(report), "bold"), guide_style="dim"), report.sizes))
    return Group(*trees)


def _entries(title: str, entries: Sequence[Entry], colour: str) -> Tree:
    tree = Tree(Text(title, f"bold {colour}"), guide_style="dim")
    for entry in entries:
        heading = Text.assemble(
            (shown_path(entry.path), "bold"),
            f"  {rendering.shown_kind(entry)}  ",
            (f"[{printable(entry.code)}]", colour),
            overflow="fold",
        )
        lines = [Text.assemble((label, "green"), text, overflow="fold") for label, text in rendering.details(entry)]
        tree.add(Group(heading, *lines))
    return tree


def _sizes(tree: Tree, sizes: Sequence[Size]) -> Tree:
    for size in sizes:
        label = Text.assemble(
            (rendering.in_units(size.bytes), "cyan"),
            f"  {shown_path(size.path)}  ",
            (printable(size.kind), "dim"),
            overflow="fold",
        )
        _sizes(tree.add(label), size.parts)
    return tree
