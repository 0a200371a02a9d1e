"""The `torchferry` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from torchferry._version import VERSION

_COMMANDS = ("run", "check", "doctor")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser("torchferry", description="If it runs on one device, it runs on N, unchanged.")
    parser.add_argument("--version", action="version", version=f"torchferry {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="command")
    # Only the chosen command is imported: what `run` imports, the script finds already imported.
    for name in [name for name in _COMMANDS if name in arguments[:1]] or _COMMANDS:
        command = importlib.import_module(f"{__name__}.{name}")
        summary = (command.__doc__ or "").partition("\n")[0]
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_arguments(own)
        own.set_defaults(main=command.main, parser=own)
    options = parser.parse_args(arguments)
    return int(options.main(options))
