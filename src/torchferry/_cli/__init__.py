"""The `torchferry` command, for programs that the user cannot or does not want to edit.

Each subcommand is a module with a `main`: `run` runs a program with torchferry installed, `check` reports on what the
program would send to its first worker, and `doctor` tests the machine.
"""

import argparse
import importlib
from collections.abc import Sequence

from torchferry._version import VERSION

_COMMANDS = {
    "run": "Run a script or a module as python would, with its workers started through torchferry.",
    "check": "Run a script up to its first process start, and report on what it would send.",
    "doctor": "Look at this machine's GPUs, cores and limits, and try an all-reduce and a training step.",
}


def _count(text: str) -> int | str:
    try:
        return text if text == "all" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"it must be a whole number or 'all', not {text!r}") from None


def parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Returns the parser of the whole command line, and that of each subcommand by name."""
    parser = argparse.ArgumentParser(
        "torchferry",
        description="Runs a PyTorch script for one device on several, and sends workers what pickle refuses.",
    )
    parser.add_argument("--version", action="version", version=f"torchferry {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="command", dest="command")
    run, check, doctor = (
        commands.add_parser(name, help=text, description=text, allow_abbrev=False) for name, text in _COMMANDS.items()
    )
    text = (
        "share out each call of a model among N processes. 'all' means one for each visible GPU, or under torchrun and "
        "srun all the processes of the job"
    )
    run.add_argument("--nprocs", type=_count, metavar="N", help=text)
    run.add_argument("--device", metavar="D", help="with --nprocs: put all processes on this device, such as cpu")
    run.add_argument("--compile", action="store_true", help="apply torch.compile to each model that the script calls")
    text = "with --nprocs or --compile: draw dropout in a faster way, whose numbers are not those of plain python"
    run.add_argument("--no-exact-random", dest="exact_random", action="store_false", help=text)
    text = "with --nprocs: also compute the first steps' split operators on one device, and fail if one differs"
    run.add_argument("--check", action="store_true", help=text)
    run.add_argument("--report", metavar="FILE", help="with --nprocs: write the summary to this file, as JSON")
    doctor.add_argument("--json", action="store_true", help="print JSON")
    check.add_argument("--json", action="store_true", help="print JSON, and send the script's own output to stderr")
    mode = check.add_mutually_exclusive_group()
    mode.add_argument("--stock", action="store_true", help="report what plain multiprocessing would refuse or change")
    for owner in (run, mode):
        text = "what to do with an object that cannot cross (default: error)"
        owner.add_argument("--unsendable", choices=("error", "proxy", "drop", "fork"), default="error", help=text)
    for command in (run, check):
        command.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
        command.add_argument("program", nargs=argparse.REMAINDER, metavar="script [argument ...]", help="what to run")
    return parser, commands.choices


def main(arguments: Sequence[str] | None = None) -> int:
    parser, commands = parsers()
    options = parser.parse_args(arguments)
    if options.command != "doctor" and options.program[:1] == ["--"]:
        del options.program[0]
    if options.command != "doctor" and not options.program:
        commands[options.command].error("name a script, or a module after -m")
    if options.command == "run" and (options.check or options.report) and not (options.nprocs or options.device):
        commands["run"].error("--check and --report need --nprocs")
    # Only the chosen command is imported, since the user's script would find every imported module loaded already.
    return int(importlib.import_module(f"{__name__}.{options.command}").main(options))
