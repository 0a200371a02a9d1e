"""Workers that are forks of the caller. Each test runs in a worker of its own, which has no threads of other tests."""

import atexit
import ctypes
import functools
import gc
import importlib
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading

import pytest
import torch
from torch import nn

import torchferry
from tests.diagnosis.things import Holder, running
from tests.native import Engine
from tests.support import alone, output_of, run_script, without_greetings
from torchferry._devices import accelerator

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks the caller")]
launch = functools.partial(torchferry.launch, nprocs=2, device="cpu")


def why_not(*args, **options):
    with pytest.raises(torchferry.CrossingError) as caught:
        launch(lambda *_: None, *args, **options)
    [note] = [note for note in caught.value.report.notes if note.code == "not-inherited"]
    assert str(caught.value).endswith(note.reason)
    return note.reason.partition("because ")[2]


@alone
def test_files_that_a_fork_handler_closes_are_left_alone():
    """One of them is the file that torchferry keeps of a large payload."""
    large = torch.ones(10 << 20)
    launch(len, large)
    closed, replaced = os.open(__file__, os.O_RDONLY), os.open(__file__, os.O_RDONLY)
    reader, _ = os.pipe()
    os.register_at_fork(after_in_child=lambda: (os.close(closed), os.dup2(reader, replaced)))
    assert launch(next, (number for number in [7])) == [7, 7]
    assert launch(lambda numbers, large: next(numbers) * large[-1].item(), (n for n in [7]), large) == [7, 7]


@pytest.mark.filterwarnings("ignore:builtin type SwigPyObject has no __module__")
@alone
def test_a_native_class_that_has_no_module():
    """SWIG makes its pointer's class in this way."""

    class Spec(ctypes.Structure):
        _fields_ = ("name", ctypes.c_char_p), ("sizes_and_flags", ctypes.c_int * 3), ("slots", ctypes.c_void_p)

    no_slots = ctypes.create_string_buffer(16)
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(Spec))(("PyType_FromSpec", ctypes.pythonapi))
    cls = make(Spec(b"SwigPyObject", (64, 0, 0), ctypes.addressof(no_slots)))
    model = nn.Linear(1, 1)
    model.world = Holder(this=cls())
    assert not hasattr(cls, "__module__")
    assert [problem.code for problem in torchferry.explain(model).problems] == ["native-handle"]
    assert launch(lambda model: id(model.world.this), model, write_back=True) == [id(model.world.this)] * 2


@pytest.mark.needs("compiler")
@alone
def test_all_else_is_as_on_the_usual_start():
    @torchferry.rebuildable
    class Rebuilt(Engine):
        pass

    class Result:
        pass

    def train(model, job):
        with job.lock:
            job.calls.append(torchferry.rank())
        job.private.add_(1)
        wrapped = nn.parallel.DistributedDataParallel(model)
        wrapped(model.engine.scale(torch.ones(64, 64) @ torch.ones(64, 1)) * torchferry.rank()).mean().backward()
        model.weight.data.copy_(model.weight.grad)
        return job.rebuilt.pid() == os.getpid(), job.private.item(), Result, os.getppid(), torch.rand(()).item()

    model = nn.Linear(1, 1)
    model.engine = Engine()
    model.engine.gain = 3
    calls, lock = [], threading.Lock()
    job = Holder(lock=lock, calls=torchferry.proxy(calls), private=torch.zeros(1), rebuilt=Rebuilt())
    torch.ones(1000, 1000).exp() @ torch.ones(1000, 1000)  # after which a plain fork would hang
    with lock:
        first, second = launch(train, model, job, write_back=True)
    assert first == second and first[:4] == (True, 1, Result, os.getpid())
    assert (model.weight.item(), sorted(calls), job.private.item(), model.engine.calls()) == (96, [0, 1], 0, 0)


@alone
def test_what_an_inherited_object_holds_is_the_same_object_in_the_rest_of_the_payload():
    rows = [1]
    stream = (len(rows) for _ in iter(int, 1))
    assert launch(lambda rows: rows.append(2) or next(stream), rows) == [2, 2]


@alone
def test_a_fork_cleans_up_nothing_of_the_callers(tmp_path):
    folder, marks = tempfile.TemporaryDirectory(dir=tmp_path), tmp_path / "marks"
    atexit.register(marks.touch)
    with open(tmp_path / "log", "w") as log:
        log.write("caller\n")
        lines = (log.write("rank\n") for _ in range(3))
        launch(lambda job: (next(job.pop("lines")), job.clear(), gc.collect()), {"folder": folder, "lines": lines})
    assert (tmp_path / "log").read_text() == "caller\nrank\nrank\n"
    assert os.path.isdir(folder.name) and not marks.exists()


@alone
def test_a_failure_is_reported_as_usual():
    with pytest.raises(ZeroDivisionError):
        launch(lambda rows: 1 / (next(rows) - torchferry.rank()), running())
    with pytest.raises(torchferry.RankError, match="SIGKILL"):
        launch(lambda rows: os.kill(os.getpid(), 9), running())


class Records(torch.utils.data.Dataset):
    """Reads through C's `FILE`, which seeks and then reads."""

    def __init__(self, path):
        self.libc = ctypes.CDLL(None)
        self.libc.fopen.restype = ctypes.POINTER(ctypes.c_char)
        self.file = self.libc.fopen(os.fsencode(path), b"rb")

    def __getitem__(self, index):
        record = ctypes.c_int32()
        self.libc.fseek(self.file, ctypes.c_long(index * 8192), 0)
        os.sched_yield()
        self.libc.fread(ctypes.byref(record), 4, 1, self.file)
        return record.value, os.lseek(self.libc.fileno(self.file), 0, os.SEEK_CUR) // 8192


@alone
def test_two_loader_workers_read_800_random_records_from_one_native_reader(tmp_path):
    (tmp_path / "records").write_bytes(b"".join(n.to_bytes(8192, "little") for n in range(800)))
    records, order = Records(tmp_path / "records"), random.Random(0).sample(range(800), 800)
    assert records[5] == (5, 5)

    def read(context):
        return list(
            torch.utils.data.DataLoader(records, None, sampler=order, num_workers=2, multiprocessing_context=context)
        )

    assert read(torchferry.get_context()) == [[n, n] for n in order]
    assert os.lseek(records.libc.fileno(records.file), 0, os.SEEK_CUR) // 8192 == 5
    for context in (torchferry.get_context(), "fork"):  # a rank's own loader, beside gloo's threads
        assert launch(read, context) == [[[n, n] for n in order]] * 2


@alone
def test_a_python_thread_rules_it_out_unless_the_user_insists():
    stop = threading.Event()
    threading.Thread(target=stop.wait, name="prefetcher").start()
    try:
        assert "the thread 'prefetcher' is running" in why_not(running())
        assert launch(list, running(), unsendable="fork") == [[1, 2]] * 2
    finally:
        stop.set()


@alone
def test_a_native_thread_rules_it_out_unless_the_user_insists():
    libc = ctypes.CDLL(None)
    assert libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None) == 0
    assert "native code is running a thread" in why_not(running())
    assert launch(list, running(), unsendable="fork") == [[1, 2]] * 2


@alone
def test_an_accelerator_rules_it_out_except_for_a_loaders_worker():
    accelerator.is_started = lambda: True  # there may be no GPU to start
    assert "used an accelerator" in why_not(running()) == why_not(running(), unsendable="fork")
    rows, context = running(), torchferry.get_context()
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: next(rows), multiprocessing_context=context
    )
    assert list(loader) == [1]


@alone
def test_another_system_or_the_portable_start_rules_it_out():
    from torchferry._workers import fork_safety

    os.environ["TORCHFERRY_START"] = "fresh"
    assert why_not(running()) == "TORCHFERRY_START is set to fresh."
    sys.platform = "darwin"
    reason = fork_safety.obstacle(for_loader=True, any_threads=True)
    sys.platform = "linux"
    assert "only on Linux" in reason


@alone
def test_what_the_workers_would_fight_over_rules_it_out():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        assert "could not share" in why_not(Holder(rows=running(), client=client))
        assert "holds a connection" in why_not(client.recv(1) for _ in "a")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert "holds a pipe" in why_not(line for line in child.stdout)
    shared = torch.zeros(1)
    torchferry.spawn(lambda *_: None, (shared,))

    def adding(tensor):
        yield tensor.add_(1)

    assert "would not be private" in why_not(adding(shared))
    assert launch(next, (shared.add_(1) for _ in "a")) == [1, 1] and shared == 0


@alone
def test_a_global_that_is_computed_from_the_rank_rules_it_out(tmp_path):
    (tmp_path / "which.py").write_text("import os\nRANK = os.environ.get('RANK')\ndef read(): return RANK")
    sys.path.insert(0, str(tmp_path))
    assert "`which.RANK` is computed from the rank" in why_not(running(), importlib.import_module("which").read)


@alone
def test_a_connection_that_only_native_code_knows_of_fails_in_the_worker():
    def use(rows, fd):
        with pytest.raises(OSError):
            os.write(fd, b"rank")

    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        launch(use, running(), client.fileno())
        client.sendall(b"caller")
        with server.accept()[0] as accepted:
            assert accepted.recv(100) == b"caller"


@alone
def test_explain_says_that_a_fork_may_be_used():
    report = torchferry.explain(Holder(rows=running()), name="job")
    assert [(entry.path, entry.code) for entry in report.problems + report.notes] == [
        ("job.rows", "generator"),
        ("job.rows", "inherited"),
    ]


@alone
def test_each_fork_has_its_own_position_in_a_folder(tmp_path):
    for number in range(50):
        (tmp_path / str(number)).touch()
    with os.scandir(tmp_path) as entries:
        names = (entry.name for entry in entries)
        assert launch(lambda names: len(list(names)), names) == [50, 50] and len(list(names)) == 50


def test_a_caller_that_ignores_sigchld_still_learns_how_its_forks_have_ended(tmp_path):
    source = """
        import os, signal, torchferry
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        print(torchferry.launch(os.getppid, nprocs=2, device="cpu", unsendable="fork") == [os.getpid()] * 2)
    """
    assert without_greetings(output_of(run_script(tmp_path, source, ferry=False))) == "True\n"
