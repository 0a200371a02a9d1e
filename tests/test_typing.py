"""What mypy says of a program that uses the public names."""

import os
import pathlib
import subprocess
import sys

import torchferry

SAMPLE = pathlib.Path(__file__).with_name("typing_sample.py")


def test_mypy_finds_the_mistakes_and_nothing_else(tmp_path):
    # Without site-packages, mypy takes seconds. It would take minutes to read torch.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent", "--warn-unused-ignores"]
    command = [sys.executable, "-m", "mypy", "--config-file=", f"--cache-dir={os.devnull}", *options, SAMPLE]
    environment = os.environ | {"MYPYPATH": str(pathlib.Path(torchferry.__file__).parents[1])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
