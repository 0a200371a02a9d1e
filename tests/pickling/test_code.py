"""Code by value. The classes and functions are local, so no worker could import them."""

import abc
import collections
import concurrent.futures
import dataclasses
import enum
import functools
import inspect
import pickle
import threading
import types
import typing

import pytest
import torch

import torchferry
from tests.support import cross, cross_twice

pytestmark = pytest.mark.usefixtures("fork_and_template")

SETTINGS = {"scale": 1}
MISSING = object()
UNSENDABLE = (n for n in range(3))


def test_closures_share_their_cell():
    count = 0

    def add():
        nonlocal count
        count += 1

    assert cross_twice((add, lambda: count), lambda pair: (pair[0](), pair[0](), pair[1]())[-1]) == 2
    assert count == 0


def test_a_function_keeps_what_it_was_defined_with():
    def factorial(n: int, *, base=1) -> int:
        """Recursive."""
        return n * factorial(n - 1) if n else base

    factorial.tag = "mine"
    got = cross(factorial, lambda f: (f(4), f.tag, f.__doc__, f.__qualname__, str(inspect.signature(f))))
    assert got == (24, "mine", "Recursive.", factorial.__qualname__, "(n: int, *, base=1) -> int")


def test_source_and_torchscript_work_on_the_far_side():
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    source, value = cross(double, lambda f: (inspect.getsource(f), torch.jit.script(f)(torch.ones(1)).item()))
    assert (source, value) == (inspect.getsource(double), 2)


def test_a_lambda_sees_the_present_value_of_its_modules_global(monkeypatch):
    monkeypatch.setitem(SETTINGS, "scale", 7)
    assert cross(None, lambda _: SETTINGS["scale"]) == 7


def test_a_global_that_cannot_cross_is_the_one_that_the_import_makes():
    assert cross(None, lambda _: next(UNSENDABLE)) == 0


def test_a_sentinel_keeps_its_identity():
    assert cross(lambda value=MISSING: value is MISSING, lambda f: f())


def test_names_reached_by_eval_and_submodules_reached_as_attributes():
    values = {"__name__": "generated"}
    exec("import xml.dom.minidom\nN = 5\ndef f(): return eval('N'), xml.dom.minidom.__name__", values)
    assert cross(values["f"], lambda f: f()) == (5, "xml.dom.minidom")


def test_an_instance_comes_back_as_the_parents_class_which_is_unchanged():
    class Counter:
        made = 0

        def read(self):
            return 1

    def work(cls):
        cls.made, cls.read = 99, lambda self: 2
        return cls()

    back = cross_twice(Counter, work)
    assert type(back) is Counter and (Counter.made, back.read()) == (0, 1)


def test_a_class_made_in_the_rank_comes_back():
    def work(_):
        class Fresh:
            def hello(self):
                return "hello"

        return Fresh()

    assert cross(None, work).hello() == "hello"


def test_init_subclass_with_a_required_keyword_runs_once():
    class Base:
        registry = []

        def __init_subclass__(cls, *, tag):
            cls.tag = tag
            Base.registry.append(tag)

    class Child(Base, tag="a"):
        pass

    def probe(cls):
        class Later(Base, tag="b"):
            pass

        return cls.tag, Base.registry

    assert cross(Child, probe) == ("a", ["a", "b"])


class Plugin:
    known = {}

    def __init_subclass__(cls):
        Plugin.known[cls.describe()] = cls


def test_an_imported_base_gets_to_register_the_whole_class():
    class Local(Plugin):
        describe = classmethod(lambda cls: "local")

    assert cross(Local, lambda cls: cls.__bases__[0].known["local"] is cls)


def test_slots_metaclasses_and_abstract_classes():
    class Meta(abc.ABCMeta):
        def __new__(mcs, name, bases, members, *, colour="none"):
            return super().__new__(mcs, name, bases, members | {"colour": colour})

    class Shape(metaclass=Meta):
        __slots__ = ()

        @abc.abstractmethod
        def area(self): ...

    class Square(Shape, colour="red"):
        __slots__ = ("__hidden", "side")

        class Corner:
            pass

        def __init__(self, side):
            self.side, self.__hidden = side, 1

        def area(self):
            return self.side**2 + self.__hidden

    Shape.register(range)

    def probe(square):
        with pytest.raises(TypeError, match="abstract"):
            Shape()
        return (
            square.area(),
            square.colour,
            hasattr(square, "__dict__"),
            issubclass(range, Shape),
            square.Corner.__qualname__,
        )

    assert cross(Square(3), probe) == (10, "red", False, True, Square.Corner.__qualname__)


def test_dataclasses_named_tuples_and_generics():
    T = typing.TypeVar("T")

    @dataclasses.dataclass(frozen=True)
    class Box(typing.Generic[T]):
        item: T
        tags: tuple = dataclasses.field(default_factory=tuple)

    class Pair(typing.NamedTuple):
        left: int
        right: int = 2

    Id = typing.NewType("Id", int)

    def probe(box):
        no_default = dataclasses.fields(box)[0].default is dataclasses.MISSING
        return no_default, dataclasses.replace(box, item=box.item._replace(left=5)), Box[int](Id(3))

    assert cross_twice(Box(Pair(1)), probe) == (True, Box(Pair(5, 2)), Box(3))


def test_enums_keep_aliases_attributes_and_composite_flags():
    class Planet(enum.Enum):
        EARTH = HOME = (6, 1)

        def __init__(self, mass, moons):
            self.moons = moons

    class Mode(enum.IntFlag):
        READ, WRITE = 1, 2
        BOTH = 3

    class Split(str, enum.Enum):
        TRAIN = "train"

    def probe(table):
        [(planet, (mode, split))] = table.items()
        return planet is Planet.HOME, planet.moons, mode.name, Mode(1) | Mode(2) is Mode.BOTH, split == "train", table

    table = {Planet.EARTH: (Mode.BOTH, Split.TRAIN)}
    assert cross_twice(table, probe) == (True, 1, "BOTH", True, True, table)


def test_caches_and_dispatchers():
    @functools.lru_cache(4)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    @functools.singledispatch
    def kind(value):
        return "other"

    kind.register(int, lambda value: "int")

    class Lazy:
        @functools.cached_property
        def value(self):
            return 4

        @functools.singledispatchmethod
        def pick(self, value):
            return "other"

        @pick.register(str)
        def _(self, value):
            return "str"

    assert (fibonacci(5), kind(1), Lazy().pick("")) == (5, "int", "str")
    got = cross_twice(
        Lazy(),
        lambda lazy: (fibonacci(10), fibonacci.cache_info().maxsize, kind(1), kind(""), lazy.value, lazy.pick("")),
    )
    assert got == (55, 4, "int", "other", 4, "str")


def test_modules_that_are_not_plain_modules_and_operators():
    held = [
        torch.backends.cudnn,
        torch.ops,
        torch.ops.aten,
        torch.ops.aten.add,
        torch.ops.aten.add.Tensor,
        concurrent.futures,
    ]
    assert all(one is other for one, other in zip(cross(held, lambda held: held), held, strict=True))
    assert cross(None, lambda _: torch.backends.cudnn.benchmark) is False


def test_a_module_made_at_run_time_shares_its_globals_with_its_functions():
    module = types.ModuleType("made")
    exec("GAIN = 2\ndef run(): return GAIN", vars(module))
    assert cross(module, lambda m: (setattr(m, "GAIN", 3), m.run())[1]) == 3


def test_classes_whose_own_code_would_trip_the_unpickler():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Settings(dict):
        def __init__(self, **values):
            super().__init__(values)
            self.__dict__ = self

    class Diverged(OSError):
        def __init__(self, step):
            super().__init__(5, f"at {step}")
            self.step = step

    class Groups(collections.defaultdict):
        def __init__(self, name):
            super().__init__(list)
            self.name = name

    def probe(held):
        wrapper, settings, error, groups = held
        settings.lr = 2
        return wrapper.training, settings["lr"], (error.errno, str(error), error.step), (groups.name, groups["new"])

    held = Wrapper(torch.nn.ReLU()), Settings(lr=1), Diverged(3), Groups("g")
    assert cross(held, probe) == (True, 2, (5, "[Errno 5] at 3", 3), ("g", []))


def chain(length):
    head = tail = types.SimpleNamespace(n=0, before=None, after=None)
    for n in range(1, length):
        tail.after = types.SimpleNamespace(n=n, before=tail, after=None)
        tail = tail.after
    return head


def test_a_long_chain_crosses_and_an_endless_one_is_refused():
    def last(node):
        while node.after:
            node = node.after
        return node.n, node.before.after is node

    assert cross(chain(6000), last) == (5999, True)

    class Endless:
        def __reduce__(self):
            return list, ((Endless(),),)

    threads = threading.active_count()
    with pytest.raises(torchferry.CrossingError, match="too-deep"):
        torchferry.dumps(Endless())
    assert threading.active_count() == threads


def test_a_registered_reducer_serves_subclasses_and_results():
    class Rows:
        def __init__(self, count):
            self.count, self.rows = count, (n for n in range(count))

    class MoreRows(Rows):
        pass

    with pytest.raises(pickle.PicklingError):
        torchferry.dumps(MoreRows(3))
    torchferry.register(Rows, lambda rows: (type(rows), (rows.count,)))
    assert list(cross(MoreRows(3), lambda rows: type(rows)(rows.count + 1)).rows) == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="takes a class"):
        torchferry.register(Rows(1), repr)


def test_a_class_whose_class_is_a_property():
    class Disguised:
        def __init__(self):
            self.size = 3

        @property
        def __class__(self):
            return dict

    assert cross(Disguised(), lambda obj: (isinstance(obj, dict), type(obj).__name__, obj.size)) == (
        True,
        "Disguised",
        3,
    )


def test_a_function_without_a_closure_has_none():
    assert cross(lambda: 1, lambda function: function.__closure__) is None


def test_a_class_that_has_no_module():
    cls = eval("type('Made', (), {'scale': 2})", {})
    made = cls()
    assert not hasattr(cls, "__module__") and torchferry.explain(made).ok
    assert cross(made, lambda made: (type(made), made.scale)) == (cls, 2)
