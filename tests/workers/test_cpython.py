"""CPython's own tests of multiprocessing, which cpython_multiprocessing.py selects."""

import pathlib
import re
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_processes_queues_pools_locks_and_connections():
    command = [sys.executable, "-m", "unittest", "tests.workers.cpython_multiprocessing"]
    done = subprocess.run(command, cwd=pathlib.Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(re.search(r"Ran (\d+) tests", done.stderr)[1]) > 100
