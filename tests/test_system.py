"""What the test command does on a machine that lacks the system packages."""

import os
import pathlib
import subprocess
import sys

import pytest

from tests import system

ROOT = pathlib.Path(__file__).parents[1]
COMMAND = "sudo apt-get install --no-install-recommends gcc libc6-dev"


def test_without_apt_it_prints_the_command_and_goes_on(tmp_path):
    env = os.environ | {"PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "tests.system"], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and COMMAND in done.stderr


def test_the_reason_for_a_skip_holds_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert system.reason_to_skip.__wrapped__("compiler").endswith(COMMAND)


@pytest.mark.parametrize(
    ("user", "variables", "expected"),
    [(1000, {}, False), (0, {}, True), (1000, {"CI": "1"}, True), (1000, {"TORCHFERRY_TESTS_INSTALL": "1"}, True)],
)
def test_packages_are_installed_only_in_ci_as_root_or_on_request(user, variables, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: user)
        patch.setattr(os, "environ", variables)
        assert system.may_install() == expected
