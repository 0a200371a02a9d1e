"""`scripts/check-device`. It imports nothing but the standard library, because it provides the rest."""

import argparse
import collections
import importlib.metadata
import json
import os
import pathlib
import platform
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as ElementTree
import zipfile

ROOT = pathlib.Path(__file__).parents[2]
WHEELS = ROOT / "build" / "device-wheels"
#: What torch, Lightning, transformers and pytest do not bring. All are pure Python but psutil and xxhash.
#: xxhash's wheel suits only one version of Python, so gather with the version that the other machine has.
LACKING = (
    *("cloudpickle", "psutil", "rich", "markdown-it-py", "mdurl", "pygments", "threadpoolctl"),
    *("accelerate", "pytest-timeout", "xxhash"),
)


def gather():
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--dest={WHEELS}", "--constraint=constraints.txt"]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *LACKING], cwd=ROOT, check=True)
    print(f"Saved {len(list(WHEELS.glob('*.whl')))} wheels in {WHEELS}")


def environment_with_wheels(folder):
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder / "wheels")
    paths = [ROOT / "src", ROOT, folder / "wheels", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return environment


def outcomes(report):
    """For each file of tests, how many passed, failed and were skipped."""
    counts = collections.defaultdict(collections.Counter)
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        counts[(case.get("classname") or case.get("name")).rpartition(".")[2]][outcome] += 1
    return counts


def check(arguments):
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        options = {"cwd": ROOT, "env": environment_with_wheels(folder)}
        printed = subprocess.check_output([sys.executable, "-m", "tests.devices.timing"], **options)
        rows = json.loads(printed.splitlines()[-1])
        options["env"]["TORCHFERRY_TESTS_DEVICE"] = rows.pop("kind")
        steps = rows.pop("steps")
        tests = ["tests/devices", "--quiet", "-m", "not slow", f"--junitxml={folder / 'report.xml'}", *arguments]
        status = subprocess.call([sys.executable, "-m", "pytest", *tests], **options)
        for file, counts in outcomes(folder / "report.xml").items():
            rows[f"`{file}.py`"] = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
    versions = ", ".join(
        f"{each} {importlib.metadata.version(each)}" for each in ("torch", "lightning", "transformers")
    )
    print(f"\n| Check | Result |\n|---|---|\n| Versions | Python {platform.python_version()}, {versions} |")
    print(*(f"| {check} | {result} |" for check, result in rows.items()), sep="\n")
    head = ["Rows a second, under autocast", "Processes", "One device", "DDP", "`parallel`", "Its time, over DDP's"]
    print("", *(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *steps)), sep="\n")
    return status


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/check-device", epilog="Other arguments go to pytest.")
    parser.add_argument("--gather", action="store_true", help="save the wheels that a machine without a network lacks")
    options, rest = parser.parse_known_args()
    sys.exit(gather() if options.gather else check(rest))
