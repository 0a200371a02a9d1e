"""Installs the package as users do, into a new environment where torch is the only framework."""

import os
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

SCRIPT = """
import threading, torch, torch.multiprocessing as mp, torchferry

lock, model = threading.Lock(), torch.nn.Linear(1, 1)
model.double_it = lambda value: 2 * value
seen = torch.zeros(2)
mp.spawn(lambda index, seen: lock.acquire() and seen[index].fill_(model.double_it(index + 1)), (seen,), nprocs=2)

def step(model, loader):
    model = torch.nn.parallel.DistributedDataParallel(model)
    return torchferry.gather([model(batch).shape[0] for batch in torchferry.shard(loader, uneven="exact")])

print(seen.tolist(), torchferry.launch(step, model, torch.utils.data.DataLoader(torch.ones(7, 1), 2), nprocs=2)[0])
"""


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.soak)])
def test_an_install_outside_the_checkout(source, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *args, check=True):
        command = [tmp_path / "env" / "bin" / program, *args]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return done

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("pip", "wheel", "--no-deps", ROOT)
        [package] = tmp_path.glob("torchferry-*.whl")
    run("pip", "install", "--constraint", ROOT / "constraints.txt", package)

    (tmp_path / "script.py").write_text(SCRIPT)
    assert run("torchferry", "run", "script.py").stdout == "[2.0, 4.0] [2, 2, 2, 1]\n"
    assert "all-reduce" in run("torchferry", "doctor").stdout
    assert list(tmp_path.glob("env/lib/*/site-packages/torchferry/py.typed"))
    for extra, advice in [("lightning", "pip install lightning"), ("huggingface", "pip install transformers")]:
        assert advice in run("python", "-c", f"import torchferry.{extra}", check=False).stderr
