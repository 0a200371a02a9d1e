"""The same report from every way of crossing."""

import functools
import os
import sys
import types

import pytest
import torch
from torch import nn

import torchferry
from tests.diagnosis.things import Holder, Homesick, running
from tests.native import Engine
from torchferry._pickling.pack_context import Route
from torchferry._sending import checked
from torchferry.testing import assert_crosses


def problems_of(call, *args, **kwargs):
    with pytest.raises(torchferry.CrossingError) as caught:
        call(*args, **kwargs)
    return [(problem.path, problem.code) for problem in caught.value.report.problems]


@pytest.mark.usefixtures("without_forks")
def test_launch_names_all_culprits_from_the_parameters():
    rows = running()

    def train(model, options):
        return rows

    assert problems_of(torchferry.launch, train, Holder(rows=running()), {"more": [running()]}) == [
        ("model.rows", "generator"),
        ("options['more'][0]", "generator"),
        ("train.__closure__[0].cell_contents", "generator"),
    ]


@pytest.mark.usefixtures("without_forks")
def test_spawn_skips_the_rank():
    assert problems_of(torchferry.spawn, lambda rank, job: None, ([running()],)) == [("job[0]", "generator")]


@pytest.mark.usefixtures("without_forks")
def test_a_process_and_its_subclass():
    context = torchferry.get_context()
    process = context.Process(target=lambda job: None, kwargs={"job": [running()]})
    process.extra = running()
    assert sorted(problems_of(process.start)) == [("job[0]", "generator"), ("process.extra", "generator")]


@pytest.mark.usefixtures("without_forks")
def test_a_loader():
    dataset = torch.utils.data.TensorDataset(torch.ones(2))
    dataset.rows = running()
    loader = torch.utils.data.DataLoader(dataset, num_workers=1, multiprocessing_context=torchferry.get_context())
    assert problems_of(iter, loader) == [("dataset.rows", "generator")]


def test_a_result():
    with pytest.raises(torchferry.CrossingError, match="cannot be sent back") as caught:
        torchferry.launch(lambda: {"rows": running()}, nprocs=2, device="cpu")
    [problem] = caught.value.report.problems
    assert problem.path == "result['rows']"
    assert "proxy" not in problem.fix + problem.alternative


def refuse_elsewhere(maker):
    if maker != os.getpid():
        raise ValueError("no licence on this process")


class Constructed:
    def __reduce__(self):
        return refuse_elsewhere, (os.getpid(),)


class NoArguments:
    def __init__(self):
        raise ValueError("no licence on this process")

    def __reduce__(self):
        return NoArguments, ()


class Inside:
    """What fails is an object that exists only while it is pickled."""

    def __reduce__(self):
        return Holder, (), {"part": Constructed(), "other": nn.ReLU}


class Around:
    def __init__(self):
        self.inner = Homesick(stubborn=False)

    def __setstate__(self, state):
        raise ValueError("no licence on this process")


@torchferry.rebuildable
class Licensed(Engine):
    def __init__(self, maker):
        super().__init__()
        refuse_elsewhere(maker)


@pytest.mark.parametrize(
    "make",
    [Homesick, Constructed, lambda: object.__new__(NoArguments), Inside, Around, lambda: Licensed(os.getpid())],
)
def test_a_failure_while_unpacking_names_its_path(make):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[1].parts = [Homesick(stubborn=False), make(), Homesick(stubborn=False)]
    with pytest.raises(torchferry.CrossingError, match="ValueError: no licence on this process") as caught:
        torchferry.launch(lambda model, bulk: None, model, bytes(10**6), nprocs=2, device="cpu")
    [problem] = caught.value.report.problems
    assert (problem.path, problem.code) == ("model[1].parts[1]", "unpack-failed")
    assert isinstance(caught.value.__cause__, ValueError)


def test_unpacking_fails_alike_on_both_starts_and_deep_down(start):
    job = Homesick()
    for _ in range(1000):
        job = Holder(inner=job)
    assert problems_of(torchferry.launch, lambda job: None, job) == [("job" + ".inner" * 1000, "unpack-failed")]


def test_unpacking_fails_in_spawn():
    job = Holder(tensor=torch.ones(2), sick=Homesick())
    assert problems_of(torchferry.spawn, lambda rank, job: None, (job,), 2) == [("job.sick", "unpack-failed")]


def test_unpacking_fails_beside_a_dropped_object():
    job = Holder(engine=Engine(), sick=Homesick())
    assert problems_of(torchferry.launch, lambda job: None, job, unsendable="drop") == [("job.sick", "unpack-failed")]


def test_unpacking_fails_in_a_process(capfd):
    process = torchferry.get_context().Process(target=lambda job: None, args=({"sick": Homesick()},))
    process.start()
    process.join()
    assert process.exitcode == 1
    assert "job['sick']    Homesick    [unpack-failed]" in capfd.readouterr().err
    process.close()


def test_unpacking_fails_in_an_attribute_of_a_process(capfd):
    process = torchferry.get_context().Process()
    process.sick = Homesick()
    process.start()
    process.join()
    assert "process.sick    Homesick    [unpack-failed]" in capfd.readouterr().err
    process.close()


def test_a_message():
    with pytest.raises(torchferry.CrossingError, match=r"message\['rows'\]"):
        torchferry.get_context().SimpleQueue().put({"rows": running()})


@pytest.mark.usefixtures("without_forks")
def test_a_module_that_the_worker_cannot_import(tmp_path, monkeypatch):
    source = f"import os\nassert os.getpid() == {os.getpid()}, 'not here'\nclass Thing: pass\n"
    (tmp_path / "only_here.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "only_here", __import__("only_here"))
    job = Holder(thing=sys.modules["only_here"].Thing())
    assert problems_of(torchferry.launch, lambda job: None, job) == [("type(job.thing)", "unpack-failed")]


def test_a_result_that_does_not_unpack_names_its_class():
    with pytest.raises(torchferry.CrossingError, match=r"Homesick +\[unpack-failed\]"):
        torchferry.launch(Homesick)


def test_a_payload_that_has_changed_since_is_not_given_a_wrong_path():
    job = [Around(), Around()]
    with pytest.raises(torchferry.CrossingError) as caught:
        torchferry.loads(torchferry.dumps(job))
    explain = functools.partial(checked.explain_unpacking, caught.value, job, Route.BYTES, lambda: {"job": job})
    assert explain().report.problems[0].path == "job[0]"
    job.insert(0, Around())
    assert explain().report.problems[0].path == ""


def test_what_before_raises_passes_through():
    calls = []

    def before():
        calls.append(1)
        raise KeyError("the script's own")

    payload = checked.pack([1], Route.LAUNCH, dict)
    with pytest.raises(KeyError, match="the script's own"):
        checked.unpack_file([os.dup(payload.file.fileno())], before=before)
    payload.close()
    assert calls == [1]


def test_assert_crosses_returns_the_copy():
    copy = assert_crosses(types.SimpleNamespace(double=lambda x: 2 * x))
    assert copy.double(2) == 4


@pytest.mark.parametrize("make", [running, Homesick])
def test_assert_crosses_fails_on_either_side(make):
    with pytest.raises(AssertionError, match=r"obj\['part'\]") as caught:
        assert_crosses({"part": make()})
    assert isinstance(caught.value, torchferry.CrossingError)
