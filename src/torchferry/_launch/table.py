"""The table that a `Ranks` shows as its `repr`, as text or as HTML."""

import contextlib
import html
from collections.abc import Iterable, Sequence

import psutil

from torchferry._launch.keep.handles import KeptRecord

Row = tuple[str, ...]
_HEADER = ("rank", "device", "pid", "memory", "kept")


def row(rank: int, device: object, pid: int | None, kept: Iterable[KeptRecord]) -> Row:
    state = ("not running", "")
    with contextlib.suppress(psutil.Error):
        if pid is not None and (size := psutil.Process(pid).memory_info().rss):
            state = (str(pid), f"{size / 2**20:,.0f} MiB")
    return (str(rank), str(device), *state, ", ".join(each.type_name for each in kept if rank not in each.losses()))


def as_text(rows: Sequence[Row]) -> str:
    widths = [max(map(len, column)) for column in zip(_HEADER, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in (_HEADER, *rows))


def as_html(rows: Sequence[Row]) -> str:
    def line(tag: str, cells: Row) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line('th', _HEADER)}{''.join(line('td', cells) for cells in rows)}</table>"
