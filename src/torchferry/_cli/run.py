"""Run a script or a module as python would, with its workers started through torchferry."""

from __future__ import annotations

import argparse

from torchferry._cli import program
from torchferry._install import install


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--unsendable",
        choices=("error", "proxy", "drop"),
        default="error",
        help="what to do with an object that cannot cross (default: error)",
    )
    program.add_arguments(parser)


def main(options: argparse.Namespace) -> int:
    install(unsendable=options.unsendable)
    return program.execute(options)
