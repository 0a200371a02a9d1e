import os
import socket
import subprocess
import sys
import threading

import torchferry
from tests import leaks

PUBLIC = """
    CrossingError Entry FerryWarning Handle NotSplitWarning RankError Ranks Refusal Report Size Summary
    WriteBackWarning __version__ ddp device dumps explain gather get_context install launch loads local_rank parallel
    per_process proxy rank rebuildable register rowwise shard spawn summary to_device uninstall warm world_size
"""


def test_the_public_names():
    assert sorted(torchferry.__all__) == PUBLIC.split()
    assert all(getattr(torchferry, name) is not None for name in torchferry.__all__)


def test_importing_changes_nothing_and_loads_nothing():
    program = """if True:
        import importlib, os, sys
        before = dict(os.environ), list(sys.meta_path), set(sys.modules)
        import torchferry
        assert before[:2] == (dict(os.environ), sys.meta_path)
        print(sorted(set(sys.modules) - before[2]), torchferry.rank(), torchferry.world_size(), "torch" in sys.modules)
    """
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "['torchferry', 'torchferry._version'] 0 1 False\n"


def test_the_leak_check_can_fail(monkeypatch):
    before, done = leaks.snapshot(), threading.Event()
    monkeypatch.setitem(os.environ, "MASTER_PORT", "1")
    threading.Thread(target=done.wait).start()
    with socket.socket(), subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        left = leaks.since(before, seconds=0)
        done.set()
        child.communicate(b"\n")
    assert left.keys() == before.keys()


def test_random_state_is_seeded_without_importing_torch():
    program = "import sys, torchferry._devices.rng as rng; rng.seed_from_entropy(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
