"""Objects of libraries that no adapter knows: inherited where that is safe, and else refused with a fix that works."""

import ctypes
import functools
import os
import types

import gymnasium
import pytest
import rtree
import sqlalchemy
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from lxml import etree

import torchferry
from tests.native import Engine, library
from tests.support import alone, cross

launch = functools.partial(torchferry.launch, nprocs=2, device="cpu")


def index(folder):
    made = rtree.index.Index()
    made.insert(7, (0, 0, 1, 1))
    return made


def engine(folder):
    made = sqlalchemy.create_engine(f"sqlite:///{folder}/rows.db")
    with made.connect():
        return made


def environment(folder):
    class Seeded(CartPoleEnv, gymnasium.utils.EzPickle):
        __module__ = gymnasium.__name__  # as the Box2D and MuJoCo environments are made

        def __init__(self):
            gymnasium.utils.EzPickle.__init__(self)
            super().__init__()

    made = gymnasium.wrappers.TimeLimit(Seeded(), 10)
    made.reset(seed=3)
    return made


#: How to make it, how to use it, and the code of the refusal.
CASES = {
    "lxml": (lambda folder: etree.fromstring("<a unit='um'/>"), lambda part: part.get("unit"), "native-handle"),
    "rtree": (index, lambda part: list(part.intersection((0, 0, 1, 1))), "loses-state"),
    "sqlalchemy": (engine, lambda part: part.connect().exec_driver_sql("select 1").scalar(), None),
    "gymnasium": (environment, lambda part: part.reset()[0].tolist(), "loses-state"),
}


@pytest.mark.parametrize("fix", ["fix", "alternative"])
@pytest.mark.parametrize("name", CASES)
def test_the_outermost_object_is_named_and_each_printed_fix_works(name, fix, tmp_path):
    make, use, code = CASES[name]
    job = types.SimpleNamespace(part=make(tmp_path))
    [problem] = torchferry.explain(job, name="job").problems
    assert problem.path == "job.part" and problem.code == (code or problem.code)
    names = {"job": job, "torchferry": torchferry, "a_function_that_makes_it": functools.partial(make, tmp_path)}
    exec(getattr(problem, fix).partition(", so that")[0], names)
    assert cross(job, lambda job: use(job.part)) == use(make(tmp_path))


@alone
def test_they_are_inherited_where_that_is_safe(tmp_path):
    parts = {name: make(tmp_path) for name, (make, *_) in CASES.items()}
    expected = {name: use(make(tmp_path)) for name, (make, use, _) in CASES.items()}
    assert launch(lambda: {name: CASES[name][1](part) for name, part in parts.items()}) == [expected] * 2
    one = torch.utils.data.DataLoader(
        [index(tmp_path)],
        num_workers=1,
        collate_fn=lambda batch: len(batch[0]),
        multiprocessing_context=torchferry.get_context(),
    )
    assert list(one) == [1]


class StartsAgain(Engine):
    def __getstate__(self):
        return {"label": None}

    def __setstate__(self, state):
        self.__init__()


class SavesItsGain(Engine):
    def __reduce__(self):
        return type(self), (self.gain,)


class OpensItsFile(Engine):
    def __init__(self, path=__file__):
        super().__init__()
        self.path = path

    def __reduce__(self):
        return type(self), (self.path,)


@pytest.mark.needs("compiler")
@alone
def test_a_class_that_may_lose_its_handle_is_whole_in_a_fork():
    assert cross(StartsAgain(5), lambda engine: engine.gain) == 5


@pytest.mark.needs("compiler")
@pytest.mark.usefixtures("without_forks")
def test_a_class_that_may_lose_its_handle_is_named_in_a_warning():
    with pytest.warns(UserWarning, match="`engine` may not arrive whole. Its own pickling leaves out `handle`"):
        assert cross(StartsAgain(5), lambda engine: engine.gain) == 2
    assert [note.code for note in torchferry.explain(StartsAgain(5)).notes] == ["may-lose-state"]


@pytest.mark.needs("compiler")
@pytest.mark.filterwarnings("error::UserWarning")
@alone
def test_only_a_class_that_saves_nothing_in_place_of_its_handle_needs_a_fork():
    def is_forked(engine):
        return engine.pid() != os.getpid()

    assert launch(lambda engine: engine.gain, StartsAgain(5)) == [5, 5]
    assert launch(is_forked, SavesItsGain(5)) == launch(is_forked, OpensItsFile()) == [False, False]


@pytest.mark.needs("compiler")
def test_an_address_in_an_integer_is_not_copied():
    class Bare:
        def __init__(self):
            self.handle = ctypes.cast(library().engine_new(1), ctypes.c_void_p).value

        def __del__(self):
            library().engine_free(ctypes.cast(self.handle, library().engine_free.argtypes[0]))

    [problem] = torchferry.explain([Bare()], name="job").problems
    assert (problem.path, problem.code) == ("job[0]", "loses-state")


def test_an_attribute_that_a_class_leaves_out_is_a_note():
    class Forgetful:
        def __init__(self):
            self.size, self.count = [1], [2]

        def __getstate__(self):
            return {"size": self.size}

    [note] = torchferry.explain(Forgetful()).notes
    assert (note.code, note.reason) == ("left-behind", "Its own pickling leaves out `count`.")
