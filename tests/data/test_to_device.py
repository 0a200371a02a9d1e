import collections
import dataclasses
import enum
import functools
import threading
import types

import numpy as np
import pytest
import torch
from torch.utils import data

from torchferry import to_device

made = []


class Plain:
    def __init__(self, x):
        made.append(self)
        self.x = x


class Slotted:
    __slots__ = ("__hidden", "unset")

    def __init__(self, x):
        self.__hidden = x

    x = property(lambda self: self.__hidden)


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class OwnDict(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class TaggedTuple(tuple):
    def __new__(cls, x, tag):
        made.append(new := super().__new__(cls, [tag]))
        new.x = x
        return new


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor

    def __post_init__(self):
        made.append(self)


def partial_with(x):
    function = functools.partial(int, "7")
    function.x = x
    return function


attribute, item, first = (lambda batch: batch.x), (lambda batch: batch["x"]), (lambda batch: next(iter(batch)))
CASES = {
    "tensor": (lambda x: x, lambda batch: batch),
    "flat": (lambda x: {"x": x, "name": "text"}, item),
    "nested": (lambda x: {"a": [(x, "text", None)]}, lambda batch: batch["a"][0][0]),
    "named_tuple": (collections.namedtuple("Pair", "x"), attribute),
    "tuple_subclass": (lambda x: TaggedTuple(x, "tag"), attribute),
    "torch_result": (lambda x: x.max(0), first),
    "plain": (Plain, attribute),
    "slots": (Slotted, attribute),
    "frozen": (Frozen, attribute),
    "namespace": (lambda x: types.SimpleNamespace(x=x), attribute),
    "attribute_dict": (lambda x: AttributeDict(x=x), attribute),
    "own_dict": (OwnDict, attribute),
    "ordered_dict": (lambda x: collections.OrderedDict(x=x), lambda batch: first(batch.values())),
    "user_dict": (lambda x: collections.UserDict(x=x), item),
    "read_only": (lambda x: types.MappingProxyType({"x": x}), item),
    "set": (lambda x: {x}, first),
    "frozenset": (lambda x: frozenset({x}), first),
    "state_in_c": (partial_with, attribute),
    "packed": (lambda x: torch.nn.utils.rnn.pack_sequence([x]), lambda batch: batch.data),
}


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_batch_keeps_its_class_and_the_original_stays(name, non_blocking):
    wrap, find = CASES[name]
    batch = wrap(torch.ones(2))
    made.clear()
    moved = to_device(batch, "meta", non_blocking=non_blocking)
    assert (type(moved), find(moved).device.type, find(batch).device.type) == (type(batch), "meta", "cpu")
    assert not made


def test_containers_keep_their_settings():
    x = torch.ones(1)
    ordered = collections.OrderedDict(a=x, b=x)
    ordered.move_to_end("a")
    queue, default, ordered = to_device(
        [collections.deque([x], 3), collections.defaultdict(list, x=x), ordered], "meta"
    )
    assert (queue.maxlen, default["new"], list(ordered)) == (3, [], ["b", "a"])
    assert queue[0].is_meta


@pytest.mark.parametrize("container", [set, frozenset])
def test_a_member_of_a_set_may_be_hashed_by_its_attributes(container):
    [member] = to_device(Plain(container([Frozen(torch.ones(1))])), "meta").x
    assert member.x.is_meta


def test_aliases_and_cycles_hold():
    x = torch.ones(1)
    flat = to_device((x, x), "meta")
    assert flat[0] is flat[1]
    node = Plain(x)
    batch = (node, [x])
    node.me, node.batch = node, batch
    batch[1].append(batch)
    moved = to_device(batch, "meta")
    assert moved[0].me is moved[0] is not node
    assert moved[0].batch is moved[1][1] is moved
    assert moved[0].x is moved[1][0]
    assert moved[0].x.is_meta


def test_a_long_chain_does_not_overflow_the_stack():
    batch = torch.ones(1)
    for _ in range(5000):
        batch = types.SimpleNamespace(x=batch)
    moved = to_device(batch, "meta")
    for _ in range(5000):
        moved = moved.x
    assert moved.is_meta


def test_what_is_only_referred_to_is_left_alone():
    class DuckDataset:
        def __init__(self):
            self.x = torch.ones(1)

    dataset, model = data.TensorDataset(torch.ones(1)), torch.nn.Linear(1, 1)
    color = enum.Enum("Color", {"RED": torch.ones(1)}).RED
    others = [dataset, DuckDataset(), data.DataLoader(dataset), model, model.forward, torch, torch.Tensor, color]
    others += [threading.Lock(), np.ones(1), Plain("no tensor"), types.SimpleNamespace(to="an address", model=model)]
    moved = to_device(Plain([torch.ones(1), *others]), "meta")
    assert moved.x[0].is_meta
    assert all(after is before for after, before in zip(moved.x[1:], others, strict=True))
    assert not model.weight.is_meta
    assert to_device(model, "meta").weight.is_meta


def test_an_objects_own_method_is_preferred_and_called_once():
    calls = []

    class Bare(Plain):
        def to(self, device):
            calls.append(device)

    class Full:
        def to(self, device, non_blocking=False):
            return device, non_blocking

    bare = Bare(torch.ones(1))
    meta = torch.device("meta")
    assert to_device([bare, bare, Full()], "meta", non_blocking=True) == [bare, bare, (meta, True)]
    assert (calls, bare.x.is_meta) == ([meta], False)


def test_an_error_in_that_method_is_not_hidden():
    class Broken:
        def to(self, device, **_):
            raise TypeError("a bug")

    with pytest.raises(TypeError, match="a bug"):
        to_device([Broken()], "meta", non_blocking=True)


def test_the_default_is_this_processs_device():
    batch = [torch.ones(1)]
    assert to_device(batch)[0] is batch[0]
    with torch.device("meta"):
        assert to_device(batch)[0].is_meta
