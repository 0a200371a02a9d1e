"""What a model keeps in native code comes back, or else its owner stays whole and is named."""

import array
import io
import itertools
import threading

import numpy as np
import pytest
from torch import nn

from tests.cluster.support import as_tasks
from torchferry import WriteBackWarning, launch

pytestmark = pytest.mark.filterwarnings("error::torchferry.FerryWarning")


def holding(**attributes):
    vars(model := nn.Linear(1, 1)).update(attributes)
    return model


#: How to make a value, how to change it in place, and how to read it.
CHANGES = {
    "bytearray": (lambda: bytearray(2), lambda each: each.extend(b"ab"), bytes),
    "array": (lambda: array.array("i", [0]), lambda each: each.append(3), list),
    "text": (io.StringIO, lambda each: each.write("line"), lambda each: (each.getvalue(), each.tell())),
    "iterator": (lambda: iter([1, 2, 3]), next, list),
    "masked": (lambda: np.ma.array([1, 2]), lambda each: each.__setitem__(0, np.ma.masked), np.ma.MaskedArray.tolist),
    "objects": (lambda: np.array([None, "a"]), lambda each: each.fill("b"), list),
}


def test_a_change_in_place_reaches_the_callers_own_object(start):
    def change_all(model):
        for name, (_, change, _) in CHANGES.items():
            change(model.values[name])

    ours, expected = ({name: make() for name, (make, _, _) in CHANGES.items()} for _ in range(2))
    change_all(holding(values=expected))
    launch(change_all, holding(values=dict(ours)), nprocs=2)
    for name, (_, _, read) in CHANGES.items():
        assert read(ours[name]) == read(expected[name]), name


def test_a_tokenizer_gets_the_words_that_the_ranks_have_added():
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    launch(lambda model: model.tokenizer.add_tokens(["new"]), holding(tokenizer=tokenizer), nprocs=2)
    assert tokenizer.token_to_id("new") == 1


def test_a_table_is_named_if_it_is_changed_in_place_and_not_if_it_is_read():
    import pandas

    model = holding(table=pandas.DataFrame({"loss": [1.0, 2.0], "step": [1, 2]}, index=["a", "b"]))
    assert launch(lambda model: (model.table.loc["b", "loss"], model.table.values.sum()), model) == [(2, 6)]
    with pytest.warns(WriteBackWarning, match=r"model\.table: It keeps state in native code"):
        launch(lambda model: model.table.insert(0, "score", 3), model)
    assert list(model.table) == ["loss", "step"]


class Simulator:
    def __init__(self, engine, settings):
        self.engine, self.settings, self.positions, self.generator = engine, settings, [], np.random.default_rng(0)

    def step(self):
        self.positions.append(next(self.engine) + self.generator.random())


class Limited:
    def __init__(self, simulator):
        self.simulator, self.steps = simulator, 0


def agent(engine):
    settings = {"rate": 1}
    return holding(settings=settings, parts={"best": 0, "world": Limited(Simulator(engine, settings))})


def play(model):
    world = model.parts["world"]
    world.simulator.step()
    world.steps += 1
    model.parts["best"] = model.settings["rate"] = 5
    nn.init.constant_(model.weight, 7)


@pytest.mark.parametrize("make", [itertools.count, lambda: (n for n in range(9))], ids=["readable", "unreadable"])
def test_a_simulator_stays_whole_and_the_rest_of_the_model_comes_back(make):
    with pytest.warns(WriteBackWarning, match=r"model\.parts\['world'\]: It keeps state in native code"):
        launch(play, model := agent(make()), nprocs=2)
    assert (model.weight.item(), model.parts["best"], model.settings) == (7, 5, {"rate": 5})
    (fresh := Simulator(make(), None)).step()
    (world := model.parts["world"]).simulator.step()
    assert (world.steps, world.simulator.positions) == (0, fresh.positions)


def test_a_simulator_that_is_not_used_is_not_named():
    launch(lambda model: nn.init.ones_(model.weight), model := agent(n for n in range(9)), nprocs=2)
    assert model.weight.item() == 1


def test_a_lock_does_not_hold_back_the_object_around_it():
    def count(model):
        with model.counter.simulator:
            model.counter.steps += 1

    launch(count, model := holding(counter=Limited(threading.Lock())), nprocs=2)
    assert model.counter.steps == 1


def test_in_a_job_each_process_keeps_its_own_simulator_whole():
    def script():
        launch(play, model := agent(n for n in range(9)))
        world = model.parts["world"]
        return world.steps, len(world.simulator.positions), next(world.simulator.engine), model.weight.item()

    assert as_tasks(script) == [(1, 1, 1, 7)] * 2
