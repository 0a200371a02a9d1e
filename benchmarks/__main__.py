"""Runs torchferry and its peers in turn on the same work, and prints the tables. Exits with 1 above a limit."""

import argparse
import collections
import dataclasses
import importlib
import json
import os
import pathlib
import statistics
import subprocess
import sys

from benchmarks import losses, models, report, steps

ROOT = pathlib.Path(__file__).parents[1]
TUNED = "tuned forkserver"
TEMPLATE = "torchferry, template"


@dataclasses.dataclass(frozen=True)
class Work:
    #: The function in works.py.
    name: str
    title: str
    #: For each peer, the largest ratio of our time to its time. None for one that is only shown.
    peers: dict[str, float | None]
    #: Whether torchferry's turn runs under `torchferry run`.
    under_run: bool = False
    #: Whether it starts ranks, which are forks of the caller by default, so that the template gets a turn of its own.
    has_ranks: bool = True


WORKS = [
    Work(
        "first_launch",
        "First launch: join the group, one DDP step",
        {"spawn": 0.5, "the imports alone": None, "fork": None},
    ),
    Work("launch_after_work", "First launch under `run`, after 5 s of work", {"spawn": 0.1, "fork": None}, True),
    Work("repeated_launch", "Each later launch", {"spawn": 1 / 25, TUNED: 0.8, "fork": None}),
    Work("repeated_fit", "Repeated Lightning `fit` of one step", {"ddp_spawn": 1 / 20, "ddp_fork": None}),
    Work("large_tensors", "1 GiB in 128 tensors, read by each rank", {TUNED: 0.45, "fork": None}),
    Work("same_tensors", "The same 1 GiB again, unchanged", {f"{TUNED}, first time": 0.25, TUNED: None, "fork": None}),
    Work("small_tensors", "240 small tensors", {TUNED: 0.8, "fork": None}),
    Work("small_objects", "500,000 small Python objects", {TUNED: 0.1, "fork": None}),
    Work(
        "loader_epoch", "A loader epoch with 2 new workers", {"default forkserver": 0.1, "fork": 1.2}, has_ranks=False
    ),
    Work("plain_dumps", "`dumps` of plain data", {"cloudpickle": 1.2}, has_ranks=False),
]
OTHERS = ["growth", "memory", "data", "diagnosis", "ranks", "small_model", "nodes"]
#: Each has its own place in the docs.
PARTS = {"steps": list(models.WORKS), "launches": [work.name for work in WORKS], "others": OTHERS, "losses": ["demo"]}
PAGE = ROOT / "docs" / "benchmarks.md"


def take_samples(work, way):
    """A peer gets a second try, since gloo now and then aborts a rank of `spawn` as it exits."""
    is_ours = way in ("torchferry", TEMPLATE)
    launcher = ["-m", "torchferry", "run"] if work.under_run and is_ours else []
    command = [sys.executable, *launcher, "-m", "benchmarks.works", work.name, "torchferry" if is_ours else way]
    environment = os.environ | ({"TORCHFERRY_FORK": "0"} if way == TEMPLATE else {})
    for is_last in (is_ours, True):
        done = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=is_last)
        if done.returncode == 0:
            break
    return json.loads(done.stdout.splitlines()[-1])


def medians(work, rounds):
    """Each way gets a new process in each round, so that none inherits another's imports or heap."""
    samples = collections.defaultdict(list)
    for _ in range(rounds):
        for way in ("torchferry", *([TEMPLATE] if work.has_ranks else []), *work.peers):
            print(f"{work.name}: {way}", file=sys.stderr)
            samples[way] += take_samples(work, way)
    return {way: statistics.median(times) for way, times in samples.items()}


def measure(part, names, rounds):
    """Returns the part's text, its rows, and a function that draws its picture, if it has one."""
    if part == "steps":
        return *steps.measure(names, rounds), None
    if part == "losses":
        runs = losses.measure()
        return losses.describe(*runs), [], lambda: losses.plot(PAGE.with_name("losses.svg"), *runs)
    if part == "others":
        rows = [row for name in names for row in importlib.import_module(f"benchmarks.{name}").measure()]
        return report.table(rows), rows, None
    timed = [(work, medians(work, rounds)) for work in WORKS if work.name in names]
    rows = [
        report.Row(work.title, times["torchferry"] * 1000, peer, times[peer] * 1000, "ms", limit)
        for work, times in timed
        for peer, limit in work.peers.items()
    ]
    text = report.table(rows, {work.title: times.get(TEMPLATE, 0) * 1000 for work, times in timed})
    return text, rows, lambda: report.plot(PAGE.with_suffix(".svg"), [(work.title, times) for work, times in timed])


def main():
    names = [*PARTS, *(name for works in PARTS.values() for name in works)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="for the launches")
    parser.add_argument("--step-rounds", type=int, default=1, help="for the training steps, each of which takes long")
    parser.add_argument("--only", nargs="+", choices=names, default=[*PARTS], metavar="WORK", help=", ".join(names))
    parser.add_argument("--write", action="store_true", help="put the tables and the pictures into docs/benchmarks.md")
    options = parser.parse_args()
    if options.write and not set(options.only) <= set(PARTS):
        parser.error(f"--write replaces whole tables, so --only can name only {', '.join(PARTS)}")

    def show(block, text):
        print(text, end="\n\n", flush=True)
        if options.write:
            report.write(PAGE, block, text)

    show("hardware", f"The machine has {report.hardware()}.")
    misses, pictures = [], []
    for part, works in PARTS.items():
        if chosen := [each for each in works if {part, each} & set(options.only)]:
            text, rows, draw = measure(part, chosen, options.step_rounds if part == "steps" else options.rounds)
            show(part, text)
            misses += report.misses(rows)
            pictures += [draw] if draw and options.write else []
    for draw in pictures:  # These come last, since every call to ranks would carry matplotlib's settings.
        draw()
    return "\n  ".join(["Above their limits:", *misses]) if misses else 0


if __name__ == "__main__":
    sys.exit(main())
