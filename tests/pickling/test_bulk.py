"""Long containers of plain values cross apart from the pickle, and arrive as if they had not."""

import collections
import contextlib
import dataclasses
import gc
import os
import random
import types
import typing
from unittest import mock

import pytest
import torch

import torchferry
from tests.support import cross, cross_twice
from torchferry._pickling import bulk
from torchferry._pickling.pack_context import Route
from torchferry._sending import checked

pytestmark = pytest.mark.usefixtures("without_forks")

LONG = bulk.SHORTEST


@dataclasses.dataclass
class Row:
    number: int
    tags: list


@dataclasses.dataclass(frozen=True)
class Frozen:
    number: int


@dataclasses.dataclass(slots=True)
class Slotted:
    number: int


@dataclasses.dataclass(slots=True)
class MoreSlots(Slotted):
    more: int = 1


class Record(typing.NamedTuple):
    path: str
    box: list


class Doubling(Row):
    def __setattr__(self, name, value):
        vars(self)[name] = value * 2


class Restoring(Row):
    def __setstate__(self, state):
        vars(self).update(state, tags="restored")


def round_trip(obj):
    """The copy, and how many containers crossed as bulk data."""
    with (
        contextlib.closing(checked.pack(obj, Route.PROCESS, dict)) as payload,
        mock.patch.object(bulk, "_decode", wraps=bulk._decode) as decode,
    ):
        return checked.unpack_file(list(map(os.dup, payload.descriptors))), decode.call_count


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr(bulk, "SHORTEST", 50)


PLAIN = {
    "scalars": lambda n: [None, True, n, n / 3, 1j, f"é\ud800{n}", b"\0", 2**70][n % 8],
    "tuples": lambda n: (f"{n}.jpg", n, ()),
    "nested": lambda n: {"id": n, (1, 2): [[n], {"a": None}]},
    "namespaces": lambda n: types.SimpleNamespace(b=n, a=[n]),
    "dataclasses": lambda n: Row(n, ["a"]),
    "frozen": Frozen,
    "slots": Slotted,
    "named tuples": lambda n: Record(str(n), [n]),
    "a __setattr__": lambda n: Doubling(n, [1]),
}
NOT_PLAIN = {
    "a bytearray": lambda n: [bytearray(1)] if n == 59 else n,
    "a range": lambda n: range(n),
    "a subclass": lambda n: (collections.OrderedDict(a=n),),
    "two classes": lambda n: Frozen(n) if n else Slotted(n),
    "other attributes": lambda n: types.SimpleNamespace(**{f"a{n % 2}": n}),
    "another order": lambda n: types.SimpleNamespace(**dict.fromkeys("ab" if n else "ba")),
    "no attributes": lambda n: types.SimpleNamespace(),
    "inherited slots": MoreSlots,
    "nested instances": lambda n: Row(n, [Frozen(n)]),
}


@pytest.mark.parametrize("kind", [*PLAIN, *NOT_PLAIN])
def test_rows_arrive_equal_and_of_their_class(short, kind):
    rows = list(map((PLAIN | NOT_PLAIN)[kind], range(60)))
    copy, count = round_trip(rows)
    assert (repr(copy), list(map(type, copy)), count) == (repr(rows), list(map(type, rows)), kind in PLAIN)


def test_a_class_that_takes_part_in_its_pickling_still_does(short):
    assert round_trip([Restoring(n, []) for n in range(60)])[0][59].tags == "restored"
    local = dataclasses.make_dataclass("Local", ["number"])
    torchferry.register(local, lambda _: (str, ("registered",)))
    assert round_trip([local(n) for n in range(60)])[0][59] == "registered"


def test_rows_keep_what_is_stored_beside_their_fields_or_behind_a_property(short):
    class Tagged(Record):
        pass

    class Hidden:
        number = property(lambda self: -1, lambda self, value: None)

    tagged, hidden = [Tagged("", []) for _ in range(60)], [Hidden() for _ in range(60)]
    vars(tagged[-1])["tag"] = 1
    for row in hidden:
        vars(row)["number"] = 2
    assert [vars(round_trip(rows)[0][-1]) for rows in (tagged, hidden)] == [{"tag": 1}, {"number": 2}]


def test_rows_whose_class_refers_to_them():
    @dataclasses.dataclass(slots=True)
    class Local:
        number: int

        def siblings(self):
            return rows

    rows = [Local(n) for n in range(LONG)]
    assert cross(rows, lambda rows: (rows[0].siblings() is rows, rows[-1].number)) == (True, LONG - 1)


def test_a_container_that_is_held_twice_arrives_once(short):
    rows, by_name = [Frozen(n) for n in range(60)], {str(n): (n,) for n in range(60)}
    (one, other, names, whole), count = round_trip((rows, rows, by_name, tuple(range(60))))
    assert one is other and (names, whole, count) == (by_name, tuple(range(60)), 3)


def shape(obj, seen):
    """Equal for graphs with equal values, and with the same objects in the same places."""
    if type(obj) in (int, str):
        return obj
    if id(obj) in seen:
        return ("again", seen[id(obj)])
    seen[id(obj)] = len(seen)
    parts = obj.values() if type(obj) is dict else vars(obj).values() if type(obj) is Row else obj
    return type(obj), [shape(part, seen) for part in parts]


@pytest.mark.parametrize("seed", range(40))
def test_aliases_and_cycles_hold_wherever_they_lead(short, seed):
    chance, inner = random.Random(seed), [[n] for n in range(120)]
    wrap = chance.choice([lambda part: Row(0, part), lambda part: (0, part), lambda part: {"part": part}])
    one, other, outside = [*map(wrap, inner[:60])], [*map(wrap, inner[60:])], []
    for _ in range(seed % 3):
        target = chance.choice([one, other, chance.choice(one), chance.choice(inner)])
        chance.choice([one, other, outside, outside, chance.choice(inner)]).append(target)
    payload = chance.sample([one, other, outside], 3)
    copy, count = round_trip(payload)
    assert shape(copy, {}) == shape(payload, {}) and (seed % 3 or count == 2)


def test_ranks_do_not_see_each_others_writes():
    @dataclasses.dataclass
    class Local:
        number: int

    def change(rows):
        rows[0].number += 1 + torchferry.rank()
        torch.distributed.barrier()
        return rows[0]

    rows = [Local(n) for n in range(LONG)]
    first, second = torchferry.launch(change, rows, nprocs=2, device="cpu")
    assert (rows[0], first, second) == (Local(0), Local(1), Local(2))


def test_rows_are_read_as_they_are_stored_whatever_their_class_shows(short):
    class Sentence(typing.NamedTuple):
        words: list
        label: int

        def __len__(self):
            return len(self.words)

        def __getitem__(self, at):
            return self.words[at]

    class Masked(Row):
        def __getattribute__(self, name):
            return {"number": -1} if name == "__dict__" else super().__getattribute__(name)

    rows, count = round_trip([Sentence(["word"], n) for n in range(50)])
    assert count == 1 and (rows[-1].words, rows[-1].label) == (["word"], 49)
    assert round_trip([Masked(n, []) for n in range(50)])[1] == 0


def test_the_rows_of_classes_that_cross_by_value():
    kinds = collections.namedtuple("Pair", "number"), dataclasses.make_dataclass("Small", ["number"], slots=True)
    last = cross([list(map(kind, range(LONG))) for kind in kinds], lambda tables: [rows[-1] for rows in tables])
    assert last == [kind(LONG - 1) for kind in kinds]


def test_it_crosses_again_and_on_the_portable_start(start):
    assert cross_twice([Row(n, []) for n in range(LONG)], lambda rows: rows[-1]) == Row(LONG - 1, [])


def test_each_item_of_a_map_starts_from_the_callers_rows():
    with torchferry.Ranks(2, device="cpu") as ranks:
        assert list(ranks.map(lambda _, rows: rows.pop(), range(6), list(range(LONG)))) == [LONG - 1] * 6


class Numbers(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = [(n,) for n in range(LONG)]

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.rows[index][0]


def test_the_caller_keeps_no_encoded_copy_while_the_workers_run():
    loader = torch.utils.data.DataLoader(
        Numbers(), None, num_workers=2, multiprocessing_context=torchferry.get_context()
    )
    batches = iter(loader)
    assert not [each for each in gc.get_objects() if type(each) is bulk.Table and each.container is loader.dataset.rows]
    assert len(list(batches)) == 3


def test_each_epoch_of_a_loader_sees_the_changes():
    loader = torch.utils.data.DataLoader(
        Numbers(), None, num_workers=3, multiprocessing_context=torchferry.get_context()
    )
    for first in (0, -1):
        loader.dataset.rows[0] = (first,)
        assert list(loader) == [first, 1, 2]


def test_what_fails_beside_it_is_still_named():
    class Unready:
        def __reduce__(self):
            return int, ("not a number",)

    for culprit in (Unready(), (n for n in ())):
        with pytest.raises(torchferry.CrossingError) as caught:
            cross({"rows": [Frozen(n) for n in range(LONG)], "bad": culprit}, lambda data: None)
        assert [problem.path for problem in caught.value.report.problems] == ["data['bad']"]
