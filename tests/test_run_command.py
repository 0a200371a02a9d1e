"""`torchferry run` behaves like `python`."""

import subprocess
import sys

import pytest

PROGRAM = """\
import atexit, sys
atexit.register(lambda: print("at exit", sys.modules["__main__"].__dict__ is globals()))
print(__name__, __package__, __file__, sys.argv, sys.path[0], repr(sys.stdin.readline()))
def fail():
    raise ValueError("bad")
fail() if "--fail" in sys.argv else sys.exit(3)
"""


def both(tmp_path, *arguments):
    def run(*prefix):
        command = [sys.executable, *prefix, *arguments]
        done = subprocess.run(command, cwd=tmp_path, input="typed\n", capture_output=True, text=True)
        return done.returncode, done.stdout, [line for line in done.stderr.splitlines() if "runpy" not in line]

    return run("-m", "torchferry", "run"), run()


@pytest.mark.parametrize(
    "arguments",
    [
        ["my tools/a é.py", "-m", "--unsendable", "--", "-h"],
        ["my tools/a é.py", "--fail"],
        ["-m", "package.tool", "--help"],
        ["-m", "package"],
        ["package", "x"],
        ["windows.py"],
        ["broken.py"],
    ],
    ids=" ".join,
)
def test_output_exit_code_and_traceback_are_pythons(tmp_path, arguments):
    for name in ("my tools/a é.py", "package/tool.py", "package/__main__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(PROGRAM)
    (tmp_path / "windows.py").write_bytes("\ufeffprint(ascii('é'))\r\n".encode())
    (tmp_path / "broken.py").write_text("x = = 1\n")
    ours, pythons = both(tmp_path, *arguments)
    assert ours == pythons


def test_a_missing_script_or_module_is_named(tmp_path):
    (code, _, [message]), _ = both(tmp_path, "absent.py")
    assert code == 2 and "absent.py" in message
    (code, _, [message]), _ = both(tmp_path, "-m", "absent")
    assert code == 1 and "No module named absent" in message


def test_two_dashes_end_the_options(tmp_path):
    (tmp_path / "-script.py").write_text("import sys; print(sys.argv)")
    command = [sys.executable, "-m", "torchferry", "run", "--", "-script.py", "--", "x"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "['-script.py', '--', 'x']\n"
