"""Whatever becomes of the parent, nothing that it started stays."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile

import psutil
import pytest

from tests.support import STARTS, command, is_gone, until

STUCK = """
    import ctypes, signal, sys, torch, torchferry

    def work(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        context = "fork" if torchferry.rank() else torchferry.get_context()
        batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context=context))
        next(batches)
        print("stuck", flush=True)
        if torchferry.rank() == 1:
            torch.distributed.barrier()
        ctypes.PyDLL(None).system(b"sleep 600")

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    torchferry.launch(work, nprocs=2, device="cpu") if sys.argv[1] == "launch" else torchferry.spawn(work, nprocs=2)
"""


@contextlib.contextmanager
def running(tmp_path, source, *args, may_leave=(), **variables):
    scratch = tempfile.mkdtemp()  # sockets go elsewhere if the path is as long as pytest's
    environment = os.environ | {"TMPDIR": scratch, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command(tmp_path, source, *args, ferry=False), env=environment, start_new_session=True, **pipes
    ) as parent:
        try:
            yield parent
        finally:
            parent.kill()
    left = os.listdir(scratch)
    shutil.rmtree(scratch)
    assert not [name for name in left if not name.startswith(may_leave)]


def semaphores(processes):
    files = {os.path.basename(region.path).removesuffix(" (deleted)") for p in processes for region in p.memory_maps()}
    inodes = {int(line.split()[4]) for p in processes for line in open(f"/proc/{p.pid}/maps") if "/dev/shm" in line}  # noqa: SIM115
    return [entry.path for entry in os.scandir("/dev/shm") if entry.name in files or entry.inode() in inodes]


@pytest.mark.parametrize(
    ("how", "number", "path"),
    [
        ("launch", signal.SIGINT, "default"),
        ("launch", signal.SIGKILL, "default"),
        ("launch", signal.SIGKILL, "template"),
        pytest.param("launch", signal.SIGINT, "template", marks=pytest.mark.slow),
        pytest.param("launch", signal.SIGTERM, "template", marks=pytest.mark.slow),
        pytest.param("launch", signal.SIGINT, "fresh", marks=pytest.mark.slow),
        pytest.param("launch", signal.SIGKILL, "fresh", marks=pytest.mark.slow),
        pytest.param("spawn", signal.SIGKILL, "template", marks=pytest.mark.slow),
    ],
)
def test_nothing_is_left_after_a_signal_to_the_parent(tmp_path, how, number, path):
    # A parent that is killed takes its ranks with it at once. Only a template outlives them, to remove their folders.
    may_leave = "pymp-" if number != signal.SIGINT and path != "template" else ()
    with running(tmp_path, STUCK, how, may_leave=may_leave, **STARTS[path]) as parent:
        stuck = (line for line in parent.stdout if "stuck" in line)  # some versions of torch print, too
        assert next(stuck) and next(stuck)
        family = psutil.Process(parent.pid).children(recursive=True)
        files = semaphores(family)
        assert len(family) >= 4 and files
        (os.killpg if number == signal.SIGINT else os.kill)(parent.pid, number)  # a terminal signals the whole group
        until(lambda: all(is_gone(process.pid) for process in family), seconds=5)
        assert parent.stderr.read().count("KeyboardInterrupt") == (number == signal.SIGINT)
        assert not any(map(os.path.exists, files))


def test_the_template_goes_with_a_parent_that_dies_during_its_imports(tmp_path):
    (tmp_path / "endless.py").write_text(
        "import pathlib, time\npathlib.Path(__file__ + '.began').touch()\ntime.sleep(600)"
    )
    with running(tmp_path, "import time, torchferry; torchferry.warm('endless'); time.sleep(600)") as parent:
        until((tmp_path / "endless.py.began").exists, seconds=90)
        [template] = psutil.Process(parent.pid).children()
        parent.kill()
        until(lambda: is_gone(template.pid), seconds=5)


def test_the_templates_signal_handlers_need_no_lock_that_they_may_have_interrupted(tmp_path):
    (tmp_path / "endless.py").write_text(
        "import pathlib, tempfile, time\n"
        "with tempfile._once_lock:  # as in the middle of the first `gettempdir`\n"
        "    pathlib.Path(__file__ + '.began').touch()\n"
        "    time.sleep(600)"
    )
    script = """
        import time, torchferry

        torchferry.get_context().Process(target=time.sleep, args=(600,)).start()
        torchferry.warm("endless")
        time.sleep(600)
    """
    with running(tmp_path, script) as parent:
        until((tmp_path / "endless.py.began").exists, seconds=90)
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
        until(lambda: all(is_gone(process.pid) for process in family), seconds=5)
