"""A report as plain text and as HTML, and the wording that all renderings share."""

from __future__ import annotations

import html
import re
from collections.abc import Iterator, Sequence

from torchferry._diagnosis.report import Entry, Report, Size

NOTES = "Crosses, but changes"
_LONGEST_PATH = 400


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a name can neither drive a terminal nor forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shown_path(path: str) -> str:
    """A path down a long chain, with the links counted instead of listed."""
    if len(path) > _LONGEST_PATH:
        path = re.sub(r"([.\[].{1,80}?)\1{9,}", lambda run: f"({run[1]} x {len(run[0]) // len(run[1]):,})", path)
    return printable(path)


def shown_kind(entry: Entry) -> str:
    return printable(entry.kind) + (f", and {entry.count - 1:,} more like it" if entry.count > 1 else "")


def details(entry: Entry) -> list[tuple[str, str]]:
    """The lines under an entry's heading, each with its label."""
    where = "" if entry.where in entry.reason else entry.where
    lines = ("", entry.reason), ("see: ", where), ("fix: ", entry.fix), ("or:  ", entry.alternative)
    return [(label, printable(text)) for label, text in lines if text]


def in_units(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def size_heading(report: Report) -> str:
    return f"Size: about {in_units(sum(size.bytes for size in report.sizes))}"


def as_text(report: Report, *, problems_only: bool = False) -> str:
    blocks = [report.headline, *map(_entry_text, report.problems)]
    if report.notes and not problems_only:
        blocks += [f"{NOTES}:", *map(_entry_text, report.notes)]
    if report.sizes and not problems_only:
        blocks += [size_heading(report), "\n".join(_size_lines(report.sizes, 1))]
    return "\n\n".join(blocks)


def _entry_text(entry: Entry) -> str:
    heading = "    ".join(filter(None, (shown_path(entry.path), shown_kind(entry), f"[{printable(entry.code)}]")))
    return "\n".join([f"  {heading}", *(f"    {label}{text}" for label, text in details(entry))])


def _size_lines(sizes: Sequence[Size], depth: int) -> Iterator[str]:
    for size in sizes:
        yield f"  {in_units(size.bytes):>7}{'  ' * depth}{shown_path(size.path)}    {printable(size.kind)}"
        yield from _size_lines(size.parts, depth + 1)


def as_html(report: Report) -> str:
    colour = "#2e8540" if report.ok else "#d1383d"
    parts = [f'<p><strong style="color:{colour}">{html.escape(report.headline)}</strong></p>']
    parts += map(_entry_html, report.problems)
    if report.notes:
        parts.append(f"<details open><summary>{NOTES}</summary>{''.join(map(_entry_html, report.notes))}</details>")
    if report.sizes:
        parts.append(f"<details open><summary>{size_heading(report)}</summary>{_sizes_html(report.sizes)}</details>")
    # The classes keep a notebook from reading the text between two dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _entry_html(entry: Entry) -> str:
    path, kind, code = map(html.escape, (shown_path(entry.path), shown_kind(entry), printable(entry.code)))
    lines = "".join(f"<dd><em>{label}</em>{html.escape(text)}</dd>" for label, text in details(entry))
    return f'<dl><dt style="float:none;width:auto"><code>{path}</code> {kind} [{code}]</dt>{lines}</dl>'


def _sizes_html(sizes: Sequence[Size]) -> str:
    items = "".join(
        f"<li>{in_units(size.bytes)} <code>{html.escape(shown_path(size.path))}</code> "
        f"{html.escape(printable(size.kind))}{_sizes_html(size.parts)}</li>"
        for size in sizes
    )
    return items and f"<ul>{items}</ul>"
