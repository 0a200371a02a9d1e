"""Runs the commands of the docs, and checks the reference of options and variables against the source.

On each page, a `python` block with a title is saved under that name. In a `console` block, each line that starts with
`$` is run, and must succeed and print what follows it, with `...` for any text. The commands have a copy of
`examples`. A command that needs a cluster or takes long stands in an `sh` block, below the name of its own test.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.test_docs import ROOT, TEXTS
from torchferry import _cli

FILE = re.compile(r'^```python title="(.+)"\n((?:.*\n)*?)```$', re.MULTILINE)
CONSOLE = re.compile(r"^```console\n((?:.*\n)*?)```$", re.MULTILINE)
#: As a user has it, with none of the tests' own settings.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("TORCHFERRY_")}
ENVIRONMENT["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


def run(command, folder):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 170}
    done = subprocess.run(command, shell=True, cwd=folder, env=ENVIRONMENT, **options)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, text in TEXTS.items() if CONSOLE.search(text)])
def test_the_commands_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for name, source in FILE.findall(TEXTS[page]):
        (tmp_path / name).write_text(source)
    for block in CONSOLE.findall(TEXTS[page]):
        for command, _, expected in (each.partition("\n") for each in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]):
            printed = run(command, tmp_path)
            assert doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS), f"{command}\n{printed}"


@pytest.mark.slow
def test_the_readmes_first_command_shares_out_the_script_of_the_first_guide():
    assert dict(FILE.findall(TEXTS["docs/getting-started.md"]))["train.py"] == (ROOT / "examples/train.py").read_text()
    [command] = re.findall(r"^torchferry run .*?(?= +#)", TEXTS["README.md"], re.MULTILINE)
    assert "split: model, 12 calls" in run(command, ROOT)


def test_every_other_command_names_the_test_that_runs_it():
    for page, text in TEXTS.items():
        comments = re.findall(r"^<!-- tested by (.+) -->\n\n```(?:ba)?sh$", text, re.MULTILINE)
        assert len(comments) == len(re.findall(r"```(?:ba)?sh\b", text)), page
        for path, name in (each.split("::") for comment in comments for each in comment.split(" and ")):
            assert f"def {name}(" in (ROOT / path).read_text(encoding="utf-8"), page


def test_the_readmes_figures_are_the_benchmarks():
    figures = re.compile(r"\d[\d,.]* m?s\b")
    shown = figures.findall(TEXTS["README.md"].partition("## Losses and speed")[2])
    assert shown and set(shown) <= set(figures.findall(TEXTS["docs/benchmarks.md"]))


def test_the_reference_has_every_option_and_variable():
    options = {name for each in _cli.parsers()[1].values() for name in re.findall(r"--[a-z-]+", each.format_usage())}
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    names = options | set(re.findall(r"TORCHFERRY_[A-Z_]+", source))
    assert set(re.findall(r"`(--[a-z-]+|TORCHFERRY_[A-Z_]+)", TEXTS["docs/commands.md"])) == names
