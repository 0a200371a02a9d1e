import collections
import dataclasses
import functools
import hashlib
import itertools
import pickle
import queue
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import torchferry
from tests.diagnosis.things import Holder, blamed, raw_pointer, running
from torchferry._diagnosis.paths import Paths
from torchferry._sending import checked
from torchferry._state import main_script
from torchferry._util.walk import Walk

Pair = collections.namedtuple("Pair", "left right")


class Slotted:
    __slots__ = ("__private", "public", "unset")

    def __init__(self, public=None, private=None):
        self.public, self.__private = public, private


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object

    def method(self):
        pass


class Renames:
    def __init__(self, value):
        self.values = [value]

    def __getstate__(self):
        return {"version": 2, "payload": tuple(self.values)}


class ByArguments:
    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return ByArguments, (self.value,)


class Shadowed:
    def __init__(self, value):
        vars(self)["value"] = value

    @property
    def value(self):
        raise AssertionError("a property was run")


class Forwards:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Mapped(dict):
    def __getitem__(self, key):
        raise AssertionError("__getitem__ was run")


def capturing(value):
    return lambda: value


def with_default(value):
    return lambda rows=value: rows


def with_keyword_default(value):
    return lambda *, rows=value: rows


def with_global(value):
    return eval("lambda: rows", {"rows": value})


def with_class_attribute(value):
    return type("Local", (), {"shared": value})()


def in_module(value):
    module = nn.Linear(1, 1)
    module.context = value
    return module


def in_array(value):
    array = np.empty((2, 2), object)
    array[1, 0] = value
    return array


def on_tensor(value):
    tensor = torch.ones(2)
    tensor.source = value
    return tensor


def in_queue(value):
    waiting = queue.Queue()
    waiting.put(value)
    return waiting


HIDING_PLACES = {
    "job[1]": lambda x: [0, x],
    "job[0]": lambda x: collections.deque([x]),
    "job[2]": lambda x: collections.UserList([0, 1, x]),
    "job['train']": lambda x: {"train": x},
    "job[('a', 1)]": lambda x: collections.OrderedDict({("a", 1): x}),
    "job[None]": lambda x: collections.defaultdict(list, {None: x}),
    "job['user']": lambda x: collections.UserDict(user=x),
    "job['view']": lambda x: types.MappingProxyType({"view": x}),
    'job["it\'s\\n"]': lambda x: {"it's\n": x},
    "list(job.values())[1]": lambda x: {1: 0, Frozen(1): x},
    "dict.__getitem__(job, 'key')": lambda x: Mapped(key=x),
    "job.right": lambda x: Pair(0, x),
    "job.public": Slotted,
    "job._Slotted__private": lambda x: Slotted(private=x),
    "job.value": Frozen,
    "job.values[0]": Renames,
    "job.value[0]": lambda x: ByArguments([x]),
    "vars(job)['value']": Shadowed,
    "getattr(job, 'two words')": lambda x: Holder(**{"two words": x}),
    "getattr(job, 'class')": lambda x: Holder(**{"class": x}),
    "job.inner.rows": lambda x: Forwards(Holder(rows=x)),
    "job.args[1]": lambda x: functools.partial(print, 0, x),
    "job.keywords['file']": lambda x: functools.partial(print, file=x),
    "job.__self__.value": lambda x: Frozen(x).method,
    "job.__closure__[0].cell_contents": capturing,
    "job.__defaults__[0]": with_default,
    "job.__kwdefaults__['rows']": with_keyword_default,
    "job.__globals__['rows']": with_global,
    "type(job).shared": with_class_attribute,
    "job.args[0]": ValueError,
    "job[1].context": lambda x: nn.Sequential(nn.ReLU(), in_module(x)),
    "job.named.context": lambda x: nn.Sequential(collections.OrderedDict(named=in_module(x))),
    "job[0].context": lambda x: nn.ModuleList([in_module(x)]),
    "job['head'].context": lambda x: nn.ModuleDict({"head": in_module(x)}),
    "job[1, 0]": in_array,
    "job.source": on_tensor,
    "job.queue[0]": in_queue,
}


@pytest.mark.parametrize("path", HIDING_PLACES)
def test_a_path_is_what_a_user_would_type(path):
    culprit = running()
    job = HIDING_PLACES[path](culprit)
    assert blamed(job) == [path]
    assert eval(path, {"job": job}) is culprit


@pytest.mark.parametrize("hide", [lambda x: {x}, lambda x: frozenset({1, x}), lambda x: {x: 1}])
def test_members_of_sets_and_keys_have_paths(hide):
    job = hide(culprit := running())
    [path] = blamed(job)
    assert eval(path, {"job": job}) is culprit


def grow(rng, depth, culprits, made):
    """A random graph, with sharing and cycles."""
    if depth == 0 or rng.random() < 0.1:
        if rng.random() < 0.3:
            culprits.append(rng.choice([running, raw_pointer, hashlib.md5])())
            return culprits[-1]
        return rng.choice([1, "text", None, torch.ones(1), threading.Lock(), *made])
    if rng.random() < 0.5:
        return rng.choice(list(HIDING_PLACES.values()))(grow(rng, depth - 1, culprits, made))
    made.append(holder := Holder())
    for name in rng.sample("abcdef", rng.randint(1, 3)):
        setattr(holder, name, grow(rng, depth - 1, culprits, made))
    return holder


def test_in_random_graphs_each_path_gives_that_very_culprit():
    found = 0
    for seed in range(60):
        culprits = []
        job = grow(random.Random(seed), 6, culprits, [])
        problems = torchferry.explain(job, name="job").problems
        named = [id(eval(problem.path, {"job": job})) for problem in problems]
        assert sorted(named) == sorted(map(id, culprits)), f"seed {seed}"
        found += len(named)
    assert found > 60


class Careful:
    def __getstate__(self):
        return {"kept": list(self.kept)}

    @property
    def trainer(self):
        raise AssertionError("a property was run")

    def __repr__(self):
        raise AssertionError("repr was run")


def test_what_getstate_drops_is_not_blamed():
    job = Careful()
    job.dropped, job.kept = running(), [running()]
    assert blamed(job) == ["job.kept[0]"]


def test_of_two_names_for_one_culprit_the_one_that_getstate_keeps_is_given():
    job = Careful()
    job.dropped = running()
    job.kept = [job.dropped]
    assert blamed(job) == ["job.kept[0]"]


def test_the_shortest_way_is_given_and_attributes_come_before_closures():
    rows = running()
    assert blamed(Holder(far=Holder(away=[rows]), near=rows)) == ["job.near"]
    assert blamed(Holder(function=capturing(rows), a=Holder(b=Holder(c=Holder(d=rows))))) == ["job.a.b.c.d"]


def test_a_culprit_that_no_expression_gives_is_blamed_on_its_holder():
    [problem] = torchferry.explain(Holder(rows=itertools.starmap(pow, running()).__iter__()), name="job").problems
    assert problem.path == "job.rows"
    [problem] = torchferry.explain(Holder(rows=enumerate(running())), name="job").problems
    assert (problem.path, problem.kind, problem.code) == ("job.rows", "enumerate", "generator")
    assert "The generator that it holds" in problem.reason


def test_a_weak_reference_is_called():
    target = Frozen(running())
    assert blamed(Holder(reference=weakref.ref(target))) == ["job.reference().value"]


def test_a_captured_variable_is_named_with_its_function_and_line():
    [problem] = torchferry.explain(capturing(hashlib.md5())).problems
    assert "captures the variable `value`" in problem.reason
    assert problem.where.endswith(f"test_paths.py:{capturing.__code__.co_firstlineno + 1}")


def test_a_culprit_deeper_than_the_recursion_limit():
    job = running()
    for _ in range(3000):
        job = Holder(inner=job)
    report = torchferry.explain(job, name="job")
    assert [problem.path for problem in report.problems] == ["job" + ".inner" * 3000]
    assert "job(.inner x 3,000)" in str(report)


@pytest.mark.parametrize("returned", [1, (), (print, [1]), ("print", ()), "no_such_name"])
def test_a_malformed_reduce_is_blamed(returned):
    broken = type("Broken", (), {"__reduce__": lambda self: returned})()
    assert blamed(Holder(fine=[1], broken=broken)) == ["job.broken"]


def test_explaining_changes_nothing(tmp_path):
    with open(tmp_path / "log", "w") as log:
        log.write("buffered")
        job = Holder(rows=running(), tensor=torch.ones(3), log=log, waiting=in_queue(1), items=iter([1, 2]))
        before = job.tensor.data_ptr(), torch.get_rng_state(), repr(main_script.decisions())
        assert blamed(job) == ["job.rows"]
        assert (tmp_path / "log").read_text() == ""
    assert (list(job.rows), job.waiting.qsize(), list(job.items)) == ([1, 2], 1, [1, 2])
    assert (job.tensor.data_ptr(), repr(main_script.decisions())) == (before[0], *before[2:])
    assert torch.equal(torch.get_rng_state(), before[1])


def test_a_report_keeps_nothing_alive():
    job = Frozen(running())
    reference, report = weakref.ref(job), torchferry.explain(job)
    del job
    assert pickle.loads(pickle.dumps(report)) == report
    assert reference() is None


def test_a_name_must_be_text():
    with pytest.raises(TypeError, match="name must be a string"):
        torchferry.explain(1, name=1)


def test_roots_have_the_names_of_the_parameters():
    def train(rank, model, *rest, lr, **options):
        pass

    roots = checked.argument_roots(train, ("m", "a"), {"lr": 1, "seed": 2}, skip=1)
    assert roots == {"model": "m", "rest": ("a",), "lr": 1, "options": {"seed": 2}, "train": train}
    method = Frozen(1).method
    assert checked.argument_roots(method, ()) == {"self": method.__self__, "method": method}
    assert list(checked.argument_roots(nn.Linear(1, 1), (1,))) == ["input", "fn"]
    assert list(checked.argument_roots(lambda fn: fn, (1,))) == ["fn", "fn_"]
    assert list(checked.argument_roots(max, (1, 2))) == ["args", "fn"]


def test_the_objects_of_a_plain_walk_have_paths_too():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1))
    model.line = torch.nn.Identity()
    model.line.stream = stream = iter(())
    model.spare = collections.deque([{"head": torch.nn.ReLU()}])
    walk = Walk({"model": model})
    list(walk)
    numbers = [walk.numbers[id(obj)] for obj in (stream, model[0].weight, model.spare[0]["head"])]
    paths = Paths(walk, numbers)
    assert [str(paths.of(n)) for n in numbers] == ["model.line.stream", "model[0].weight", "model.spare[0]['head']"]
