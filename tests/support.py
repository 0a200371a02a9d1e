"""What tests of all kinds share."""

import concurrent.futures
import functools
import importlib
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time

import psutil
import torch

import torchferry

#: The variables that choose each way to start ranks. Users get the first, which falls back on the second.
STARTS = {"default": {}, "template": {"TORCHFERRY_FORK": "0"}, "fresh": {"TORCHFERRY_START": "fresh"}}


def cross(obj, probe):
    """`probe(obj)`, in a rank."""
    return torchferry.launch(probe, obj, nprocs=1, device="cpu")[0]


class _Probing(torch.utils.data.Dataset):
    def __init__(self, obj, probe):
        self.obj, self.probe = obj, probe

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.probe(self.obj)


def _first(batch):
    return batch[0]


def _probe_in_loader_worker(dataset):
    context = torchferry.get_context()
    [answer] = torch.utils.data.DataLoader(dataset, num_workers=1, collate_fn=_first, multiprocessing_context=context)
    return answer


def cross_twice(obj, probe):
    """`probe(obj)`, in a loader worker of a rank."""
    return cross(_Probing(obj, probe), _probe_in_loader_worker)


def empty(folder):
    """Tests take turns in one working folder, since a new one would replace the template and all its imports."""
    folder.mkdir(exist_ok=True)
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def in_worker(test, set_up):
    """Runs `set_up()` and then a test, in a worker of its own."""

    @functools.wraps(test)
    def run(**fixtures):
        with concurrent.futures.ProcessPoolExecutor(1, torchferry.get_context()) as process:
            process.submit(_run_in_worker, set_up, test.__module__, test.__name__, fixtures).result()

    return run


def _run_in_worker(set_up, module, name, fixtures):
    set_up()
    getattr(importlib.import_module(module), name).__wrapped__(**fixtures)


def alone(test):
    """Runs a test in a worker that has no threads of other tests, and so can be forked."""
    return in_worker(test, _allow_forks)


def _allow_forks():
    os.environ.pop("TORCHFERRY_FORK", None)


def command(tmp_path, source, *args, ferry=True):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(source))
    return [sys.executable, *(("-m", "torchferry", "run") if ferry else ()), str(script), *map(str, args)]


def run_script(tmp_path, source, *args, ferry=True, env=None, **options):
    """Runs `source` as a script in `tmp_path`, under `torchferry run` or plain Python."""
    return subprocess.run(
        command(tmp_path, source, *args, ferry=ferry),
        cwd=tmp_path,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=170,
        **options,
    )


def output_of(done):
    assert done.returncode == 0, done.stderr
    return without_greetings(done.stdout)


def without_greetings(text):
    """Some versions of torch print a line whenever a rank joins a gloo group."""
    return re.sub(r"\[Gloo\] Rank \d+ is connected to .*\n", "", text)


def until(condition, seconds=20):
    """Returns what `condition()` does, once that is true."""
    deadline = time.monotonic() + seconds
    while not (answer := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return answer


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
