"""For each problem code: the launch is refused, the suggested fix is applied, and the launch succeeds.

A case makes a `job` whose `part` is in the way, and yields twice. First comes a phrase of the fix that it is about to
apply. Then, with the job mended, come a function to launch and what that must return.
"""

import contextlib
import ctypes
import hashlib
import multiprocessing
import os
import pathlib
import re
import socket
import threading
import zipfile

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchferry
from tests.diagnosis.things import Holder, Homesick, running
from tests.native import Engine
from tests.support import cross
from torchferry import _context
from torchferry._pickling import pickler, registry

pytestmark = pytest.mark.usefixtures("without_forks")

CASES = {}
#: Only `check --stock` gives these. test_plain_pickle.py applies their fixes.
PLAIN_ONLY = {"not-importable", "no-main-guard"}


def case(code, path="job.part", send=lambda job: cross(job, lambda job: None)):
    def add(story):
        CASES[story.__name__] = code, path, send, story
        return story

    return add


@case("native-handle", "job.part.handle")
def rebuildable_owner(job, folder, patch):
    class Own(Engine):
        pass

    job.part = Own(3.0)
    yield "put @torchferry.rebuildable on `Own`"
    job.part = torchferry.rebuildable(Own)(3.0)
    yield lambda job: (job.part.gain, job.part.pid() == os.getpid()), (3.0, True)


@case("native-handle")
def built_in_each_process(job, folder, patch):
    job.part = hashlib.md5()
    yield "job.part = torchferry.per_process("
    job.part = torchferry.per_process(hashlib.md5)
    yield lambda job: job.part.hexdigest(), hashlib.md5().hexdigest()


@case("generator")
def generator_made_in_the_worker(job, folder, patch):
    job.part = running()
    yield "send the function that makes it"
    job.part = running
    yield lambda job: list(job.part()), [1, 2]


@case("running-thread")
def thread_started_in_the_worker(job, folder, patch):
    stop = threading.Event()
    job.part = thread = threading.Thread(target=stop.wait, daemon=True)
    thread.start()
    yield "in the worker"
    stop.set()
    thread.join()
    job.part = threading.Thread(target=int)
    yield lambda job: (job.part.start(), job.part.join(), job.part.is_alive())[-1], False


@case("open-for-writing")
def archive_closed_and_read(job, folder, patch):
    with zipfile.ZipFile(folder / "rows.zip", "w") as job.part:
        job.part.writestr("a", "text")
        yield "close it and open it for reading"
    with zipfile.ZipFile(folder / "rows.zip") as job.part:
        yield lambda job: job.part.read("a"), b"text"


@case("file-changed", "obj.part", torchferry.dumps)
def file_opened_again(job, folder, patch):
    (folder / "rows").write_text("old")
    with open(folder / "rows") as job.part:
        (folder / "new").write_text("new")
        os.replace(folder / "new", folder / "rows")
        yield "open the file again"
    with open(folder / "rows") as job.part:
        torchferry.dumps(job)
        yield lambda job: job.part.read(), "new"


@case("fork-only")
def lock_from_our_context(job, folder, patch):
    fork = multiprocessing.get_context("fork")
    job.part = fork.Lock()
    with job.part:
        child = fork.Process(target=job.part.acquire, daemon=True)
        child.start()
        yield "torchferry.get_context().Lock()"
        child.kill()
        child.join()
    job.part = torchferry.get_context().Lock()
    yield lambda job: job.part.acquire(False), True


@case("connection")
def connected_in_the_worker(job, folder, patch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as job.part:
            yield "in the worker"
        job.part = server.getsockname()
        yield lambda job: socket.create_connection(job.part).getpeername(), server.getsockname()


@case("needs-descriptor", "obj.part", torchferry.dumps)
def passed_as_the_worker_starts(job, folder, patch):
    with open(folder / "log", "w") as job.part:
        yield "pass it as an argument when the worker starts"
        yield lambda job: job.part.write("line"), 4
    assert (folder / "log").read_text() == "line"


class CallsPython(nn.Module):
    @torch.jit.ignore
    def in_python(self, x: torch.Tensor) -> torch.Tensor:
        return x + 1

    def forward(self, x):
        return self.in_python(x)


@case("unsavable-script")
def scripted_in_the_worker(job, folder, patch):
    job.part = torch.jit.script(CallsPython())
    yield "call torch.jit.script in the worker"
    job.part = CallsPython()
    yield lambda job: torch.jit.script(job.part)(torch.ones(1)).item(), 2


class Link:
    def __init__(self, after=None):
        self.after = after


@case("too-deep")
def chain_kept_in_a_list(job, folder, patch):
    patch.setattr(pickler, "MAX_DEPTH", 2000)
    job.part = None
    for _ in range(60_000):  # more than the C pickler takes by itself, on any version of Python
        job.part = Link(job.part)
    yield "keep the links of the chain in a list"
    job.part = [Link() for _ in range(60_000)]
    yield lambda job: len(job.part), 60_000


@case("too-deep")
def cycle_sent_as_state(job, folder, patch):
    patch.setattr(pickler, "MAX_DEPTH", 2000)

    class Ring(Link):
        def __reduce__(self):
            return Ring, (self.after,)

    job.part = Ring()
    job.part.after = Ring(job.part)
    yield "return the link as state"
    Ring.__reduce__ = lambda self: (Ring, (), vars(self))
    yield lambda job: job.part.after.after is job.part, True


@case("process-group")
def group_made_in_the_worker(job, folder, patch):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        job.part = dist.new_group([0])
        yield "new_group"
    finally:
        dist.destroy_process_group()
    job.part = [0]
    yield lambda job: dist.get_world_size(dist.new_group(job.part)), 1


@case("self-refused")
def reducer_registered(job, folder, patch):
    class Unwilling(Link):
        def __getstate__(self):
            raise RuntimeError("never")

    job.part = Unwilling(3)
    yield "torchferry.register(Unwilling, reducer)"
    torchferry.register(Unwilling, lambda link: (Unwilling, (link.after,)))
    yield lambda job: job.part.after, 3


@case("unsupported")
def malformed_reduce_replaced(job, folder, patch):
    class Malformed(Link):
        def __reduce__(self):
            return self.after

    job.part = Malformed(3)
    yield "torchferry.register(Malformed, reducer)"
    torchferry.register(Malformed, lambda link: (Malformed, (link.after,)))
    yield lambda job: job.part.after, 3


@case("loses-state")
def lossy_object_built_in_each_process(job, folder, patch):
    class Buffer:
        def __init__(self):
            self.memory = ctypes.create_string_buffer(b"text")
            self.address = ctypes.addressof(self.memory)

        def __del__(self):
            self.address = None

    job.part = Buffer()
    yield "job.part = torchferry.per_process("
    job.part = torchferry.per_process(Buffer)
    yield lambda job: ctypes.string_at(job.part.address), b"text"


@case("notebook-magic")
def magic_moved_out(job, folder, patch):
    job.part = lambda: get_ipython().run_line_magic("time", "x = 1")  # noqa: F821  (what IPython makes of the line)
    yield "move `%time` out of the function"
    job.part = lambda: 1
    yield lambda job: job.part(), 1


@case("unpack-failed")
def made_in_the_worker(job, folder, patch):
    job.part = Homesick()
    yield "make it in the worker"
    job.part = Homesick
    yield lambda job: job.part().maker == os.getpid(), True


@pytest.fixture(autouse=True)
def registrations_undone():
    before = dict(_context.process.state(registry.Registrations))
    yield
    _context.process.state(registry.Registrations).clear()
    _context.process.state(registry.Registrations).update(before)


@pytest.mark.parametrize("name", CASES)
def test_the_fix_works(name, tmp_path, monkeypatch):
    code, path, send, make_story = CASES[name]
    job = Holder()
    with contextlib.closing(make_story(job, tmp_path, monkeypatch)) as story:
        phrase = next(story)
        with pytest.raises(torchferry.CrossingError) as caught:
            send(job)
        [problem] = caught.value.report.problems
        assert (problem.path, problem.code) == (path, code)
        assert phrase in problem.fix
        probe, answer = next(story)
        assert cross(job, probe) == answer
        assert next(story, None) is None


@pytest.mark.parametrize(
    ("make", "probe", "answer"), [(Engine, lambda part: part.gain, 2), (running, list, [1, 2])], ids=["owner", "itself"]
)
def test_the_alternative_is_code_that_works(make, probe, answer):
    job = {"model": nn.Sequential(nn.ReLU())}
    job["model"][0].part = make()
    [problem] = torchferry.explain(job, name="job").problems
    exec(problem.alternative, {"job": job, "torchferry": torchferry})
    assert cross(job, lambda job: probe(job["model"][0].part)) == answer


def test_every_code_has_a_page_and_a_case():
    source = "".join(file.read_text() for file in pathlib.Path(torchferry.__file__).parent.rglob("*.py"))
    raised = set(re.findall(r'Refusal\(\s*"([a-z-]+)"', source))
    folder = pathlib.Path(__file__).parents[2] / "docs" / "problems"
    pages = {page.stem for page in folder.glob("*.md")} - {"README"}
    assert raised <= pages
    assert pages == {code for code, *_ in CASES.values()} | PLAIN_ONLY
    assert set(re.findall(r"\]\(([a-z-]+)\.md\)", (folder / "README.md").read_text())) == pages
