"""One change anywhere in a random graph of objects, small or large: the digest differs, and a snapshot undoes it."""

import collections
import functools
import random
import types

import numpy as np
import pytest
import torch

from torchferry._graph import digest, edges, search, snapshot

#: Sizes on both sides of every limit at which something might be tempted to sample.
LENGTHS = (1, 3, 40, 300, 1100, 70_000)
NAMES = ("value", "_", "cache", "_memo", "memory_sizes", "warnings", "rank", "RANK")


class Plain:
    pass


class Slotted:
    __slots__ = NAMES


class Hiding(list):
    """It shows nothing of what it holds to code that asks it."""

    def __iter__(self):
        return iter(())

    def __len__(self):
        return 0

    def __getstate__(self):
        return {}


class Graph:
    """Each maker returns an object and the ways to change it. `read` gets each object's value back without `_graph`."""

    def __init__(self, seed, size):
        self.random, self.changes, self.readers, self.made = random.Random(seed), [], [], []
        makers = [getattr(self, name) for name in sorted(vars(Graph)) if name.startswith("make_")]
        unreached = []
        for _ in range(size):
            taken = [unreached.pop() for _ in range(min(len(unreached), self.random.randrange(3)))]
            self.parts = [*taken, *self.random.sample(self.made, min(len(self.made), 1)), self.random.random()]
            obj, read, *changes = self.random.choice(makers)()
            # What the object has not taken in stays reachable through the next ones.
            unreached += [*self.parts[:-1], obj]
            self.made.append(obj)
            self.readers.append(read)
            self.changes += changes
        self.root = [unreached]
        self.root.append(self.root)

    def read(self):
        return [read() for read in self.readers]

    def take(self):
        parts, self.parts = self.parts, [None]
        return parts

    def length(self):
        return self.random.choices(LENGTHS, (30, 30, 10, 3, 1, 0.3))[0]

    def make_list(self):
        rows = self.random.choice([list, Hiding])([*self.take(), *range(self.length())])
        at, last = self.random.randrange(len(rows[:])), rows[:][-1]
        put = functools.partial(rows.__setitem__, at, "new")
        read = lambda: [each if type(each) is int else id(each) for each in rows[:]]
        return rows, read, put, lambda: rows.append(last), lambda: rows.insert(0, "first")

    def make_mapping(self):
        items = [*zip(NAMES, self.take(), strict=False), *((n, n) for n in range(self.length()))]
        table = self.random.choice([dict, collections.OrderedDict, functools.partial(collections.defaultdict, int)])(
            items
        )
        key, first = self.random.choice(items)[0], items[0][0]
        shown = self.random.choice([table, types.MappingProxyType(table)])
        read = lambda: [(key, id(value)) for key, value in table.items()]
        changes = (
            lambda: table.update({key: "new"}),
            lambda: table.pop(0),
            lambda: table.update({first: table.pop(first)}),
        )
        return shown, read, *changes

    def make_set(self):
        numbers = set(range(length := self.length()))
        return numbers, lambda: sorted(numbers), lambda: numbers.add(-1), lambda: numbers.remove(length // 2)

    def make_deque(self):
        queue = collections.deque([*self.take(), "last"])
        return (queue,), lambda: list(map(id, queue)), queue.rotate, lambda: queue.append(0)

    def make_instance(self):
        obj = self.random.choice([Plain, Slotted, types.SimpleNamespace, torch.nn.Module])()
        names = self.random.sample(NAMES, len(parts := self.take()))
        for name, part in zip(names, parts, strict=True):
            setattr(obj, name, [part])
        read = lambda: [id(getattr(obj, name, None)) for name in NAMES]
        return obj, read, lambda: setattr(obj, self.random.choice(NAMES), "new"), lambda: delattr(obj, names[0])

    def make_closure(self):
        held = self.take()

        def function(default=0):
            return held

        def rebind():
            nonlocal held
            held = ["new"]

        read = lambda: (id(function()), function.__defaults__)
        return function, read, rebind, lambda: setattr(function, "__defaults__", (1,))

    def make_array(self):
        whole = np.zeros((self.length(), 2), self.random.choice(["u1", "f4", "i8", object]))
        values, at = self.random.choice([whole, whole.T, whole[:, 1]]), self.random.randrange(len(whole))
        return values, lambda: hash(tuple(whole.flat)), lambda: whole.__setitem__((at, 1), 1)

    def make_tensor(self):
        whole = torch.zeros(self.length(), 2, dtype=self.random.choice([torch.bfloat16, torch.float32]))
        values, at = self.random.choice([whole, whole.T, whole[:, 1]]), self.random.randrange(len(whole))
        read = lambda: (values.nonzero().tolist(), values.requires_grad, values.grad is None)
        # A write through `data` does not raise the tensor's version.
        changes = lambda: whole.data[at, 1].fill_(1), lambda: setattr(values, "grad", torch.ones_like(values))
        return values, read, *changes, values.requires_grad_

    def make_bytes(self):
        memory = bytearray(length := self.length())
        return memory, lambda: bytes(memory), lambda: memory.__setitem__(self.random.randrange(length), 1)

    def make_generator(self):
        numpy, tensors, python = np.random.default_rng(0), torch.Generator(), random.Random(0)
        return self.random.choice(
            [
                (numpy, lambda: numpy.bit_generator.state, numpy.random),
                (
                    tensors,
                    lambda: hash(tensors.get_state().numpy().tobytes()),
                    lambda: torch.rand(1, generator=tensors),
                ),
                (python, lambda: hash(python.getstate()), python.random),
            ]
        )


def all_in(root):
    rule = lambda cls: (lambda obj: edges.of(obj).values()) if cls is types.FunctionType else None
    return dict(enumerate(search.Search(rule).add([root]).objects.values()))


@pytest.mark.parametrize("kind", [snapshot.Snapshot, snapshot.RepeatedSnapshot])
@pytest.mark.parametrize(("size", "seeds", "changes"), [(1, 150, 2), (8, 40, 6), (200, 3, 8), (2500, 1, 2)])
def test_any_one_change_alters_the_digest_and_is_undone(kind, size, seeds, changes):
    for seed in range(seeds):
        graph = Graph(seed, size)
        values, before = graph.read(), digest.of(graph.root)
        taken = kind(all_in(graph.root), copies_values=True)
        assert before is not None and before == digest.of(Graph(seed, size).root)
        for change in graph.random.choices(graph.changes, k=changes):
            change()
            assert graph.read() != values and digest.of(graph.root) != before, (seed, change)
            assert taken.restore()
            assert graph.read() == values, (seed, change)


def test_two_views_of_one_storage_differ():
    table = torch.arange(4.0).view(2, 2)
    assert digest.of(table[0]) != digest.of(table[1]) and digest.of(table[0]) == digest.of(table[0].clone())


def test_what_cannot_be_read_is_unknown():
    with open(__file__) as file:
        assert digest.of([[1], file]) is None


@pytest.mark.parametrize("seed", range(20))
def test_a_search_that_passes_over_rows_meets_the_same_classes_and_all_that_has_a_rule(seed):
    chance, graph = random.Random(seed), Graph(seed, 5)
    rows = [types.SimpleNamespace(number=n, tags=[str(n)]) for n in range(3000)]
    for part in chance.sample([graph.root, rows, rows[0].tags, {1}, Slotted()], 2):
        chance.choice(rows).tags.append((part,))
    root = chance.choice([rows, dict(enumerate(rows)), tuple(rows)])
    del rows, part

    def meet(records_rows):
        seen = []
        rule = lambda cls: (lambda obj: seen.append(id(obj)) or ()) if cls in (set, torch.Tensor) else None
        found = search.Search(rule, records_rows=records_rows)
        return set().union(*found.levels([root])), sorted(seen)

    assert meet(False) == meet(True)


@pytest.mark.parametrize("holders", [1, 3, 20])
def test_a_search_finds_what_one_row_holds_however_many_lists_share_the_rows(holders):
    rows = [types.SimpleNamespace(number=number, parts=[]) for number in range(5000)]
    rows[4321].parts += (wanted := torch.nn.ReLU(), rows[4321], rows)
    lists = [rows[100:] for _ in range(holders - 1)]
    assert search.find([rows, *lists][-1], lambda cls: cls is torch.nn.ReLU) == [wanted]
