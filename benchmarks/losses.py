"""The losses of the demo, which fine-tunes distilgpt2 with its dropout on, on one device and on two processes."""

import pathlib
import re
import subprocess
import sys

from benchmarks import report

DEMO = pathlib.Path(__file__).parents[1] / "examples" / "side_by_side.py"
STEPS = 30


def measure():
    """Each step's loss under `python`, and under `torchferry run --nprocs 2`."""
    printed = subprocess.check_output([sys.executable, DEMO, f"--steps={STEPS}"], text=True)
    pairs = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+) ", printed, re.MULTILINE)
    return [list(map(float, run)) for run in zip(*pairs, strict=True)]


def describe(alone, shared):
    largest = max(abs(one - other) for one, other in zip(alone, shared, strict=True))
    return f"The demo prints four decimal places. In {len(alone)} steps, the largest difference is {largest:.4f}."


def plot(path, alone, shared):
    from matplotlib.figure import Figure

    axes, steps = Figure(figsize=(7, 2.8), layout="constrained").subplots(), range(1, len(alone) + 1)
    axes.plot(steps, alone, color=report.GREY, linewidth=2.5, label="python")
    axes.plot(steps, shared, "o", color=report.ORANGE, markersize=4, label="torchferry run --nprocs 2")
    axes.set(xlabel="step", ylabel="loss")
    axes.set_title("One script fine-tunes distilgpt2 on a CPU, with shuffling and dropout", fontsize=10, loc="left")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    report.save(axes.figure, path)
