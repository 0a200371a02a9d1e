import copy
import hashlib
import os

import pytest
import torch
from torch import nn

import torchferry
from tests.diagnosis.things import Holder, raw_pointer, running
from tests.native import Engine
from tests.support import _probe_in_loader_worker, _Probing


def launch(fn, *args, unsendable, nprocs=1, **options):
    return torchferry.launch(fn, *args, nprocs=nprocs, device="cpu", unsendable=unsendable, **options)


def model_with(**attributes):
    model = nn.Linear(1, 1)
    vars(model).update(attributes)
    return model


def test_proxy_leaves_the_owner_at_home_and_sends_the_rest(caplog):
    def work(model):
        engine = model.preview.engine
        with pytest.raises(ValueError, match="nothing to scale"):
            engine.scale(torch.ones(0))
        scaled = [engine.scale(torch.ones(1)).item() for _ in range(5)]
        return scaled, engine.pid(), type(model), engine is model.again[0]

    engine = Engine(3.0)
    model = model_with(preview=Holder(engine=engine), again=[engine])
    assert launch(work, model, unsendable="proxy", nprocs=2) == [([3.0] * 5, os.getpid(), nn.Linear, True)] * 2
    assert engine.calls() == 10
    assert model.preview.engine is engine
    assert 'unsendable="proxy" proxied model.again[0]' in caplog.text


def test_what_has_methods_of_its_own_is_proxied_itself():
    def work(job):
        job.digest.update(b"a")
        return list(job.rows), type(job)

    job = Holder(rows=running(), digest=hashlib.md5())
    assert launch(work, job, unsendable="proxy") == [([1, 2], Holder)]
    assert job.digest.digest() == hashlib.md5(b"a").digest()


class Handle:
    def __init__(self):
        self.address = raw_pointer()


class Wrapper:
    def __init__(self):
        self.handles = {"main": Handle()}

    def pid(self):
        return os.getpid()


def test_the_owner_is_the_nearest_object_with_methods():
    assert launch(lambda wrapper: wrapper.pid(), Wrapper(), unsendable="proxy") == [os.getpid()]


def test_a_bound_method_of_the_owner_runs_at_home():
    job = Holder(scale=Engine(3.0).scale)
    assert launch(lambda job: job.scale(torch.ones(1)).item(), job, unsendable="proxy") == [3.0]


@pytest.mark.parametrize("unsendable", ["proxy", "drop"])
def test_a_model_that_holds_a_pointer_still_trains_in_the_rank(unsendable):
    def work(model):
        nn.init.ones_(model.weight)
        with pytest.raises(RuntimeError, match=r"`model\.context` is used here"):
            model.context[0]

    model = model_with(context=raw_pointer())
    launch(work, model, unsendable=unsendable, write_back=True)
    assert model.weight.item() == 1


def test_an_owner_that_holds_the_model_crosses_and_one_that_points_back_at_it_stays():
    experiment = Wrapper()
    experiment.model = model_with(part=Wrapper())
    experiment.model.part.model = experiment.model
    [(outer, inner)] = launch(lambda it: (it.pid(), it.model.part.pid()), experiment, unsendable="proxy")
    assert outer != inner == os.getpid()


def test_the_object_whose_method_is_launched_is_not_left_at_home():
    assert launch(Wrapper().pid, unsendable="proxy") != [os.getpid()]


def test_a_dropped_owner_raises_on_any_use_and_names_its_path():
    uses = [lambda x: x.scale, lambda x: x(), lambda x: x[0], lambda x: x + 1, len, iter, bool]
    uses += [lambda x: hasattr(x, "gain"), lambda x: setattr(x, "gain", 1)]

    def work(model):
        for use in uses:
            with pytest.raises(RuntimeError, match=r"`model\.preview\.engine` is used here, but was not sent"):
                use(model.preview.engine)
        return model(torch.ones(1)).shape, str(copy.deepcopy(model).preview.engine)

    [(shape, text)] = launch(work, model_with(preview=Holder(engine=Engine())), unsendable="drop")
    assert shape == (1,)
    assert "model.preview.engine" in text


@pytest.mark.parametrize("unsendable", ["proxy", "drop"])
def test_what_was_left_is_still_usable_when_it_comes_back(unsendable):
    [returned] = launch(lambda job: job, Holder(engine=Engine(3.0)), unsendable=unsendable)
    assert returned.engine.gain == 3.0


def test_stand_ins_cross_again():
    def probe(engine):
        try:
            return engine.pid()
        except RuntimeError as error:
            return str(error)

    assert launch(_probe_in_loader_worker, _Probing(Engine(), probe), unsendable="proxy") == [os.getpid()]
    assert "`dataset.obj`" in launch(_probe_in_loader_worker, _Probing(Engine(), probe), unsendable="drop")[0]


def test_the_drop_ins_follow_install():
    engine = Engine()
    with torchferry.install(unsendable="proxy"):
        torch.multiprocessing.spawn(lambda rank, engine: engine.scale(torch.ones(1)), (engine,), nprocs=2)
    assert engine.calls() == 2


class Unwilling(nn.Linear):
    def __getstate__(self):
        raise RuntimeError("no")


@pytest.mark.parametrize("unsendable", ["proxy", "drop"])
def test_a_model_is_never_left_behind(unsendable):
    with pytest.raises(torchferry.CrossingError) as caught:
        launch(lambda model, rows: None, Unwilling(1, 1), running(), unsendable=unsendable)
    assert [(problem.path, problem.alternative) for problem in caught.value.report.problems] == [("model", "")]


@pytest.mark.parametrize("value", ["ignore", None, True, ["drop"]])
def test_a_bad_value_is_refused_even_if_all_would_cross(value):
    with pytest.raises(ValueError, match='unsendable must be "error", "proxy" or "drop"'):
        launch(print, unsendable=value)
