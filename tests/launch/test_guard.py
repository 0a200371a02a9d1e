"""The warning about changes that have not come back."""

import collections
import dataclasses
import functools
import gc
import io
import multiprocessing
import queue
import re
import threading
import time
import types
import warnings
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.utils import data

import torchferry
from tests.cluster.support import as_tasks
from torchferry import rank


def named(step, *args, **options):
    """What the one warning says, by path."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torchferry.launch(step, *args, nprocs=2, **options)
    said = [each for each in said if issubclass(each.category, torchferry.FerryWarning)]
    messages = [str(each.message) for each in said]
    assert len(messages) <= 1 and all(each.filename == __file__ for each in said), messages
    return dict(re.findall(r"^  (.*?): (.*)$", "".join(messages), re.MULTILINE)) or "".join(messages) or {}


@dataclasses.dataclass
class Stats:
    best: float | None = None
    _steps: int = 0


class Counted:
    made = 0


TOTALS = {"loss": []}
STEP = 0


def test_containers_and_attributes_are_named_in_one_warning():
    def step(history, tally, seen, stats, config, scores):
        history.append(1)
        tally["a"] += 1
        seen.add(3)
        stats.best, stats._steps = 0.9, 1
        config.inner.rate = 0.1
        if rank() == 1:
            scores[777] = 1.5

    config = types.SimpleNamespace(inner=types.SimpleNamespace(rate=1.0), same=1)
    found = named(step, [], collections.Counter(), {1, 2}, Stats(), config, [0.0] * 5000)
    assert found.keys() == {"history", "tally", "seen", "stats.best", "stats._steps", "config.inner.rate", "scores"}
    assert found["history"].endswith("Return it from the function, or wrap it in torchferry.proxy().")


def test_values_that_change_in_place():
    def step(small, large, array, parts, text, waiting):
        small.data[3] = large[123_457] = array[5] = parts["x"][0] = 1
        text.write("a")
        waiting.put(1)

    values = torch.zeros(9), torch.zeros(1 << 20), numpy.zeros(9), {"x": bytearray(2)}, io.StringIO(), queue.Queue()
    found = named(step, *values)
    assert found.keys() == {"small", "large", "array", "parts", "text", "waiting.queue"}


def test_closures_globals_and_classes():
    count = 0

    def note(rows=[]):  # noqa: B006
        rows.append(1)
        TOTALS["loss"].append(1.0)

    def step():
        global STEP
        nonlocal count
        STEP, count = STEP + 1, count + 1
        Counted.made += 1
        note()

    inner = {"note -> TOTALS['loss']", "note.__defaults__[0]"}
    assert named(step).keys() == {f"step -> {name}" for name in ("STEP", "count", "Counted.made", *inner)}


def train(model, optimizer):
    torchferry.ddp(model)(torch.randn(4, 2) + rank()).sum().backward()
    optimizer.step()


def trainee():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    return model, torch.optim.Adam(model.parameters())


@pytest.mark.parametrize("write_back", [None, True, False])
def test_a_model_that_comes_back_or_is_discarded_is_not_named(write_back):
    assert named(train, *trainee(), write_back=write_back) == {}


@pytest.mark.parametrize(
    "result",
    [lambda model: model, lambda model: rank() or {"copy": {k: v.clone() for k, v in model.state_dict().items()}}],
    ids=["itself", "a copy from one rank"],
)
def test_what_is_returned_has_come_back(result):
    def step(model, optimizer, history, other):
        train(model, optimizer)
        history.append(rank())
        other.append("lost")
        return result(model), list(history)

    assert named(step, *trainee(), [], []).keys() == {"other"}


def test_a_value_that_differs_among_the_ranks():
    def step(model):
        model.rows.append(rank())
        model.last = rank() / 2
        model.same += 1
        model.hits += rank()
        if rank() == 0:
            model.saved.append("best.pt")

    class Model(nn.Linear):
        pass

    model = Model(1, 1)
    model.rows, model.last, model.same, model.saved = [], None, 0, []
    model.register_buffer("hits", torch.zeros(()))
    found = named(step, model, write_back=True)
    assert found.keys() == {"model.rows", "model.last", "model.hits"}
    assert found["model.rows"].startswith("You have rank 0's value") and model.rows == [0]


class Loading(data.Dataset):
    def __init__(self):
        self.loaded, self.file, self.reads = {}, None, 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.file, self.reads = self.file or threading.Lock(), self.reads + 1
        return self.loaded.setdefault(index, torch.ones(2))


class Helper:
    def __init__(self):
        self._cache, self._table, self.client, self.model, self.batch = {}, None, None, nn.Linear(2, 1), torch.ones(2)

    @functools.cached_property
    def size(self):
        return 3

    def work(self):
        self._cache[1], self._table, self.client = self.size, [1, 2], threading.Lock()
        self.model, self.batch = torchferry.ddp(self.model), self.batch.clone()


def test_caches_handles_modes_and_shared_memory_are_not_changes(tmp_path):
    def step(helper, dataset, loader, model, shared, arrays, seen):
        helper.work()
        model.eval()(torch.stack([dataset[0], *next(iter(loader))])).sum().backward()
        shared[rank()] = arrays[0][rank()] = arrays[1][rank()] = 1
        seen.append(rank())

    raw = numpy.frombuffer(multiprocessing.get_context("spawn").RawArray("d", 2))
    arrays = raw, numpy.memmap(tmp_path / "file", mode="w+", shape=2)
    loader = data.DataLoader(Loading(), 2, shuffle=True, generator=torch.Generator())
    given = Helper(), Loading(), loader, trainee()[0], torch.zeros(2).share_memory_(), arrays, torchferry.proxy([])
    assert named(step, *given) == {}
    assert raw.all()


def test_results_that_were_none_are_named_and_facts_about_the_rank_are_not():
    class Run:
        def __init__(self):
            self.table = self._best = self.rank = self.started = None
            self.epoch, self.generator = 0, numpy.random.default_rng()

        def fit(self):
            self.table, self._best, self.epoch = numpy.ma.array([1]), self.generator.random(), 1
            self.rank, self.started = rank(), time.time()
            return rank()  # in one rank, that happens to equal the epoch

    assert named(Run().fit).keys() == {"self.table", "self._best", "self.epoch"}


def test_a_few_rows_of_a_large_table_are_enough():
    assert named(lambda table: table.data[::33].zero_().numel(), torch.ones(30_000, 16)).keys() == {"table"}


def test_odd_values_do_not_fail_a_run():
    def step(model, values):
        values["huge"] += 1

    model = nn.Linear(1, 1)
    model.ragged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    values = {"huge": 10**5000, (1, 2): torch.eye(2).to_sparse(), None: numpy.zeros(2, [("a", "i4")])}
    assert named(step, model, values, write_back=True).keys() == {"values"}


def test_a_replay_buffer_is_no_cache():
    buffer, agent = Loading(), types.SimpleNamespace(memory=[])
    buffer.steps = collections.deque()
    found = named(lambda buffer, agent: buffer.steps.append(1) or agent.memory.append(1), buffer, agent)
    assert found.keys() == {"buffer.steps", "agent.memory"}


def test_it_keeps_no_layer_or_tensor_alive():
    def step(model, holder):
        references = [weakref.ref(each) for each in (model[0].weight, model[1], holder["big"])]
        model[0].weight = model[1] = holder["big"] = None
        gc.collect()
        assert [reference() for reference in references] == [None] * 3

    assert named(step, trainee()[0], {"big": torch.ones(9)}, write_back=False).keys() == {"holder"}


def test_under_srun_only_what_is_undone_is_lost():
    def step(model, optimizer, history):
        train(model, optimizer)
        history.append(1)
        model.rows.append(rank())

    def script():
        (given := trainee())[0].rows = []
        return [set(named(step, *given, [], write_back=write_back)) for write_back in (False, None)]

    assert as_tasks(script) == [[set(), {"model.rows"}]] * 2
