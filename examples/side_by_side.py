"""Runs one_device.py under `python` and under `torchferry run --nprocs 2`, and prints the two runs side by side.

Its arguments go to that script. It exits with an error if the losses differ.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import torch

SCRIPT = Path(__file__).with_name("one_device.py")
#: A loss is printed to four places, and the order of additions differs.
TOLERANCE = 2e-3


def run(*launcher, environment):
    """The loss and the seconds of each step."""
    print("$", *(launcher or ["python"]), SCRIPT.name, *sys.argv[1:], flush=True)
    command = [sys.executable, *(("-m", *launcher) if launcher else ()), SCRIPT, *sys.argv[1:]]
    steps = []
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            if found := re.fullmatch(r"step \d+: loss (\S+) in (\S+) s\n", line):
                steps.append((float(found[1]), float(found[2])))
    if process.returncode or not steps:
        sys.exit(process.returncode)
    return steps


def main():
    environment, gpus = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}, torch.cuda.device_count()
    if not gpus:
        threads = environment.setdefault("OMP_NUM_THREADS", str(max(1, (psutil.cpu_count(logical=False) or 2) // 2)))
        print(f"There is no GPU, so each process takes {threads} of the CPU's threads as its device.")
    shared = ["--device", "cuda:0"] if gpus == 1 else []
    alone = run(environment=environment)
    split = run("torchferry", "run", "--nprocs", "2", *shared, environment=environment)

    print(f"\n{'':>4}  {'loss':^22}  {'seconds':^22}\n{'step':>4}" + f"  {'python':>10}  {'torchferry':>10}" * 2)
    for step, ((loss, seconds), (our_loss, our_seconds)) in enumerate(zip(alone, split, strict=True), 1):
        print(f"{step:>4}  {loss:>10.4f}  {our_loss:>10.4f}  {seconds:>10.2f}  {our_seconds:>10.2f}")
    if not all(abs(one[0] - other[0]) <= TOLERANCE for one, other in zip(alone, split, strict=True)):
        sys.exit("The losses differ.")
    print("The losses agree.")


if __name__ == "__main__":
    main()
