"""`rebuildable`, `per_process` and `proxy`, on a C library's opaque pointer."""

import collections.abc
import copy
import ctypes
import dataclasses
import gc
import importlib
import inspect
import io
import json
import os
import pickle
import sys
import textwrap
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch

import torchferry
from tests import native
from tests.support import cross, cross_twice
from torchferry import _context
from torchferry._pickling import registry

pytestmark = pytest.mark.usefixtures("fork_and_template")


@pytest.fixture(autouse=True)
def forget_registrations():
    """Every later launch would send the classes of these tests."""
    before = dict(_context.process.state(registry.Registrations))
    yield
    _context.process.state(registry.Registrations).clear()
    _context.process.state(registry.Registrations).update(before)


@pytest.fixture
def Engine():
    @torchferry.rebuildable
    class Engine(native.Engine):
        pass

    return Engine


def copy_of(obj):
    return torchferry.loads(torchferry.dumps(obj))


def use(engine):
    return engine.scale(torch.ones(1)).item(), engine.pid() == os.getpid()


def test_all_three_cross_twice(Engine, start):
    engines = Engine(3), torchferry.per_process(lambda: native.Engine(4)), torchferry.proxy(native.Engine(5))
    assert [use(engine) for engine in engines] == [(3, True), (4, True), (5, True)]
    assert cross_twice(engines, lambda engines: list(map(use, engines))) == [(3, True), (4, True), (5, False)]
    assert [engine.calls() for engine in engines] == [1, 1, 2]


def test_all_three_come_back_and_are_noted(Engine):
    engines = Engine(3), torchferry.per_process(lambda: native.Engine(4)), torchferry.proxy(native.Engine(5))
    returned = cross(engines, lambda engines: engines)
    assert [use(engine) for engine in returned] == [(3, True), (4, True), (5, True)]
    assert type(returned[0]) is Engine and returned[2] is engines[2]
    assert [torchferry.explain(engine).notes[0].code for engine in engines] == ["rebuilt", "rebuilt", "proxied"]


def test_all_three_work_in_a_forked_loader_worker(Engine):
    def in_rank(engines):
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        use(engines[1])
        [seen] = torch.utils.data.DataLoader([0], collate_fn=lambda _: list(map(use, engines)), **options)
        return seen

    engines = Engine(3), torchferry.per_process(lambda: native.Engine(4)), torchferry.proxy(native.Engine(5))
    assert cross(engines, in_rank) == [(3, False), (4, True), (5, False)]


def test_someone_elses_class_is_recorded_in_workers_too(tmp_path, monkeypatch, without_forks):
    (tmp_path / "their_engines.py").write_text("from tests import native\nclass Engine(native.Engine): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    from their_engines import Engine

    early = Engine()
    assert torchferry.rebuildable(torchferry.rebuildable(Engine)) is Engine
    assert "before its class became rebuildable" in torchferry.explain(early).problems[0].reason
    assert use(cross(None, lambda _: Engine(gain=6))) == (6, True)
    assert list(inspect.signature(Engine).parameters) == ["gain"]


def test_a_subclass_is_rebuilt_by_its_own_constructor(Engine):
    class Loud(Engine):
        def __init__(self, decibels):
            super().__init__()
            self.gain = 10 ** (decibels / 20)

    @dataclasses.dataclass
    class Named(Engine):
        name: str

        def __post_init__(self):
            super().__init__(len(self.name))

    loud, named = cross((Loud(20), Named("abc")), lambda both: both)
    assert (loud.gain, named.gain, named.name) == (10, 3, "abc")


def test_what_has_changed_since_the_constructor_crosses_but_no_address():
    @torchferry.rebuildable
    class Tracker(native.Engine):
        def __init__(self, options):
            super().__init__(options.pop("gain"))
            self.history, self.steps, self.gone, self.later = [], 0, 1, None
            self.buffer = np.zeros(2, "float32")
            self.address = self.buffer.ctypes.data

    tracker = Tracker({"gain": 3})
    tracker.history.append(1)
    tracker.buffer[:], tracker.steps, tracker.added = 2, 4096, "new"
    old, tracker.handle = tracker.handle, native.library().engine_new(9)
    tracker.later = ctypes.cast(old, ctypes.c_void_p).value
    del tracker.gone
    assert "handle, later" in torchferry.explain(tracker).notes[0].reason

    def probe(tracker):
        native.library().engine_scale(tracker.handle, tracker.address, 2)
        return (
            tracker.buffer.tolist(),
            tracker.history,
            tracker.steps,
            tracker.added,
            tracker.later,
            hasattr(tracker, "gone"),
        )

    assert cross_twice(tracker, probe) == ([6, 6], [1], 4096, "new", None, False)


def test_a_rebuilt_module_keeps_its_weights_and_its_optimizer():
    @torchferry.rebuildable
    class Head(torch.nn.Linear):
        def __init__(self):
            super().__init__(2, 1)
            self.norm, self.handle = torch.nn.BatchNorm1d(1), native.library().engine_new(2)

    head = Head().eval()
    arrived, optimizer = copy_of((head, torch.optim.SGD(head.parameters())))
    torch.testing.assert_close(arrived.state_dict(), head.state_dict())
    assert list(map(id, arrived.parameters())) == list(map(id, optimizer.param_groups[0]["params"]))
    assert not arrived.training and ctypes.addressof(arrived.handle[0]) != ctypes.addressof(head.handle[0])


def test_arguments_may_lead_back_to_the_object():
    @torchferry.rebuildable
    class Part(native.Engine):
        def __init__(self, owner):
            super().__init__(owner.gain)
            self.owner = owner

    owner = types.SimpleNamespace(gain=7)
    owner.part = Part(owner)
    arrived = copy_of(owner)
    assert arrived.part.gain == 7 and arrived.part.owner is arrived
    part = weakref.ref(owner.part)
    del owner
    gc.collect()
    assert part() is None


def test_arguments_are_taken_as_they_were():
    @torchferry.rebuildable
    class Configured(native.Engine):
        def __init__(self, options):
            super().__init__(options["gain"])

    options = {}
    engines = [Configured(options) for options["gain"] in (1, 2)]
    assert [engine.gain for engine in copy_of(engines)] == [1, 2]


def test_a_class_with_slots_is_rebuilt_and_freed():
    @torchferry.rebuildable
    class Slim:
        __slots__ = ("count", "handle")

        def __init__(self, gain):
            self.handle, self.count = native.library().engine_new(gain.item()), 0

    slim = Slim(gain := torch.tensor(3.0))
    slim.count = 2
    arrived = cross(slim, lambda slim: slim)
    assert (native.library().engine_gain(arrived.handle), arrived.count) == (3, 2)
    argument = weakref.ref(gain)
    del slim, gain
    gc.collect()
    assert argument() is None


class Gain:
    """Keeps its handle as an integer, as ctypes gives a `void *`, so that `copy` takes it."""

    __slots__ = ()

    def __init__(self, gain):
        self.handle, self.steps = ctypes.cast(native.library().engine_new(float(gain)), ctypes.c_void_p).value, 0

    def read(self):
        handle = ctypes.cast(self.handle, ctypes.POINTER(native.Opaque))
        return native.library().engine_gain(handle), native.library().engine_pid(handle) == os.getpid(), self.steps


def _copy_attributes(self, memo=None):
    new = type(self).__new__(type(self))
    vars(new).update(vars(self))
    return new


KINDS = {
    "plain": ((Gain,), {}),
    "unhashable": ((Gain,), {"__eq__": lambda self, other: True}),
    "slots": ((Gain,), {"__slots__": ("handle", "steps"), "__hash__": None}),
    "slots and weak references": ((Gain,), {"__slots__": ("handle", "steps", "__weakref__")}),
    "list": ((Gain, list), {}),
    "namespace": ((Gain, types.SimpleNamespace), {"__copy__": _copy_attributes, "__deepcopy__": _copy_attributes}),
    "own state": ((Gain,), {"__setstate__": lambda self, state: setattr(self, "__dict__", dict(state))}),
    "own copy": ((Gain,), {"__copy__": _copy_attributes, "__deepcopy__": _copy_attributes}),
}


def test_the_record_is_not_among_the_attributes():
    gain = torchferry.rebuildable(type("Kind", (Gain,), {}))(3)
    for each in (gain, copy.copy(gain), copy.deepcopy(gain), copy_of(gain)):
        assert json.loads(json.dumps(vars(each))) == {"handle": each.handle, "steps": 0}
        assert not [name for name in dir(each) if "ferry" in name]


@pytest.mark.parametrize("kind", KINDS)
def test_copies_are_rebuilt_and_the_record_goes_with_the_last(kind):
    original = torchferry.rebuildable(type("Kind", *KINDS[kind]))(argument := torch.tensor(3.0))
    copies = [copy.copy(original), copy.deepcopy(original), copy.copy(copy.deepcopy(original))]
    copies[1].steps, alive = 2, weakref.ref(argument)
    del original, argument
    assert cross(copies, lambda copies: [each.read() for each in copies]) == [(3, True, 0), (3, True, 2), (3, True, 0)]
    del copies
    gc.collect()
    assert alive() is None


@pytest.fixture
def Saved(tmp_path, monkeypatch):
    """A class that pickle finds by name, and that is new to each test."""
    source = """
        import torch

        class Scaler(torch.nn.Module):
            def __init__(self, gain):
                super().__init__()
                self.gain = torch.nn.Parameter(torch.tensor(gain))

            def forward(self, x):
                return x * self.gain
    """
    (tmp_path / "saved_models.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("saved_models").Scaler
    del sys.modules["saved_models"]


@pytest.mark.parametrize("loaded_first", [False, True])
def test_a_checkpoint_of_version_0_1_loads_and_crosses(Saved, loaded_first):
    old, file = Saved(3.0), io.BytesIO()
    old._torchferry_record = ()  # that version's record, as its pickle has it
    torch.save(old, file)
    if not loaded_first:
        torchferry.rebuildable(Saved)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torchferry.rebuildable(Saved)
    assert loaded_first or vars(loaded).keys() == vars(Saved(1.0)).keys()
    assert cross_twice(loaded, lambda model: model(2).item()) == 6


def test_a_checkpoint_holds_no_record_and_crosses(Saved):
    torch.save(torchferry.rebuildable(Saved)(3.0), file := io.BytesIO())
    assert b"torchferry" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert cross(loaded, lambda model: model)(2).item() == 6


def test_an_address_that_came_out_of_a_pickle_is_refused(Saved):
    model = torchferry.rebuildable(Saved)(3.0)
    model.handle = ctypes.cast(native.library().engine_new(3), ctypes.c_void_p).value
    [problem] = torchferry.explain(pickle.loads(pickle.dumps(model))).problems
    assert problem.code == "native-handle" and "without its constructor" in problem.reason


def test_a_rebuildable_module_compiles(Saved):
    assert torch.compile(torchferry.rebuildable(Saved)(3.0), backend="eager", fullgraph=True)(torch.ones(1)) == 3


def test_the_record_stays_out_of_plain_pickles(Engine):
    assert b"torchferry._" not in pickle.dumps({k: v for k, v in vars(Engine(3)).items() if k != "handle"})


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: torchferry.rebuildable(native.Engine()), r"call rebuildable\(Engine\) before"),
        (lambda: torchferry.rebuildable(bytearray), "written in C"),
        (lambda: torchferry.per_process(native.Engine()), r"per_process\(lambda: Engine\("),
    ],
)
def test_a_wrong_argument_is_shown_the_right_call(call, advice):
    with pytest.raises(TypeError, match=advice):
        call()


def test_per_process_builds_once_and_only_when_used():
    built = []
    lazy = torchferry.per_process(lambda: built.append(1) or [3, 4])
    torch.nn.Module().rows = lazy
    repr(lazy), copy.deepcopy(lazy), torchferry.explain(lazy), torchferry.dumps(lazy)
    assert not built
    assert (len(lazy), lazy[0], list(lazy), 4 in lazy, lazy.index(4), lazy.__wrapped__) == (
        2,
        3,
        [3, 4],
        True,
        1,
        [3, 4],
    )
    assert built == [1]


@pytest.mark.needs("compiler")
def test_per_process_is_built_on_each_rank_with_what_was_assigned():
    lazy = torchferry.per_process(lambda: native.Engine(torchferry.rank() + 1))
    lazy.label = "mine"
    assert torchferry.launch(lambda e: (e.gain, e.label), lazy, nprocs=2, device="cpu") == [(1, "mine"), (2, "mine")]


def test_a_failing_factory_is_not_taken_for_a_missing_attribute():
    with pytest.raises(RuntimeError, match="no_such_thing"):
        hasattr(torchferry.per_process(lambda: os.no_such_thing), "render")


def test_ranks_share_one_proxy_on_the_launching_thread():
    class Watched(native.Engine):
        def thread(self):
            return threading.get_ident()

    def hammer(engine):
        for step in range(50):
            assert engine.scale(torch.tensor([step + torchferry.rank() / 2])).item() == 2 * step + torchferry.rank()
        return engine.thread()

    engine = Watched()
    assert torchferry.launch(hammer, torchferry.proxy(engine), nprocs=3, device="cpu") == [threading.get_ident()] * 3
    assert engine.calls() == 150


def test_a_proxy_passes_exceptions_assignments_and_writes_to_arguments():
    def probe(engine):
        with pytest.raises(ValueError, match="nothing to scale"):
            engine.scale(torch.empty(0))
        engine.gain = 4
        engine.scale_in_place(tensor := torch.ones(2))
        engine.history.append(1)
        engine.config.depth = 2
        assert engine.config == types.SimpleNamespace(depth=2)
        return tensor.tolist(), engine.history, hasattr(engine, "missing"), callable(engine)

    engine = native.Engine()
    engine.history, engine.config = [0], types.SimpleNamespace(depth=1)
    assert cross(torchferry.proxy(engine), probe) == ([4, 4], [0, 1], False, False)
    assert (engine.gain, engine.history, engine.config.depth) == (4, [0, 1], 2)


def test_results_that_cannot_cross_are_proxies_too():
    class Bank(native.Engine):
        def __enter__(self):
            return self

        def __exit__(self, kind, error, traceback):
            self.left_with = kind
            return True

        def __iter__(self):
            yield from (native.Engine(3), native.Engine(4))

        def __len__(self):
            return 2

        def owns(self, engine):
            return type(engine) is native.Engine

    def probe(bank):
        with bank as entered:
            raise KeyError
        sized = isinstance(bank, collections.abc.Sized) and len(bank)
        return entered is bank, sized, [(engine.gain, bank.owns(engine)) for engine in bank]

    bank = Bank()
    assert cross(torchferry.proxy(bank), probe) == (True, 2, [(3, True), (4, True)])
    assert bank.left_with is KeyError


def test_a_proxy_in_a_pools_task_keeps_its_object():
    with torchferry.get_context().Pool(2) as pool:
        assert pool.map(use, [torchferry.proxy(native.Engine(gain)) for gain in (1, 2)]) == [(1, False), (2, False)]


def test_a_proxy_is_refused_where_it_could_not_call_home():
    with pytest.raises(torchferry.CrossingError, match="proxy"):
        torchferry.dumps(torchferry.proxy(native.Engine()))
    with pytest.raises(Exception, match="only in the workers"):
        cross(None, lambda _: torchferry.proxy(native.Engine()))


def test_a_launch_lets_go_of_a_proxied_object():
    engine = native.Engine()
    alive = weakref.ref(engine)
    cross(torchferry.proxy(engine), use)
    del engine
    gc.collect()
    assert alive() is None


def test_a_proxy_that_cuts_a_gradient_warns():
    def use(engine):
        weight = torch.ones(2, requires_grad=True)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            engine.double(weight.detach())
            engine.note(weight)
        with pytest.warns(UserWarning, match="no gradient flows back"):
            return engine.double(weight).tolist()

    engine = types.SimpleNamespace(double=lambda tensor: tensor * 2, note=lambda tensor: None)
    assert cross(torchferry.proxy(engine), use) == [2, 2]
