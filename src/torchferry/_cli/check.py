"""Run a script up to its first process start, and report on what it would send."""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import TYPE_CHECKING, TextIO

from torchferry._cli import program

if TYPE_CHECKING:
    from torchferry._cli.starts import Start

_HOW = {
    "fork": "It forks, which sends nothing. This is what spawn or forkserver would make of it.",
    "script": "It starts its ranks as new programs, and sends them nothing.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, and send the script's own output to stderr")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--stock", action="store_true", help="report what plain multiprocessing would refuse or change")
    mode.add_argument("--unsendable", choices=("error", "proxy", "drop"), default="error", help="as for torchferry run")
    program.add_arguments(parser)


def main(options: argparse.Namespace) -> int:
    from torchferry._cli.starts import Watch

    if not options.program:
        options.parser.error("name a script, or a module after -m")
    # The script may replace or close sys.stdout, and its native code writes to descriptor 1.
    with open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace") as output:
        if options.json:
            os.dup2(2, 1)
        watch = Watch(as_stock=options.stock, unsendable=options.unsendable)
        watch.arm()
        status: object = 1
        try:
            status = program.execute(options)
        except SystemExit as ending:
            status = ending.code
        except KeyboardInterrupt:
            if watch.start is None:
                raise
        watch.program_ended = True
        if not sys.stdout.closed:
            sys.stdout.flush()
        if watch.start is None and isinstance(status, str):
            print(status, file=sys.stderr)
        ok = watch.start.report.ok if watch.start else not status
        (_write_json if options.json else _write_text)(watch.start, ok, output)
    return 0 if ok else 1


def _write_json(start: Start | None, ok: bool, output: TextIO) -> None:
    from torchferry._diagnosis import Report

    record = (start.report if start else Report()).to_dict()
    record.update(ok=ok, start=start and {"where": start.where, "method": start.method})
    print(json.dumps(record, indent=2), file=output)


def _write_text(start: Start | None, ok: bool, output: TextIO) -> None:
    from torchferry._diagnosis.rendering import printable

    if start is None:
        print(f"The script {'ended without starting' if ok else 'failed before it started'} a process.", file=output)
        return
    print(f"Stopped at the first process start, {printable(start.where)}.", file=output)
    if start.method in _HOW:
        print(_HOW[start.method], file=output)
    if start.method == "script":
        return
    print(file=output)
    if output.isatty():
        from rich.console import Console

        Console(file=output).print(start.report)
    else:  # unwrapped, so that a search of a log finds a path whole
        print(start.report, file=output)
