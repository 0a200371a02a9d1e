"""Breaks the device code on purpose, one line at a time. The test that covers the line must then fail."""

import os
import pathlib
import shutil
import subprocess
import sys

import pytest

import torchferry

#: For each test: a file of the package, a piece of it, and what takes its place.
MUTATIONS = {}


@pytest.mark.slow
@pytest.mark.parametrize("test", MUTATIONS)
def test_a_device_test_fails_when_its_code_is_broken(test, tmp_path):
    file, right, wrong = MUTATIONS[test]
    source = shutil.copytree(pathlib.Path(torchferry.__file__).parent, tmp_path / "torchferry") / file
    text = source.read_text()
    assert right in text
    source.write_text(text.replace(right, wrong))
    command = [sys.executable, "-m", "pytest", "--exitfirst", "--timeout=60", "-k", test, os.path.dirname(__file__)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout
