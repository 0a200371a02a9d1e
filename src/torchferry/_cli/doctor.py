"""Look at this machine's GPUs, cores and limits, and try a real two-rank all-reduce."""

from __future__ import annotations

import argparse
import dataclasses
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.text import Text

    from torchferry._cli import checkups

    findings, console = [], Console(soft_wrap=True)
    for finding in checkups.examine():
        findings.append(finding)
        if not options.json:  # as they come, so that a slow all-reduce does not hold back the rest
            mark = (
                ("FAIL ", "bold red")
                if finding.failed
                else ("warn ", "yellow")
                if finding.advice
                else ("ok   ", "green")
            )
            console.print(Text.assemble(mark, (f"{finding.name:15}", "bold"), finding.value))
            if finding.advice:
                console.print(Text(f"{'':20}{finding.advice}", "yellow"))
    ok = not any(finding.failed for finding in findings)
    if options.json:
        print(json.dumps({"ok": ok, "findings": list(map(dataclasses.asdict, findings))}, indent=2))
    return 0 if ok else 1
